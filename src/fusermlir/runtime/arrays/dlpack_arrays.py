"""JAX, and any other library with DLPack and the array API.

Kernels run on the legacy stream. Results are allocated by the library itself, filled, and handed
back through `from_dlpack`, whose stream then waits for ours. So no memory of ours outlives a call.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from fusermlir.backend_nvptx.driver import Device, Event
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.errors import FusionError
from fusermlir.forking import Lock
from fusermlir.runtime.arrays import dlpack
from fusermlir.runtime.arrays.base import (
    DTYPE_NAMES,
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
        writable = writable and self.name != "jax"
        return Argument(value, self, device, layout, address, writable, capsule=capsule)

    def dtype(self, dtype: DType) -> Any:
        name = DTYPE_NAMES[dtype]
        if self.name == "jax" and sys.modules["jax"].dtypes.canonicalize_dtype(name) != name:
            raise FusionError(f"the fusion makes a {name} array, so JAX needs jax_enable_x64")
        if not hasattr(self.xp, name):
            raise FusionError(f"{self.name} has no {name}: cast the result to another dtype")
        return getattr(self.xp, name)

    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        values = stored.view(numpy_dtype(dtype))
        return self.xp.asarray(values, dtype=self.dtype(dtype), device=self.places.get(device))

    def copy(self, argument: Argument) -> Any:
        return self.xp.asarray(argument.value, copy=True)

    def namespace(self, device: int) -> Namespace:
        return Namespace(self.name, self.places.get(device))

    def allocator(self, device: Device) -> Allocator:
        return _DLPackAllocator(self, device)


class _Handle(NamedTuple):
    whole: Argument  # the library's array that holds the memory
    address: int
    layout: Layout


class _Filled:
    """An array that kernels of ours may still be writing."""

    def __init__(self, array: Any, device: Device) -> None:
        self._array = array
        self._device = device

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream not in (None, -1, LEGACY_STREAM):
            assert stream is not None
            with self._device.current():
                event = self._device.record(LEGACY_STREAM)
                event.precede(stream)
                event.destroy()
        return self._array.__dlpack__(stream=stream, **options)


class _DLPackAllocator(Allocator):
    library: DLPack

    def __init__(self, library: DLPack, device: Device) -> None:
        super().__init__(library, device)
        self.empty = self._empty
        self.address = attrgetter("address")
        self.stream = lambda: LEGACY_STREAM
        self._call = threading.local()
        # The library frees memory in its own streams' order, so arrays are held past our kernels.
        self._in_flight: deque[tuple[Event, list[Argument]]] = deque()
        self._retiring = Lock()

    def _hold(self, whole: Argument, layout: Layout) -> _Handle:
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
        array = xp.from_dlpack(_Filled(whole.value, self.device))
        if (address, layout) == (whole.address, whole.layout):
            return array
        return self._select(array, whole.layout, layout, address - whole.address)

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
        held: list[Argument] = []
        self._call.held = held
        with self.current():
            self._retire()
            try:
                handles = [
                    self._hold(a, a.layout) if isinstance(a, Argument) else a for a in arguments
                ]
                results = run(handles)
                for position in updated:  # its library's stream must wait for the change too
                    self.publish(handles[position])
                return [self.publish(result) for result in results]
            finally:
                del self._call.held
                self._in_flight.append((self.device.record(LEGACY_STREAM), held))

    def _retire(self) -> None:
        with self._retiring:
            while self._in_flight and self._in_flight[0][0].is_reached():
                self._in_flight.popleft()[0].destroy()


def _outermost_first(layout: Layout) -> Ints:
    return tuple(sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis]))


def _is_dense(layout: Layout) -> bool:
    order = _outermost_first(layout)
    shape, strides = (tuple(part[axis] for axis in order) for part in layout[1:])
    return Layout(layout.dtype, shape, strides).has_strides(row_major(shape))
