"""The functions of a complex number, as real arithmetic on its two parts.

The formulas avoid needless overflow and cancellation, and keep the sign of zero that chooses the
side of a branch cut. Those for inverse functions and `tanh` are Kahan's ("Branch Cuts for Complex
Elementary Functions", 1987), and the quotient is Smith's. Parts that are infinite or NaN give what
C's Annex G asks for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.tensor.matching import constant_of
from fusermlir.dialects.tensor.builder import Builder

_FAR, _RAISE = 2.0**100, 2.0**54  # the second makes a subnormal normal, and leaves 1 / _FAR small


@dataclass(frozen=True)
class Real:
    """A tensor with operators, which build ops."""

    value: SSAValue
    build: Builder

    def like(self, other: Real | float) -> Real:
        if isinstance(other, Real):
            return other
        return Real(self.build.constant(other, self.value), self.build)

    def apply(self, function: str, *others: Real | float) -> Real:
        operands = [self.like(other).value for other in others]
        return Real(self.build(function, self.value, *operands), self.build)

    def __add__(self, other: Real | float) -> Real:
        return self.apply("add", other)

    def __sub__(self, other: Real | float) -> Real:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __mul__(self, other: Real | float) -> Real:
        return self.apply("mul", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.apply("div", other)

    def __neg__(self) -> Real:
        return self.apply("neg")

    def __abs__(self) -> Real:
        return self.apply("abs")

    def __lt__(self, other: Real | float) -> Real:
        return self.apply("lt", other)

    def __gt__(self, other: Real | float) -> Real:
        return self.apply("gt", other)

    def __and__(self, other: Real) -> Real:
        return self.apply("bitwise_and", other)

    def __or__(self, other: Real) -> Real:
        return self.apply("bitwise_or", other)

    def equals(self, other: Real | float) -> Real:
        return self.apply("eq", other)


class Complex(NamedTuple):
    re: Real
    im: Real


def _where(test: Real, yes: Real | float, no: Real) -> Real:
    return test.apply("where", no.like(yes), no)


def _choose(test: Real, yes: Complex, no: Complex) -> Complex:
    return Complex(_where(test, yes.re, no.re), _where(test, yes.im, no.im))


def _number(value: float, like: Complex) -> Complex:
    return Complex(like.re.like(value), like.re.like(0))


def _scaled(z: Complex, factor: float) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _over_i(z: Complex) -> Complex:
    return Complex(z.im, -z.re)


def _is_zero(z: Complex) -> Real:
    return z.re.equals(0) & z.im.equals(0)


def _is_infinite(z: Complex) -> Real:
    return z.re.apply("isinf") | z.im.apply("isinf")


def _lacks_angle(z: Complex) -> Real:
    """Whether the imaginary part has no sine or cosine."""
    return (z.im - z.im).apply("isnan")


def _keeping_infinity(z: Complex, size: Real) -> Real:
    """`size * cos(z.im)`, which stays infinite with `z.re` whatever the angle."""
    return _where(z.re.apply("isinf") & _lacks_angle(z), size, size * z.im.apply("cos"))


def _keeping_zero(small: Real, large: Real) -> Real:
    """The product, which is zero with `small` even if `large` has overflowed."""
    sign = _where(large.apply("isnan"), 1, large.like(1).apply("copysign", large))
    return small * _where(small.equals(0), sign, large)


def _mul(z: Complex, w: Complex) -> Complex:
    return Complex(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def _div(z: Complex, w: Complex) -> Complex:
    # Turning both by a right angle puts the divisor's larger part first.
    steep = abs(w.re) < abs(w.im)
    (a, b), (c, d) = _choose(steep, _over_i(z), z), _choose(steep, _over_i(w), w)
    ratio = d / c
    size = c + d * ratio
    quotient = Complex((a + b * ratio) / size, (b - a * ratio) / size)
    return _choose(c.equals(0) & d.equals(0), Complex(a / 0, b / 0), quotient)


def _exp(z: Complex) -> Complex:
    # In two halves where the size may overflow though the parts do not.
    large = z.re > 80
    size = _where(large, z.re * 0.5, z.re).apply("exp")
    rest = _where(large, size, size.like(1))
    angle = _where(z.re.equals(-math.inf) & _lacks_angle(z), 0, z.im)
    imaginary = _where(angle.equals(0), angle, angle.apply("sin") * size * rest)
    return Complex(_keeping_infinity(Complex(z.re, angle), size) * rest, imaginary)


def _expm1(z: Complex) -> Complex:
    half = (z.im * 0.5).apply("sin")
    real = z.re.apply("expm1") * z.im.apply("cos") - half * half * 2
    return Complex(real, z.im.apply("sin") * z.re.apply("exp"))


def _by_range(z: Complex, huge: float, tiny: float, usual: float) -> Real:
    """One of these numbers, by the larger part."""
    large = abs(z.re).apply("maximum", abs(z.im))
    return _where(large > _FAR, huge, _where(large < 1 / _FAR, tiny, large.like(usual)))


def _within_range(z: Complex) -> Complex:
    """Scaled so that its size neither overflows nor loses bits."""
    factor = _by_range(z, 1 / 4, _RAISE, 1)
    return Complex(z.re * factor, z.im * factor)


def _log(z: Complex) -> Complex:
    large, small = abs(z.re).apply("maximum", abs(z.im)), abs(z.re).apply("minimum", abs(z.im))
    near_one = ((large - 1) * (large + 1) + small * small).apply("log1p") * 0.5
    scaled = _within_range(z)
    size = scaled.re.apply("hypot", scaled.im)
    far = size.apply("log") + _by_range(z, math.log(4), -math.log(_RAISE), 0)
    real = _where((size > 0.7) & (size < 1.4), near_one, far)
    return Complex(real, z.im.apply("atan2", z.re))


def _log1p(z: Complex) -> Complex:
    far = _log(Complex(z.re + 1, z.im))
    near = (z.re * (z.re + 2) + z.im * z.im).apply("log1p") * 0.5
    near = _where(_is_zero(z), z.re, near)
    return Complex(_where(z.re.apply("hypot", z.im) < 0.5, near, far.re), far.im)


def _sqrt(z: Complex) -> Complex:
    scaled = _within_range(z)
    large = ((abs(scaled.re) + scaled.re.apply("hypot", scaled.im)) * 0.5).apply("sqrt")
    large *= _by_range(z, 2, _RAISE**-0.5, 1)
    small = _where(large.equals(0), 0, abs(z.im) / large * 0.5)
    large, small = (_where(z.im.apply("isinf"), math.inf, part) for part in (large, small))
    left = z.re < 0
    return Complex(_where(left, small, large), _where(left, large, small).apply("copysign", z.im))


def _reciprocal(z: Complex) -> Complex:
    return _div(_number(1, z), z)


def _rsqrt(z: Complex) -> Complex:
    return _reciprocal(_sqrt(z))


_PLAIN_POWERS: dict[object, Callable[[Complex], Complex]] = {
    1: lambda z: z,
    2: lambda z: _mul(z, z),
    3: lambda z: _mul(_mul(z, z), z),
    -1: _reciprocal,
    -2: lambda z: _reciprocal(_mul(z, z)),
    0.5: _sqrt,
    -0.5: _rsqrt,
}


def _pow(z: Complex, w: Complex) -> Complex:
    plain = _PLAIN_POWERS.get(constant_of(w.re.value))
    if plain is not None and constant_of(w.im.value) == 0:
        return plain(z)
    power = _choose(_is_zero(z) & (w.re > 0), _number(0, z), _exp(_mul(w, _log(z))))
    return _choose(_is_zero(w), _number(1, z), power)


def _sinh(z: Complex) -> Complex:
    real = _where(z.re.equals(0) & _lacks_angle(z), z.re, _keeping_infinity(z, z.re.apply("sinh")))
    return Complex(real, _keeping_zero(z.im.apply("sin"), z.re.apply("cosh")))


def _cosh(z: Complex) -> Complex:
    sine = _where(z.re.equals(0) & _lacks_angle(z), 0, z.im.apply("sin"))
    real = _keeping_infinity(z, z.re.apply("cosh"))
    return Complex(real, _keeping_zero(sine, z.re.apply("sinh")))


def _tanh(z: Complex) -> Complex:
    tan, sinh = z.im.apply("tan"), z.re.apply("sinh")
    secant2 = tan * tan + 1
    size = secant2 * sinh * sinh + 1
    near = Complex(secant2 * z.re.apply("cosh") * sinh / size, tan / size)
    tail = tan / secant2 * 4 * (abs(z.re) * -2).apply("exp")
    near = Complex(_where(z.re.equals(0), z.re, near.re), _where(z.im.equals(0), z.im, near.im))
    tail = _where(z.re.apply("isinf") & _lacks_angle(z), _where(z.im < 0, -0.0, z.im.like(0)), tail)
    one = _where(z.re.apply("isinf") | z.im.apply("isfinite"), 1, z.re.like(math.nan))
    return _choose(abs(z.re) > 20, Complex(one.apply("copysign", z.re), tail), near)


def _roots_around_one(z: Complex) -> tuple[Complex, Complex]:
    return _sqrt(Complex(1 - z.re, -z.im)), _sqrt(Complex(z.re + 1, z.im))


def _asin(z: Complex) -> Complex:
    a, b = _roots_around_one(z)
    real = z.re.apply("atan2", a.re * b.re - a.im * b.im)
    finite = Complex(_where(z.re.equals(0), z.re, real), (a.re * b.im - a.im * b.re).apply("asinh"))
    far = Complex(z.re.apply("atan2", abs(z.im)), z.re.like(math.inf).apply("copysign", z.im))
    return _choose(_is_infinite(z), far, finite)


def _acos(z: Complex) -> Complex:
    a, b = _roots_around_one(z)
    real = _where(z.re.equals(0), math.pi / 2, a.re.apply("atan2", b.re) * 2)
    finite = Complex(real, (b.re * a.im - b.im * a.re).apply("asinh"))
    far = Complex(abs(z.im).apply("atan2", z.re), z.re.like(math.inf).apply("copysign", -z.im))
    return _choose(_is_infinite(z), far, finite)


def _acosh(z: Complex) -> Complex:
    angle, size = _acos(z)
    return Complex(abs(size), angle.apply("copysign", z.im))


def _atanh(z: Complex) -> Complex:
    x, y = abs(z.re), z.im
    distance = (1 - x).apply("hypot", y)
    real = (x / distance * 4 / distance).apply("log1p") * 0.25
    imaginary = y.apply("atan2", ((1 - x) * (x + 1) - y * y) * 0.5) * 0.5
    real = _where(_is_infinite(z) | x.equals(0), 0, real)
    quarter_turn = _where(y.apply("isnan"), y, y.like(math.pi / 2).apply("copysign", y))
    return Complex(real.apply("copysign", z.re), _where(_is_infinite(z), quarter_turn, imaginary))


COMPLEX_FUNCTIONS: dict[str, Callable[..., Complex | Real]] = {
    "add": lambda z, w: Complex(z.re + w.re, z.im + w.im),
    "sub": lambda z, w: Complex(z.re - w.re, z.im - w.im),
    "neg": lambda z: Complex(-z.re, -z.im),
    "conj": lambda z: Complex(z.re, -z.im),
    "mul": _mul,
    "div": _div,
    "pow": _pow,
    "where": _choose,
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "abs": lambda z: z.re.apply("hypot", z.im),
    "eq": lambda z, w: z.re.equals(w.re) & z.im.equals(w.im),
    "ne": lambda z, w: z.re.apply("ne", w.re) | z.im.apply("ne", w.im),
    "isfinite": lambda z: z.re.apply("isfinite") & z.im.apply("isfinite"),
    "isinf": _is_infinite,
    "isnan": lambda z: z.re.apply("isnan") | z.im.apply("isnan"),
    "isreal": lambda z: z.im.equals(0),
    "exp": _exp,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
    "log10": lambda z: _scaled(_log(z), 1 / math.log(10)),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "asin": _asin,
    "acos": _acos,
    "atan": lambda z: _over_i(_atanh(_times_i(z))),
    "asinh": lambda z: _over_i(_asin(_times_i(z))),
    "acosh": _acosh,
    "atanh": _atanh,
}
