"""Pooling whose windows follow from the sizes of the image and of the result."""

from __future__ import annotations

from functools import partial
from typing import Any

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.index import ZERO, Expr, Index, ceil_div, const, product
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.pooling import flat_position, floats, own_position
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value
from fusermlir.torch.lower.windows import Run, Windows, total_of


def _ratios(large: Index, small: Index, dims: int) -> list[int] | None:
    """The size of the windows, if they tile the image."""
    pairs = [(a.constant, b.constant) for a, b in zip(large[-dims:], small[-dims:], strict=True)]
    ratios = [a // b for a, b in pairs if a and b and not a % b]
    return ratios if len(ratios) == dims else None


def _overlap(axis: int, own: Expr, theirs: Expr) -> Run:
    """The elements of an axis of extent `theirs` that each of `own` overlaps. That is mutual, so
    it serves the gradient too."""
    if own is ZERO or theirs is ZERO:
        raise FusionError("its image is empty")
    longest = ceil_div(theirs, own) + 1
    if (n := own.constant) and (m := theirs.constant):
        longest = const(max(-(-(at + 1) * m // n) - at * m // n for at in range(n)))
    at = ft.coordinate(axis)
    return Run(axis, theirs, at * theirs // own, longest, end=ceil_div((at + 1) * theirs, own))


def _overlaps(out: Result, other: Index, dims: int) -> list[Run]:
    return [_overlap(a, out.shape[a], other[a]) for a in range(out.rank - dims, out.rank)]


def _areas(pooled: Result, image: Index, dims: int) -> Value:
    lengths = (run.end - run.first for run in _overlaps(pooled, image, dims) if run.end)
    return pooled.coefficient(pooled.evaluated(product(lengths)))


def _sum_of_overlaps(out: Result, x: Value, dims: int) -> Value:
    return Windows(out, _overlaps(out, x.shape, dims)).total(lambda tap: tap.read(x).widened())


def _average(dims: int, out: Result, x: Value, output_size: Any) -> Value:
    ratios = _ratios(floats(x).shape, out.shape, dims)
    if ratios is None:
        return _sum_of_overlaps(out, x, dims) / _areas(out, x.shape, dims)
    apart = (const(n) for pair in zip(out.shape[-dims:], ratios, strict=True) for n in pair)
    tiles = out.operand(x).reshape((*out.shape[:-dims], *apart))
    return tiles.reduce("sum", range(x.rank - dims + 1, tiles.rank, 2))[0] / product(ratios)


def _average_backward(dims: int, out: Result, grad: Value, x: Value) -> Value:
    ratios = _ratios(out.shape, grad.shape, dims)
    if ratios is None:
        areas = _areas(out.shaped(grad.shape), out.shape, dims)
        return _sum_of_overlaps(out, out.operand(grad) / areas, dims)
    share = total_of([out.operand(grad) / product(ratios)])
    for axis, ratio in enumerate(ratios, out.rank - dims):
        share = share.repeat_each(axis, ratio)
    return share


def _maximum(dims: int, out: Result, x: Value, output_size: Any) -> tuple[Value, Value]:
    windows = Windows(out, _overlaps(out, x.shape, dims))
    return windows.best(floats(x).rounded(), lambda tap: flat_position(tap.places, x.shape))


def _maximum_backward(dims: int, out: Result, grad: Value, x: Value, indices: Value) -> Value:
    own = own_position(out, dims)
    return Windows(out, _overlaps(out, grad.shape, dims)).total(
        lambda tap: (
            tap.read(indices).equals(tap.domain.evaluated(own)).select(tap.read(grad).widened(), 0)
        )
    )


for _dims in (2, 3):
    lowers(f"_adaptive_avg_pool{_dims}d", role=Role.COSTLY)(partial(_average, _dims))
    lowers(f"_adaptive_avg_pool{_dims}d_backward")(partial(_average_backward, _dims))
    lowers(f"adaptive_max_pool{_dims}d", role=Role.COSTLY)(partial(_maximum, _dims))
    lowers(f"adaptive_max_pool{_dims}d_backward", role=Role.COSTLY)(
        partial(_maximum_backward, _dims)
    )
