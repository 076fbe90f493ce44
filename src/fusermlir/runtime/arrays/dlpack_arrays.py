"""Any library with DLPack and the array API.

Kernels run on the legacy stream, and fill arrays that the library itself allocated. DLPack has no
way to make the owner of an array wait for its consumer, so a call waits for its own kernels. Then
nothing of ours refers to an array, and the library is free to reuse it or donate it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from fusermlir.backend_nvptx.driver import Device
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.errors import FusionError
from fusermlir.runtime.arrays import dlpack
from fusermlir.runtime.arrays.base import (
    LEGACY_STREAM,
    Allocator,
    Argument,
    Ints,
    Layout,
    Library,
    Namespace,
    Run,
    row_major,
)
from fusermlir.runtime.arrays.numpy_arrays import numpy_dtype
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array


class DLPack(Library):
    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.name = xp.__name__.partition(".")[0]
        self.places: dict[int, Any] = {}  # the library's own object for each device seen

    def describe(self, value: Any) -> Argument:
        capsule, device, layout, address, writable = dlpack.export(value)
        self.places[device] = getattr(value, "device", None)
        return Argument(value, self, device, layout, address, writable, capsule=capsule)

    def dtype(self, dtype: DType) -> Any:
        name = dtype.long_name
        if not hasattr(self.xp, name):
            raise FusionError(f"{self.name} has no {name}: cast the result to another dtype")
        return getattr(self.xp, name)

    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        values = stored.view(numpy_dtype(dtype))
        with self.calling():  # a copy, as one that shared the memory would not be the library's own
            place = self.places.get(device)
            return self.xp.asarray(values, dtype=self.dtype(dtype), device=place, copy=True)

    def copy(self, argument: Argument) -> Any:
        with self.calling():
            return self.xp.asarray(argument.value, copy=True)

    def namespace(self, device: int) -> Namespace:
        return Namespace(self.name, self.places.get(device))

    def allocator(self, device: Device) -> Allocator:
        return _DLPackAllocator(self, device)


class _Handle(NamedTuple):
    whole: Argument  # the library's array that holds the memory
    address: int
    layout: Layout


class _DLPackAllocator(Allocator):
    library: DLPack
    waits = True

    def __init__(self, library: DLPack, device: Device) -> None:
        super().__init__(library, device)
        self.empty = self._empty
        self.address = attrgetter("address")
        self.stream = lambda: LEGACY_STREAM
        self._call = threading.local()

    def _hold(self, whole: Argument, layout: Layout) -> _Handle:
        # The library frees memory in its own streams' order, so it is held past our kernels.
        self._call.held.append(whole)
        return _Handle(whole, whole.address, layout)

    def _empty(self, shape: Ints, strides: Ints, dtype: DType) -> _Handle:
        library = self.library
        place = library.places.get(self.device.index)
        # An array of rank 0 may be a shared constant.
        extents = shape if shape and strides == row_major(shape) else (math.prod(shape),)
        array = library.xp.empty(extents, dtype=library.dtype(dtype), device=place)
        return self._hold(library.describe(array), Layout(dtype, shape, strides))

    def view(self, base: _Handle, layout: Layout, offset: int) -> _Handle:
        return _Handle(base.whole, base.address + offset, layout)

    def adopt(self, array: Any, layout: Layout) -> _Handle:
        xp, whole = self.library.xp, self.library.describe(array)
        if whole.address % WIDEST_ACCESS or not layout.has_strides(whole.layout.strides):
            flat = xp.reshape(xp.permute_dims(array, _outermost_first(layout)), (-1,))
            whole = self.library.describe(xp.asarray(flat, copy=True))
        return self._hold(whole, layout)

    def publish(self, handle: _Handle) -> Any:
        whole, address, layout = handle
        xp = self.library.xp
        if 0 in layout.shape:
            place = self.library.places.get(self.device.index)
            return xp.empty(layout.shape, dtype=self.library.dtype(layout.dtype), device=place)
        self.device.wait_for(LEGACY_STREAM)
        if (address, layout) == (whole.address, whole.layout):
            return whole.value
        return self._select(whole.value, whole.layout, layout, address - whole.address)

    def _select(self, array: Any, own: Layout, wanted: Layout, offset: int) -> Any:
        """A view, for a library whose arrays have no strides to set."""
        xp = self.library.xp
        if not _is_dense(own):
            raise FusionError(f"a view of a {self.library.name} array with gaps needs a dense copy")
        flat = xp.reshape(xp.permute_dims(array, _outermost_first(own)), (-1,))
        if wanted.dtype is not own.dtype:
            flat = flat.view(self.library.dtype(wanted.dtype))
        first = offset // wanted.dtype.itemsize
        if _is_dense(wanted):
            order = _outermost_first(wanted)
            part = flat[first : first + math.prod(wanted.shape)]
            stored = xp.reshape(part, tuple(wanted.shape[axis] for axis in order))
            return xp.permute_dims(stored, tuple(map(order.index, range(len(order)))))
        index = xp.asarray(first)
        for extent, stride in zip(wanted.shape, wanted.strides, strict=True):
            index = index[..., None] + xp.arange(extent) * stride
        return xp.reshape(xp.take(flat, xp.reshape(index, (-1,))), wanted.shape)

    def execute(self, run: Run, arguments: Sequence[Any], updated: Sequence[int]) -> list[Any]:
        self._call.held = []
        with self.current(), self.library.calling():
            try:
                handles = [
                    self._hold(a, a.layout) if isinstance(a, Argument) else a for a in arguments
                ]
                return [self.publish(result) for result in run(handles)]
            finally:
                self.device.wait_for(LEGACY_STREAM)
                del self._call.held


def _outermost_first(layout: Layout) -> Ints:
    return tuple(sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis]))


def _is_dense(layout: Layout) -> bool:
    order = _outermost_first(layout)
    shape, strides = (tuple(part[axis] for axis in order) for part in layout[1:])
    return Layout(layout.dtype, shape, strides).has_strides(row_major(shape))
