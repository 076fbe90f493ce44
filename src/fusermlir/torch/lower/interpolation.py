"""Changes of resolution. The gradient gathers too: each pixel asks those that may have read it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

from fusermlir.dialects import tensor as ft
from fusermlir.index import ONE, ZERO, Expr, Index, ceil_div, const, maximum, minimum
from fusermlir.scalars.dtypes import DType
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value, make, replaced
from fusermlir.torch.lower.windows import Run, Tap, Windows, total_of

T = TypeVar("T", Value, float)

_CUBIC_SLOPE = -0.75
_FINEST_STEP = 32  # steps of a 32nd of a pixel, or coarser, are worked out in integers
_MOST_TERMS = 64  # of a pixel's gradient, over all axes, before an axis becomes a reduction
# The neighbours that a kind reads, from the one at or before the position.
_NEIGHBOURS = {"nearest": (0,), "exact": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


def cubic_weights(t: T) -> list[T]:
    """Of the four pixels around a position that is `t` past the second."""
    a = _CUBIC_SLOPE

    def near(x: T) -> T:
        return ((a + 2) * x - (a + 3)) * x * x + 1

    def far(x: T) -> T:
        return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a

    return [far(t + 1), near(t), near(1 - t), far((1 - t) + 1)]


def cubic_slopes(t: Value) -> list[Value]:
    """The derivatives of `cubic_weights`."""
    a = _CUBIC_SLOPE

    def near(x: Value) -> Value:
        return (3 * (a + 2) * x - 2 * (a + 3)) * x

    def far(x: Value) -> Value:
        return (3 * a * x - 10 * a) * x + 8 * a

    return [far(t + 1), near(t), 0 - near(1 - t), 0 - far(2 - t)]


def _weights_of(kind: str, t: T) -> list[T]:
    return [1 - t, t] if kind == "linear" else cubic_weights(t)


def _blend(pixels: Iterable[Value], weights: Iterable[Value | None]) -> Value:
    pairs = zip(pixels, weights, strict=True)
    return reduce(operator.add, (x if w is None else x.widened() * w for x, w in pairs))


@dataclass(frozen=True)
class _Axis:
    """Position `j` of the result lies at about `(slope*j + offset) / unit` in the source."""

    axis: int
    kind: str
    source: Expr
    target: Expr
    corners: bool
    scale: float | None

    @cached_property
    def _ratio(self) -> tuple[Expr, Expr]:
        if self.scale:
            near = Fraction(self.scale).limit_denominator(1 << 24)
            return const(near.denominator), const(near.numerator)
        above, below = (maximum(n - int(self.corners), 1) for n in (self.source, self.target))
        if above.constant and below.constant:
            ratio = Fraction(above.offset, below.offset)
            return const(ratio.numerator), const(ratio.denominator)
        if times := (below // above).constant:
            return (const(1), const(times)) if above * times is below else (above, below)
        return above, below

    @cached_property
    def _line(self) -> tuple[Expr, Expr, Expr]:
        """The slope, the offset and the unit."""
        above, below = self._ratio
        if self.corners or self.kind == "nearest":
            return above, const(0), below
        return above * 2, above if self.kind == "exact" else above - below, below * 2

    @cached_property
    def is_exact(self) -> bool:
        """Whether eager's floats hold each position exactly."""
        below = self._ratio[1].offset
        return self._is_regular and not below & (below - 1)

    @cached_property
    def _is_regular(self) -> bool:
        """Whether the neighbours follow a short pattern, so that results can share their reads."""
        above, below = (n.constant for n in self._ratio)
        if not above or not below or below > _FINEST_STEP or (self.corners and self.source is ONE):
            return False
        if self.scale and self.scale != below / above:
            return False
        return above == 1 or not below & (below - 1)

    def _position(self, domain: Result, at: Expr) -> Value:
        """Rounded just as eager rounds it."""
        wide = DType.F32 if len(_NEIGHBOURS[self.kind]) == 1 else domain.dtype.widened
        number = partial(make, domain.builder, dtype=wide)
        if self.scale:
            step = number(1 / self.scale)
        else:
            ends = int(self.corners)
            step = number(self.source - ends) / number(maximum(self.target - ends, 1))
        place = domain.evaluated(at).to(wide)
        if self.corners or self.kind == "nearest":
            return place * step
        if self.kind == "exact":
            return (place + 0.5) * step
        position = (place + 0.5).apply("fma", step, -0.5)
        clamps = self.kind == "linear" and not self._is_regular
        return position.apply("maximum", 0) if clamps else position

    def _weights(self, domain: Result, at: Expr, whole: Value) -> Sequence[Value | None]:
        """Of the neighbours of position `at`, which lies at or after `whole`."""
        if self.kind not in ("linear", "cubic"):
            return [None]
        slope, offset, unit = self._line
        if self.is_exact:
            past = domain.evaluated((slope * at + offset) % unit).to(DType.I32)
            t = domain.coefficient(past) * (1 / unit.offset)
        else:
            t = self._position(domain, at) - domain.coefficient(whole)
        return _weights_of(self.kind, t)

    def taps(self, domain: Result, at: Expr) -> list[tuple[Value, Value | None]]:
        """The source's index and its weight, for each pixel that position `at` reads."""
        steps, last = _NEIGHBOURS[self.kind], self.source - 1
        if self._is_regular:
            slope, offset, unit = self._line
            before = (slope * at + offset) // unit
            whole = domain.evaluated(before)
            indices = [domain.evaluated(maximum(minimum(before + k, last), 0)) for k in steps]
        else:
            whole = self._position(domain, at).apply("floor").to(DType.I32)
            indices = [(whole + k).apply("clamp", 0, last) for k in steps]
        return list(zip(indices, self._weights(domain, at, whole), strict=True))

    @property
    def multiplies(self) -> bool:
        """Whether each pixel becomes a whole number of them."""
        times = self._ratio[1]
        return self._is_regular and not self.corners and self.target is self.source * times

    def multiplied(self, domain: Result, x: Value) -> Value:
        """By shifted views, and not by indices, so that neighbours share their reads."""
        at, times, steps = ft.coordinate(self.axis), self._ratio[1], _NEIGHBOURS[self.kind]
        spread = x.repeat_each(self.axis, times)
        if len(steps) == 1:
            return spread
        lag = times // 2
        whole = domain.evaluated((at - lag) // times)
        shifts = (replaced((ZERO,) * x.rank, self.axis, lag - times * k) for k in steps)
        pixels = {k: spread.pad(by, domain.shape) for k, by in zip(steps, shifts, strict=True)}
        # Past an edge, a pixel is the next one inwards.
        for k in sorted(steps, reverse=True):
            if k <= 0:
                pixels[k] = (whole >= -k).select(pixels[k], pixels[k + 1])
        for k in steps:
            if k > 0:
                pixels[k] = (whole < self.source - k).select(pixels[k], pixels[k - 1])
        return _blend(pixels.values(), self._weights(domain, at, whole))

    def collected(self, domain: Result, grad: Value) -> Value:
        """The gradient of `multiplied`, where its weights are the same constants for each pixel."""
        times, steps = self._ratio[1].offset, _NEIGHBOURS[self.kind]
        slope, offset, unit = (n.offset for n in self._line)
        lag, count = (times // 2 if len(steps) > 1 else 0), times * len(steps)
        first, own = lag - steps[-1] * times, domain.positions(self.axis)
        framed = grad.pad(
            replaced((ZERO,) * grad.rank, self.axis, -first),
            replaced(grad.shape, self.axis, self.target + count - times),
        )
        terms = []
        for place in range(count):
            term = framed.slice(self.axis, place, self.source, times).widened()
            if len(steps) > 1:
                whole, past = divmod(slope * (first + place) + offset, unit)
                weights, mine = _weights_of(self.kind, past / unit), steps.index(-whole)
                weight = term.like(weights[mine])
                # An edge also stands for the pixels beyond it.
                for edge, beyond in ((0, weights[:mine]), (self.source - 1, weights[mine + 1 :])):
                    if beyond:
                        weight = own.equals(edge).select(weight + sum(beyond), weight)
                term = term * weight
            terms.append(term)
        return total_of(terms)

    def readers(self) -> Run:
        """The positions of the result that may read each one of the source."""
        steps, (slope, offset, unit) = _NEIGHBOURS[self.kind], self._line
        first = ceil_div((ft.coordinate(self.axis) - steps[-1]) * unit - offset, slope)
        if self._is_regular:
            return Run(self.axis, self.target, first, ceil_div(unit * len(steps), slope))
        # Rounding moves a position across a border. Next to one, only `nearest` has any weight.
        spare = int(len(steps) == 1 or bool(self.scale))
        return Run(
            self.axis, self.target, first - spare, unit * len(steps) // slope + 1 + spare * 2
        )


def _axes(
    out: Result,
    source: Index,
    target: Index,
    mode: str,
    corners: bool,
    scales: Sequence[float] | None,
) -> list[_Axis]:
    kind, axes = mode.removeprefix("bi").removeprefix("tri").removeprefix("nearest-"), []
    for axis, scale in itertools.zip_longest(range(2, out.rank), scales or ()):
        old, new = source[axis], target[axis]
        # Where eager's kernels take a short cut, which ignores the scale.
        if source == target if out.on_gpu else old is new and kind != "cubic":
            continue
        doubles = kind == "nearest" and not out.on_gpu and new is old * 2
        axes.append(_Axis(axis, kind, old, new, corners, None if corners or doubles else scale))
    return axes


@lowers("fusermlir.interpolate", role=Role.COSTLY)
def _interpolate(out: Result, x: Value, shape: Any, *settings: Any) -> Value:
    axes = _axes(out, x.shape, out.shape, *settings)
    if all(axis.multiplies for axis in axes):
        for axis in reversed(axes):
            x = axis.multiplied(out.shaped(replaced(x.shape, axis.axis, axis.target)), x)
        return x
    taps = [axis.taps(out, ft.coordinate(axis.axis)) for axis in axes]

    def sample(chosen: dict[int, Value]) -> Value:
        if len(chosen) == len(axes):
            return x.gather(chosen, out.shape)
        axis, (indices, weights) = axes[len(chosen)].axis, zip(*taps[len(chosen)], strict=True)
        return _blend((sample(chosen | {axis: index}) for index in indices), weights)

    return sample({})


def _share(axis: _Axis, grad: Value, tap: Tap) -> Value:
    """What a position of the result passes back to one of the source."""
    own, given = tap.domain.positions(axis.axis), tap.read(grad).widened()
    taps = axis.taps(tap.domain, tap.places[0])
    hits = [index.to(DType.I64).equals(own) for index, _ in taps]
    weights = [hit.select(w, 0) for hit, (_, w) in zip(hits, taps, strict=True) if w is not None]
    weighted = given * reduce(operator.add, weights) if weights else given
    return reduce(operator.or_, hits).select(weighted, 0)


@lowers("fusermlir.interpolate_backward", role=Role.COSTLY)
def _gradient(out: Result, grad: Value, shape: Any, *settings: Any) -> Value:
    """Axis by axis, from the outermost, whose reads are whole rows."""
    room = _MOST_TERMS
    for axis in _axes(out, out.shape, grad.shape, *settings):
        readers, narrowed = axis.readers(), out.shaped(replaced(grad.shape, axis.axis, axis.source))
        most, count = min(room, _MOST_TERMS // 4), readers.longest.constant or _MOST_TERMS
        is_plain = axis.is_exact or len(_NEIGHBOURS[axis.kind]) == 1
        if axis.multiplies and is_plain and count <= most:
            grad = axis.collected(narrowed, grad)
        else:
            grad = Windows(narrowed, [readers], most).total(partial(_share, axis, grad))
        room = room // count if count <= most else _MOST_TERMS
    return grad
