"""Ops that read or write at computed positions. A negative index counts from the end."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.types import dtype_of, with_axis
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import label
from fusermlir.frontend.graph import meet
from fusermlir.frontend.handles import Extent, Operand, ScalarLike, Tensor
from fusermlir.frontend.ops.family import axis_of, expect_kind, expect_rank
from fusermlir.frontend.ops.reductions import ReductionOps
from fusermlir.frontend.recording import recorded
from fusermlir.index import ONE, Index, at_least, equal, within
from fusermlir.scalars.dtypes import DType, Kind


def _along(axis: int, rank: int) -> tuple[int, ...]:
    """The pairing in which `axis` is indexed, and every other follows the domain."""
    return tuple(-1 if other == axis else other for other in range(rank))


def _holds_integers(value: SSAValue) -> bool:
    """Whether only promotion made it a float, as in Thunder's loss: `where(valid, label, 0.0)`."""
    match value.owner:
        case ft.BroadcastOp() as op:
            return _holds_integers(op.source)
        case ft.ConstantOp() as op:
            return float(op.value.data.real).is_integer()
        case ft.MapOp() as op if op.function.data == "where":
            return all(map(_holds_integers, op.operands[1:]))
        case ft.MapOp() as op if op.function.data == "cast":
            return dtype_of(op.operands[0]).kind is Kind.INTEGER
    return False


