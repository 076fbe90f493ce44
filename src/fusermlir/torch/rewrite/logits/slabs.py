"""Computes the sinks of logits from a *slab* of their columns at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from fusermlir.torch.rewrite.logits.columns import (
    SCATTERS,
    Logits,
    argument,
    aten,
    example,
    factor_axes,
    operand_axes,
    reduced_axes,
    same,
    sums_exponentials,
)
from fusermlir.torch.rewrite.logits.shifts import following, shift_of
from fusermlir.torch.rewrite.logits.writing import Writer, restore_order

_UNIT = 64  # columns
_ALIGNED = 8  # elements
_FEW = range(1, 5)  # places in a row that are selected, as a scatter would need a slab of its own


def bounds_of(classes: int, count: int) -> list[int]:
    """Of about `count` slabs. Libraries are slow on misaligned rows, so few columns have those."""
    width = -(-classes // (count * _UNIT)) * _UNIT
    odd = [(classes // _UNIT - 1) * _UNIT] if classes % _ALIGNED and classes > 2 * _UNIT else []
    return [*range(0, min([classes, *odd]), width), *odd, classes]


class _Slab:
    """Torch cuts its operands, so slabs of one width are one fusion, and are compiled once."""

    def __init__(self, logits: Logits, anchor: fx.Node, classes: Any, start: int, end: int) -> None:
        self._product, self._classes = logits.product, classes
        self.write, self.start, self.width = Writer(anchor), start, end - start
        self._known: dict[tuple[fx.Node, int], Any] = {}

    def narrowed(self, node: Any, axis: int) -> Any:
        return self.write(aten.narrow.default, node, axis, self.start, self.width)

    @property
    def _numbers(self) -> Any:
        return self.narrowed(self._classes, 0)

    @property
    def first(self) -> Any:
        return self.write(aten.select.int, self._numbers, 0, 0)

    def within(self, index: Any) -> tuple[Any, Any]:
        """The nearest of its own columns to each index, and whether that is the one."""
        own = self.write(aten.sub.Tensor, index, self.first)
        nearest = self.write(aten.clamp.default, own, 0, self.width - 1)
        return nearest, self.write(aten.eq.Tensor, own, nearest)

    def of(self, node: Any, axis: int) -> Any:
        if (node, axis) not in self._known:
            self._known[node, axis] = self._make(node, axis)
        return self._known[node, axis]

    def _make(self, node: Any, axis: int) -> Any:
        if node is self._product:
            factors = {x: self.narrowed(x, own) for x, own in factor_axes(node, axis).items()}
            return self.write.like(node, factors, axis, self.width)
        if (axes := operand_axes(node, axis)) is None:
            return self.narrowed(node, axis)
        if node.target in SCATTERS:
            return self._scatter(node, axis)
        operands = {x: self.of(x, own) for x, own in axes.items()}
        return self.write.like(node, operands, axis, self.width)

    def _scatter(self, node: Any, axis: int) -> Any:
        write, base, (index, source) = self.write, self.of(node.args[0], axis), node.args[2:]
        count = next((n for n in _FEW if same(example(index).shape[axis], n)), None)
        if count is None:
            nearest, inside = self.within(index)
            outside = write(aten.bitwise_not.default, inside)
            terms = write(aten.masked_fill.Scalar, source, outside, 0)
            return write(node.target, base, axis, nearest, terms)
        shape = [self.width, *[1] * (example(node).ndim - axis - 1)]
        numbers = write(aten.view.default, self._numbers, shape)
        for n in range(count):
            place, term = (write(aten.slice.Tensor, x, axis, n, n + 1) for x in (index, source))
            if node.target is aten.scatter_add.default:
                term = write(aten.add.Tensor, base, term)
            base = write(aten.where.self, write(aten.eq.Tensor, numbers, place), term, base)
        return base


class _Sink(ABC):
    """It keeps some `parts` of each slab, and makes its `whole` of those."""

    def __init__(self, node: Any, source: Any, logits: Logits, write: Writer) -> None:
        self.node, self._source, self._axis = node, source, logits.wide[source]
        self._write, self._parts = write, list[Any]()

    def take(self, slab: _Slab) -> Sequence[Any]:
        """What has to be finished before the next slab starts."""
        self._parts.append(self._part(slab, slab.of(self._source, self._axis)))
        return self._parts[-1:] if isinstance(self._parts[-1], fx.Node) else self._parts[-1]

    def _part(self, slab: _Slab, x: Any) -> Any:
        return slab.write.like(self.node, {self._source: x}, 0, None)

    def _folded(self, op: Any, parts: Sequence[Any]) -> Any:
        return reduce(partial(self._write, op), parts)

    @abstractmethod
    def whole(self) -> Any: ...


class _Pieces(_Sink):
    """Its result has the columns too, as the gradients of the weight and the bias do."""

    def whole(self) -> Any:
        node, axis = self.node, self._axis
        if node.target is not aten.mm.default and not argument(node, 2, "keepdim"):
            axis -= sum(each < axis for each in reduced_axes(node))
        return self._write(aten.cat.default, self._parts, axis)


class _Product(_Sink):
    """It sums over the columns. The terms are large, so each is added at once."""

    def take(self, slab: _Slab) -> Sequence[Any]:
        write, (a, b) = slab.write, self.node.args
        a, b = (
            (slab.of if x is self._source else slab.narrowed)(x, n) for x, n in ((a, 1), (b, 0))
        )
        if example(a).is_cuda and example(a).itemsize == 2:  # only there has torch this overload
            term = write(aten.mm.dtype, a, b, torch.float32)
        else:
            term = write(aten.mm.default, write.widened(a), write.widened(b))
        self._parts = [write(aten.add.Tensor, *self._parts, term) if self._parts else term]
        return self._parts

    def whole(self) -> Any:
        return self._parts[0]


class _Sum(_Sink):
    def _part(self, slab: _Slab, x: Any) -> Any:
        node, write = self.node, slab.write
        x = write.widened(write.cast(x, example(node).dtype))
        return write(node.target, x, *node.args[1:])

    def whole(self) -> Any:
        return self._folded(aten.add.Tensor, self._parts)


class _Maximum(_Sink):
    def whole(self) -> Any:
        return self._folded(aten.maximum.default, self._parts)


class _Exponentials(_Sink):
    """The sum of exp(source - shift). The shift may come later: a slab uses its own maximum."""

    def _part(self, slab: _Slab, x: Any) -> Any:
        write, axes = slab.write, [self._axis]
        most = write(aten.amax.default, x := write.widened(x), axes, True)
        infinite = write(aten.eq.Scalar, write(aten.abs.default, most), math.inf)
        shifted = write(aten.sub.Tensor, x, write(aten.masked_fill.Scalar, most, infinite, 0))
        return most, write(aten.sum.dim_IntList, write(aten.exp.default, shifted), axes, True)

    def whole(self) -> Any:
        write, shift, terms = self._write, self.node.args[0].args[0].args[1], []
        for most, total in self._parts:
            scale = write(aten.exp.default, write(aten.sub.Tensor, most, shift))
            terms.append(write(aten.mul.Tensor, total, scale))
        total = self._folded(aten.add.Tensor, terms)
        keeps = argument(self.node, 2, "keepdim")
        return total if keeps else write(aten.squeeze.dim, total, self._axis)


class _Gather(_Sink):
    def __init__(self, node: Any, logits: Logits, write: Writer, classes: Any) -> None:
        super().__init__(node, node.args[0], logits, write)
        self._classes, self._starts = classes, list[int]()

    def _part(self, slab: _Slab, x: Any) -> Any:
        nearest = slab.within(self.node.args[2])[0]
        self._starts.append(slab.start)
        return slab.write(aten.gather.default, x, self._axis, nearest)

    def whole(self) -> Any:
        write, index, found = self._write, self.node.args[2], self._parts[0]
        # Looking the index up among the classes makes one that is out of range a fault.
        negative = write(aten.lt.Scalar, index, 0)
        index = write(aten.masked_fill.Scalar, index, negative, len(example(self._classes)))
        checked = write(aten.index.Tensor, self._classes, [index])
        for start, part in list(zip(self._starts, self._parts, strict=True))[1:]:
            found = write(aten.where.self, write(aten.ge.Scalar, checked, start), part, found)
        return found


class _Position(_Sink):
    """Of the first maximum, or of the first NaN."""

    def _part(self, slab: _Slab, x: Any) -> Any:
        write, keeps = slab.write, bool(argument(self.node, 2, "keepdim"))
        own = write(aten.argmax.default, x, self._axis, keeps)
        most = write(aten.amax.default, x, [self._axis], keeps)
        return most, write(aten.add.Tensor, own, slab.first)

    def whole(self) -> Any:
        write, ((most, place), *others) = self._write, self._parts
        for its, its_place in others:
            stays = write(aten.ge.Tensor, most, its), write(aten.isnan.default, most)
            place = write(aten.where.self, write(aten.bitwise_or.Tensor, *stays), place, its_place)
            most = write(aten.maximum.default, most, its)
        return place


def _shifted_source(node: Any, logits: Logits) -> Any:
    """Of a sum of exponentials, if they are of a wide value less a number for each row."""
    if not sums_exponentials(node) or reduced_axes(node) != [logits.wide[node.args[0]]]:
        return None
    found = shift_of(node.args[0].args[0], logits)
    return found[0] if found and found[0] in logits.wide else None


def _needs(node: Any, logits: Logits) -> list[fx.Node]:
    shifted = _shifted_source(node, logits)
    return [shifted] if shifted else node.all_input_nodes


def _sink(node: Any, logits: Logits, write: Writer, classes: Any) -> _Sink:
    source = next(x for x in node.all_input_nodes if x in logits.wide)
    axis = logits.wide[source]
    kind: type[_Sink] = _Position
    if node.target is aten.gather.default:
        return _Gather(node, logits, write, classes)
    if shifted := _shifted_source(node, logits):
        return _Exponentials(node, shifted, logits, write)
    if node.target is aten.mm.default:
        kind = _Pieces if node.args.index(source) == axis else _Product
    elif node.target is aten.amax.default:
        kind = _Maximum
    elif node.target is not aten.argmax.default:
        kind = _Sum if axis in reduced_axes(node) else _Pieces
    return kind(node, source, logits, write)


def sweep(logits: Logits, count: int) -> None:
    """One pass over the slabs, for all the sinks that do not need the result of another."""
    late = following(logits.sinks)
    ready = [node for node in logits.sinks if late.isdisjoint(_needs(node, logits))]
    anchor, total = ready[-1], int(logits.classes)
    write, device = Writer(anchor), example(logits.product).device
    classes = write(aten.arange.default, total, dtype=torch.int32, device=device)
    sinks = [_sink(node, logits, write, classes) for node in ready]
    for start, end in pairwise(bounds_of(total, count)):
        slab = _Slab(logits, anchor, classes, start, end)
        for part in [part for sink in sinks for part in sink.take(slab)]:
            # An op of torch's that reads it, so that the slab is freed before the next is made.
            slab.write(aten._assert_tensor_metadata.default, part, dtype=example(part).dtype)
    wholes = [write.cast(sink.whole(), example(sink.node).dtype) for sink in sinks]
    for node, whole in zip(ready, wholes, strict=True):
        node.replace_all_uses_with(whole)
    for node in ready:
        node.graph.erase_node(node)
    restore_order(logits.product.graph)
