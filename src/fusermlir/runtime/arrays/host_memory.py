"""Any array's memory as a NumPy array in storage dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusermlir.backend_nvptx import driver
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.runtime.arrays.base import HOST, Argument, Layout
from fusermlir.scalars.numpy_types import Array, storage


class _Memory:
    """Shows NumPy an address, and keeps its owner alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self._owner = owner


def array_at(address: int, layout: Layout, owner: object, writable: bool = True) -> Array:
    dtype = storage(layout.dtype)
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    interface = {
        "version": 3,
        "data": (address, not writable),
        "typestr": dtype.str,
        "shape": layout.shape,
        "strides": tuple(stride * dtype.itemsize for stride in layout.strides),
    }
    return np.asarray(_Memory(interface, owner))


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def empty_like_memory(layout: Layout, address: int = 0) -> Array:
    """Fresh host memory with `layout`, aligned as `address` is."""
    low, high = layout.span()
    block = np.empty(high - low + WIDEST_ACCESS, np.uint8)
    first = address_of(block) - low
    return array_at(first + (address - first) % WIDEST_ACCESS, layout, block)


def download(device: driver.Device, address: int, layout: Layout) -> Array:
    low, high = layout.span()
    array = empty_like_memory(layout, address)
    device.download(address_of(array) + low, address + low, high - low)
    return array


def on_host(argument: Argument) -> Array:
    """The argument's own memory if it is on the host, and else a copy with the same strides."""
    if argument.device == HOST:
        return array_at(argument.address, argument.layout, argument, argument.writable)
    device = driver.device(argument.device)
    with device.current():
        device.synchronize()
        return download(device, argument.address, argument.layout)


def write_back(argument: Argument, array: Array) -> None:
    """Stores what `on_host` gave, which has changed since, into the argument."""
    if argument.device == HOST:
        return
    # The gaps between the elements may belong to another updated argument.
    latest = on_host(argument)
    latest[...] = array
    low, high = argument.layout.span()
    device = driver.device(argument.device)
    with device.current():
        device.upload(argument.address + low, address_of(latest) + low, high - low)
        device.synchronize()
