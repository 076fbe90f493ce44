"""Makes several products of one that is read in chunks of its columns, where those fuse better.

No tile holds both halves of a gated MLP's one product, but two products that share an operand do
share their tiles. And a kernel rotates or normalises all of its product or none, so packed queries,
keys and values each get their own.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.cost import floor
from fusermlir.analysis.products.tilings import LOCAL_EXTENTS, Extents, least_price
from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts, as_view
from fusermlir.analysis.tensor.matching import soon_after, soon_meet
from fusermlir.dialects import tensor
from fusermlir.dialects.atoms import ATOMS
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import ContractOp, MapOp, ReshapeOp, SliceOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of, with_axis
from fusermlir.index import ONE, ZERO, Expr, below, const, dense_strides, product
from fusermlir.passes.editing.rules import view_base
from fusermlir.passes.remarks import remark

_DEEPEST = 8  # ops between the product and its chunks
_MOST_CHUNKS = 4
_PASSED_ON = 4  # bytes that an element takes to be stored and read again


class _Columns(NamedTuple):
    start: Expr
    extent: Expr
    step: Expr = ONE


class _Chunk(NamedTuple):
    """All rows of some columns, whose axes `view` has in this `order`."""

    view: SliceOp
    columns: _Columns
    order: list[int]


def _chunk_of(view: SliceOp, whole: SSAValue, sizes: Sizes) -> _Chunk | None:
    (*rows, width), shape = shape_of(whole), shape_of(view.result)
    if not (found := as_view(view.result, whole, dense_strides(shape_of(whole)), sizes)):
        return None
    start, strides = found
    order = sorted(range(len(shape)), key=lambda axis: -sizes.peek(strides[axis]))
    long = [axis for axis in order if shape[axis] is not ONE]
    inner = [axis for axis in long if sizes.peek(strides[axis]) < sizes.peek(width)]
    outer = long[: len(long) - len(inner)]
    if not inner or not sizes.same(product(shape[a] for a in outer), product(rows)):
        return None
    count, step = product(shape[axis] for axis in inner), strides[inner[-1]]
    for axes, unit in ((outer, width), (inner, step)):
        dense = dense_strides([shape[axis] for axis in axes])
        if not all(sizes.same(strides[a], n * unit) for a, n in zip(axes, dense, strict=True)):
            return None
    within = sizes.holds(below(start + (count - 1) * step, width))
    return _Chunk(view, _Columns(start, count, step), order) if within else None


def _column_axis(op: ContractOp) -> int:
    return max(axis for axis in range(len(op.domain)) if axis not in op.axes.data)


def _from_a_product(value: SSAValue, depth: int = _DEEPEST) -> list[SSAValue]:
    """A product's result, and the values that lead from it to this one and keep its columns."""
    op = value.owner
    if isinstance(op, ContractOp):
        return [value] * (shape_of(op.operands[0])[_column_axis(op)] is ONE)
    for operand in op.operands if depth and isinstance(op, MapOp | ReshapeOp) else ():
        keeps = shape_of(operand)[-1:] == shape_of(value)[-1:]
        if keeps and (path := _from_a_product(operand, depth - 1)):
            return [*path, value]
    return []


def _is_sliced(value: SSAValue) -> bool:
    op = value.owner
    return isinstance(op, tensor.ViewOp) and (isinstance(op, SliceOp) or _is_sliced(op.source))


def _needs_whole_tiles(view: SliceOp) -> bool:
    """Whether it is soon reduced, rotated or transposed."""
    users = (use.operation for op in soon_after(view) for use in op.results[0].uses)
    return any(isinstance(op, tensor.ReduceOp | tensor.CatOp) or _transposes(op) for op in users)


def _transposes(op: Operation) -> bool:
    return isinstance(op, tensor.PermuteOp) and op.axes.data[-1] != len(op.axes.data) - 1


def _part(value: SSAValue, axis: int, columns: _Columns, build: Builder) -> SSAValue:
    shape, op = shape_of(value), value.owner
    if not shape or shape[axis] is ONE:
        return value
    narrow = with_axis(shape, axis, columns.extent)
    if isinstance(op, tensor.BroadcastOp):
        source, axes = op.source, op.axes.data
        source = _part(source, axes.index(axis), columns, build) if axis in axes else source
        return build.broadcast(source, axes, narrow)
    start = with_axis((ZERO,) * len(shape), axis, columns.start)
    return build.slice(value, start, narrow, with_axis((ONE,) * len(shape), axis, columns.step))


def _is_needed_whole(value: SSAValue, path: list[SSAValue], chunks: list[_Chunk]) -> bool:
    others = {use.operation for use in value.uses}.difference(chunk.view for chunk in chunks)
    return any(
        _is_needed_whole(op.results[0], path, chunks)
        if isinstance(op, tensor.ViewOp) or (op.results and op.results[0] in path)
        else True
        for op in others
    )


