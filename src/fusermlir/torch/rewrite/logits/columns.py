"""Follows a product's columns through the ops that treat each of them by itself."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.torch.graph import op_name

aten = torch.ops.aten

Axes = dict[fx.Node, int]  # along which each value has the columns

PRODUCTS = (aten.mm.default, aten.addmm.default)
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
SUMS = (aten.sum.default, aten.sum.dim_IntList)
SCATTERS = (aten.scatter.src, aten.scatter_add.default)
# These take only a dtype and a device from their tensor.
FACTORIES = (aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
_ALIGNED = (
    *(*CASTS, aten.expand.default, aten.detach.default, aten.alias.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
)
_REGROUPS = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
_PARTS = {aten.slice.Tensor: 1, aten.slice_scatter.default: 2}  # where each has its `dim`
_TURNS = (aten.t.default, aten.transpose.int, aten.permute.default)
MOVES = (*_REGROUPS, *_TURNS, aten.slice.Tensor, aten.clone.default, aten.detach.default)


def example(node: Any) -> Any:
    return node.meta.get("val")


def same(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def argument(node: Any, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def reduced_axes(node: Any) -> list[int]:
    rank, dims = example(node.args[0]).ndim, argument(node, 1, "dim")
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]


def sums_exponentials(node: Any) -> bool:
    """Along one axis."""
    exponentials = node.target in SUMS and node.args[0].target is aten.exp.default
    return exponentials and example(node.args[0]).ndim > 0 and len(reduced_axes(node)) == 1


def _aligned(operands: Iterable[Any], whole: Any, axis: int) -> Axes:
    """Of operands that are broadcast to `whole`, those that vary along its `axis`."""
    tensors = (x for x in operands if isinstance(example(x), torch.Tensor))
    own = {x: axis - example(whole).ndim + example(x).ndim for x in tensors}
    return {x: a for x, a in own.items() if a >= 0 and not same(example(x).shape[a], 1)}


def _regrouped(node: Any, axis: int) -> Axes | None:
    old, new = example(node.args[0]).shape, example(node).shape
    for own, extent in enumerate(old):
        if same(extent, new[axis]) and same(math.prod(old[own:]), math.prod(new[axis:])):
            return {node.args[0]: own}
    return None


def _turned(node: Any) -> list[int]:
    order = list(range(example(node).ndim))
    if node.target is aten.permute.default:
        return [order[axis] for axis in node.args[1]]
    first, second = node.args[1:] or (0, -1)
    order[first], order[second] = order[second], order[first]
    return order


def puts_one_a_row(scatter: Any) -> bool:
    _, dim, index, _ = scatter.args
    return same(example(index).shape[dim], 1)


def _scattered(node: Any, axis: int) -> Axes | None:
    base, dim, index, source = node.args
    shapes = zip(*(example(x).shape for x in (base, index, source)), strict=True)
    whole_rows = all(same(b, c) and (n == axis or same(a, b)) for n, (a, b, c) in enumerate(shapes))
    ordered = node.target is aten.scatter_add.default or puts_one_a_row(node)
    return {base: axis} if dim % example(node).ndim == axis and whole_rows and ordered else None


def operand_axes(node: Any, axis: int) -> Axes | None:
    """A range along `axis` of the result needs just that range of these, and the rest whole."""
    target, tags = node.target, getattr(node.target, "tags", ())
    if node.op != "call_function" or not isinstance(example(node), torch.Tensor):
        return None
    if target in _ALIGNED or (
        torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    ):
        return _aligned(node.all_input_nodes, node, axis)
    if target in _REGROUPS:
        return _regrouped(node, axis)
    if target in _TURNS:
        return {node.args[0]: _turned(node)[axis]}
    if target in _PARTS:
        dim, *bounds = (*node.args[_PARTS[target] :], None, None, None, None)[:4]
        across = (dim or 0) % example(node).ndim != axis
        whole = bounds in ([0, 2**63 - 1, None], [0, 2**63 - 1, 1])
        return dict.fromkeys(node.args[: _PARTS[target]], axis) if across or whole else None
    if target in SCATTERS:
        return _scattered(node, axis)
    return {} if target in FACTORIES else None


def factor_axes(product: Any, axis: int) -> Axes:
    """As `operand_axes`."""
    *bias, a, b = product.args
    return _aligned(bias, product, axis) | {(a, b)[axis]: axis}


class Logits:
    """What is computed from a `product`, whose `axis` counts the classes.

    The `wide` values have a column for each class. The `sinks` make something small of one, and can
    do that a few columns at a time. An `obstacle` needs one whole.
    """

    def __init__(self, product: fx.Node, axis: int) -> None:
        self.product, self.axis = product, axis
        self.wide: Axes = {product: axis}
        self.sinks: list[fx.Node] = []
        self.obstacles: list[fx.Node] = []
        waiting, node = set(product.users), product
        while waiting:
            if (node := node.next) in waiting:
                waiting.remove(node)
                self._classify(node)
                waiting.update(node.users if node in self.wide else ())

    @property
    def classes(self) -> Any:
        return example(self.product).shape[self.axis]

    @property
    def depth(self) -> Any:
        return example(self.product.args[-1]).shape[0]

    def _classify(self, node: Any) -> None:
        read = {x: self.wide[x] for x in node.all_input_nodes if x in self.wide}
        if node.target in FACTORIES or op_name(node.target).startswith(("sym_", "_assert_tensor")):
            return
        for axis in range(getattr(example(node), "ndim", 0)):
            if read.items() <= (operand_axes(node, axis) or {}).items():
                self.wide[node] = axis
                return
        (self.sinks if self._is_sink(node, read) else self.obstacles).append(node)

    def _is_sink(self, node: Any, read: Axes) -> bool:
        if node.target is aten.mm.default:
            return sum(x in read for x in node.args) == 1
        if node.op == "output" or list(read) != [x := node.args[0]]:
            return False
        if node.target is aten.gather.default:
            return bool(node.args[1] % example(x).ndim == read[x] and node.args[2] is not x)
        if node.target in (aten.amax.default, aten.argmax.default):
            return reduced_axes(node) == [read[x]]
        return node.target in SUMS
