"""Pooling as strided slices, and its gradients as sums of shifted selects. Large windows reduce.

Torch spells pooling in one dimension as pooling in two.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.index import Expr, Index, const, dense_strides, dot, maximum, minimum
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.pool_offsets import (
    MOST_OFFSETS,
    max_pool_backward_from_offsets,
    max_pool_with_offsets,
    per_axis,
)
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value
from fusermlir.torch.lower.windows import LARGEST_WRITTEN_OUT, Run, Tap, Windows, total_of

pools = partial(lowers, role=Role.COSTLY)

Seen = Callable[[Value], Value]


class _Window(NamedTuple):
    """Along one axis."""

    axis: int
    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def corner(self) -> Expr:
        """Where in the image the window of each element of the result starts."""
        return ft.coordinate(self.axis) * self.stride - self.padding

    @property
    def sharers(self) -> int:
        """How many windows may reach over one element."""
        return -(-self.span // self.stride)


def _windows(
    out: Result, dims: int, size: Any, stride: Any, padding: Any, dilation: Any = 1
) -> list[_Window]:
    numbers = (per_axis(given, dims) for given in (size, stride or size, padding, dilation))
    windows = list(map(_Window, range(out.rank - dims, out.rank), *numbers))
    if not all(isinstance(number, int) for window in windows for number in window):
        raise FusionError("its window is not a constant")
    return windows


def floats(x: Value) -> Value:
    if x.dtype.kind is not Kind.FLOAT:
        raise FusionError("it pools integers")
    return x


def flat_position(places: Sequence[Expr], shape: Index) -> Expr:
    """In row-major order, among the last axes of `shape`."""
    return dot(places, dense_strides(shape[-len(places) :]))


def own_position(out: Result, dims: int) -> Expr:
    return flat_position([ft.coordinate(a) for a in range(out.rank - dims, out.rank)], out.shape)


def _sizes(windows: Sequence[_Window]) -> Index:
    return tuple(const(w.size) for w in windows)


def _large(out: Result, x: Value, windows: Sequence[_Window]) -> Windows | None:
    if math.prod(w.size for w in windows) <= LARGEST_WRITTEN_OUT:
        return None
    runs = [Run(w.axis, x.shape[w.axis], w.corner, const(w.size), w.dilation) for w in windows]
    return Windows(out, runs)


def _axis_by_axis(windows: Sequence[_Window]) -> list[Sequence[_Window]] | None:
    """Large windows that overlap much, as passes along one axis each. The last axis goes first."""
    large = math.prod(w.size for w in windows) > LARGEST_WRITTEN_OUT
    if not large or not all(2 * w.stride <= w.size <= LARGEST_WRITTEN_OUT for w in windows):
        return None
    done = [_Window(w.axis, 1, 1, 0, 1) for w in windows]
    return [[windows[n], *done[n + 1 :]] for n in reversed(range(len(windows)))]


def _taps(x: Value, shape: Index, windows: Sequence[_Window], fill: float) -> Iterator[Value]:
    """For each place in the window, in row-major order, that element of every window."""
    reach = [(shape[w.axis] - 1) * w.stride + w.span for w in windows]
    framed = x.pad([w.padding for w in windows], (*shape[: -len(windows)], *reach), fill)
    for places in itertools.product(*(range(w.size) for w in windows)):
        tap = framed
        for place, w in zip(places, windows, strict=True):
            tap = tap.slice(w.axis, place * w.dilation, shape[w.axis], w.stride)
        yield tap


def _gathered(
    out: Result,
    grad: Value,
    windows: Sequence[_Window],
    takes: Callable[[Result, Seen, list[Expr]], Value | None],
) -> Value:
    """The sum of `grad` over the windows that hold each element, where `takes` is true.

    `takes` is given the domain, a way to see a tensor of the windows from there, and the elements'
    distances from their window's corner.
    """
    framed = [ft.coordinate(w.axis) + w.padding for w in windows]

    def term(domain: Result, seen: Seen, steps: Sequence[Expr | int]) -> Value:
        distances = [
            at % w.stride + back * w.stride
            for at, back, w in zip(framed, steps, windows, strict=True)
        ]
        share, taken = seen(grad).widened(), takes(domain, seen, distances)
        return share if taken is None else taken.select(share, 0)

    def shifted(steps: Sequence[int], x: Value) -> Value:
        for w in windows:
            x = x.repeat_each(w.axis, w.stride)
        shifts = [back * w.stride - w.padding for back, w in zip(steps, windows, strict=True)]
        return x.pad(shifts, out.shape)

    if math.prod(w.sharers for w in windows) > LARGEST_WRITTEN_OUT:
        runs = [
            Run(w.axis, grad.shape[w.axis], at // w.stride, const(w.sharers), -1)
            for at, w in zip(framed, windows, strict=True)
        ]
        return Windows(out, runs).total(lambda tap: term(tap.domain, tap.read, tap.offsets))
    every = itertools.product(*(range(w.sharers) for w in windows))
    return total_of(term(out, partial(shifted, steps), steps) for steps in every)


def _best(out: Result, x: Value, windows: Sequence[_Window]) -> tuple[Value, Value]:
    """Each window's maximum and its place. As in torch, the last NaN wins, else the first best."""
    x = floats(x).rounded()

    def offset(tap: Tap) -> Expr:
        return flat_position(tap.offsets, _sizes(windows))

    passes = _axis_by_axis(windows)
    if not passes and (large := _large(out, x, windows)):
        return large.best(x, offset)
    best, place, count = x, None, 1  # of the places that the passes so far have told apart
    for part in passes or [windows]:
        domain = out.shaped((*x.shape[: part[0].axis], *out.shape[part[0].axis :]))
        taps = [tap.widened() for tap in _taps(best.to(x.dtype), domain.shape, part, -math.inf)]
        places: list[Any] = [number * count for number in range(len(taps))]
        if place is not None:
            places = [*map(operator.add, _taps(place, domain.shape, part, 0), places)]
        done = [w for w in windows if w.axis >= part[0].axis]
        first_inside = [(maximum(-w.corner, 0) + w.dilation - 1) // w.dilation for w in done]
        first = domain.evaluated(flat_position(first_inside, _sizes(done))).to(DType.I32)
        best, place = taps[0], first if place is None else first.apply("maximum", places[0])
        for tap, its in zip(taps[1:], places[1:], strict=True):
            place = ((tap > best) | tap.apply("isnan")).select(its, place)
            best = best.apply("maximum", tap)
        count *= len(taps)
    assert place is not None
    return best, place


@pools(max_pool_with_offsets)
def _max_pool_with_offsets(out: Result, x: Value, *geometry: Any) -> tuple[Value, Value]:
    return _best(out, x, _windows(out, len(geometry[0]), *geometry[:4]))


@pools(max_pool_backward_from_offsets)
def _max_pool_backward_from_offsets(
    out: Result, grad: Value, offsets: Value, size: Any, *geometry: Any
) -> Value:
    windows = _windows(out, len(geometry[0]), *geometry[:4])

    def takes(domain: Result, seen: Seen, distances: list[Expr]) -> Value:
        parts = []
        for distance, w, weight in zip(
            distances, windows, dense_strides(_sizes(windows)), strict=True
        ):
            d = domain.evaluated(distance).to(DType.I32)
            # Past any offset where no place of the window is at that distance.
            is_place = d.apply("mod", w.dilation).equals(0) & (d < w.span)
            parts.append(is_place.select(d / w.dilation, MOST_OFFSETS) * weight)
        return seen(offsets).to(DType.I32).equals(reduce(operator.add, parts))

    return _gathered(out, grad, windows, takes)


def _max_pool(
    dims: int,
    out: Result,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    windows = _windows(out, dims, kernel_size, stride, padding, dilation)
    best, place = _best(out, x, windows)
    index = out.evaluated(flat_position([w.corner for w in windows], x.shape))
    weights = dense_strides(_sizes(windows)), dense_strides(x.shape[-dims:])
    for w, within, in_image in zip(windows, *weights, strict=True):
        index += (place / within).apply("mod", w.size).to(DType.I64) * (in_image * w.dilation)
    return best, index


def _max_pool_backward(dims: int, out: Result, grad: Value, x: Value, *rest: Any) -> Value:
    *geometry, _, indices = rest

    def takes(domain: Result, seen: Seen, _: object) -> Value:
        return seen(indices).equals(domain.evaluated(own_position(out, dims)))

    return _gathered(out, grad, _windows(out, dims, *geometry), takes)


def _averaged(
    out: Result,
    total: Value,
    extents: Index,
    windows: Sequence[_Window],
    ceil: bool,
    padded: bool,
    by: Any,
) -> Value:
    """Each window's `total` over its count, which is smaller at the edges."""
    if by or (not ceil and (padded or not any(w.padding for w in windows))):
        return total / (by or math.prod(w.size for w in windows))

    def count(w: _Window) -> Value:
        margin = w.padding if padded else 0
        length = minimum(w.corner + w.size, extents[w.axis] + margin) - maximum(w.corner, -margin)
        return out.shaped(total.shape).evaluated(length)

    return total / reduce(operator.mul, map(count, windows)).to(total.dtype)


def _avg_pool(
    dims: int,
    out: Result,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    windows = _windows(out, dims, kernel_size, stride, padding)
    passes, total = _axis_by_axis(windows), floats(x)
    if not passes and (large := _large(out, x, windows)):
        total = large.total(lambda tap: out.operand(tap.read(x)))
    else:
        for part in passes or [windows]:
            shape = (*x.shape[: part[0].axis], *out.shape[part[0].axis :])
            total = total_of(map(out.operand, _taps(total, shape, part, 0)))
    mean = _averaged(out, total, x.shape, windows, ceil_mode, count_include_pad, divisor_override)
    # On the CPU eager adds it to +0.0, which shows only with a negative divisor.
    return mean if out.on_gpu or (divisor_override or 1) > 0 else total_of([mean])


def _avg_pool_backward(dims: int, out: Result, grad: Value, x: Value, *geometry: Any) -> Value:
    windows = _windows(out, dims, *geometry[:3])
    share = _averaged(out, out.operand(grad), out.shape, windows, *geometry[3:])

    def takes(domain: Result, _: object, distances: list[Expr]) -> Value | None:
        pairs = zip(distances, windows, strict=True)
        tests = [domain.evaluated(d) < w.size for d, w in pairs if w.size % w.stride]
        return reduce(operator.and_, tests) if tests else None

    return _gathered(out, share, windows, takes)


for _dims in (2, 3):
    pools(f"max_pool{_dims}d_with_indices")(partial(_max_pool, _dims))
    pools(f"max_pool{_dims}d_with_indices_backward")(partial(_max_pool_backward, _dims))
    pools(f"avg_pool{_dims}d")(partial(_avg_pool, _dims))
    pools(f"avg_pool{_dims}d_backward")(partial(_avg_pool_backward, _dims))