def _split(path: list[SSAValue], cuts: list[_Columns], chunks: list[_Chunk]) -> None:
    """Each value becomes a cat of its parts, for those who need all of it."""
    made: dict[SSAValue, list[SSAValue]] = {}
    parts: list[SSAValue] = []
    for value in path:
        op, last, parts = value.owner, len(shape_of(value)) - 1, []
        assert isinstance(op, Operation)
        build, axis = Builder(op), _column_axis(op) if isinstance(op, ContractOp) else last
        for at, cut in enumerate(cuts):
            own = [made[x][at] if x in made else _part(x, axis, cut, build) for x in op.operands]
            parts.append(build.like(op, own, with_axis(shape_of(value), last, cut.extent)))
        if cuts[0].step is ONE:
            value = build.make(tensor.CatOp, parts, shape_of(value), axis=last)
            Rewriter.replace_op(op, (), [value])
        made[value] = parts
    for view, columns, order in chunks:
        build, shape = Builder(view), shape_of(view.result)
        laid_out = build.make(ReshapeOp, [parts[cuts.index(columns)]], (shape[a] for a in order))
        turned = build.permute(laid_out, [order.index(axis) for axis in range(len(order))])
        Rewriter.replace_op(view, (), [turned])


class _Splitter:
    def __init__(self, program: ProgramOp, path: list[SSAValue], chunks: list[_Chunk]) -> None:
        op = path[0].owner
        assert isinstance(op, ContractOp)
        self._program, self._sizes, self._op = program, Sizes(program), op
        self._path, self._chunks, self._width = path, chunks, shape_of(path[0])[-1]
        found = dict.fromkeys(chunk.columns for chunk in chunks)
        self._given = sorted(found, key=lambda columns: self._sizes.peek(columns.start))

    def cuts(self) -> list[_Columns]:
        """None if the product is best left whole."""
        if len(self._given) > _MOST_CHUNKS:
            return []
        pairs = (
            pair for pair in combinations(self._chunks, 2) if pair[0].columns != pair[1].columns
        )
        return self._halves() if any(soon_meet(a.view, b.view) for a, b in pairs) else self._apart()

    def _halves(self) -> list[_Columns]:
        (left, right, *others), same = self._given, self._sizes.same
        alike = all(same(each.extent * 2, self._width) for each in (left, right))
        if others or not alike or left.start is not ZERO or left.step is not right.step:
            return []
        if left.step is ONE:
            far = self._sizes.at_least(self._width, LOCAL_EXTENTS[-1] + 1)
            return self._given * (far and same(right.start, left.extent))
        # Every other column of the weights is as good as any, unless their memory runs along those.
        weights = self._op.operands[1]
        layouts = Layouts(self._program.block.ops, self._sizes)
        along = layouts.innermost(weights) in self._op.axes.data
        alone = not _is_needed_whole(self._path[0], self._path, self._chunks)
        return self._given * (along and alone and (right.start, right.step) == (ONE, const(2)))

    def _apart(self) -> list[_Columns]:
        op, sizes, cuts, end = self._op, self._sizes, list[_Columns](), ZERO
        hindered = {chunk.columns for chunk in self._chunks if _needs_whole_tiles(chunk.view)}
        if not hindered or op.streamed.data or op.atom is None:
            return []
        for each in (*self._given, _Columns(self._width, ZERO)):
            if each.step is not ONE or not sizes.at_least(each.start - end, 0):
                return []
            cuts += [_Columns(end, each.start - end), each]
            end = each.start + each.extent
        cuts = [cut for cut in cuts if sizes.at_least(cut.extent, 1)]
        atom, target = ATOMS[op.atom.data], self._program.target.data
        rows, depth = (
            product(shape_of(op.results[0])[:-1]),
            product(op.domain[a] for a in op.axes.data),
        )

        def price(columns: Expr) -> float:
            return least_price(Extents.of(sizes, ONE, rows, columns, depth), atom, target)

        saved = floor(sum(sizes.peek(rows * cut.extent) for cut in hindered) * _PASSED_ON, target)
        wide = all(sizes.at_least(cut.extent, LOCAL_EXTENTS[0]) for cut in cuts)
        return cuts * (wide and sum(price(cut.extent) for cut in cuts) < price(self._width) + saved)


def split_chunked_products(program: ProgramOp) -> None:
    views: defaultdict[SSAValue, list[SliceOp]] = defaultdict(list)
    for op in program.block.ops:
        if isinstance(op, SliceOp) and not _is_sliced(op.source):
            views[view_base(op.result)].append(op)
    for slices in views.values():
        whole = view_base(slices[0].result)  # an earlier split may have replaced it
        if not (path := _from_a_product(whole)):
            continue
        sizes = Sizes(program)
        chunks = [chunk for view in slices if (chunk := _chunk_of(view, whole, sizes))]
        if len(cuts := _Splitter(program, path, chunks).cuts()) > 1:
            remark(slices[0], f"its product becomes {len(cuts)}, one for each chunk of columns")
            _split(path, cuts, chunks)
