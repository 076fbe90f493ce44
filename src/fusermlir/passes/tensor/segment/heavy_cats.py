"""Finds the cats that are better written piece by piece, as the gradient of a `chunk` often is.

A kernel over the whole works out every piece at every point, and keeps one. A kernel over one
piece's shape writes all that have it, and they share their loads and their arithmetic.
"""

from __future__ import annotations

from functools import cached_property

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.cost import floor, streamed
from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts, as_view, is_dense
from fusermlir.dialects import host, tensor
from fusermlir.dialects.target import LINE, WIDEST_ACCESS
from fusermlir.dialects.tensor import CatOp, MapOp, ReduceOp, ReshapeOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of, with_axis
from fusermlir.index import dense_strides, product
from fusermlir.passes.editing.rules import view_base
from fusermlir.passes.remarks import remark
from fusermlir.passes.tensor.segment.origins import SMALL_BYTES, Origins

_IN_MEMORY = (tensor.InputOp, tensor.LibraryOp, tensor.CutOp, tensor.ScatterOp)
_NOTICEABLE = 1.1
_NEAR = 0.1  # of L2, within which a second read is free


def _axis_after(op: Operation, axis: int) -> int | None:
    """Where the axis of a cat lies in the result of `op`, if that can take it a piece at a time."""
    if len(op.operands) != 1 or not isinstance(op, MapOp | ReshapeOp | ReduceOp):
        return None
    if isinstance(op, ReduceOp):
        return None if axis in op.axes.data else axis - sum(each < axis for each in op.axes.data)
    kept, shape = shape_of(op.operands[0])[axis:], shape_of(op.results[0])
    return len(shape) - len(kept) if shape[-len(kept) :] == kept else None


class _Flow:
    """What is made of a cat a piece at a time: values of its size, and `reductions` of those.

    The `readers` need all of a value.
    """

    def __init__(self, cat: CatOp) -> None:
        self.cat, values = cat, list[SSAValue]([cat.result])
        self.axes: dict[SSAValue, int] = {cat.result: cat.axis.data}
        self.reductions: list[SSAValue] = []
        self.readers: list[tuple[SSAValue, Operation]] = []
        for value in values:
            for op in (use.operation for use in value.uses):
                if (axis := _axis_after(op, self.axes[value])) is None:
                    self.readers.append((value, op))
                else:
                    self.axes[op.results[0]] = axis
                    (self.reductions if isinstance(op, ReduceOp) else values).extend(op.results)

    def distribute(self) -> list[Operation]:
        """Does all that to each piece, and gives the cats that the readers then have."""
        pieces: dict[SSAValue, list[SSAValue]] = {self.cat.result: list(self.cat.pieces)}
        for value in list(self.axes)[1:]:
            op = _maker(value)
            (source,), build = op.operands, Builder(op)
            pieces[value] = []
            for piece in pieces[source]:
                length = shape_of(piece)[self.axes[source]]
                shape = with_axis(shape_of(value), self.axes[value], length)
                pieces[value].append(build.like(op, [piece], shape))
        stored = []
        for value in dict.fromkeys([*(view_base(x) for x, _ in self.readers), *self.reductions]):
            build = Builder(_maker(value))
            joined = build.make(CatOp, pieces[value], shape_of(value), axis=self.axes[value])
            value.replace_all_uses_with(joined)
            stored += [_maker(joined)] * (value not in self.reductions)
        return stored


def _maker(value: SSAValue) -> Operation:
    assert isinstance(value.owner, Operation)
    return value.owner


