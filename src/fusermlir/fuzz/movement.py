"""Moves that rearrange or index. Sizes are spelled `t.size(axis)`, so that a case can shrink."""

from collections.abc import Iterable

from fusermlir.fuzz.case import Extent, Shape, Value
from fusermlir.fuzz.draft import Draft, elements
from fusermlir.scalars.dtypes import DType


def _listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _sizes(x: Value) -> list[str]:
    return [f"{x}.size({axis})" for axis in range(x.rank)]


def _with(shape: Shape, axis: int, *extents: Extent) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _axis(draft: Draft, x: Value) -> int:
    return draft.pick(x.rank - 1, draft.random.randrange(x.rank))


def _fits(draft: Draft, shape: Shape) -> bool:
    return elements(shape) <= 2 * draft.budget and len(shape) <= 6


def broadcast(draft: Draft, x: Value) -> None:
    axis, n = draft.random.randint(0, x.rank), draft.pick(1, 1, 2, 3, 8, 33)
    extent, size = draft.fixed(n), str(n)
    other = draft.pick(*draft.tensors())
    if other.rank and draft.chance(0.5):
        extent, size = draft.pick(*zip(other.shape, _sizes(other), strict=True))
    shape, sizes = (*x.shape[:axis], extent, *x.shape[axis:]), _sizes(x)
    sizes.insert(axis, size)
    if _fits(draft, shape):
        kept = [own for own in range(len(shape)) if own != axis]
        draft.emit(f"ops.broadcast_in_dim({x}, {_listed(sizes)}, {kept})", shape)


def squeeze(draft: Draft, x: Value) -> None:
    if ones := [axis for axis, n in enumerate(x.shape) if n == draft.fixed(1)]:
        axis = draft.pick(*ones)
        draft.emit(f"ops.squeeze({x}, [{axis}])", _with(x.shape, axis))


