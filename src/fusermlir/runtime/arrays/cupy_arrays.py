"""CuPy arrays, on CuPy's current stream and from its memory pool."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from fusermlir.backend_nvptx.driver import Device
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import Allocator, Argument, Ints, Layout, Library, Namespace
from fusermlir.runtime.arrays.numpy_arrays import is_addressable, layout_of, numpy_dtype
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array

cupy: Any = importlib.import_module("cupy")


class CuPy(Library):
    name = "cupy"

    def describe(self, value: Any) -> Argument:
        if not is_addressable(value, value.data.ptr):
            raise FusionError("has misaligned elements: pass a copy")
        return Argument(value, self, value.device.id, layout_of(value), value.data.ptr)

    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        with cupy.cuda.Device(device):
            return cupy.asarray(stored.view(numpy_dtype(dtype)))

    def copy(self, argument: Argument) -> Any:
        with cupy.cuda.Device(argument.device):
            return argument.value.copy(order="K")

    def namespace(self, device: int) -> Namespace:
        return Namespace(self.name, cupy.cuda.Device(device))

    def allocator(self, device: Device) -> Allocator:
        return _CuPyAllocator(self, device)


def _array(memory: Any, shape: Ints, strides: Ints, dtype: Any) -> Any:
    if 0 in shape:
        return cupy.ndarray(shape, dtype)
    return cupy.ndarray(shape, dtype, memory, tuple(s * dtype.itemsize for s in strides))


def _empty(shape: Ints, strides: Ints, dtype: Any) -> Any:
    size = dtype.itemsize
    for extent in shape:
        size *= extent
    return _array(cupy.cuda.alloc(size), shape, strides, dtype)


class _CuPyAllocator(Allocator):
    def __init__(self, library: Library, device: Device) -> None:
        super().__init__(library, device)
        self.empty = _empty
        self.address = attrgetter("data.ptr")
        self.stream = lambda: cupy.cuda.get_current_stream().ptr

    @contextmanager
    def current(self) -> Iterator[None]:
        if cupy.cuda.runtime.getDevice() == self.device.index:
            self.device.adopt_thread()
        with cupy.cuda.Device(self.device.index), self.device.current():
            yield

    def dtype(self, dtype: DType) -> Any:
        return numpy_dtype(dtype)

    def view(self, base: Any, layout: Layout, offset: int) -> Any:
        memory = cupy.cuda.MemoryPointer(base.data.mem, base.data.ptr - base.data.mem.ptr + offset)
        return _array(memory, layout.shape, layout.strides, numpy_dtype(layout.dtype))

    def adopt(self, array: Any, layout: Layout) -> Any:
        if layout.has_strides(layout_of(array).strides) and not array.data.ptr % WIDEST_ACCESS:
            return array
        dense = _empty(layout.shape, layout.strides, array.dtype)
        dense[...] = array
        return dense


CUPY = CuPy()
