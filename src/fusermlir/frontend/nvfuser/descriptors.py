"""nvFuser's description of a layout: contiguity and stride order."""

import operator
from collections.abc import Sequence
from typing import Any

from fusermlir.errors import FusionError


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and `stride_order` with which `define_tensor` describes such a tensor."""
    if len(sizes) != len(strides):
        raise FusionError(f"got {len(sizes)} sizes but {len(strides)} strides")
    if any(stride < 0 for stride in strides):
        raise FusionError(f"strides cannot be negative, got {list(strides)}")
    axes = range(len(sizes))
    order = sorted((axis for axis in axes if strides[axis]), key=lambda axis: -strides[axis])
    for axis in axes:
        if not strides[axis]:
            order.insert(axis, axis)
    contiguity = compute_contiguity([sizes[a] for a in order], [strides[a] for a in order])
    return contiguity, [len(order) - 1 - order.index(axis) for axis in axes]


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """For each axis, whether it follows the next inner one without a gap; None if it repeats."""
    if len(sizes) != len(strides):
        raise FusionError(f"got {len(sizes)} sizes but {len(strides)} strides")
    contiguity: list[bool | None] = []
    dense = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1 or stride == 0:
            contiguity.append(None)
        else:
            contiguity.append(stride == dense)
            dense = size * stride
    return contiguity[::-1]


def declaration(sizes: Sequence[int], strides: Sequence[int], static: bool) -> dict[str, Any]:
    """`define_tensor`'s keywords for a tensor with these sizes and strides."""
    if any(size < -1 for size in sizes):
        raise FusionError(f"a size must be -1 or more, got {list(sizes)}")
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    keywords = {"shape": [n if static or n == 1 else -1 for n in sizes], "contiguity": contiguity}
    if stride_order != sorted(stride_order, reverse=True):
        keywords["stride_order"] = stride_order
    return keywords


def memory_order(stride_order: Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes from outermost to innermost. Entry i of `stride_order` is 0 if axis i is inmost."""
    places = [operator.index(place) for place in stride_order]
    wrapped = [place + rank if place < 0 else place for place in places]
    if sorted(wrapped) != list(range(rank)):
        raise FusionError(f"stride_order must be a permutation of {rank} axes, got {places}")
    return tuple(wrapped.index(place) for place in reversed(range(rank)))
