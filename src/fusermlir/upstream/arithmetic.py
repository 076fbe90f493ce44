"""What each op of `arith` and `math` computes, in our pointwise functions.

Those have no signless integers and do not compute on narrow floats. So an op's operands are first
`widened` to a type that holds what the op takes them for, and its result is then `narrowed`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from xdsl.ir import SSAValue

from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.upstream.types import Unsupported

Formula: TypeAlias = Callable[..., SSAValue]  # of a builder and the widened operands
Widening: TypeAlias = Callable[[Builder, SSAValue], SSAValue]


def as_float(build: Builder, value: SSAValue) -> SSAValue:
    if dtype_of(value).kind is not Kind.FLOAT:
        raise Unsupported(f"expected a float, got {dtype_of(value)}")
    return build.cast(value, dtype_of(value).widened)


def as_bits(build: Builder, value: SSAValue) -> SSAValue:
    dtype = dtype_of(value)
    if dtype.kind > Kind.INTEGER or dtype.is_unsigned:
        raise Unsupported(f"expected a signless integer, got {dtype}")
    return value


def as_signed(build: Builder, value: SSAValue) -> SSAValue:
    """The one bit of an i1 is its sign."""
    if dtype_of(as_bits(build, value)) is DType.BOOL:
        return build("neg", build.cast(value, DType.I32))
    return value


def as_unsigned(build: Builder, value: SSAValue) -> SSAValue:
    dtype = dtype_of(as_bits(build, value))
    if dtype.itemsize in (1, 8):
        return build.cast(value, DType.U8 if dtype.itemsize == 1 else DType.U64)
    wide = build.cast(value, DType.I64)
    return build("bitwise_and", wide, build.constant((1 << 8 * dtype.itemsize) - 1, wide))


def narrowed(build: Builder, value: SSAValue, dtype: DType) -> SSAValue:
    """An integer keeps its low bits, even where that is just one."""
    if dtype is DType.BOOL and dtype_of(value) is not DType.BOOL:
        value = build("bitwise_and", value, build.constant(1, value))
    return build.cast(value, dtype)


def _rounded_quotient(build: Builder, a: SSAValue, b: SSAValue, *, upward: bool) -> SSAValue:
    rest, zero = build("mod", a, b), build.constant(0, a)
    same_sign = build("eq" if upward else "ne", build("lt", rest, zero), build("lt", b, zero))
    step = build.cast(build("bitwise_and", build("ne", rest, zero), same_sign), dtype_of(a))
    return build("add" if upward else "sub", build("div", a, b), step)


def _ignoring_nan(build: Builder, a: SSAValue, b: SSAValue, *, function: str) -> SSAValue:
    a, b = build("where", build("isnan", a), b, a), build("where", build("isnan", b), a, b)
    return build(function, a, b)


def _round_away_from_zero(build: Builder, x: SSAValue) -> SSAValue:
    whole = build("trunc", x)
    is_far = build("ge", build("abs", build("sub", x, whole)), build.constant(0.5, x))
    return build("add", whole, build("copysign", build.cast(is_far, dtype_of(x)), x))


def _cube_root(build: Builder, x: SSAValue) -> SSAValue:
    x = build.cast(x, DType.F64)
    return build("copysign", build("pow", build("abs", x), build.constant(1 / 3, x)), x)


def _clamp(build: Builder, x: SSAValue, low: SSAValue, high: SSAValue) -> SSAValue:
    return build("maximum", build("minimum", x, high), low)


def _to_integer(build: Builder, x: SSAValue, *, dtype: DType) -> SSAValue:
    return build.cast(x, dtype)


def _same(build: Builder, x: SSAValue) -> SSAValue:
    return x


def _rows(
    widen: Widening, dialect: str, **rows: str | Formula
) -> dict[str, tuple[Widening, str | Formula]]:
    return {f"{dialect}.{name}": (widen, formula) for name, formula in rows.items()}


_SAME_NAME = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc exp exp2
    expm1 floor fma isfinite isinf isnan log log10 log1p log2 rsqrt sin sinh sqrt tan tanh trunc"""
