"""Moves that make products of 16-bit matrices, in the shapes that tensor cores take."""

from fusermlir.fuzz.case import Extent, Shape, Value
from fusermlir.fuzz.draft import Draft, elements
from fusermlir.scalars.dtypes import DType

# Few rows, ragged and whole tiles, and rows that a warp holds whole.
_EXTENTS = (1, 3, 8, 16, 24, 32, 33, 40, 48, 64, 64, 67, 72, 128, 128, 136, 192, 200, 256)


def _extent(draft: Draft) -> Extent:
    return draft.varying(draft.pick(*_EXTENTS))


def _any_narrow(draft: Draft) -> DType:
    return draft.passable(draft.pick(DType.BF16, DType.F16))


def _weights(draft: Draft, shape: Shape, dtype: DType) -> Value:
    if draft.chance(0.8):
        return draft.input(shape, dtype)
    scales = draft.input((*shape[:-1], draft.fixed(1)), dtype)
    return draft.cast(draft.emit(f"{draft.input(shape, DType.I8)} * {scales} / 64", shape), dtype)


def multiply(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    x = x if x.dtype in (DType.BF16, DType.F16) else draft.cast(x, _any_narrow(draft))
    columns, inner, is_linear = _extent(draft), x.shape[-1], draft.chance(0.6)
    batch = x.shape[:-2] if not is_linear and draft.chance(0.5) else ()
    shape = (*x.shape[:-1], columns)
    if max(elements(shape), elements((*batch, inner, columns))) > 2 * draft.budget:
        return

    def product() -> Value:
        if not is_linear:
            right = _weights(draft, (*batch, inner, columns), x.dtype)
            return draft.emit(f"ops.matmul({x}, {right})", shape)
        bias = draft.input((columns,), x.dtype) if draft.chance(0.3) else None
        weights = _weights(draft, (columns, inner), x.dtype)
        return draft.emit(f"ops.linear({x}, {weights}, {bias})", shape)

    first = product()
    if draft.chance(0.2):
        draft.emit(f"{first} * {product()}", shape)


def begin(draft: Draft) -> None:
    batch = [draft.varying(draft.pick(1, 2, 3)) for _ in range(draft.pick(0, 0, 0, 1, 1, 2))]
    multiply(draft, draft.input((*batch, _extent(draft), _extent(draft)), _any_narrow(draft)))


MOVES = {multiply: 3}
