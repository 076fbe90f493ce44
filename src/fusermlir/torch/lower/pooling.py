"""Pooling in two dimensions, as strided slices; its gradients, as sums of shifted selects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.index import Expr, Index, const, maximum, minimum
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.pool_offsets import max_pool_backward_from_offsets, max_pool_with_offsets
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value, wrap

_LARGEST_WINDOW = 49  # each element of a window is an op of its own

pools = partial(lowers, role=Role.COSTLY)


class _Window(NamedTuple):
    """Along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def _windows(size: Any, stride: Any, padding: Any, dilation: Any = 1) -> tuple[_Window, _Window]:
    def pair(given: Any) -> list[Any]:
        return (list(given) * 2)[:2] if isinstance(given, Sequence) else [given] * 2

    rows, columns = map(_Window, *map(pair, (size, stride or size, padding, dilation)))
    if not all(isinstance(number, int) for number in (*rows, *columns)):
        raise FusionError("its window is not a constant")
    if rows.size * columns.size > _LARGEST_WINDOW:
        raise FusionError(f"its window has over {_LARGEST_WINDOW} elements")
    return rows, columns


def _taps(x: Value, shape: Index, windows: Sequence[_Window], fill: float) -> Iterator[Value]:
    """For each place in the window, in row-major order, that element of every window."""
    reach = [(n - 1) * w.stride + w.span for n, w in zip(shape[-2:], windows, strict=True)]
    framed = x.pad([w.padding for w in windows], (*shape[:-2], *reach), fill)
    for places in product(*(range(w.size) for w in windows)):
        tap = framed
        for axis, place, w in zip((x.rank - 2, x.rank - 1), places, windows, strict=True):
            tap = tap.slice(axis, place * w.dilation, shape[axis], w.stride)
        yield tap


def _total(terms: Iterable[Value]) -> Value:
    """From +0.0, as eager adds."""
    first, *rest = terms
    return sum(rest, first + 0)


