"""Host arrays on a GPU: copied there as they lie, strides and alignment included, and back."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from fusermlir.backend_nvptx.driver import Device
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
    download,
    empty_like_memory,
    on_host,
)
from fusermlir.scalars.dtypes import DType


class _Block:
    def __init__(self, device: Device, size: int) -> None:
        self.address = device.allocate(size)
        weakref.finalize(self, device.free, self.address).atexit = False


class _Staged(NamedTuple):
    block: _Block
    address: int
    layout: Layout


class StagingAllocator(Allocator):
    """Library calls run on the host, in the caller's library."""

    def __init__(self, library: Library, device: Device) -> None:
        super().__init__(library, device)
        self.empty = self._empty
        self.address = attrgetter("address")
        self.stream = lambda: LEGACY_STREAM

    def _empty(self, shape: Ints, strides: Ints, dtype: DType) -> _Staged:
        layout = Layout(dtype, shape, strides)
        block = _Block(self.device, layout.span()[1])
        return _Staged(block, block.address, layout)

    def _upload(self, address: int, layout: Layout) -> _Staged:
        low, high = layout.span()
        skew = (address + low) % WIDEST_ACCESS
        block = _Block(self.device, skew + high - low)
        self.device.upload(block.address + skew, address + low, high - low)
        return _Staged(block, block.address + skew - low, layout)

    def view(self, base: _Staged, layout: Layout, offset: int) -> _Staged:
        return _Staged(base.block, base.address + offset, layout)

    def adopt(self, array: Any, layout: Layout) -> _Staged:
        dense = empty_like_memory(layout)
        dense[...] = on_host(self.library.describe(array))
        return self._upload(address_of(dense), layout)

    def publish(self, handle: _Staged) -> Any:
        stored = download(self.device, handle.address, handle.layout)
        return self.library.from_host(stored, handle.layout.dtype, HOST)

    def execute(self, run: Run, arguments: Sequence[Any], updated: Sequence[int]) -> list[Any]:
        with self.current():
            staged = [
                self._upload(a.address, a.layout) if isinstance(a, Argument) else a
                for a in arguments
            ]
            results = run(staged)
            self.device.synchronize()
            for position in updated:
                changed = staged[position]
                stored = download(self.device, changed.address, changed.layout)
                on_host(arguments[position])[...] = stored
            return [self.publish(result) for result in results]
