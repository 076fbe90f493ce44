"""`F.unfold`, `F.fold` and the gradient of `Tensor.unfold`, as views and a few shifted sums.

Torch's own decompositions index by tensors. NotImplemented leaves an op to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

_MOST_OVERLAPS = 49  # windows that hold one element


def _overlaps(size: int, step: int) -> int:
    return -(-size // step)


def _overlap_add(windows: Tensor, axis: int, length: int, step: int) -> Tensor:
    """The windows count along `axis` and run along the last. One step of each is a plain row."""
    size, axes = windows.shape[-1], windows.ndim - 1
    windows = F.pad(windows.movedim(axis, -2), (0, -size % step))
    rows = (piece.flatten(-2) for piece in torch.split(windows, step, -1))
    shifted = (
        F.pad(row, (n * step, length - n * step - row.shape[-1])) for n, row in enumerate(rows)
    )
    return reduce(torch.add, shifted).movedim(-1, axis % axes)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
    is_plain = isinstance(size, int) and isinstance(step, int) and size and len(shape)
    if not is_plain or not grad.is_floating_point() or _overlaps(size, step) > _MOST_OVERLAPS:
        return NotImplemented
    total = _overlap_add(_widened(grad), dim % len(shape), shape[dim], step)
    return total.to(grad.dtype).contiguous()


def _im2col(x: Tensor, *geometry: Sequence[int]) -> Any:
    size, dilation, (rows, columns), stride = geometry
    x = F.pad(x, (columns, columns, rows, rows))
    for axis, n, gap, step in zip((x.ndim - 2, x.ndim - 1), size, dilation, stride, strict=True):
        x = x.unfold(axis, gap * (n - 1) + 1, step)[..., ::gap]
    return (
        x.movedim((-2, -1), (-4, -3))
        .clone(memory_format=torch.contiguous_format)
        .flatten(-2)
        .flatten(-4, -2)
    )


def _col2im(x: Tensor, shape: Sequence[int], *geometry: Sequence[int]) -> Any:
    size, dilation, padding, stride = geometry
    overlaps = _overlaps(size[0], stride[0]) * _overlaps(size[1], stride[1])
    if not x.is_floating_point() or max(dilation) > 1 or overlaps > _MOST_OVERLAPS:
        return NotImplemented
    lengths = [n + 2 * margin for n, margin in zip(shape, padding, strict=True)]
    counts = [(n - k) // step + 1 for n, k, step in zip(lengths, size, stride, strict=True)]
    total = _widened(x).reshape(*x.shape[:-2], x.shape[-2] // math.prod(size), *size, *counts)
    total = total.movedim((-4, -3), (-2, -1))
    for side in (1, 0):
        total = _overlap_add(total, x.ndim - 1 + side, lengths[side], stride[side])
    cropped = F.pad(total, (-padding[1], -padding[1], -padding[0], -padding[0]))
    return cropped.to(x.dtype).contiguous()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.unfold_backward.default: _unfold_backward,
    aten.im2col.default: _im2col,
    aten.col2im.default: _col2im,
}
