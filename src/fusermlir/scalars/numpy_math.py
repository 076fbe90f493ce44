"""The pointwise functions that NumPy lacks, or defines differently from a kernel."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import convert, decode, encode, storage

Ufunc = Callable[..., Any]


def in_double(function: Ufunc) -> Ufunc:
    """Computes in double precision, so that a float32 result does not depend on the processor."""
    return lambda *arrays: function(*(a.astype(np.result_type(a.dtype, "f8")) for a in arrays))


def keeping_integers(function: Ufunc) -> Ufunc:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def rounding_to(dtype: DType) -> Ufunc:
    return lambda x: convert(x, DType.F32, dtype)


def _unsigned(x: Any) -> Any:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def maximum(a: Any, b: Any) -> Any:
    if a.dtype.kind != "f":
        return np.maximum(a, b)
    # Between zeros the hardware picks +0, and NumPy whichever comes second.
    return np.where(a == b, np.asarray(_unsigned(a) & _unsigned(b)).view(a.dtype), np.maximum(a, b))


def minimum(a: Any, b: Any) -> Any:
    if a.dtype.kind != "f":
        return np.minimum(a, b)
    return np.where(a == b, np.asarray(_unsigned(a) | _unsigned(b)).view(a.dtype), np.minimum(a, b))


def sign(x: Any) -> Any:
    return (x > 0).astype(np.int8) - (x < 0).astype(np.int8)


def divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b


def remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind in "fc":
        # For one exponent of 1/2 NumPy may take the root, which differs at -0 and -inf.
        is_even = (exponent == 0.5) & ((base == 0) | np.isinf(base)) & (base.dtype.kind == "f")
        return in_double(np.power)(np.where(is_even, np.abs(base), base), exponent)
    # Of the negative powers only those of 1 and -1 are whole, and they repeat every second step.
    whole = np.power(base, np.where(exponent < 0, exponent & exponent.dtype.type(1), exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), base.dtype.type(0), whole)


def gcd(a: Any, b: Any) -> Any:
    return np.gcd(_unsigned(np.abs(a)), _unsigned(np.abs(b)))


def _shifted(shift: Ufunc, x: Any, amount: Any, beyond: Any) -> Any:
    inside = _unsigned(amount) < 8 * x.dtype.itemsize
    return np.where(inside, shift(x, (amount * inside).astype(x.dtype)), beyond.astype(x.dtype))


def shift_left(x: Any, amount: Any) -> Any:
    return _shifted(np.left_shift, x, amount, np.int8(0))


def shift_right(x: Any, amount: Any) -> Any:
    return _shifted(np.right_shift, x, amount, -(x < 0).astype(np.int8))


def shift_right_logical(x: Any, amount: Any) -> Any:
    return _shifted(np.right_shift, _unsigned(x), amount, np.int8(0))


def make_complex(real: Any, imag: Any) -> Any:
    # real + 1j*imag would turn an infinite part into NaN.
    result = np.empty(np.broadcast(real, imag).shape, np.complex128)
    result.real, result.imag = real, imag
    return result


def exp_approx(x: Any) -> Any:
    if x.dtype != np.float32:
        return np.exp(x)
    return np.exp2((x * np.float32(math.log2(math.e))).astype(np.float64))


def exp_flush(x: Any) -> Any:
    result = exp_approx(x)
    return np.where(result < 2.0**-126, 0.0, result) if x.dtype == np.float32 else result


def exp2_flush(x: Any) -> Any:
    result = np.exp2(x.astype(np.float64))
    return np.where(result < 2.0**-126, 0.0, result) if x.dtype == np.float32 else result


def logistic_approx(a: Any, x: Any) -> Any:
    return a / (1 + exp_approx(x).astype(x.dtype))


def join_bytes(*parts: Any) -> Any:
    return sum(_unsigned(part).astype(np.uint32) << 8 * at for at, part in enumerate(parts))


def permute_bytes(a: Any, b: Any, order: Any) -> Any:
    source = _unsigned(a) | _unsigned(b).astype(np.uint64) << 32
    places = ((order >> 4 * at & 7).astype(np.uint64) * 8 for at in range(4))
    return join_bytes(*((source >> place).astype(np.uint8) for place in places))


def rotate_right(x: Any, amount: Any) -> Any:
    twice = _unsigned(x).astype(np.uint64) * np.uint64(0x100000001)
    return twice >> (amount & 31).astype(np.uint64)


def pair_of(dtype: DType) -> Ufunc:
    def half(x: Any) -> Any:
        return np.where(np.isnan(x), 0x7FFF, encode(x, dtype).view(np.uint16)).astype(np.uint32)

    return lambda low, high: half(low) | half(high) << 16


def fma_of_pairs(dtype: DType) -> Ufunc:
    def half(shift: int, *words: Any) -> Any:
        raw = (np.asarray(word >> shift).astype(np.uint16).view(storage(dtype)) for word in words)
        a, b, c = (decode(each, dtype).astype(np.float64) for each in raw)
        return _single_to_odd(_sum_to_odd(a * b, c))

    return lambda *words: pair_of(dtype)(half(0, *words), half(16, *words))


def _single_to_odd(x: Any) -> Any:
    near = np.asarray(x, np.float32)
    moves = np.isfinite(near) & (near != x) & (_unsigned(near) & 1 == 0)
    toward = np.where(x > near, np.float32(np.inf), np.float32(-np.inf))
    return np.where(moves, np.nextafter(near, toward), near)


def elementwise(function: Callable[[float], float]) -> Ufunc:
    def apply(x: Any) -> Any:
        values = map(function, x.ravel().tolist())
        return np.fromiter(values, np.float64, x.size).reshape(x.shape)

    return apply


def lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # a pole, or too large
        return math.inf


def erfcinv(y: float) -> float:
    from statistics import NormalDist  # slow to import, and rarely needed

    if not 0 < y < 2:
        return math.inf if y == 0 else -math.inf if y == 2 else math.nan
    return 0.0 - NormalDist().inv_cdf(max(y / 2, math.ulp(0))) / math.sqrt(2)


def erfinv(y: float) -> float:
    size = abs(y)
    x = erfcinv(1 - size)
    if size < 0.5:  # a Newton step restores the digits that the subtraction lost
        x -= (math.erf(x) - size) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return math.copysign(x, y)


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_to_odd(a: Any, b: Any) -> Any:
    """A float64 sum whose last bit is set if it is inexact, so that it may be rounded again."""
    total, error = _two_sum(a, b)
    bits = np.asarray(total).view(np.int64)
    inexact = np.abs(error) > 0  # the error is NaN where the sum is not finite
    overshot = inexact & ((error < 0) != (total < 0))
    return np.asarray((bits - overshot) | inexact).view(np.float64)


def _halves(x: Any) -> tuple[Any, Any]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _rational_fma(a: float, b: float, c: float) -> float:
    (an, ad), (bn, bd), (cn, cd) = (x.as_integer_ratio() for x in (a, b, c))
    numerator = an * bn * cd + cn * ad * bd
    try:
        return numerator / (ad * bd * cd)
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a*b + c`, rounded once."""
    if a.dtype == np.float32:
        return _sum_to_odd(a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64))
    # Boldo and Melquiond's emulation, which holds while nothing overflows or underflows.
    a, b, c = np.broadcast_arrays(a, b, c)
    (a1, a0), (b1, b0), product = _halves(a), _halves(b), a * b
    total, error = _two_sum(c, product)
    result = total + _sum_to_odd(error, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0)
    finite = np.isfinite(a) & np.isfinite(b)
    ordinary = finite & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(ordinary, result, np.where(finite & np.isinf(c), c, product + c))
    extreme = ordinary & np.any([np.abs(np.frexp(x)[1]) > 300 for x in (a, b, c)], axis=0)
    result[extreme] = list(map(_rational_fma, *(x[extreme].tolist() for x in (a, b, c))))
    return result


def philox(seed: Any, stream: Any, counter: Any, lane: Any) -> Any:
    """Word `lane` of Philox4x32-10, keyed by `seed`, at the 128-bit count `stream:counter`."""
    low, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    k0, k1, c0, c1, c2, c3 = (
        word
        for pair in (seed, counter, stream)
        for word in (_unsigned(pair) & low, _unsigned(pair) >> half)
    )
    for _ in range(10):
        p, q = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (q >> half) ^ c1 ^ k0, q & low, (p >> half) ^ c3 ^ k1, p & low
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & low, (k1 + np.uint64(0xBB67AE85)) & low
    return np.choose(lane & 3, (c0, c1, c2, c3))
