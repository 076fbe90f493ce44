"""Arrays that are not where they run: the host's on a GPU, and any on the simulator.

They are copied there as they lie, strides and alignment included, and back.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from fusermlir.backend_nvptx.driver import Device, SimulatedDevice
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.runtime.arrays.base import (
    HOST,
    LEGACY_STREAM,
    Allocator,
    Argument,
    Ints,
    Layout,
    Library,
    Run,
)
from fusermlir.runtime.arrays.host_memory import (
    address_of,
    array_at,
    download,
    empty_like_memory,
    on_host,
    write_back,
)
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array


class Block:
    def __init__(self, device: Device, size: int) -> None:
        self.address = device.allocate(size)
        weakref.finalize(self, device.free, self.address).atexit = False


@dataclass(frozen=True)
class Staged:
    owner: Any  # keeps the memory
    address: int
    layout: Layout
    writable: bool = True


class StagingAllocator(Allocator):
    """Library calls run on the host, in the caller's library."""

    waits = True

    def __init__(self, library: Library, device: Device) -> None:
        super().__init__(library, device)
        self.home = HOST
        self.empty = self._empty
        self.address = attrgetter("address")
        self.stream = lambda: LEGACY_STREAM

    def _empty(self, shape: Ints, strides: Ints, dtype: DType) -> Staged:
        layout = Layout(dtype, shape, strides)
        block = Block(self.device, layout.span()[1])
        return Staged(block, block.address, layout)

    def _staged(self, array: Array, layout: Layout) -> Staged:
        address = address_of(array)
        low, high = layout.span()
        skew = (address + low) % WIDEST_ACCESS
        block = Block(self.device, skew + high - low)
        self.device.upload(block.address + skew, address + low, high - low)
        return Staged(block, block.address + skew - low, layout)

    def view(self, base: Staged, layout: Layout, offset: int) -> Staged:
        return Staged(base.owner, base.address + offset, layout, base.writable)

    def adopt(self, array: Any, layout: Layout) -> Staged:
        dense = empty_like_memory(layout)
        dense[...] = on_host(self.library.describe(array))
        return self._staged(dense, layout)

    def publish(self, handle: Staged) -> Any:
        stored = download(self.device, handle.address, handle.layout)
        return self.library.from_host(stored, handle.layout.dtype, HOST)

    def execute(self, run: Run, arguments: Sequence[Any], updated: Sequence[int]) -> list[Any]:
        with self.current():
            staged = [
                self._staged(on_host(a), a.layout) if isinstance(a, Argument) else a
                for a in arguments
            ]
            results = run(staged)
            self.device.synchronize()
            for position in updated:
                changed = staged[position]
                stored = download(self.device, changed.address, changed.layout)
                on_host(arguments[position])[...] = stored
            return [self.publish(result) for result in results]


class HostAllocator(StagingAllocator):
    """For the simulator, which uses host arrays where they lie. Library calls run at `home`."""

    waits = False

    def __init__(self, library: Library, home: int) -> None:
        super().__init__(library, SimulatedDevice())
        self.home = home
        self.stream = int

    def _empty(self, shape: Ints, strides: Ints, dtype: DType) -> Staged:
        layout = Layout(dtype, shape, strides)
        return self._staged(empty_like_memory(layout), layout)

    def _staged(self, array: Array, layout: Layout) -> Staged:
        return Staged(array, address_of(array), layout, array.flags.writeable)

    def publish(self, handle: Staged) -> Any:
        stored = array_at(handle.address, handle.layout, handle.owner, handle.writable)
        return self.library.from_host(stored, handle.layout.dtype, self.home)

    def execute(self, run: Run, arguments: Sequence[Any], updated: Sequence[int]) -> list[Any]:
        staged = [
            self._staged(on_host(a), a.layout) if isinstance(a, Argument) else a for a in arguments
        ]
        results = run(staged)
        for position in updated:
            write_back(arguments[position], staged[position].owner)
        return [self.publish(result) for result in results]
