"""Moves that make products of 16-bit matrices, in the shapes that tensor cores take."""

from fusermlir.fuzz.case import Extent, Shape, Value
from fusermlir.fuzz.draft import Draft, elements
from fusermlir.scalars.dtypes import DType

# Few rows, ragged and whole tiles, and rows that a warp holds whole.
_EXTENTS = (1, 3, 8, 16, 24, 32, 33, 40, 48, 64, 64, 67, 72, 128, 128, 136, 192, 200, 256)
_HEADS = (8, 16, 16, 20, 32, 64, 64, 80, 128, 256)
_QUERIES, _KEYS = (1, 1, 4, 17, 64, 70, 136), (16, 40, 64, 130, 256, 300, 512, 600)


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


def _positions(draft: Draft, scores: Value) -> tuple[Value, Value]:
    *_, queries, keys = scores.shape
    rows = f"ops.broadcast(ops.iota({scores}.size(-2)), [False, True])"
    down = draft.emit(rows, (queries, draft.fixed(1)))
    return down, draft.emit(f"ops.iota({scores}.size(-1))", (keys,))


def _changed(draft: Draft, scores: Value) -> Value:
    """By a cap, a slope, or a bias of any shape."""
    choice = draft.pick(0, 1, 2, 2)
    if choice == 0:
        return draft.emit(f"ops.tanh({scores} * 0.25) * 4", scores.shape)
    if choice == 1:
        down, along = _positions(draft, scores)
        return draft.emit(f"{scores} + ({along} - {down}) * 0.03125", scores.shape)
    shape = tuple(n if draft.chance(0.7) else draft.fixed(1) for n in scores.shape)
    return draft.emit(f"{scores} + {draft.floating(draft.input(shape, DType.F16))}", scores.shape)


def _masked(draft: Draft, scores: Value) -> Value:
    (down, along), reach = _positions(draft, scores), draft.pick(0, 7, 64, 150)
    forms = f"{along} <= {down} + {reach}", f"ops.abs({along} - {down}) <= {reach}"
    seen = draft.pick(*forms, f"{along} >= {down} - {reach}", None)
    if seen is None:
        lengths = draft.input((draft.fixed(1),), DType.I32, below=draft.fixed(600))
        seen = f"{along} <= {lengths}"
    return draft.emit(f"ops.where({seen}, {scores}, float('-inf'))", scores.shape)


def attend(draft: Draft) -> None:
    """Keys are shared along some of the batch, and may be enough to be cut in parts."""
    dtype, ranks = _any_narrow(draft), range(draft.pick(0, 1, 1, 2))
    batch = [draft.varying(draft.pick(1, 2, 3)) for _ in ranks]
    shared = [n if draft.chance(0.7) else draft.fixed(1) for n in batch]
    depth, width = (draft.varying(draft.pick(*_HEADS)) for _ in range(2))
    queries, keys = draft.varying(draft.pick(*_QUERIES)), draft.varying(draft.pick(*_KEYS))
    if elements((*batch, queries, keys)) > 2 * draft.budget:
        queries = draft.varying(draft.pick(1, 4))
    q, k = draft.input((*batch, queries, depth), dtype), draft.input((*shared, depth, keys), dtype)
    scores = draft.floating(draft.emit(f"ops.matmul({q}, {k})", (*batch, queries, keys)))
    scores = draft.emit(f"{scores} * {draft.pick(0.03125, 0.01)}", scores.shape)
    while draft.chance(0.4):
        scores = _changed(draft, scores)
    while draft.chance(0.45):
        scores = _masked(draft, scores)
    weigh = draft.pick("softmax", "softmax", "softmax", "sigmoid")
    weights = draft.emit(f"ops.{weigh}({scores})", scores.shape)
    if draft.chance(0.15):
        stream = f"rng_seed=3, rng_offset={len(draft.values)}"
        weights = draft.emit(f"ops.dropout({weights}, 0.25, {stream})", scores.shape)
    v = draft.input((*shared, keys, width), dtype)
    draft.emit(f"ops.matmul({draft.cast(weights, dtype)}, {v})", (*batch, queries, width))


MOVES = {multiply: 3}