def _gathered(
    out: Result, grad: Value, windows: Sequence[_Window], takes: Callable[..., Value | None]
) -> Value:
    """The sum of `grad` over the windows that hold each element, where `takes` is true.

    `takes` is given a way to see a tensor of the windows from the elements, and the elements' row
    and column from their window's corner.
    """
    terms = []
    for steps in product(*(range(-(-w.span // w.stride)) for w in windows)):

        def seen(x: Value, steps: tuple[int, ...] = steps) -> Value:
            for axis, w in zip((x.rank - 2, x.rank - 1), windows, strict=True):
                x = x.repeat_each(axis, w.stride)
            shifts = [back * w.stride - w.padding for back, w in zip(steps, windows, strict=True)]
            return x.pad(shifts, out.shape)

        def distance(at: Expr, back: int, w: _Window) -> Expr:
            return (at + w.padding) % w.stride + back * w.stride

        places = [
            out.positions(axis, partial(distance, back=back, w=w))
            for axis, back, w in zip((-2, -1), steps, windows, strict=True)
        ]
        term, taken = seen(grad).widened(), takes(seen, *places)
        terms.append(term if taken is None else taken.select(term, 0))
    return _total(terms)


def _best(out: Result, x: Value, windows: Sequence[_Window]) -> tuple[Value, Value]:
    """Each window's maximum and its place. As in torch, the last NaN wins, else the first best."""
    if x.dtype.kind is not Kind.FLOAT:
        raise FusionError("it pools integers")
    rows, columns = windows
    taps = [tap.widened() for tap in _taps(x.rounded(), out.shape, windows, -math.inf)]

    def first_inside(at: Expr, w: _Window) -> Expr:
        return (maximum(w.padding - at * w.stride, 0) + w.dilation - 1) // w.dilation

    row = out.positions(-2, lambda at: first_inside(at, rows) * columns.size)
    place = (row + out.positions(-1, lambda at: first_inside(at, columns))).to(DType.I32)
    best = taps[0]
    for number, tap in enumerate(taps[1:], 1):
        place = ((tap > best) | tap.apply("isnan")).select(number, place)
        best = best.apply("maximum", tap)
    return best, place


@pools(max_pool_with_offsets)
def _max_pool_with_offsets(out: Result, x: Value, *geometry: Any) -> tuple[Value, Value]:
    return _best(out, x, _windows(*geometry[:4]))


@pools(max_pool_backward_from_offsets)
def _max_pool_backward_from_offsets(
    out: Result, grad: Value, offsets: Value, size: Any, *geometry: Any
) -> Value:
    rows, columns = windows = _windows(*geometry[:4])

    def takes(seen: Callable[[Value], Value], *distances: Value) -> Value:
        # Far past any offset where no place of the window is at that distance.
        row, column = (
            ((d.apply("mod", w.dilation).equals(0)) & (d < w.span)).select(d / w.dilation, 256)
            for d, w in zip((d.to(DType.I32) for d in distances), windows, strict=True)
        )
        return seen(offsets).to(DType.I32).equals(row * columns.size + column)

    return _gathered(out, grad, (rows, columns), takes)


@pools("max_pool2d_with_indices")
def _max_pool(
    out: Result,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    rows, columns = _windows(kernel_size, stride, padding, dilation)
    best, place = _best(out, x, (rows, columns))
    down, across = (
        v.to(DType.I64) for v in (place / columns.size, place.apply("mod", columns.size))
    )
    row = out.positions(-2, lambda at: at * rows.stride - rows.padding) + down * rows.dilation
    column = out.positions(-1, lambda at: at * columns.stride - columns.padding)
    return best, row * x.shape[-1] + column + across * columns.dilation


@pools("max_pool2d_with_indices_backward")
def _max_pool_backward(out: Result, grad: Value, x: Value, *rest: Any) -> Value:
    *geometry, _, indices = rest
    own = out.positions(-2, lambda at: at * out.shape[-1]) + out.positions(-1)
    return _gathered(out, grad, _windows(*geometry), lambda seen, *_: seen(indices).equals(own))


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

    def count(at: Expr, extent: Expr, w: _Window) -> Expr:
        start, margin = at * w.stride - w.padding, w.padding if padded else 0
        return minimum(start + w.size, extent + margin) - maximum(start, -margin)

    pooled = replace(out, shape=total.shape)
    rows, columns = (
        pooled.positions(axis, partial(count, extent=extents[axis], w=w))
        for axis, w in zip((-2, -1), windows, strict=True)
    )
    return total / (rows * columns).to(total.dtype)


@pools("avg_pool2d")
def _avg_pool(
    out: Result,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if x.dtype.kind is not Kind.FLOAT:
        raise FusionError("it pools integers")
    windows = _windows(kernel_size, stride, padding)
    total = _total(map(out.operand, _taps(x, out.shape, windows, 0)))
    return _averaged(out, total, x.shape, windows, ceil_mode, count_include_pad, divisor_override)


@pools("avg_pool2d_backward")
def _avg_pool_backward(out: Result, grad: Value, x: Value, *geometry: Any) -> Value:
    rows, columns = windows = _windows(*geometry[:3])
    share = _averaged(out, out.operand(grad), out.shape, windows, *geometry[3:])

    def takes(_: object, row: Value, column: Value) -> Value | None:
        whole = not any(w.size % w.stride for w in windows)
        return None if whole else (row < rows.size) & (column < columns.size)

    return _gathered(out, share, windows, takes)


def _ratios(large: Index, small: Index) -> list[int] | None:
    """The size of adaptive pooling's windows, if they tile the image."""
    pairs = [(a.constant, b.constant) for a, b in zip(large[-2:], small[-2:], strict=True)]
    ratios = [a // b for a, b in pairs if a and b and not a % b]
    return ratios if len(ratios) == 2 else None


def _overlaps(out: Result, axis: int, other: Expr) -> tuple[Value, Value, int]:
    """For each element, the first and the number of those it overlaps on an axis of extent `other`;
    and the largest such number."""
    own, theirs = out.shape[axis].constant, other.constant
    if not own or not theirs:
        raise FusionError("its window is not a constant")

    def count(at: Any) -> Any:
        return ((at + 1) * theirs + own - 1) // own - at * theirs // own

    first = out.positions(axis, lambda at: at * theirs // own)
    return first, out.positions(axis, count), max(map(count, range(own)))


def _areas(out: Result, image: Index) -> Value:
    rows, columns = (_overlaps(out, axis, image[axis])[1] for axis in (-2, -1))
    return out.coefficient(rows * columns)


def _sum_of_overlaps(out: Result, x: Value) -> Value:
    """Overlapping is mutual, so this serves windows that differ in size, and their gradient too."""
    (top, rows, tallest), (left, columns, widest) = (
        _overlaps(out, axis, x.shape[axis]) for axis in (-2, -1)
    )
    _windows((tallest, widest), 1, 0)
    axes, terms = (*range(x.rank - 2), -1, -1), []
    for down, across in product(range(tallest), range(widest)):
        row = top + (rows - 1).apply("minimum", down)
        column = left + (columns - 1).apply("minimum", across)
        tap = out.builder.make(ft.GatherOp, (x.ssa, row.ssa, column.ssa), out.shape, axes=axes)
        inside = (rows > down) & (columns > across)
        terms.append(inside.select(wrap(out.builder, tap).widened(), 0))
    return _total(terms)


@pools("_adaptive_avg_pool2d")
def _adaptive_pool(out: Result, x: Value, output_size: Any) -> Value:
    ratios = _ratios(x.shape, out.shape)
    if ratios is None:
        return _sum_of_overlaps(out, x) / _areas(out, x.shape)
    (down, across), (*outer, rows, columns) = ratios, out.shape
    tiles = out.operand(x).reshape((*outer, rows, const(down), columns, const(across)))
    return tiles.reduce("sum", [x.rank - 1, x.rank + 1])[0] / (down * across)


@lowers("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(out: Result, grad: Value, x: Value) -> Value:
    ratios = _ratios(out.shape, grad.shape)
    if ratios is None:
        areas = _areas(replace(out, shape=grad.shape), out.shape)
        return _sum_of_overlaps(out, out.operand(grad) / areas)
    down, across = ratios
    share = _total([out.operand(grad) / (down * across)])
    return share.repeat_each(out.rank - 2, down).repeat_each(out.rank - 1, across)
