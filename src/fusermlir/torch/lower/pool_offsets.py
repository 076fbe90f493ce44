"""Max pooling that saves a byte an element for its gradient, where torch's saves eight.

The byte is the maximum's place in its window. These functions define the two ops, and run them
if they cannot be fused. `geometry` is torch's: size, stride, padding, dilation and ceil mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _corners(pooled: Tensor, stride: Sequence[int], padding: Sequence[int]) -> list[Tensor]:
    rows, columns = (torch.arange(n, device=pooled.device) for n in pooled.shape[-2:])
    return [rows[:, None] * stride[0] - padding[0], columns * stride[-1] - padding[-1]]


def max_pool_with_offsets(x: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    size, stride, padding, dilation, _ = geometry
    best, indices = aten.max_pool2d_with_indices(x, *geometry)
    top, left = _corners(best, stride, padding)
    down, across = indices // x.shape[-1] - top, indices % x.shape[-1] - left
    return best, (down // dilation[0] * size[-1] + across // dilation[-1]).to(torch.uint8)


def max_pool_backward_from_offsets(
    grad: Tensor, offsets: Tensor, shape: Sequence[int], *geometry: Any
) -> Any:
    size, stride, padding, dilation, _ = geometry
    top, left = _corners(grad, stride, padding)
    row = top + offsets.long() // size[-1] * dilation[0]
    column = left + offsets.long() % size[-1] * dilation[-1]
    x = grad.new_empty(shape)
    return aten.max_pool2d_with_indices_backward(grad, x, *geometry, row * shape[-1] + column)
