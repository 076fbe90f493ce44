"""Searches, masked copies and reducing scatters, in terms of gathers, scans and plain scatters.

NotImplemented leaves an op to torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.torch.partition.symbols import UnknownSize, hint

aten = torch.ops.aten

_SPARE_STEPS = 3  # of a search in a dynamic size, which may grow this many doublings


def _is_repeated(x: Tensor, axis: int) -> bool:
    return statically_known_true(x.stride(axis) == 0) or statically_known_true(x.size(axis) == 1)


def _counts(x: Tensor, dim: int, index: Tensor, start: int) -> Tensor:
    """Of the updates to each element. An index that is expanded over rows is counted by row."""
    shape = list(x.shape)
    for axis in range(x.ndim):
        whole = statically_known_true((index.size(axis) == shape[axis]) & (shape[axis] > 0))
        if axis != dim % x.ndim and whole and _is_repeated(index, axis):
            index, shape[axis] = index.narrow(axis, 0, 1), 1
    counts = x.new_full(shape, start, dtype=torch.int32)
    return counts.scatter_add(dim, index, counts.new_ones(index.shape))


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _has_atomic(x: Tensor, reduce: str) -> bool:
    if x.is_complex():
        return reduce in ("sum", "mean")
    return x.is_floating_point() or x.dtype.itemsize >= 4


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """Products and extrema that include `x` have a lowering."""
    if not _has_atomic(x, reduce) or not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    if reduce in ("amax", "amin", "prod"):
        if include_self:
            return NotImplemented
        low, high = (-math.inf, math.inf) if x.is_floating_point() else _limits(x.dtype)
        neutral = {"amax": low, "amin": high, "prod": 1}[reduce]
        start = x.masked_fill(_counts(x, dim, index, 0) > 0, neutral)
        return start.scatter_reduce(dim, index, source, reduce)
    if reduce == "sum":
        start = x if include_self else x.masked_fill(_counts(x, dim, index, 0) > 0, 0)
        return start.scatter_add(dim, index, source)
    wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
    start = x.to(wide) if include_self else x.new_zeros(x.shape, dtype=wide)
    sums = start.scatter_add(dim, index, source.to(wide))
    counts = _counts(x, dim, index, int(include_self))
    rounding = None if x.is_floating_point() or x.is_complex() else "floor"
    means = sums.div(counts.clamp_min(1), rounding_mode=rounding).to(x.dtype)
    return means if include_self else torch.where(counts > 0, means, x)


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if not _has_atomic(x, reduce) or not x.ndim or x.ndim != source.ndim:
        return NotImplemented
    line = [index.numel() if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    index = index.long().reshape(line).expand(source.shape)
    return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)


def _ranks(mask: Tensor) -> tuple[Tensor, Any]:
    """Numbers the chosen rows from 1, and the others 0. A row is the last axes that `mask` is
    expanded over, as when it marks tokens; its width is the second result."""
    width = 1
    while mask.ndim and _is_repeated(mask, -1) and not statically_known_true(mask.size(-1) == 0):
        mask, width = mask[..., 0], width * mask.size(-1)
    mask = mask.reshape(mask.numel())
    dtype = torch.int32 if statically_known_true(mask.numel() < 2**31) else torch.int64
    return torch.where(mask, mask.cumsum(0, dtype=dtype), 0), width


def _rows_at(x: Tensor, width: Any, ranks: Tensor) -> Any:
    """Rows of the elements of `x` in order. Rank 0 is a row of zeros."""
    count = x.numel() // width
    rows = x.reshape(x.numel()).narrow(0, 0, count * width).view(count, width)
    return aten.index(aten.constant_pad_nd(rows, [0, 0, 1, 0]), [ranks])


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    ranks, width = _ranks(mask)
    rows = _rows_at(source, width, ranks)
    return torch.where(mask, rows.view(x.shape), x).contiguous()


def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[Any]) -> Any:
    (ranks, width), size = _ranks(mask.expand(grad.shape)), math.prod(shape)
    owners = torch.arange(1, ranks.numel() + 1, dtype=ranks.dtype, device=ranks.device)
    owners = aten.index_put(ranks.new_zeros(size // width + 1), [ranks], owners)
    taken = _rows_at(grad, width, owners[1:]).flatten()
    return aten.constant_pad_nd(taken, [0, size - taken.numel()]).view(shape)


def _steps(length: Any) -> int | None:
    """Enough halvings for `length`. A dynamic one is guarded to stay within them."""
    try:
        steps = int(hint(length)).bit_length() + _SPARE_STEPS * (not isinstance(length, int))
    except UnknownSize:
        return None
    return steps if length < 2**steps else None


def _searchsorted(
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    """It probes where eager does, so the two also agree on NaN and on a sequence out of order."""
    length = sequence.size(-1)
    if (steps := _steps(length)) is None:
        return NotImplemented
    common = torch.result_type(sequence, values)
    if not isinstance(values, Tensor):
        values = sequence.new_full((), values, dtype=common)
    values = values.to(common)

    def at(x: Tensor, index: Tensor) -> Any:
        return aten._unsafe_index(x, [index]) if x.ndim == 1 else x.gather(-1, index.long())

    low = values.new_zeros(values.shape, dtype=torch.int32 if steps < 31 else torch.int64)
    high = low + length
    for _ in range(steps):
        middle = (low + high) >> 1
        place = middle.clamp_max(length - 1)
        probe = at(sequence, place if sorter is None else at(sorter, place)).to(common)
        stays = (probe > values if right or side == "right" else probe >= values) | (low == high)
        low, high = torch.where(stays, low, middle + 1), torch.where(stays, middle, high)
    return low.to(torch.int32 if out_int32 else torch.int64).contiguous()


def _bucketize(values: Any, boundaries: Tensor, **options: Any) -> Any:
    return _searchsorted(boundaries, values, **options)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.scatter_reduce.two: _scatter_reduce,
    aten.index_reduce.default: _index_reduce,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten.searchsorted.Tensor: _searchsorted,
    aten.searchsorted.Scalar: _searchsorted,
    aten.bucketize.Tensor: _bucketize,
    aten.bucketize.Scalar: _bucketize,
}
