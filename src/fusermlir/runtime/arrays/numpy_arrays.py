"""NumPy arrays. They are always on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusermlir.backend_nvptx.driver import Device
from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import (
    HOST,
    Allocator,
    Argument,
    Layout,
    Library,
    Namespace,
    dtype_named,
)
from fusermlir.runtime.arrays.host_memory import address_of
from fusermlir.runtime.arrays.staging import StagingAllocator
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array, storage


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    try:
        return np.dtype(dtype.long_name)
    except TypeError:
        raise FusionError(
            f"NumPy has no {dtype.long_name}: cast the result to another dtype, pass torch"
            " tensors, or import ml_dtypes, which adds it"
        ) from None


def layout_of(array: Any) -> Layout:
    """Of an array whose strides are in bytes."""
    dtype = dtype_named(array.dtype.name)
    return Layout(dtype, array.shape, tuple(s // dtype.itemsize for s in array.strides))


def is_addressable(array: Any, address: int) -> bool:
    """Whether each element can be loaded whole. A field of a packed record cannot."""
    size = array.dtype.itemsize
    steps = [s for n, s in zip(array.shape, array.strides, strict=True) if n > 1]
    return bool(array.dtype.isnative) and not any(n % size for n in (address, *steps))


class NumPy(Library):
    name = "numpy"

    def describe(self, value: Any) -> Argument:
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):  # a slow import
            raise FusionError("is a masked array: pass its .filled() values")
        array, original = np.asarray(value), None
        layout = layout_of(array)
        if not is_addressable(array, address_of(array)):
            array, original = array.astype(array.dtype.newbyteorder("=")), value
            layout = layout_of(array)
        writable = array.flags.writeable and isinstance(value, np.ndarray)
        return Argument(array, self, HOST, layout, address_of(array), writable, original=original)

    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        return stored.view(numpy_dtype(dtype))

    def copy(self, argument: Argument) -> Any:
        return argument.value.copy(order="K")

    def namespace(self, device: int) -> Namespace:
        return Namespace(self.name, "cpu")

    def allocator(self, device: Device) -> Allocator:
        return StagingAllocator(self, device)


class _Stored(NumPy):
    """Its results stay in storage dtype."""

    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        return stored

    def copy(self, argument: Argument) -> Any:
        return stored_argument(super().copy(argument), argument.layout.dtype)


NUMPY = NumPy()
_STORED = _Stored()


def stored_argument(array: Array, dtype: DType | None) -> Argument:
    """Takes `array` as `dtype`, if that is how NumPy stores it."""
    if dtype is None or array.dtype != storage(dtype):
        return _STORED.describe(array)
    argument = _STORED.describe(array.view(np.int16) if dtype is DType.BF16 else array)
    return argument._replace(value=array, layout=argument.layout._replace(dtype=dtype))
