"""Views, copies that move elements, and tensors made from nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.index import ONE, ZERO, Expr, ExprLike, const, maximum, minimum
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Operand, Result, Value, make, replaced, wrap

RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach")


@lowers(*RESHAPES, role=Role.VIEW)
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return x.reshape(out.shape)


@lowers("view.dtype", role=Role.VIEW)
def _reinterpret(out: Result, x: Value, dtype: Any) -> Value:
    if x.nominal is not out.dtype:
        raise FusionError("it reads bits as another dtype")
    return x


@lowers("expand", role=Role.VIEW)
def _expand(out: Result, x: Value, size: Any, implicit: bool = False) -> Value:
    return x.expand(out.shape)


@lowers("prims.broadcast_in_dim", role=Role.VIEW)
def _broadcast_in_dim(out: Result, x: Value, shape: Any, axes: Sequence[int]) -> Value:
    return x.expand(out.shape, axes)


@lowers("permute", role=Role.VIEW)
def _permute(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.axis(dim) for dim in dims])


@lowers("transpose", "t", role=Role.VIEW)
def _transpose(out: Result, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    swap = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.permute([swap.get(axis, axis) for axis in range(x.rank)])


def _from_start(x: Value, axis: int, position: ExprLike | None) -> Expr:
    """A negative position counts from the end."""
    if isinstance(position, Value):
        raise FusionError("a position depends on data")
    at = const(position or 0)
    negative = minimum(maximum(-at, 0), 1)
    return at if negative is ZERO else maximum(at + x.shape[axis] * negative, 0)


@lowers("slice", role=Role.VIEW)
def _slice(
    out: Result, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    axis = x.axis(dim)
    if out.shape == x.shape:
        return x
    return x.slice(axis, _from_start(x, axis, start), out.shape[axis], step)


@lowers("select", role=Role.VIEW)
def _select(out: Result, x: Value, dim: int, index: ExprLike) -> Value:
    axis = x.axis(dim)
    return x.slice(axis, _from_start(x, axis, index), 1).reshape(out.shape)


@lowers("unfold", role=Role.VIEW)
def _unfold(out: Result, x: Value, dim: int, size: ExprLike, step: ExprLike) -> Value:
    if not x.rank:
        return x.expand(out.shape)
    *at, place = (ZERO if n is ONE else ft.coordinate(a) for a, n in enumerate(out.shape))
    index = replaced(tuple(at), x.axis(dim), at[x.axis(dim)] * step + place)
    return wrap(out.builder, out.builder.make(ft.RemapOp, [x.ssa], out.shape, index=index))


@lowers("flip", "prims.rev")
def _flip(out: Result, x: Value, dims: Sequence[int]) -> Value:
    for axis in map(x.axis, dims if x.rank else ()):
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("repeat")
def _repeat(out: Result, x: Value, repeats: Sequence[ExprLike]) -> Value:
    extents = (ONE,) * (out.rank - x.rank) + x.shape
    apart = tuple(const(n) for pair in zip(repeats, extents, strict=True) for n in pair)
    return x.reshape(extents).expand(apart, range(1, len(apart), 2)).reshape(out.shape)


@lowers("cat")
def _cat(out: Result, tensors: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % out.rank
    pieces = [x for x in tensors if x.rank == out.rank and x.shape[axis] is not ZERO]
    if not pieces:
        return out.operand(0)
    operands = [piece.ssa for piece in out.alike(*pieces)]
    return wrap(out.builder, out.builder.make(ft.CatOp, operands, out.shape, axis=axis))


@lowers("constant_pad_nd")
def _pad(out: Result, x: Value, pad: Sequence[ExprLike], value: Operand = 0) -> Value:
    x, fill = out.alike(x, value)
    return x.pad(pad[::2][::-1], out.shape, fill)


@lowers("slice_scatter")
def _slice_scatter(
    out: Result,
    base: Value,
    source: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    axis = base.axis(dim)
    first = _from_start(base, axis, start)
    base, source = out.alike(base, source)
    spread = source.repeat_each(axis, step)
    before = replaced((ZERO,) * out.rank, axis, first)
    placed = spread.pad(before, out.shape, 0 if base.fill is None else base.fill)
    if base.fill is not None and step == 1:
        return placed
    offset = out.positions(axis, lambda at: at - first)
    inside = (offset >= 0) & (offset < spread.shape[axis])
    if step != 1:
        inside &= out.positions(axis, lambda at: (at - first) % step).equals(0)
    return inside.select(placed, base)


@lowers("select_scatter")
def _select_scatter(out: Result, base: Value, source: Value, dim: int, index: ExprLike) -> Value:
    axis = base.axis(dim)
    base, source = out.alike(base, source.reshape(replaced(out.shape, axis, 1)))
    return out.positions(axis).equals(_from_start(base, axis, index)).select(source, base)


@lowers("triu")
def _triu(out: Result, x: Value, diagonal: ExprLike = 0) -> Value:
    return (out.positions(-1) - out.positions(-2) >= diagonal).select(x, 0)


@lowers("tril")
def _tril(out: Result, x: Value, diagonal: ExprLike = 0) -> Value:
    return (out.positions(-1) - out.positions(-2) <= diagonal).select(x, 0)


def _filled(out: Result, value: Operand, options: dict[str, Any]) -> Value:
    if options.get("pin_memory"):
        raise FusionError("it pins memory")
    return out.converted(value)


@lowers("full", "full_like", "new_full", "scalar_tensor")
def _full(out: Result, *arguments: Any, **options: Any) -> Value:
    return _filled(out, arguments[-1], options)


@lowers("ones", "ones_like", "new_ones")
def _ones(out: Result, *_: Any, **options: Any) -> Value:
    return _filled(out, 1, options)


@lowers("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
@lowers("empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(out: Result, *_: Any, **options: Any) -> Value:
    return _filled(out, 0, options)


@lowers("arange")
def _arange(out: Result, *bounds: Operand, step: Operand = 1, **options: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    return _iota(out, None, start, bounds[2] if len(bounds) > 2 else step, **options)


@lowers("prims.iota")
def _iota(out: Result, length: Any, start: Operand, step: Operand, **_: Any) -> Value:
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return out.positions(0, lambda at: at * step + start).to(out.dtype)
    if out.dtype.kind < Kind.FLOAT:
        raise FusionError("it counts integers by steps that are not")
    wide = out.dtype.widened if out.on_gpu else DType.F64
    first, stride = (make(out.builder, bound, wide) for bound in (start, step))
    return out.positions(0).to(wide).apply("fma", stride, first).to(out.dtype)


@lowers("linspace")
def _linspace(out: Result, start: Operand, end: Operand, steps: Any, **options: Any) -> Value:
    """Each half is measured from its own end."""
    counts = DType.F32 if out.on_gpu else DType.F64
    wide = out.dtype.widened if out.dtype.kind is Kind.FLOAT else counts
    first, last = (_filled(out, bound, options).to(wide) for bound in (start, end))
    final, at = out.shape[0] - 1, out.positions(0)
    step = (last - first) / maximum(final, 1)
    rising, falling = (
        step.apply("fma", at.to(wide), first),
        step.apply("fma", (at - final).to(wide), last),
    )
    return (at < maximum(out.shape[0] // 2, 1)).select(rising, falling).to(out.dtype)
