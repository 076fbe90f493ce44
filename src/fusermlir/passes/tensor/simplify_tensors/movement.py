"""Rules for ops that move data. Chains of them shrink, and broadcasts move towards the end."""

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.index_values import index_value
from fusermlir.analysis.tensor.index_walk import Request, stretch
from fusermlir.analysis.tensor.matching import constant_of, is_unit_view
from fusermlir.dialects.tensor import (
    BroadcastOp,
    CatOp,
    GatherOp,
    PadOp,
    PermuteOp,
    RemapOp,
    ReshapeOp,
    SliceOp,
    SqueezeOp,
    ViewOp,
    coordinate,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of, tensor_of
from fusermlir.index import ONE, ZERO, Expr, Index, at_least, within
from fusermlir.passes.editing.rules import Replacement, Rule, RuleBuilder


def _view_of_constant(op: ViewOp, build: Builder) -> Replacement:
    element = constant_of(op.operands[0])
    return None if element is None else build.full(element, *tensor_of(op.results[0]))


def _same_shape(op: ViewOp, build: Builder) -> Replacement:
    source = op.operands[0]
    return source if shape_of(source) == shape_of(op.results[0]) else None


def _kept_axes(op: SqueezeOp) -> list[int]:
    return [axis for axis in range(len(shape_of(op.source))) if axis not in op.axes.data]


def _broadcast_of_broadcast(op: BroadcastOp, build: Builder) -> Replacement:
    inner = op.operands[0].owner
    if not isinstance(inner, BroadcastOp):
        return None
    axes = (op.axes.data[axis] for axis in inner.axes.data)
    return build.broadcast(inner.source, axes, shape_of(op.result))


def _broadcast_of_squeeze(op: BroadcastOp, build: Builder) -> Replacement:
    """A squeezed axis can stand in for a new one in the same gap between the others."""
    inner = op.operands[0].owner
    if not isinstance(inner, SqueezeOp):
        return None
    shape = shape_of(op.result)
    ahead = [*op.axes.data, len(shape)]
    places: list[int] = []
    dropped: list[int] = []
    for axis in range(len(shape_of(inner.source))):
        free = places[-1] + 1 if places else 0
        if axis not in inner.axes.data:
            places.append(ahead.pop(0))
        elif free < ahead[0]:
            places.append(free)
        else:
            dropped.append(axis)
    if len(dropped) == len(inner.axes.data):
        return None
    return build.broadcast(build.squeeze(inner.source, dropped), places, shape)


def _squeeze_of_view(op: SqueezeOp, build: Builder) -> Replacement:
    inner, shape = op.operands[0].owner, shape_of(op.result)
    if isinstance(inner, SqueezeOp):
        kept = _kept_axes(inner)
        axes = sorted([*inner.axes.data, *(kept[axis] for axis in op.axes.data)])
        return build.squeeze(inner.source, axes)
    if isinstance(inner, BroadcastOp):
        kept, placed = _kept_axes(op), inner.axes.data
        source = build.squeeze(inner.source, [i for i, a in enumerate(placed) if a not in kept])
        return build.broadcast(source, (kept.index(a) for a in placed if a in kept), shape)
    if isinstance(inner, ReshapeOp) and inner.result.has_one_use():
        return build.make(ReshapeOp, [inner.source], shape)
    return None


def _reshape_of_reshape(op: ReshapeOp, build: Builder) -> Replacement:
    inner = op.operands[0].owner
    if isinstance(inner, ReshapeOp) or is_unit_view(inner):
        return build.make(ReshapeOp, [inner.source], shape_of(op.result))
    return None


def _reshape_of_unit_axes(op: ReshapeOp, build: Builder) -> Replacement:
    old, new = shape_of(op.source), shape_of(op.result)
    if [n for n in old if n is not ONE] != [n for n in new if n is not ONE]:
        return None
    core = build.squeeze(op.source, [axis for axis, n in enumerate(old) if n is ONE])
    return build.broadcast(core, (axis for axis, n in enumerate(new) if n is not ONE), new)


def _simplify_permute(op: PermuteOp, build: Builder) -> Replacement:
    axes, inner, shape = op.axes.data, op.source.owner, shape_of(op.result)
    moved = [axis for axis, n in zip(axes, shape, strict=True) if n is not ONE]
    if moved == sorted(moved):
        return build.make(ReshapeOp, [op.source], shape)
    if isinstance(inner, PermuteOp):
        composed = tuple(inner.axes.data[axis] for axis in axes)
        return build.make(PermuteOp, [inner.source], shape, axes=composed)
    if isinstance(inner, BroadcastOp):
        placed = inner.axes.data
        source = build.permute(inner.source, [placed.index(a) for a in axes if a in placed])
        return build.broadcast(source, (i for i, a in enumerate(axes) if a in placed), shape)
    return None


def _whole_slice(op: SliceOp, build: Builder) -> Replacement:
    shape = shape_of(op.result)
    axes = zip(op.start.data, op.step.data, shape, strict=True)
    in_place = all(start is ZERO and ONE in (step, n) for start, step, n in axes)
    return op.source if in_place and shape == shape_of(op.source) else None


def _slice_of_view(op: SliceOp, build: Builder) -> Replacement:
    inner, shape = op.source.owner, shape_of(op.result)
    start, step = op.start.data, op.step.data
    if isinstance(inner, SliceOp):
        steps = tuple(a * b for a, b in zip(step, inner.step.data, strict=True))
        return build.slice(inner.source, inner.source_index(start), shape, steps)
    if isinstance(inner, BroadcastOp):
        placed = list(zip(inner.axes.data, shape_of(inner.source), strict=True))
        extents = tuple(ONE if n is ONE else shape[axis] for axis, n in placed)
        steps = tuple(ONE if n is ONE else step[axis] for axis, n in placed)
        part = build.slice(inner.source, inner.source_index(start), extents, steps)
        return build.broadcast(part, inner.axes.data, shape)
    return None


def _lies_within(first: Expr, span: Expr, extent: Expr, build: RuleBuilder) -> bool:
    """Both ends are tested, since a negative step makes `span` negative."""
    ends = (first, first + span)
    return all(build.proves(at_least(end, 0), at_least(extent - 1, end)) for end in ends)


def _slice_of_one_piece(op: SliceOp, build: RuleBuilder) -> Replacement:
    inner, shape = op.source.owner, shape_of(op.result)
    if not isinstance(inner, CatOp):
        return None
    axis, start = inner.axis.data, list(op.start.data)
    span = (shape[axis] - 1) * op.step.data[axis]
    for piece in inner.operands:
        if _lies_within(start[axis], span, shape_of(piece)[axis], build):
            return build.slice(piece, start, shape, op.step.data)
        start[axis] -= shape_of(piece)[axis]
    return None


def _slice_within_a_pad(op: SliceOp, build: RuleBuilder) -> Replacement:
    inner, shape = op.source.owner, shape_of(op.result)
    if not isinstance(inner, PadOp):
        return None
    start = [a - b for a, b in zip(op.start.data, inner.before.data, strict=True)]
    for first, step, n, old in zip(start, op.step.data, shape, shape_of(inner.source), strict=True):
        if not _lies_within(first, (n - 1) * step, old, build):
            return None
    return build.slice(inner.source, start, shape, op.step.data)


def _pad_that_only_crops(op: PadOp, build: RuleBuilder) -> Replacement:
    shape = shape_of(op.result)
    for before, old, new in zip(op.before.data, shape_of(op.source), shape, strict=True):
        if not build.proves(at_least(0, before), at_least(old + before, new)):
            return None
    return build.slice(op.source, (-before for before in op.before.data), shape)


def _continues(first: SSAValue, second: SSAValue, axis: int) -> bool:
    """Whether two pieces are slices of one tensor, and the second starts where the first ends."""
    a, b = first.owner, second.owner
    if not isinstance(a, SliceOp) or not isinstance(b, SliceOp):
        return False
    end = tuple(n if i == axis else ZERO for i, n in enumerate(shape_of(first)))
    return a.source is b.source and a.step == b.step and a.source_index(end) == b.start.data


def _join_slices(op: CatOp, build: Builder) -> Replacement:
    axis, whole = op.axis.data, shape_of(op.result)
    runs: list[list[SSAValue]] = []
    for piece in op.operands:
        if runs and _continues(runs[-1][-1], piece, axis):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    if len(runs) == len(op.operands):
        return op.operands[0] if len(runs) == 1 and shape_of(runs[0][0]) == whole else None

    def joined(run: list[SSAValue], shape: Index) -> SSAValue:
        first = run[0].owner
        assert isinstance(first, SliceOp)
        return build.slice(first.source, first.start.data, shape, first.step.data)

    if len(runs) == 1:
        return joined(runs[0], whole)
    pieces = []
    for run in runs:
        length = sum((shape_of(piece)[axis] for piece in run), ZERO)
        shape = (*whole[:axis], length, *whole[axis + 1 :])
        pieces.append(run[0] if len(run) == 1 else joined(run, shape))
    return build.make(CatOp, pieces, whole, axis=axis)


def _is_inner_cat(value: SSAValue) -> bool:
    """Whether it is a cat that only another cat along the same axis uses."""
    op, user = value.owner, value.get_user_of_unique_use()
    return isinstance(op, CatOp) and isinstance(user, CatOp) and op.axis == user.axis


def _cat_of_cats(op: CatOp, build: Builder) -> Replacement:
    """Nested, each piece would carry the guards of all levels. The outermost takes all at once."""
    if _is_inner_cat(op.result) or not any(map(_is_inner_cat, op.pieces)):
        return None
    pieces, waiting = [], list(reversed(op.pieces))
    while waiting:
        piece = waiting.pop()
        if _is_inner_cat(piece) and isinstance(piece.owner, CatOp):
            waiting += reversed(piece.owner.pieces)
        else:
            pieces.append(piece)
    return build.make(CatOp, pieces, shape_of(op.result), axis=op.axis.data)


def _gather_by_position(op: GatherOp, build: RuleBuilder) -> Replacement:
    """With indices that depend on no data, it is a view, and cannot fault."""
    shape = shape_of(op.result)
    at = tuple(ZERO if n is ONE else coordinate(axis) for axis, n in enumerate(shape))
    facts = build.facts.with_ranges((str(i), n) for i, n in zip(at, shape, strict=True) if i.name)
    given = (stretch(Request(op.result, at), index) for index in op.indices)
    index = []
    for axis, extent in zip(op.axes.data, shape_of(op.source), strict=True):
        i = at[axis] if axis >= 0 else index_value(*next(given)[:2], facts)
        if i is None or (axis < 0 and not facts.prove(*within(i, extent))):
            return None
        index.append(i)
    return build.make(RemapOp, [op.source], shape, index=tuple(index))


RULES: dict[type[Operation], tuple[Rule, ...]] = {
    BroadcastOp: (_same_shape, _view_of_constant, _broadcast_of_broadcast, _broadcast_of_squeeze),
    SqueezeOp: (_same_shape, _view_of_constant, _squeeze_of_view),
    ReshapeOp: (_same_shape, _view_of_constant, _reshape_of_reshape, _reshape_of_unit_axes),
    PermuteOp: (_view_of_constant, _simplify_permute),
    SliceOp: (
        _whole_slice,
        _view_of_constant,
        _slice_of_view,
        _slice_of_one_piece,
        _slice_within_a_pad,
    ),
    RemapOp: (_view_of_constant,),
    GatherOp: (_gather_by_position,),
    PadOp: (_pad_that_only_crops,),
    CatOp: (_join_slices, _cat_of_cats),
}
