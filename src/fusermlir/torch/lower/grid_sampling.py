"""`grid_sample`, and its gradients: a scatter to the image, and sums over channels for the grid."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.index import ONE, Expr, const
from fusermlir.scalars.dtypes import DType
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.indexing import Pairing, write
from fusermlir.torch.lower.interpolation import cubic_slopes, cubic_weights
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value, replaced, wrap
from fusermlir.torch.lower.windows import total_of

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """A pixel that a sample reads, along one axis."""

    place: Value  # always in range
    inside: Value
    weight: Value
    slope: Value  # of the weight, by the place in pixels


def _padded(place: Value, size: Value, padding: int, corners: bool) -> tuple[Value, Value]:
    """Where a place outside the image reads, and how fast that moves with the place."""
    rate = place.like(1)
    if padding == _REFLECTION:
        low, span = (0.0, (size - 1).apply("maximum", 1)) if corners else (-0.5, size)
        distance = (place - low).apply("abs")
        extra, is_odd = distance.apply("fmod", span), (distance / span).apply("fmod", 2) >= 1
        rate = (place < low).equals(is_odd).select(rate, -1)
        place = is_odd.select(span - extra, extra) + low
    if padding != _ZEROS:
        rate = rate * ((place > 0) & (place < size - 1)).select(place.like(1), 0)
        place = (place > 0).select(place.apply("minimum", size - 1), 0)  # NaN reads the first
    return place, rate


def _taps(
    at: Value, extent: Expr, mode: int, padding: int, corners: bool
) -> tuple[list[_Tap], Value]:
    """`at` runs from -1 to 1 over an axis of `extent`. The second result is its rate in pixels."""
    size = at.like(extent)
    rate = (size - 1 if corners else size) * 0.5
    place = (at + 1) * rate if corners else (at + 1) * rate - 0.5
    if mode != _CUBIC:  # which pads each of its pixels instead
        place, turn = _padded(place, size, padding, corners)
        rate = rate * turn
    first = place.apply("round" if mode == _NEAREST else "floor")
    t, one = place - first, at.like(1)
    if mode == _NEAREST:
        pixels, weights, slopes = [first], [one], [at.like(0)]
    elif mode == _LINEAR:
        pixels, weights, slopes = [first, first + 1], [first + 1 - place, t], [at.like(-1), one]
    else:
        pixels = [_padded(first + step, size, padding, corners)[0] for step in range(-1, 3)]
        weights, slopes = cubic_weights(t), cubic_slopes(t)
    taps = [
        _Tap(
            pixel.to(DType.I32).apply("maximum", 0).apply("minimum", extent - 1),
            (pixel >= 0) & (pixel < size),
            weight,
            slope,
        )
        for pixel, weight, slope in zip(pixels, weights, slopes, strict=True)
    ]
    return taps, rate


def _all_taps(
    out: Result, x: Value, grid: Value, *settings: Any
) -> tuple[list[list[_Tap]], list[Value]]:
    """For each axis of the image. The grid names them from the last to the first."""
    if x.nominal is not grid.nominal:
        raise FusionError("its grid has another dtype than its image")
    dims, shape = x.rank - 2, (grid.shape[0], ONE, *grid.shape[1:-1])
    parts = (grid.slice(dims + 1, part, 1).reshape(shape) for part in reversed(range(dims)))
    pairs = zip(parts, x.shape[2:], strict=True)
    found = [_taps(out.rounded(at), extent, *settings) for at, extent in pairs]
    return [taps for taps, _ in found], [rate for _, rate in found]


def _where_inside(corner: Sequence[_Tap], value: Value, factors: Sequence[Value]) -> Value:
    inside = reduce(operator.and_, (tap.inside for tap in corner))
    return inside.select(value * reduce(operator.mul, factors), 0)


def _weighted(out: Result, x: Value, taps: list[list[_Tap]], by: int | None = None) -> Value:
    """The samples, or their derivative `by` the coordinate on that axis."""

    def pixel(corner: Sequence[_Tap]) -> Value:
        places = {axis: tap.place for axis, tap in enumerate(corner, 2)}
        return x.gather(places, out.shape).widened()

    def factor(axis: int, tap: _Tap) -> Value:
        return tap.slope if axis == by else tap.weight

    def along_row(row: _Tap) -> Value:
        first, *rest = (
            (row.inside & tap.inside).select(pixel((row, tap)), 0) * factor(1, tap)
            for tap in taps[1]
        )
        return sum(rest, first)

    if len(taps[0]) == 4:  # cubic, which eager blends row by row
        return reduce(operator.add, (along_row(row) * factor(0, row) for row in taps[0]))
    terms = [
        _where_inside(corner, pixel(corner), list(itertools.starmap(factor, enumerate(corner))))
        for corner in itertools.product(*taps)
    ]
    # Eager starts a linear blend from +0.0, but for images on the CPU.
    from_zero = len(taps[0]) == 2 and (out.on_gpu or len(taps) == 3)
    return total_of(terms) if from_zero else reduce(operator.add, terms)


@lowers("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler", role=Role.COSTLY)
def _sample(
    out: Result,
    x: Value,
    grid: Value,
    mode: int = _LINEAR,
    padding: int = _ZEROS,
    corners: bool = True,
) -> Value:
    return _weighted(out, x, _all_taps(out, x, grid, mode, padding, corners)[0])


def _image_gradient(out: Result, grad: Value, taps: list[list[_Tap]]) -> Value:
    """One scatter, whose domain has an axis after the channels for each axis's taps."""
    dims = len(taps)
    counts = (const(len(line)) for line in taps)
    domain = out.shaped((*grad.shape[:2], *counts, *grad.shape[2:]))

    def spread(x: Value) -> Value:
        return x.placed((0, 1, *range(2 + dims, domain.rank)), domain.rank) if x.rank else x

    def chosen(axis: int, options: Sequence[Value]) -> Value:
        found, *others = map(spread, options)
        for number, other in enumerate(others, 1):
            found = domain.positions(axis).equals(number).select(other, found)
        return found

    corner = [
        _Tap(*(chosen(axis, options) for options in zip(*line, strict=True)))
        for axis, line in enumerate(taps, 2)
    ]
    shares = _where_inside(corner, spread(out.operand(grad)), [tap.weight for tap in corner])
    at = Pairing(domain.shape, (0, 1, *[-1] * dims), [tap.place for tap in corner])
    return write(
        out, out.operand(0).expand(out.shape), at, replace(shares, nominal=out.dtype), True
    )


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward", role=Role.COSTLY)
def _gradients(
    out: Result, grad: Value, x: Value, grid: Value, mode: int, padding: int, corners: bool, _: Any
) -> tuple[Value, Value]:
    taps, rates = _all_taps(out, x, grid, mode, padding, corners)
    to_image = _image_gradient(out, grad, taps)
    if mode == _NEAREST:
        return to_image, out.operand(0)
    sums = (
        (out.operand(grad) * _weighted(out.shaped(grad.shape), x, taps, by)).reduce("sum", [1])[0]
        for by in range(len(taps))
    )
    parts = [
        (total.reshape(replaced(grad.shape, 1, 1)) * rate).reshape((*total.shape, ONE)).ssa
        for total, rate in zip(sums, rates, strict=True)
    ]
    joined = out.builder.make(ft.CatOp, parts[::-1], grid.shape, axis=grid.rank - 1)
    return to_image, wrap(out.builder, joined)


@lowers("cudnn_grid_sampler_backward", role=Role.COSTLY)
def _cudnn_gradients(out: Result, x: Value, grid: Value, grad: Value) -> tuple[Value, Value]:
    return _gradients(out, grad, x, grid, _LINEAR, _ZEROS, True, None)
