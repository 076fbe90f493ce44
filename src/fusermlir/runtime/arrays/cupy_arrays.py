"""CuPy arrays, on CuPy's current stream and from its memory pool."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from fusermlir.backend_nvptx import driver
from fusermlir.backend_nvptx.driver import Device
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import (
    LEGACY_STREAM,
    Allocator,
    Argument,
    Ints,
    Layout,
    Library,
    Namespace,
    Run,
)
from fusermlir.runtime.arrays.numpy_arrays import is_addressable, layout_of, numpy_dtype
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array

cupy: Any = importlib.import_module("cupy")


_call = threading.local()  # its `kept` is that of the outermost `capturing`


@contextmanager
def capturing(index: int) -> Iterator[list[object] | None]:
    """Selects a GPU. If its stream is capturing a graph, gives a list that the graph keeps.

    All that is allocated inside goes on that list. In the pool, other arrays would get memory that
    each replay writes.
    """
    with cupy.cuda.Device(index):
        stream = cupy.cuda.get_current_stream()
        if (kept := getattr(_call, "kept", None)) is not None:
            yield kept
        elif stream.ptr in (0, LEGACY_STREAM) or not stream.is_capturing():
            yield None
        else:
            with (device := driver.device(index)).current():
                kept = _call.kept = device.kept_by_capture(stream.ptr)
            try:
                with cupy.cuda.using_allocator(partial(_keep, cupy.cuda.get_allocator(), kept)):
                    yield kept
            finally:
                _call.kept = None


def _keep(allocate: Any, kept: list[object], size: int) -> Any:
    pointer = allocate(size)
    if not isinstance(pointer.mem, cupy.cuda.MemoryAsync):  # which is the graph's own already
        kept.append(pointer)
    return pointer


class CuPy(Library):
    name = "cupy"

    def describe(self, value: Any) -> Argument:
        if not is_addressable(value, value.data.ptr):
            raise FusionError("has misaligned elements: pass a copy")
        return Argument(value, self, value.device.id, layout_of(value), value.data.ptr)

    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        with capturing(device) as kept:
            if kept is not None:
                raise FusionError(
                    "a host array cannot be copied to the GPU while a CUDA graph is captured:"
                    " pass a CuPy array"
                )
            return cupy.asarray(stored.view(numpy_dtype(dtype)))

    def copy(self, argument: Argument) -> Any:
        with capturing(argument.device):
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

    def execute(self, run: Run, arguments: Sequence[Any], updated: Sequence[int]) -> list[Any]:
        driver.forget_destroyed_graphs()
        with capturing(self.device.index):
            return super().execute(run, arguments, updated)


CUPY = CuPy()
