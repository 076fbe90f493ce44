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
    hypot lgamma log log10 log1p log2 maximum minimum neg reciprocal rsqrt sigmoid silu sin sinh
    sqrt tan tanh bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift
"""
# These jump, so they must see an operand as it was rounded.
_STEPPED = "ceil floor fmod frac remainder round sign trunc"
_TESTS = "eq ge gt le lt ne isfinite isinf isnan isneginf isposinf signbit"
_RENAMED = {
    "sgn": "sign",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}


def _add_function(name: str, function: str) -> None:
    stepped = function in _STEPPED.split()

    @lowers(name)
    def build(out: Result, x: Operand, /, *others: Operand) -> Value:
        first, *rest = map(out.rounded if stepped else out.operand, (x, *others))
        return first.apply(function, *rest)


def _promoted(operands: tuple[Operand, ...]) -> DType:
    """Tensors decide, then tensors of rank 0, then numbers; each only if it is of a higher kind."""
    numbers = {bool: DType.BOOL, int: DType.I64, Expr: DType.I64, complex: DType.C64}
    default = element_type(torch.get_default_dtype())
    tensors = [x for x in operands if isinstance(x, Value) and not x.is_number]
    tiers = (
        [x.nominal for x in tensors if x.rank],
        [x.nominal for x in tensors if not x.rank],
        [
            numbers.get(type(x), default)
            for x in operands
            if not isinstance(x, Value) or x.is_number
        ],
    )
    found = [
        element_type(reduce(torch.promote_types, (TORCH_DTYPES[dtype] for dtype in tier)))
        for tier in tiers
        if tier
    ]
    highest = max(found, key=lambda dtype: dtype.kind)
    if highest.kind is Kind.COMPLEX:  # as precise as the floats that it meets
        first = next(dtype for dtype in found if dtype.kind >= Kind.FLOAT)
        return DType.C128 if first in (DType.F64, DType.C128) else DType.C64
    return highest


def _add_test(name: str) -> None:
    @lowers(name)
    def build(out: Result, x: Operand, /, *others: Operand) -> Value:
        dtype = _promoted((x, *others))
        first, *rest = (make(out.builder, v, dtype).widened() for v in (x, *others))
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


def _bounded(out: Result, x: Value, function: str, bound: Operand | None) -> Value:
    if bound is None:
        return x
    limited = x.apply(function, out.operand(bound))
    if out.on_gpu or bound != 0 or x.dtype.kind is not Kind.FLOAT:
        return limited
    return x.equals(0).select(x, limited)  # on the CPU, a zero at the bound keeps its sign


@lowers("clamp", "clamp_min")
def _clamp(out: Result, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    return _bounded(out, _bounded(out, out.operand(x), "maximum", min), "minimum", max)


@lowers("clamp_max")
def _clamp_max(out: Result, x: Value, max: Operand) -> Value:
    return _clamp(out, x, None, max)


@lowers("relu")
def _relu(out: Result, x: Value) -> Value:
    return _clamp(out, x, 0)


@lowers("hardtanh")
def _hardtanh(out: Result, x: Value, min_val: Operand = -1, max_val: Operand = 1) -> Value:
    return _clamp(out, x, min_val, max_val)


@lowers("where.self")
def _where(out: Result, condition: Value, x: Operand, y: Operand) -> Value:
    return condition.to(DType.BOOL).select(*out.alike(x, y))


@lowers("masked_fill")
def _masked_fill(out: Result, x: Value, mask: Value, value: Operand) -> Value:
    return _where(out, mask, value, x)


def _is_under(out: Result, x: Value, threshold: Operand) -> Value:
    return out.rounded(x) <= (out.rounded if out.on_gpu else out.coefficient)(threshold)


@lowers("threshold")
def _threshold(out: Result, x: Value, threshold: Operand, value: Operand) -> Value:
    return _where(out, _is_under(out, x, threshold), value, x)


@lowers("threshold_backward")
def _threshold_backward(out: Result, grad: Value, x: Value, threshold: Operand) -> Value:
    return _where(out, _is_under(out, x, threshold), 0, grad)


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
    return out.converted(x)


@lowers("clone", "lift_fresh_copy")
def _clone(out: Result, x: Value, memory_format: Any = None) -> Value:
    return x


@lowers("copy")
def _copy(out: Result, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    return out.converted(source)


@lowers("fill")
def _fill(out: Result, target: Value, value: Operand) -> Value:
    return _copy(out, target, value)
