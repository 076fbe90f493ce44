"""Sums, products, quotients and powers, rounded as eager's kernels for the device round them.

A last bit shows once a result is compared or truncated. The kernels differ most in what they do
with a scalar: some round it to the tensor's dtype first, and some multiply by its reciprocal.
"""

from __future__ import annotations

from collections.abc import Callable

from fusermlir.index import Expr
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Operand, Result, Value, make

# Eager takes these short cuts for a number. They differ from `pow` at -0.0 and -inf.
_PLAIN_POWERS: dict[float, Callable[[Value], Value]] = {
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: x.apply("rsqrt"),
    -1: lambda x: x.apply("reciprocal"),
    -2: lambda x: (x * x).apply("reciprocal"),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def is_host_scalar(x: Operand) -> bool:
    return not isinstance(x, Value) or x.on_host


def _is_scalar_factor(out: Result, x: Operand) -> bool:
    """Whether eager keeps the right operand of a product or a quotient as wide as it computes."""
    return is_host_scalar(x) or (isinstance(x, Value) and not x.rank and not out.on_gpu)


def _term(out: Result, x: Operand) -> Value:
    return out.coefficient(x) if out.on_gpu and is_host_scalar(x) else out.operand(x)


def _factor(out: Result, x: Operand) -> Value:
    is_promoted = not isinstance(x, Value) or x.nominal is not out.dtype
    return out.coefficient(x) if is_promoted and _is_scalar_factor(out, x) else out.operand(x)


def _is_one(x: Operand) -> bool:
    return isinstance(x, int | float) and x == 1


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Eager's kernels are compiled to round this once."""
    return a.apply("fma", b, c) if a.dtype.kind is Kind.FLOAT else a * b + c


@lowers("add")
def _add(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    a, b = _term(out, x), _term(out, y)
    return a + b if _is_one(alpha) else multiply_add(_term(out, alpha), b, a)


@lowers("sub")
def _sub(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    a, b = _term(out, x), _term(out, y)
    return a - b if _is_one(alpha) else multiply_add(_term(out, alpha).apply("neg"), b, a)


@lowers("rsub")
def _rsub(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return _sub(out, y, x, alpha)


@lowers("mul")
def _mul(out: Result, x: Operand, y: Operand) -> Value:
    return _term(out, x) * _factor(out, y)


@lowers("prims.fma")
def _fma(out: Result, x: Operand, y: Operand, z: Operand) -> Value:
    return multiply_add(*map(out.coefficient, (x, y, z)))


@lowers("addcmul")
def _addcmul(out: Result, x: Value, y: Value, z: Value, value: Operand = 1) -> Value:
    return multiply_add(out.coefficient(value) * out.operand(y), _term(out, z), out.operand(x))


@lowers("addcdiv")
def _addcdiv(out: Result, x: Value, y: Value, z: Value, value: Operand = 1) -> Value:
    (x, y, z), scale = map(out.operand, (x, y, z)), out.coefficient(value)
    return multiply_add(scale, y / z, x) if out.on_gpu else x + scale * y / z


@lowers("lerp")
def _lerp(out: Result, start: Value, end: Value, weight: Operand) -> Value:
    start, end = out.operand(start), out.operand(end)
    share = out.coefficient(weight) if is_host_scalar(weight) else out.operand(weight)
    near_start = share.apply("abs") < 0.5
    back = (1 - share).apply("neg") if out.on_gpu else share - 1  # they differ in a zero's sign
    step, origin = near_start.select(share, back), near_start.select(start, end)
    return multiply_add(step, end - start, origin)


def divided_by_scalar(out: Result, x: Value, divisor: Operand) -> Value:
    """On a GPU eager multiplies by the reciprocal, so 41.0 / 41 is less than 1 there."""
    if not out.on_gpu:
        return x / out.coefficient(divisor)
    # The reciprocal is taken in float64, which shows only if float32 cannot hold the divisor.
    short = isinstance(divisor, Expr) or (
        isinstance(divisor, Value) and divisor.dtype is not DType.F64
    )
    exact = make(out.builder, divisor, x.dtype if short else DType.F64)
    return x * exact.apply("reciprocal").to(x.dtype)


def _floored(a: Value, b: Value, step: Callable[[Value], Value]) -> Value:
    """Python's `//`. `step` rounds each step as the kernel does."""
    rest = a.apply("fmod", b)
    quotient = step(step(a - rest) / b)
    opposed = rest.apply("ne", 0) & (rest < 0).apply("ne", b < 0)
    quotient = opposed.select(step(quotient - 1), quotient)
    if a.dtype.kind < Kind.FLOAT:
        return quotient
    floor, plain = quotient.apply("floor"), a / b
    nearest = (quotient - floor > 0.5).select(floor + 1, floor)
    signed = quotient.equals(0).select(a.like(0).apply("copysign", plain), nearest)
    return b.equals(0).select(plain, signed)


@lowers("div", "true_divide")
def _div(out: Result, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    scalar = _is_scalar_factor(out, y)
    if rounding_mode is None:
        a = out.operand(x)
        return divided_by_scalar(out, a, y) if scalar else a / out.operand(y)

    def stored(value: Value) -> Value:
        return value.to(out.dtype).widened()

    a, b = out.rounded(x), out.coefficient(y) if scalar else out.rounded(y)
    if rounding_mode == "floor":
        return _floored(a, b, (lambda value: value) if scalar or out.on_gpu else stored)
    if not scalar or out.dtype.kind < Kind.FLOAT:
        return stored(a / b).apply("trunc")
    return (a * b.apply("reciprocal") if out.on_gpu else a / b).apply("trunc")


@lowers("floor_divide")
def _floor_divide(out: Result, x: Operand, y: Operand) -> Value:
    return _div(out, x, y, "floor")


@lowers("pow")
def _pow(out: Result, base: Operand, exponent: Operand) -> Value:
    x = out.operand(base)
    if out.dtype.kind < Kind.FLOAT:
        plain = {power: _PLAIN_POWERS[power] for power in _PLAIN_POWERS if power >= 1}
    else:
        plain = _PLAIN_POWERS if out.on_gpu or out.dtype is not DType.F16 else {}
    if isinstance(exponent, int | float) and exponent in plain:
        return plain[exponent](x)
    # Whether the exponent is whole decides the power of a negative base.
    power = out.rounded(exponent)
    result = x.apply("pow", power)
    varies = isinstance(exponent, Expr) or (isinstance(exponent, Value) and exponent.is_number)
    for special, compute in plain.items() if varies and out.dtype.kind is Kind.FLOAT else ():
        result = power.equals(special).select(compute(x), result)
    return result
