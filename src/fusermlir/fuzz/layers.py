"""Moves in the likeness of a model's layers, whose ops would rarely meet like this by chance."""

from fusermlir.fuzz.case import Value
from fusermlir.fuzz.draft import Draft, elements
from fusermlir.fuzz.movement import indices, sliced
from fusermlir.scalars.dtypes import DType, Kind


def _floats(draft: Draft, x: Value) -> Value:
    return x if x.dtype.kind is Kind.FLOAT else draft.floating(x)


def norm(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    x = _floats(draft, x)
    weight = draft.input(x.shape[-1:], x.dtype) if draft.chance(0.7) else None
    name = draft.pick("layer_norm", "rms_norm")
    y = draft.emit(f"ops.{name}({x}, weight={weight}, eps=0.125)", x.shape)
    if draft.chance(0.2):
        draft.emit(f"ops.max(ops.abs({y}))", ())
        draft.emit(f"ops.neg({y})", x.shape)


def norm_gradient(draft: Draft, x: Value) -> None:
    """Reductions in both directions over one tensor."""
    if x.rank < 2:
        return
    x, outer = draft.floating(x), list(range(x.rank - 1))
    gradient = draft.floating(draft.input(x.shape))
    both = draft.emit(f"{x} * {gradient}", x.shape)
    draft.emit(f"ops.sum({both}, {outer})", x.shape[-1:])
    y = draft.emit(f"{gradient} - {x} * ops.sum({both}, [-1], keepdim=True) * 0.125", x.shape)
    if draft.chance(0.3):
        draft.emit(f"ops.sum({y}, {outer})", x.shape[-1:])
        draft.emit(f"ops.neg({y})", x.shape)


def group_norm(draft: Draft, x: Value) -> None:
    if x.rank < 2 or not all(min(n) for n in x.shape):
        return
    x = draft.floating(x)
    groups = draft.pick(*(g for g in (1, 2, 3, 4, 8, 32) if not any(n % g for n in x.shape[1])))
    normed = f"ops.rms_norm(ops.reshape({x}, [{x}.size(0), {groups}, -1]), eps=0.125)"
    scale = draft.input((x.shape[1], *[draft.fixed(1)] * (x.rank - 2)))
    draft.emit(f"ops.reshape({normed}, {x}.shape()) * {scale}", x.shape)


def batch_norm(draft: Draft, x: Value) -> None:
    """It updates its running statistics in place."""
    if x.rank < 2 or min(x.shape[0]) < 2 or not all(min(n) for n in x.shape):
        return
    x, last = _floats(draft, x), draft.chance(0.5)
    mean, variance = (draft.input((x.shape[-1 if last else 1],), DType.F32) for _ in range(2))
    for statistic in (mean, variance):
        draft.update(statistic)
    call = f"ops.batch_norm({x}, None, None, {mean}, {variance}, 0.25, 0.125, True, {last})"
    draft.emit(f"{call}[0]", x.shape)


def rotary(draft: Draft, x: Value) -> None:
    if not x.rank or any(n % 2 or not n for n in x.shape[-1]):
        return
    x, axis, size = draft.floating(x), x.rank - 1, f"{x}.size(-1)"
    if draft.chance(0.5):
        low, high = sliced(x, axis, 0, f"{size} / 2"), sliced(x, axis, f"{size} / 2", size)
        turned = f"ops.cat([-{high}, {low}], -1)"
    else:
        pair = (f"-{sliced(x, axis, 1, size, 2)}", sliced(x, axis, 0, size, 2))
        apart = [False] * x.rank + [True]
        columns = ", ".join(f"ops.broadcast({part}, {apart})" for part in pair)
        turned = f"ops.reshape(ops.cat([{columns}], -1), {x}.shape())"
    angle = draft.floating(draft.input(x.shape[-draft.pick(1, 2) :]))
    draft.emit(f"{x} * ops.cos({angle}) + {turned} * ops.sin({angle})", x.shape)


def embedding(draft: Draft, x: Value) -> None:
    if x.rank != 2 or not min(x.shape[0]):
        return
    tokens = (draft.small_extent(),) * draft.pick(1, 1, 2)
    if elements(shape := (*tokens, x.shape[1])) <= 2 * draft.budget:
        draft.emit(f"ops.embedding_fwd({indices(draft, tokens, x.shape[0])}, {x})", shape)


def loss(draft: Draft, x: Value) -> None:
    """A cross entropy, or its gradient."""
    if not x.rank or not min(x.shape[-1]):
        return
    x, one = draft.floating(x), (*x.shape[:-1], draft.fixed(1))
    labels = indices(draft, one, x.shape[-1])
    if draft.chance(0.5):
        draft.emit(f"ops.sum(ops.gather(ops.log_softmax({x}), {labels}, -1))", ())
    else:
        draft.emit(f"ops.softmax({x}) - ops.scatter({x} * 0.0, {labels}, 1.0, -1)", x.shape)


def dropout(draft: Draft, x: Value) -> None:
    stream = f"rng_seed=3, rng_offset={len(draft.values)}"
    draft.emit(f"ops.dropout({_floats(draft, x)}, 0.25, {stream})", x.shape)


def product(draft: Draft, x: Value) -> None:
    """A library call, which the kernels before and after it must make room for."""
    if not x.rank:
        return
    x, columns = draft.floating(x), draft.small_extent()
    shape, inner = (*x.shape[:-1], columns), x.shape[-1]
    if max(elements(shape), elements((inner, columns))) > 2 * draft.budget:
        return
    name, weights = draft.pick(("matmul", (inner, columns)), ("linear", (columns, inner)))
    draft.emit(f"ops.{name}({x}, {draft.cast(draft.input(weights), x.dtype)})", shape)


MOVES = {
    **{norm: 2, norm_gradient: 2, group_norm: 1, batch_norm: 1, rotary: 2, embedding: 1},
    **{loss: 1, dropout: 1, product: 2},
}