class HeavyCats:
    def __init__(self, program: host.ProgramOp, sizes: Sizes) -> None:
        self._ops, self._sizes, self._target = list(program.block.ops), sizes, program.target.data
        self._has_products = any(isinstance(op, tensor.ContractOp) for op in self._ops)

    def take_apart(self) -> list[Operation]:
        """The cats whose pieces are then to be written one by one."""
        flows = (_Flow(op) for op in self._ops if isinstance(op, CatOp) and self._matters(op))
        heavy = [flow for flow in flows if self._is_heavy(flow)]
        for flow in heavy:
            remark(flow.cat, "its pieces are written one by one")
        return [cat for flow in heavy for cat in flow.distribute()]

    @cached_property
    def _layouts(self) -> Layouts:
        return Layouts(self._ops, self._sizes)

    @cached_property
    def _origins(self) -> Origins:
        origins = Origins({op: n for n, op in enumerate(self._ops)}, self._sizes, self._target)
        for op in self._ops:
            origins.note(op, in_memory=isinstance(op, _IN_MEMORY))
        return origins

    def _matters(self, cat: CatOp) -> bool:
        return self._has_products or self._sizes.peek(tensor_of(cat.result).numel) >= SMALL_BYTES

    def _is_heavy(self, flow: _Flow) -> bool:
        cat, origins = flow.cat, self._origins
        orders = {view_base(x): self._layouts.order(view_base(x)) for x, _ in flow.readers}
        for value, op in reversed(flow.readers):
            if isinstance(op, tensor.OutputOp) and op.order is not None and value in orders:
                orders[value] = list(op.order.data)
        wholes = ((view_base(value), value, op) for value, op in flow.readers)
        if not orders or not all(self._is_stored(x, orders[x], y, op) for x, y, op in wholes):
            return False
        # A product's kernel can write a piece of its own size. It moves smaller ones in its tile.
        fitting = [
            origins.count(piece) == origins.count(source.results[0])
            for piece in cat.pieces
            if isinstance(source := origins[piece].reduction, tensor.ContractOp)
        ]
        if fitting:
            return all(fitting)
        long = all(self._has_long_runs(flow, x, order) for x, order in orders.items())
        return long and origins.count(cat.result) >= SMALL_BYTES and self._pays(flow, orders)

    def _is_stored(self, whole: SSAValue, order: list[int], part: SSAValue, op: Operation) -> bool:
        """Whether `op` takes `part` from memory, as it lies if `whole` is stored in that order."""
        if isinstance(op, tensor.PermuteOp | tensor.ReshapeOp):
            users = (use.operation for use in op.result.uses)
            return all(self._is_stored(whole, order, op.result, user) for user in users)
        if not isinstance(op, tensor.OutputOp | tensor.LibraryOp | tensor.CutOp):
            return False
        view = as_view(part, whole, dense_strides(shape_of(whole), order), self._sizes)
        given = op.order if isinstance(op, tensor.OutputOp) else None
        wanted = given.data if given else self._layouts.order(part)
        return view is not None and is_dense(shape_of(part), view[1], wanted, self._sizes)

    def _has_long_runs(self, flow: _Flow, stored: SSAValue, order: list[int]) -> bool:
        inner = order[order.index(flow.axes[stored]) + 1 :]
        step = product(shape_of(stored)[axis] for axis in inner) * dtype_of(stored).itemsize
        runs = (shape_of(piece)[flow.cat.axis.data] * step for piece in flow.cat.pieces)
        return all(n >= LINE and not n % WIDEST_ACCESS for n in map(self._sizes.peek, runs))

    def _pays(self, flow: _Flow, orders: dict[SSAValue, list[int]]) -> bool:
        origins, target, pieces = self._origins, self._target, flow.cat.pieces
        reads = [
            (source, min(origins.count(source), origins.count(piece)) * dtype_of(source).itemsize)
            for piece in pieces
            for source in origins[piece].sources or ()
        ]
        moved = sum(map(origins.bytes_of, orders)) + sum(size for _, size in reads)
        again = sum(size for _, size in reads) - sum(dict(reads).values())
        stored, order = next(iter(orders.items()))
        outer = order[: order.index(flow.axes[stored])]
        rows = self._sizes.peek(product(shape_of(stored)[axis] for axis in outer))
        work = list(map(origins.instructions, pieces))
        whole = moved - again * (moved < _NEAR * target.l2 * rows)
        together = streamed(whole, origins.count(stored) * sum(work), target)
        own = sum(origins.count(piece) * each for piece, each in zip(pieces, work, strict=True))
        more_kernels = len(set(map(shape_of, pieces))) - 1
        apart = streamed(moved - again * (not more_kernels), own, target)
        return together > _NOTICEABLE * (apart + more_kernels * floor(0, target))
