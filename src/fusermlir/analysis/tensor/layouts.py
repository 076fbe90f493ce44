"""Which memory order a computed tensor gets, and which tensors are views of memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import tensor
from fusermlir.dialects.tensor.compute import AlongOp
from fusermlir.dialects.types import shape_of
from fusermlir.index import ONE, ZERO, Expr, Index, const, dense_strides, dot, var

_SHAPES_REMEMBERED = 4


class Layouts:
    """Carries the inputs' strides forward through the graph, so that outputs can follow them."""

    def __init__(self, ops: Iterable[Operation], sizes: Sizes) -> None:
        self._sizes = sizes
        self._strides: dict[SSAValue, tuple[int, ...]] = {}
        # The strides that a value had in the shapes it was reshaped from, should it return to one.
        self._former: dict[SSAValue, dict[Index, tuple[int, ...]]] = {}
        for op in ops:
            for result in op.results:
                strides = zip(self._inherit(op, result), shape_of(result), strict=True)
                self._strides[result] = tuple(0 if n is ONE else abs(s) for s, n in strides)

    def order(self, value: SSAValue) -> list[int]:
        """Axes from outermost to innermost. Those that no input has an opinion on stay in place."""
        strides = self._strides[value]
        ranked = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -strides[a]))
        return [next(ranked) if stride else axis for axis, stride in enumerate(strides)]

    def innermost(self, value: SSAValue, order: Iterable[int] | None = None) -> int | None:
        """The last axis that is longer than 1, in `order` or in the value's own."""
        axes = self.order(value) if order is None else list(order)
        return next((axis for axis in reversed(axes) if shape_of(value)[axis] is not ONE), None)

    def _inherit(self, op: Operation, result: SSAValue) -> Sequence[int]:
        rank, peek = len(shape_of(result)), self._sizes.peek
        if isinstance(op, tensor.InputOp):
            return [peek(stride) for stride in op.buffer_type().data.strides]
        if isinstance(op, tensor.ReshapeOp):
            former = {
                shape_of(op.source): self._strides[op.source],
                **self._former.get(op.source, {}),
            }
            self._former[result] = dict(islice(former.items(), _SHAPES_REMEMBERED))
            if shape_of(result) in former:
                return former[shape_of(result)]
        if isinstance(op, tensor.ViewOp) and not isinstance(op, tensor.RemapOp):
            strides = tuple(map(const, self._strides[op.source]))
            points = [tuple(const(a == axis) for a in range(rank)) for axis in range(-1, rank)]
            origin, *steps = (peek(dot(op.source_index(point), strides)) for point in points)
            return [step - origin for step in steps]
        if isinstance(op, tensor.ReduceOp):
            kept = enumerate(self._strides[op.operands[0]])
            return [stride for axis, stride in kept if axis not in op.axes.data]
        if isinstance(op, tensor.ScatterOp):
            # Into zeros, the updates decide. Atomics are fast only where they are neighbours.
            alike = len(shape_of(op.updates)) == rank and not any(self._strides[op.base])
            return self._strides[op.updates if alike else op.base]
        if isinstance(op, tensor.MapOp | tensor.PadOp | tensor.CatOp | AlongOp | tensor.CutOp):
            peers = (v for v in op.operands if len(shape_of(v)) == rank)
            model = max(peers, key=lambda v: sum(map(bool, self._strides[v])), default=None)
            if model in self._former and shape_of(model) == shape_of(result):
                self._former[result] = self._former[model]
            return [0] * rank if model is None else self._strides[model]
        if isinstance(op, tensor.ConstantOp | tensor.IndexOp):
            return [0] * rank
        return [peek(stride) for stride in dense_strides(shape_of(result))]


def as_view(
    value: SSAValue, base: SSAValue, strides: Index, sizes: Sizes
) -> tuple[Expr, Index] | None:
    """The offset and strides of `value`, a chain of views of `base`, if it has any."""
    shape = shape_of(value)
    names = [f"view.{axis}" for axis in range(len(shape))]
    facts = sizes.facts.with_ranges(zip(names, shape, strict=True))
    index = tuple(ZERO if n is ONE else var(name) for name, n in zip(names, shape, strict=True))
    while value is not base:
        op = value.owner
        assert isinstance(op, tensor.ViewOp)
        value, index = op.source, tuple(map(facts.simplify, op.source_index(index)))
        if too_long(index):
            return None
    varying, offset = facts.simplify(dot(index, strides)).split_by(set(names))
    found = tuple(varying.substitute({n: const(n == name) for n in names}) for name in names)
    if varying is not dot(tuple(map(var, names)), found) or any(sizes.peek(s) < 0 for s in found):
        return None  # not linear, or running backwards, which torch cannot express
    dense = dense_strides(shape)
    return offset, tuple(d if n is ONE else s for s, d, n in zip(found, dense, shape, strict=True))


def is_dense(shape: Index, strides: Index, order: Sequence[int], sizes: Sizes) -> bool:
    """Whether these are the strides of that memory order, on every axis longer than 1."""
    axes = zip(shape, strides, dense_strides(shape, order), strict=True)
    return all(extent is ONE or sizes.same(stride, dense) for extent, stride, dense in axes)


def too_long(index: Index) -> bool:
    """Reshapes of permutes of reshapes can double an index's length each time."""
    return sum(len(repr(i)) for i in index) > 1500
