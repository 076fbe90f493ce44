"""Pointwise ops. Torch has told us each result's dtype, so only comparisons promote here."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import torch

from fusermlir.errors import FusionError
from fusermlir.index import Expr
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import TORCH_DTYPES, Operand, Result, Value, element_type, make

_SMOOTH = """
    abs acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc erfinv exp exp2 expm1 gcd
    hypot lerp lgamma log log10 log1p log2 maximum minimum neg reciprocal relu rsqrt sigmoid silu
    sin sinh sqrt tan tanh bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift
"""
# These jump, so they must see an operand as it was rounded.
_STEPPED = "ceil floor fmod frac remainder round sign trunc"
_TESTS = "eq ge gt le lt ne isfinite isinf isnan isneginf isposinf signbit"
_RENAMED = {
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "sgn": "sign",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}


def _rounded(operand: Operand) -> Operand:
    return operand.rounded() if isinstance(operand, Value) else operand


def _add_function(name: str, function: str) -> None:
    stepped = function in _STEPPED.split()

    @lowers(name)
    def build(out: Result, x: Operand, /, *others: Operand) -> Value:
        first, *rest = (out.operand(_rounded(v) if stepped else v) for v in (x, *others))
        return first.apply(function, *rest)


def _promoted(operands: tuple[Operand, ...]) -> DType:
    """Tensors decide, then tensors of rank 0, then numbers; each only if it is of a higher kind."""
    numbers = {bool: DType.BOOL, int: DType.I64, Expr: DType.I64}
    tensors = [x for x in operands if isinstance(x, Value)]
    tiers = (
        [x.nominal for x in tensors if x.rank],
        [x.nominal for x in tensors if not x.rank],
        [numbers.get(type(x), DType.F32) for x in operands if not isinstance(x, Value)],
    )
    found = [
        element_type(reduce(torch.promote_types, (TORCH_DTYPES[dtype] for dtype in tier)))
        for tier in tiers
        if tier
    ]
    return max(found, key=lambda dtype: dtype.kind)


def _add_test(name: str) -> None:
    @lowers(name)
    def build(out: Result, x: Operand, /, *others: Operand) -> Value:
        dtype = _promoted((x, *others))
        first, *rest = (make(out.builder, _rounded(v), dtype).widened() for v in (x, *others))
        return first.apply(name, *rest)


def _add_logical(name: str) -> None:
    @lowers(f"logical_{name}")
    def build(out: Result, x: Value, /, *others: Value) -> Value:
        first, *rest = (v.rounded().to(DType.BOOL) for v in (x, *others))
        return first.apply(f"bitwise_{name}", *rest)


for _name in f"{_SMOOTH} {_STEPPED}".split():
    _add_function(_name, _name)
for _name, _function in _RENAMED.items():
    _add_function(_name, _function)
for _name in _TESTS.split():
    _add_test(_name)
for _name in ("and", "or", "xor", "not"):
    _add_logical(_name)


def _scaled(out: Result, x: Operand, factor: Operand) -> Value:
    return out.operand(x) if factor == 1 else out.operand(x) * out.operand(factor)


@lowers("add")
def _add(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    if isinstance(x, Value) and x.fill == 0:  # the gradient of an unused output, as a rule
        return _scaled(out, y, alpha)
    return out.operand(x) + _scaled(out, y, alpha)


@lowers("sub")
def _sub(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return out.operand(x) - _scaled(out, y, alpha)


@lowers("rsub")
def _rsub(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return _sub(out, y, x, alpha)


@lowers("mul")
def _mul(out: Result, x: Operand, y: Operand) -> Value:
    return _scaled(out, x, y)


@lowers("div", "true_divide")
def _div(out: Result, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        if isinstance(y, int | float) and 1e-30 < abs(y) < 1e30:  # as torch's CUDA kernel does
            return _scaled(out, x, 1 / y)
        return out.operand(x) / out.operand(y)
    a, b = out.operand(_rounded(x)), out.operand(_rounded(y))
    if rounding_mode == "trunc":
        return (a / b).apply("trunc")
    rest = a.apply("fmod", b)
    quotient = (a - rest) / b
    opposed = rest.apply("ne", 0) & (rest < 0).apply("ne", b < 0)
    floor = opposed.select(quotient - 1, quotient)
    return floor if a.dtype.kind < Kind.FLOAT else b.equals(0).select(a / b, floor.apply("round"))


@lowers("floor_divide")
def _floor_divide(out: Result, x: Operand, y: Operand) -> Value:
    return _div(out, x, y, "floor")


@lowers("pow")
def _pow(out: Result, base: Operand, exponent: Operand) -> Value:
    x = out.operand(base)
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    if x.dtype.kind is Kind.FLOAT and exponent in (0.5, -0.5, -1, -2):
        names: dict[Any, str] = {0.5: "sqrt", -0.5: "rsqrt"}
        return (x * x if exponent == -2 else x).apply(names.get(exponent, "reciprocal"))
    return x.apply("pow", out.operand(exponent))


@lowers("addcmul")
def _addcmul(out: Result, x: Value, y: Value, z: Value, value: Operand = 1) -> Value:
    return out.operand(x) + _scaled(out, y, value) * out.operand(z)


@lowers("prims.fma")
def _fma(out: Result, x: Operand, y: Operand, z: Operand) -> Value:
    return _scaled(out, x, y) + out.operand(z)


@lowers("addcdiv")
def _addcdiv(out: Result, x: Value, y: Value, z: Value, value: Operand = 1) -> Value:
    return out.operand(x) + _scaled(out, out.operand(y) / out.operand(z), value)


@lowers("clamp")
def _clamp(out: Result, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = out.operand(x)
    x = x if min is None else x.apply("maximum", out.operand(min))
    return x if max is None else x.apply("minimum", out.operand(max))


@lowers("hardtanh")
def _hardtanh(out: Result, x: Value, min_val: Operand = -1, max_val: Operand = 1) -> Value:
    return _clamp(out, x, min_val, max_val)


@lowers("where.self")
def _where(out: Result, condition: Value, x: Operand, y: Operand) -> Value:
    return condition.to(DType.BOOL).select(*out.alike(x, y))


@lowers("masked_fill")
def _masked_fill(out: Result, x: Value, mask: Value, value: Operand) -> Value:
    return _where(out, mask, value, x)


@lowers("threshold_backward")
def _threshold_backward(out: Result, grad: Value, x: Value, threshold: Operand) -> Value:
    return _where(out, x.rounded().widened() <= threshold, 0, grad)


def _is_tanh(approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise FusionError(f"the approximation {approximate!r} is unknown")
    return approximate == "tanh"


@lowers("gelu")
def _gelu(out: Result, x: Value, approximate: str = "none") -> Value:
    return out.operand(x).apply("gelu_tanh" if _is_tanh(approximate) else "gelu")


@lowers("gelu_backward")
def _gelu_backward(out: Result, grad: Value, x: Value, approximate: str = "none") -> Value:
    x = out.operand(x)
    if _is_tanh(approximate):
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        linear = 2 * math.sqrt(2 / math.pi)
        cubic = (x * x) * (linear * 0.044715)
        gate = (x * (cubic + linear)).apply("sigmoid")
        density = gate * (1 - gate) * (cubic * 3 + linear)
    else:
        gate = ((x * math.sqrt(0.5)).apply("erf") + 1) * 0.5
        density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return out.operand(grad) * (gate + x * density)


@lowers("silu_backward")
def _silu_backward(out: Result, grad: Value, x: Value) -> Value:
    x = out.operand(x)
    gate = x.apply("sigmoid")
    return out.operand(grad) * gate * (x * (1 - gate) + 1)


@lowers("_to_copy", "prims.convert_element_type")
def _convert(out: Result, x: Value, dtype: Any = None, pin_memory: Any = False, **_: Any) -> Value:
    if pin_memory:
        raise FusionError("it pins memory")
    return x.rounded().to(out.dtype)


@lowers("clone", "lift_fresh_copy")
def _clone(out: Result, x: Value, memory_format: Any = None) -> Value:
    return x


@lowers("copy")
def _copy(out: Result, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    return make(out.builder, _rounded(source), out.dtype)


@lowers("fill")
def _fill(out: Result, target: Value, value: Operand) -> Value:
    return _copy(out, target, value)
