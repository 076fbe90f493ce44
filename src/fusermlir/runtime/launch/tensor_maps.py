"""Describes buffers to the copy engine. A kernel gets the descriptions by value."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

from fusermlir.backend_nvptx import driver
from fusermlir.backend_nvptx.driver import Device
from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import Layout

MAP_BYTES = 128
_ADDRESSES_REMEMBERED = 64  # an allocator hands out the same few again and again
_LONGEST_AXIS = 1 << 31


def describer(device: Device, layout: Layout, rows: int) -> Callable[[int], bytes]:
    """Takes the buffer's address. The simulator reads only that back."""
    if max(layout.shape) >= _LONGEST_AXIS:
        raise FusionError(f"tiles cannot be copied from an axis of {max(layout.shape)} elements")
    if device.is_simulated:
        return lambda address: address.to_bytes(MAP_BYTES, "little")
    encode = partial(driver.tensor_map, layout.shape, layout.strides, layout.dtype.itemsize, rows)
    return lru_cache(_ADDRESSES_REMEMBERED)(encode)