class IndexingOps(ReductionOps):
    def _indices(self, index: Tensor) -> Tensor:
        expect_kind("the index", self._tensor(index)._dtype, Kind.INTEGER)
        return index

    def _gather(
        self, source: SSAValue, index: SSAValue, axes: Sequence[int], shape: Index
    ) -> Tensor:
        return self._wrap(self._graph.make(ft.GatherOp, (source, index), shape, axes=tuple(axes)))

    @recorded
    def index_select(self, arg: Tensor, index: Tensor, dim: int) -> Tensor:
        """`index` has one axis, none, or `arg`'s rank and is broadcast on all but `dim`."""
        x, at, graph = self._tensor(arg), self._indices(index), self._graph
        axis = axis_of(dim, x.ndim)
        if at.ndim > 1:
            expect_rank("an index with several axes", at, x.ndim)
            for other, extent in enumerate(at._shape):
                if other != axis and not graph.is_expanded(at._value, other):
                    complaint = f"the index must be broadcast on axis {other}, got extent {{}}"
                    graph.require(equal(extent, 1), complaint, extent)
            positions, count = at._value, at._shape[axis]
        elif at.ndim:
            positions, count = graph.unsqueeze(at._value, [axis], x.ndim), at._shape[0]
        else:
            positions, count = at._value, ONE
        shape = with_axis(x._shape, axis, count)
        return self._gather(x._value, positions, _along(axis, x.ndim), shape)

    @recorded
    def select(self, arg: Tensor, index: Extent, dim: int) -> Tensor:
        """One position of axis `dim`, which the result lacks."""
        x, at, graph = self._tensor(arg), self._scalar(index), self._graph
        expect_kind("the index", at._dtype, Kind.INTEGER)
        axis = axis_of(dim, x.ndim)
        extent, shape = x._shape[axis], with_axis(x._shape, axis)
        if at._expr is None:
            axes = (*range(axis), -1, *range(axis, len(shape)))
            return self._gather(x._value, at._as(at._dtype), axes, shape)
        position = at._expr
        for condition in within(position + extent, 2 * extent):
            graph.require(condition, "index {} is out of range for extent {}", position, extent)
        if not graph.nonnegative(position):
            position = position % extent if position.terms else position + extent
        return self._wrap(graph.select(x._value, axis, position))

    @recorded
    def gather(self, arg: Tensor, index: Tensor, dim: int) -> Tensor:
        """The result has `index`'s shape, which is nowhere larger than `arg`'s but on `dim`."""
        x, at = self._tensor(arg), self._indices(index)
        expect_rank("the index", at, x.ndim)
        return self._gather(x._value, at._value, _along(axis_of(dim, x.ndim), x.ndim), at._shape)

    @recorded
    def take_along_axis(self, arg: Tensor, index: Tensor, dim: int) -> Tensor:
        """A `gather` whose other axes broadcast."""
        if self._tensor(index)._dtype.kind is Kind.FLOAT and _holds_integers(index._value):
            index = self._wrap(index._as(DType.I64))
        x, at = self._tensor(arg), self._indices(index)
        expect_rank("the index", at, x.ndim)
        axis = axis_of(dim, x.ndim)
        others = tuple(meet(pair) for pair in zip(x._shape, at._shape, strict=True))
        stretched = with_axis(others, axis, x._shape[axis])
        source = self._graph.broadcast(x._value, range(x.ndim), stretched)
        shape = with_axis(others, axis, at._shape[axis])
        return self._gather(source, at._value, _along(axis, x.ndim), shape)

    @recorded
    def embedding_fwd(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: ScalarLike | None = None,
        max_norm: ScalarLike | None = None,
        norm_type: ScalarLike | None = None,
        scale_grad_by_freq: ScalarLike | None = None,
        sparse: ScalarLike | None = None,
    ) -> Tensor:
        """The rows of `weight` that `input` names, scaled down to `max_norm` if longer.

        `padding_idx`, `scale_grad_by_freq` and `sparse` concern only the gradient.
        """
        at, table = self._indices(input), self._tensor(weight)
        expect_rank("the weight", table, 2)
        for unused in (padding_idx, scale_grad_by_freq, sparse):
            if unused is not None:
                self._scalar(unused)
        positions = self._graph.unsqueeze(at._value, range(at.ndim), at.ndim + 1)
        rows = self._gather(table._value, positions, (-1, at.ndim), (*at._shape, table._shape[1]))
        if max_norm is None:
            return rows
        expect_kind("with max_norm the weight", table._dtype, Kind.FLOAT)
        wide = table._dtype.widened
        order, limit = (
            self._convert(self._scalar(s), wide)
            for s in (2 if norm_type is None else norm_type, max_norm)
        )
        sizes = abs(self._wrap(rows._as(wide)))
        finite = self.sum(sizes**order, -1, True) ** self.reciprocal(order)
        norm = self.where(self.isinf(order), self.max(sizes, -1, True), finite)
        scaled = rows * self.where(norm > limit, limit / (norm + 1e-7), 1)
        return self._wrap(scaled._as(table._dtype))

    @recorded
    def scatter(self, arg: Tensor, index: Tensor, src: Operand, dim: int) -> Tensor:
        """A copy of `arg` with `src` written at `index`. Of repeated indices, any one wins."""
        graph = self._graph
        x, at, updates = self._tensor(arg), self._indices(index), self._operand(src)
        expect_rank("the index", at, x.ndim)
        axis = axis_of(dim, x.ndim)
        if not isinstance(updates, Tensor):
            value = graph.broadcast(updates._as(x._dtype), (), at._shape)
        else:
            expect_rank("the source", updates, x.ndim)
            _expect_dtype(updates, x)
            for have, need in zip(updates._shape, at._shape, strict=True):
                complaint = "the index has extent {} where the source has only {}"
                graph.require(at_least(have, need), complaint, need, have)
            value = graph.corner(updates._value, at._shape)
        operands = (value, x._value, at._value)
        return self._wrap(graph.make(ft.ScatterOp, operands, x._shape, axes=_along(axis, x.ndim)))

    @recorded
    def index_put_accumulate(self, acc: Tensor, index: Tensor, value: Tensor) -> Tensor:
        """A copy of `acc` with `value[i]` added to row `index[i]`, in no fixed order."""
        graph = self._graph
        x, at, rows = self._tensor(acc), self._indices(index), self._tensor(value)
        expect_rank("the index", at, 1)
        expect_rank("the value", rows, max(x.ndim, 1))
        expect_rank("the accumulator", x, rows.ndim)
        _expect_dtype(rows, x)
        # Atomic adds come in 32 and 64 bits.
        small = x._dtype.kind <= Kind.INTEGER and x._dtype.itemsize < 4
        wide = DType.I32 if small else x._dtype.widened
        updates = graph.broadcast(rows._as(wide), range(x.ndim), (at._shape[0], *x._shape[1:]))
        operands = (updates, x._as(wide), graph.unsqueeze(at._value, [0], x.ndim))
        added = graph.make(
            ft.ScatterOp, operands, x._shape, axes=_along(0, x.ndim), accumulate=True
        )
        return self._wrap(graph.cast(added, x._dtype))


def _expect_dtype(updates: Tensor, base: Tensor) -> None:
    if updates._dtype is not base._dtype:
        raise FusionError(f"cannot write {label(updates._dtype)} into {label(base._dtype)}")