_ceiling, _floor = (partial(_rounded_quotient, upward=upward) for upward in (True, False))

# fmt: off
_FORMULAS = {
    **_rows(
        as_float, "arith", addf="add", subf="sub", mulf="mul", divf="div", remf="fmod", negf="neg",
        maximumf="maximum", maxnumf=partial(_ignoring_nan, function="maximum"),
        minimumf="minimum", minnumf=partial(_ignoring_nan, function="minimum"),
        extf=_same, truncf=_same,
        fptosi=partial(_to_integer, dtype=DType.I64), fptoui=partial(_to_integer, dtype=DType.U64),
    ),
    **_rows(
        as_signed, "arith", addi="add", subi="sub", muli="mul", divsi="div", remsi="mod",
        ceildivsi=_ceiling, floordivsi=_floor, maxsi="maximum", minsi="minimum",
        shli="bitwise_left_shift", shrsi="bitwise_right_shift",
        extsi=_same, trunci=_same, sitofp=_same, index_cast=_same,
    ),
    **_rows(
        as_unsigned, "arith", divui="div", remui="mod", ceildivui=_ceiling,
        maxui="maximum", minui="minimum", shrui="logical_right_shift",
        extui=_same, uitofp=_same, index_castui=_same,
    ),
    **_rows(as_bits, "arith", andi="bitwise_and", ori="bitwise_or", xori="bitwise_xor"),
    **_rows(
        as_float, "math", absf="abs", powf="pow", roundeven="round", round=_round_away_from_zero,
        cbrt=_cube_root, clampf=_clamp, **{name: name for name in _SAME_NAME.split()},
    ),
    **_rows(as_signed, "math", absi="abs", ipowi="pow"),
}
# fmt: on
NAMES = frozenset({*_FORMULAS, "arith.select", "arith.cmpi", "arith.cmpf", "math.fpowi"})

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def compute(
    build: Builder, name: str, operands: Sequence[SSAValue], dtype: DType, predicate: str = ""
) -> SSAValue:
    if name == "arith.select":
        return build("where", *operands)
    if name == "arith.cmpi":
        taken_as = {"s": as_signed, "u": as_unsigned}.get(predicate[0], as_bits)
        return build(predicate[-2:], *(taken_as(build, each) for each in operands))
    if name == "arith.cmpf":
        return _compare_floats(build, predicate, *(as_float(build, each) for each in operands))
    if name == "math.fpowi":
        return build.cast(_integer_power(build, *operands), dtype)
    widen, formula = _FORMULAS[name]
    wide = [widen(build, each) for each in operands]
    result = build(formula, *wide) if isinstance(formula, str) else formula(build, *wide)
    return narrowed(build, result, dtype)


def _compare_floats(build: Builder, predicate: str, a: SSAValue, b: SSAValue) -> SSAValue:
    """With a NaN, an ordered comparison is false and an unordered one true."""
    if predicate in ("true", "false"):
        return build.full(predicate == "true", DType.BOOL)
    if predicate == "uno":
        return build("bitwise_or", build("isnan", a), build("isnan", b))
    if predicate == "one":
        return build("bitwise_or", build("lt", a, b), build("gt", a, b))
    if predicate == "une" or (predicate[0] == "o" and predicate != "ord"):
        return build(predicate[1:], a, b)
    opposite = "uno" if predicate == "ord" else f"o{_OPPOSITES[predicate[1:]]}"
    return build("bitwise_not", _compare_floats(build, opposite, a, b))


def _integer_power(build: Builder, base: SSAValue, exponent: SSAValue) -> SSAValue:
    base = as_float(build, base)
    return build("pow", base, build.cast(as_signed(build, exponent), dtype_of(base)))
