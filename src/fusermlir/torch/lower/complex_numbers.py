"""Ops on complex tensors. `split-complex` turns them into arithmetic on the two parts.

A lowering for real tensors sees complex ones only if it is listed here, since many would quietly
drop the imaginary part.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.arithmetic import divided_by_scalar, is_host_scalar
from fusermlir.torch.lower.reductions import Dims, count_of, norm, sum_of
from fusermlir.torch.lower.table import F, Lowering, lowers
from fusermlir.torch.lower.values import Operand, Result, Value, wrap

_AS_FOR_REALS = """
    view_as_complex view_as_real complex polar angle _conj _conj_physical conj_physical _neg_view

    acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 neg reciprocal
    rsqrt sigmoid sin sinh sqrt tan tanh mul eq ne isfinite isinf isnan logical_and logical_or
    logical_xor logical_not where masked_fill _to_copy prims.convert_element_type clone
    lift_fresh_copy copy fill sum prims.sum prod cumsum cumprod any all

    view _unsafe_view squeeze unsqueeze alias detach expand prims.broadcast_in_dim permute transpose
    t slice select flip prims.rev repeat cat constant_pad_nd slice_scatter select_scatter triu tril
    full full_like new_full scalar_tensor ones ones_like new_ones zeros zeros_like new_zeros zero
    empty empty_like new_empty empty_strided new_empty_strided empty_permuted

    index _unsafe_index index_select gather index_put _unsafe_index_put scatter scatter_add
"""
_SHARED = frozenset(_AS_FOR_REALS.split())
_OWN: dict[str, Callable[..., Any]] = {}


def for_complex_tensors(op: str, lowering: Lowering) -> Callable[..., Any]:
    """What builds `op` when an operand or a result is complex."""
    if op in _SHARED:
        return lowering.build
    if op not in _OWN:
        raise FusionError("it has no lowering for complex tensors")
    return _OWN[op]


def _lowers_complex(*ops: str) -> Callable[[F], F]:
    def add(build: F) -> F:
        _OWN.update(dict.fromkeys(ops, build))
        return build

    return add


def _parts(z: Value) -> tuple[Value, Value]:
    return z.apply("real"), z.apply("imag")


@lowers("view_as_complex", role=Role.VIEW)
def _view_as_complex(out: Result, x: Value) -> Value:
    """Not by `ftensor.reinterpret`, whose source would have to be in memory."""
    real, imaginary = (x.slice(out.rank, part, 1).reshape(out.shape) for part in range(2))
    return real.apply("complex", imaginary)


@lowers("view_as_real", role=Role.VIEW)
def _view_as_real(out: Result, z: Value) -> Value:
    return wrap(out.builder, out.builder.make(ft.ReinterpretOp, [z.ssa], out.shape, out.dtype))


@lowers("complex")
def _complex(out: Result, real: Value, imaginary: Value) -> Value:
    return real.apply("complex", imaginary)


@lowers("polar")
def _polar(out: Result, size: Value, angle: Value) -> Value:
    return (size * angle.apply("cos")).apply("complex", size * angle.apply("sin"))


@lowers("_conj", role=Role.VIEW)
@lowers("_conj_physical", "conj_physical")
def _conjugate(out: Result, z: Value) -> Value:
    return z.apply("conj") if z.dtype.kind is Kind.COMPLEX else z


@lowers("_neg_view", role=Role.VIEW)
def _negated(out: Result, x: Value) -> Value:
    return x.widened().apply("neg")


@lowers("angle")
def _angle(out: Result, z: Value) -> Value:
    if z.dtype.kind is Kind.COMPLEX:
        real, imaginary = _parts(z)
        return imaginary.apply("atan2", real)
    x = out.rounded(z)
    return x.apply("isnan").select(x, (x < 0).select(x.like(math.pi), 0))


@_lowers_complex("abs")
def _abs(out: Result, z: Value) -> Value:
    return z.apply("abs")


@_lowers_complex("sgn")
def _sgn(out: Result, z: Value) -> Value:
    size = z.apply("abs")
    real, imaginary = (part / size for part in _parts(z))
    return size.equals(0).select(0, real.apply("complex", imaginary))


@_lowers_complex("add")
def _add(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    """Eager multiplies even by 1, which shows in zeros and infinities."""
    return out.operand(x) + out.operand(alpha) * out.operand(y)


@_lowers_complex("sub")
def _sub(out: Result, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return _add(out, x, y, alpha.apply("neg") if isinstance(alpha, Value) else -alpha)


@_lowers_complex("rsub")
def _rsub(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return _sub(out, y, x, alpha)


@_lowers_complex("div", "true_divide")
def _div(out: Result, x: Operand, y: Operand, rounding_mode: None = None) -> Value:
    if out.on_gpu and is_host_scalar(y):
        return out.operand(x) * out.operand(y).apply("reciprocal")
    return out.operand(x) / out.operand(y)


@_lowers_complex("pow")
def _pow(out: Result, base: Operand, exponent: Operand) -> Value:
    """Eager looks at the value only of a number, so a tensor's 0 to a tensor's 0 is NaN."""
    z, w = out.operand(base), out.operand(exponent)
    if not isinstance(exponent, Value) or exponent.is_number:
        return z.apply("pow", w)
    power = (w * z.apply("log")).apply("exp")
    return power if isinstance(base, Value) and not base.is_number else z.equals(1).select(1, power)


@_lowers_complex("mean")
def _mean(
    out: Result, z: Value, dim: Dims = None, keepdim: Any = False, dtype: Any = None
) -> Value:
    """On a GPU eager scales each part alone, so an infinite one leaves the other as it is."""
    total, count = sum_of(out, z, dim), count_of(z, dim)
    if not out.on_gpu:
        return _div(out, total, count)
    real, imaginary = (divided_by_scalar(out, part, count) for part in _parts(total))
    return real.apply("complex", imaginary)


@_lowers_complex("linalg_vector_norm")
def _norm(out: Result, z: Value, *rest: Any, **options: Any) -> Value:
    wide = z.to(DType.C128) if out.dtype is DType.F64 else z
    return norm(out, wide.apply("abs"), *rest, **options)
