"""Random numbers: Philox, keyed on the logical element. `state` is a seed and a stream."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.index import Expr, at_least, const, dense_strides, dot
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Operand, Result, Value, make, wrap

_WORDS_PER_COUNTER = 4
_SIGNIFICAND_BITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}
# Spans that leave so many bits to spare that no number is noticeably likelier than another.
_WIDEST_SPAN_OF_A_WORD, _WIDEST_SPAN = 2**22, 2**53

draws = partial(lowers, role=Role.COSTLY, random=True)


def _words(out: Result, state: Value, count: int, options: dict[str, Any]) -> list[Value]:
    """`count` independent 32-bit words for each element."""
    if options.get("generator") is not None or options.get("pin_memory"):
        raise FusionError("it has a generator of its own, or pins memory")
    seed, stream = (state.slice(0, at, 1).reshape(()) for at in range(2))
    element = dot([ft.coordinate(axis) for axis in range(out.rank)], dense_strides(out.shape))
    sharing = _WORDS_PER_COUNTER // count
    indices = [element // sharing, *(element % sharing * count + word for word in range(count))]
    counter, *lanes = (wrap(out.builder, out.builder.index(at, out.shape)) for at in indices)
    return [seed.apply("philox", stream, counter, lane) for lane in lanes]


def _fraction(word: Value, bits: int = 24) -> Value:
    """In [0, 1), and exact with `bits` bits, so that no rounding reaches 1."""
    return word.apply("bitwise_right_shift", 32 - bits).to(DType.I32).to(DType.F32) * 2.0**-bits


def _joined(high: Value, low: Value, bits: int) -> Value:
    return high * (1 << bits - 32) + low.apply("bitwise_right_shift", 64 - bits)


def _fractions(out: Result, state: Value, count: int, options: dict[str, Any]) -> list[Value]:
    """`count` numbers in [0, 1) for each element, in the dtype in which the result is computed."""
    if _bits(out) <= 32:
        return [_fraction(word) for word in _words(out, state, count, options)]
    words = _words(out, state, 2 * count, options)
    pairs = zip(words[::2], words[1::2], strict=True)
    return [_joined(*pair, 53).to(DType.F64) * 2.0**-53 for pair in pairs]


def _open_fraction(out: Result, state: Value, options: dict[str, Any]) -> Value:
    """Neither 0 nor 1, so its logarithm is finite and can be divided by."""
    if out.dtype is DType.F64:
        return _fractions(out, state, 1, options)[0].apply("maximum", 2.0**-54)
    fine = _fraction(_words(out, state, 1, options)[0], 31)  # for the tail, where it is small
    return (fine + 2.0**-32).apply("minimum", 1 - 2.0**-24)


def _bits(out: Result) -> int:
    if out.dtype not in _SIGNIFICAND_BITS:
        raise FusionError(f"random {out.dtype} is not fused")
    return _SIGNIFICAND_BITS[out.dtype]


def _expect(valid: object) -> None:
    """Torch then raises its own error."""
    if not valid:
        raise FusionError("its parameters are out of range")


@draws("native_dropout")
def _dropout(out: Result, x: Value, p: Any, train: bool | None, *, state: Value) -> list[Value]:
    if not isinstance(p, int | float):
        raise FusionError("its probability is not a constant")
    if train is False:
        return [x, make(out.builder, True, DType.BOOL)]
    kept = _words(out, state, 1, {})[0] >= round(p * 2**32)
    return [_dropout_backward(out, x, kept, 0 if p == 1 else 1 / (1 - p)), kept]


@lowers("native_dropout_backward")
def _dropout_backward(out: Result, grad: Value, mask: Value, scale: Operand) -> Value:
    return out.operand(grad) * mask.select(out.coefficient(scale), 0)


@draws("rand", "rand_like")
def _rand(out: Result, *_: Any, state: Value, **options: Any) -> Value:
    if _bits(out) > 32:
        return _fractions(out, state, 1, options)[0]
    return _fraction(_words(out, state, 1, options)[0], _bits(out))


@draws("uniform")
def _uniform(
    out: Result, x: Value, low: float = 0, high: float = 1, *, state: Value, **options: Any
) -> Value:
    _expect(low <= high and math.isfinite(high - low))
    value = out.rounded(_fractions(out, state, 1, options)[0] * (high - low) + low)
    return (value < out.rounded(high)).select(value, out.rounded(low))  # rounding may reach `high`


@draws("randn", "randn_like")
def _randn(out: Result, *_: Any, state: Value, **options: Any) -> Value:
    radial, turn = _fractions(out, state, 2, options)
    # Box and Muller's transform; 1 - radial is never 0.
    return ((1 - radial).apply("log") * -2).apply("sqrt") * (turn * (2 * math.pi)).apply("cos")


@draws("normal")
def _normal(
    out: Result, mean: Operand, std: Operand = 1, size: Any = None, *, state: Value, **options: Any
) -> Value:
    _expect(not isinstance(std, int | float) or std >= 0)
    return _randn(out, state=state, **options) * out.coefficient(std) + out.coefficient(mean)


@draws("normal_functional")
def _normal_like(
    out: Result, x: Value, mean: float = 0, std: float = 1, *, state: Value, **options: Any
) -> Value:
    return _normal(out, mean, std, state=state, **options)


@draws("log_normal")
def _log_normal(
    out: Result, x: Value, mean: float = 1, std: float = 2, *, state: Value, **options: Any
) -> Value:
    _expect(std > 0)
    return _normal(out, mean, std, state=state, **options).apply("exp")


@draws("exponential")
def _exponential(out: Result, x: Value, rate: float = 1, *, state: Value, **options: Any) -> Value:
    _expect(rate > 0 and _bits(out))
    return _open_fraction(out, state, options).apply("log") * (-1 / rate)


@draws("cauchy")
def _cauchy(
    out: Result, x: Value, median: float = 0, sigma: float = 1, *, state: Value, **options: Any
) -> Value:
    _expect(sigma > 0 and _bits(out))
    return ((_open_fraction(out, state, options) - 0.5) * math.pi).apply("tan") * sigma + median


@draws("geometric")
def _geometric(out: Result, x: Value, p: float, *, state: Value, **options: Any) -> Value:
    _expect(0 < p < 1)
    return (_open_fraction(out, state, options).apply("log") / math.log1p(-p)).apply("ceil")


def _between(out: Result, bounds: Sequence[Any], state: Value, options: dict[str, Any]) -> Value:
    """Whole numbers from the first of `bounds`, or from 0 if there is only one, up to the last."""
    if not all(isinstance(bound, int | Expr) for bound in bounds):
        raise FusionError("a bound is a tensor, or is missing")
    low, high = map(const, (0, *bounds)[-2:])
    span = high - low
    if not low.terms and not high.terms:
        exact = 2 ** _bits(out) if out.dtype.kind is Kind.FLOAT else None
        least, most = (-exact, exact) if exact else out.dtype.limits
        _expect(least <= low.offset < high.offset <= most + 1 and span.offset <= _WIDEST_SPAN)
    elif out.dtype is DType.I64:
        complaint = "random numbers from {} up to {} are asked for"
        guard = (at_least(span, 1),)
        out.builder.emit(ft.RequireOp, (), guard=guard, complaint=complaint, figures=(low, high))
    else:
        raise FusionError("its bounds are not constants, and may not fit its dtype")
    if span.constant and span.offset <= _WIDEST_SPAN_OF_A_WORD:
        return (_words(out, state, 1, options)[0] * span).apply("bitwise_right_shift", 32) + low
    high_word, low_word = _words(out, state, 2, options)
    return _joined(high_word, low_word, 63).apply("mod", span) + low


@draws("randint")
def _randint(out: Result, *bounds_and_size: Any, state: Value, **options: Any) -> Value:
    return _between(out, bounds_and_size[:-1], state, options)


@draws("randint_like", "random.from", "random.to")
def _randint_like(out: Result, x: Value, *bounds: Any, state: Value, **options: Any) -> Value:
    return _between(out, bounds, state, options)


@draws("bernoulli.p", "bernoulli.Tensor", "bernoulli.default")
def _bernoulli(out: Result, x: Value, p: Any = None, *, state: Value, **options: Any) -> Value:
    chance = make(out.builder, x if p is None else p, DType.F32)
    return (_fraction(_words(out, state, 1, options)[0]) < chance).to(out.dtype)