def select(draft: Draft, x: Value) -> None:
    if x.rank and (least := min(x.shape[axis := _axis(draft, x)])):
        position, _ = draft.scalar(0, -1, least // 2)
        draft.emit(f"ops.select({x}, {position}, {axis})", _with(x.shape, axis))


def expand(draft: Draft, x: Value) -> None:
    count = draft.pick(2, 3, 8)
    shape = tuple(draft.fixed(count) if n == draft.fixed(1) else n for n in x.shape)
    if shape != x.shape and _fits(draft, shape):
        sizes = (count if n == draft.fixed(1) else -1 for n in x.shape)
        draft.emit(f"ops.expand({x}, {_listed(sizes)})", shape)


def permute(draft: Draft, x: Value) -> None:
    if x.rank > 1:
        order = draft.shuffled(x.rank)
        order = order[::-1] if order == sorted(order) else order
        draft.emit(f"ops.permute({x}, {order})", tuple(x.shape[axis] for axis in order))


def reshape(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    axis, sizes, shape = draft.random.randrange(x.rank), _sizes(x), list(x.shape)
    factors = [f for f in (2, 3, 4, 8, 32) if not any(n % f for n in shape[axis])]
    pair = slice(axis, axis + 2)
    if axis + 1 < x.rank and draft.chance(0.25):
        sizes[pair], shape[pair] = sizes[pair][::-1], shape[pair][::-1]
    elif axis + 1 < x.rank and draft.chance(0.6):
        sizes[pair] = [" * ".join(sizes[pair])]
        shape[pair] = [tuple(m * n for m, n in zip(*shape[pair], strict=True))]
    else:
        factor, way = draft.pick(1, *factors, *factors), draft.pick(1, -1)
        rest = tuple(n // factor for n in shape[axis])
        inferred = draft.chance(0.5) and all(min(n) for n in shape)
        spelled = "-1" if inferred else f"{sizes[axis]} / {factor}"
        sizes[axis : axis + 1] = [spelled, str(factor)][::way]
        shape[axis : axis + 1] = [rest, draft.fixed(factor)][::way]
    if _fits(draft, tuple(shape)):
        draft.emit(f"ops.reshape({x}, {_listed(sizes)})", tuple(shape))


def sliced(x: Value, axis: int, start: object, end: object, step: int = 1) -> str:
    starts, ends, steps = ["0"] * x.rank, _sizes(x), [1] * x.rank
    starts[axis], ends[axis], steps[axis] = str(start), str(end), step
    return f"ops.slice({x}, {_listed(starts)}, {_listed(ends)}{f', {steps}' * (step > 1)})"


def cut_out(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    axis, step = _axis(draft, x), draft.pick(1, 1, 1, 1, 2, 3)
    extent = x.shape[axis]
    start, starts = draft.scalar(*(n for n in (0, 1, 2, 3, 4, 8) if n <= min(extent)))
    if draft.chance(0.5):
        last = max(starts) + draft.pick(0, 1, 2, 4, 5, 8, 16, max(extent) // 2, max(extent))
        end, ends = str(last), draft.fixed(last)
    else:
        drop = min(draft.pick(0, 0, 1, 4), min(extent) - max(starts))
        end, ends = f"{x}.size({axis}) - {drop}", tuple(n - drop for n in extent)
    kept = tuple(len(range(n)[a:b:step]) for n, a, b in zip(extent, starts, ends, strict=True))
    draft.emit(sliced(x, axis, start, end, step), _with(x.shape, axis, kept))


def pad(draft: Draft, x: Value) -> None:
    shape, widths = list(x.shape), []
    for axis in reversed(range(max(x.rank - draft.pick(1, 1, 2, 3), 0), x.rank)):
        choices = [n for n in (0, 0, 1, 1, 2, 3, 4, 8, -1, -2) if -2 * n <= min(shape[axis])]
        (before, befores), (after, afters) = draft.scalar(*choices), draft.scalar(*choices)
        shape[axis] = tuple(map(sum, zip(befores, shape[axis], afters, strict=True)))
        widths += [before, after]
    if widths and _fits(draft, tuple(shape)):
        fill = "" if x.dtype is DType.BOOL else draft.pick("", ", 2")
        draft.emit(f"ops.pad({x}, {_listed(widths)}{fill})", tuple(shape))


def cat(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    axis, pieces = _axis(draft, x), [x]
    for _ in range(draft.pick(10, 34) if draft.chance(0.05) else draft.pick(1, 1, 2, 3)):
        rest = _with(x.shape, axis)
        alike = [
            y for y in draft.real_tensors() if (y.rank, _with(y.shape, axis)) == (x.rank, rest)
        ]
        shape = _with(x.shape, axis, draft.small_extent())
        fresh = draft.chance(0.4) and _fits(draft, shape)
        pieces.append(draft.input(shape, x.dtype) if fresh else draft.pick(*alike))
    draft.random.shuffle(pieces)
    length = tuple(map(sum, zip(*(piece.shape[axis] for piece in pieces), strict=True)))
    if _fits(draft, shape := _with(x.shape, axis, length)):
        pieces = [draft.cast(piece, x.dtype) for piece in pieces]
        draft.emit(f"ops.cat({_listed(pieces)}, {axis})", shape)


def rejoin(draft: Draft, x: Value) -> None:
    """Paths from one tensor that meet again: a stencil, a rotation, or halves put back."""
    if not x.rank or x.dtype is DType.BOOL:
        return
    axis = _axis(draft, x)
    size = f"{x}.size({axis})"
    if draft.chance(0.4) and min(x.shape[axis]) >= (shift := draft.pick(1, 1, 4)):
        widths = [0, 0] * (x.rank - 1 - axis) + draft.pick([shift, -shift], [-shift, shift])
        moved = draft.emit(f"ops.pad({x}, {widths})", x.shape)
    else:
        low = tuple(n // 2 for n in x.shape[axis])
        high = tuple(n - n // 2 for n in x.shape[axis])
        halves = [
            draft.emit(sliced(x, axis, 0, f"{size} / 2"), _with(x.shape, axis, low)),
            draft.emit(sliced(x, axis, f"{size} / 2", size), _with(x.shape, axis, high)),
        ]
        moved = draft.emit(f"ops.cat({_listed(halves[:: draft.pick(1, -1, -1)])}, {axis})", x.shape)
    draft.emit(f"{x} {draft.pick('+', '*')} {moved}", x.shape)


def indices(draft: Draft, shape: Shape, extent: Extent, distinct: bool = False) -> Value:
    dtype = draft.pick(DType.I64, DType.I64, DType.I32)
    return draft.input(shape, dtype, below=extent, distinct=distinct)


def _count(draft: Draft, extent: Extent) -> Extent:
    """How many indices to take into an axis. An empty one allows none."""
    wanted = draft.pick(draft.small_extent(), draft.fixed(1), extent)
    return tuple(count if n else 0 for count, n in zip(wanted, extent, strict=True))


def gather(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    axis = draft.random.randrange(x.rank)
    count = _count(draft, x.shape[axis])
    if _fits(draft, shape := _with(x.shape, axis, count)):
        name = draft.pick("gather", "take_along_axis", "index_select", "index_select")
        index = indices(draft, (count,) if name == "index_select" else shape, x.shape[axis])
        draft.emit(f"ops.{name}({x}, {index}, {axis})", shape)


def scatter(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    axis = draft.random.randrange(x.rank)
    count = tuple(map(min, _count(draft, x.shape[axis]), x.shape[axis]))
    # Of repeated indices any one may win, so there would be no one right answer.
    index = indices(draft, (count,), x.shape[axis], distinct=True)
    source = draft.cast(draft.input(_with(x.shape, axis, count)), x.dtype)
    spread = f"ops.broadcast_in_dim({index}, {source}.shape(), [{axis}])"
    draft.emit(f"ops.scatter({x}, {spread}, {source}, {axis})", x.shape)


def scatter_add(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    rows = tuple(max(n, 1) for n in draft.small_extent())
    if _fits(draft, shape := _with(x.shape, 0, rows)):
        base, index = draft.cast(draft.input(shape), x.dtype), indices(draft, x.shape[:1], rows)
        draft.emit(f"ops.index_put_accumulate({base}, {index}, {x})", shape)


def boundary(draft: Draft, x: Value) -> None:
    draft.emit(f"ops.segment_set({x})", x.shape)


MOVES = {
    **{broadcast: 4, squeeze: 3, permute: 6, reshape: 6, cut_out: 5, pad: 4, cat: 4, rejoin: 3},
    **{select: 1, expand: 1, gather: 3, scatter: 1, scatter_add: 1, boundary: 1},
}
