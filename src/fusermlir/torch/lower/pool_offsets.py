"""Max pooling that saves a byte an element for its gradient, where torch's saves eight.

The byte is the maximum's place in its window. These functions define the two ops, and run them
if they cannot be fused. `geometry` is torch's: size, stride, padding, dilation and ceil mode. The
size has a number for each pooled axis.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

MOST_OFFSETS = 256
# Torch's op and its gradient, by the number of pooled axes.
MAX_POOLS = {
    2: (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default),
    3: (aten.max_pool3d_with_indices.default, aten.max_pool3d_with_indices_backward.default),
}


def per_axis(given: Any, dims: int) -> list[Any]:
    """One number stands for all axes."""
    return (list(given) * dims)[:dims] if isinstance(given, Sequence) else [given] * dims


def _axes(pooled: Tensor, *geometry: Any) -> Iterator[tuple[int, Tensor, int]]:
    """For each pooled axis, counted from the end: where the windows start, and their dilation."""
    dims = len(geometry[0])
    numbers = (per_axis(given, dims) for given in geometry[1:4])
    for axis, stride, padding, dilation in zip(range(-dims, 0), *numbers, strict=True):
        corners = torch.arange(pooled.shape[axis], device=pooled.device) * stride - padding
        yield axis, corners.view(-1, *[1] * (-1 - axis)), dilation


def max_pool_with_offsets(x: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    size = geometry[0]
    best, indices = MAX_POOLS[len(size)][0](x, *geometry)
    offsets = torch.zeros_like(indices)
    for axis, corners, dilation in _axes(best, *geometry):
        place = indices // math.prod(x.shape[axis:][1:]) % x.shape[axis]
        offsets = offsets * size[axis] + (place - corners) // dilation
    return best, offsets.to(torch.uint8)


def max_pool_backward_from_offsets(
    grad: Tensor, offsets: Tensor, shape: Sequence[int], *geometry: Any
) -> Any:
    size, offsets = geometry[0], offsets.long()
    indices = torch.zeros_like(offsets)
    for axis, corners, dilation in _axes(grad, *geometry):
        place = offsets // math.prod(size[axis:][1:]) % size[axis]
        indices = indices * shape[axis] + corners + place * dilation
    return MAX_POOLS[len(size)][1](grad, grad.new_empty(shape), *geometry, indices)
