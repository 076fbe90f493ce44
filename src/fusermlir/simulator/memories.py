"""Global, shared and register memory as a kernel sees them, with every access checked.

Values go in and out as *rows*: for each element of an access, an array over the lanes, or one of
length 1 where the lanes agree. Rows are decoded, and are never changed once made.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from fusermlir.dialects.effects import Effect
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.indices import span
from fusermlir.simulator.races import RaceDetector
from fusermlir.simulator.reductions import accumulator
from fusermlir.simulator.report import Violation
from fusermlir.simulator.storage import Layout, Window
from fusermlir.simulator.threads import Integers, Mask, Threads, both, first_lane, inverse, settled


class Site(NamedTuple):
    """What is fixed about an access."""

    op: Operation
    width: int = 1
    effect: Effect = Effect.READ
    finished: bool = True  # if not, what it writes cannot be read yet


class Registers:
    """Each thread's own. All threads name the same register, so one register is one row."""

    def __init__(self, name: str, layout: Layout) -> None:
        self.name = name
        self.dtype = layout.dtype
        self._count = layout.reach()[1]

    def allocate(self, mask: Mask) -> None:
        self._scope = mask
        self.is_lent = False  # to the tensor cores
        self._rows: list[Array] = [np.zeros(1, bool)] * self._count
        self._written: list[Mask] = [False] * self._count

    def _require_inside(self, offset: int, width: int, mask: Mask) -> None:
        if self.is_lent:
            complaint = f"an atom may still be using {self.name}: no mma_wait comes between"
            raise Violation(complaint, first_lane(mask))
        if not 0 <= offset <= self._count - width:
            raise Violation(_beyond(self.name, offset, width, 0, self._count), first_lane(mask))

    def _first(self, offset: Integers, width: int, mask: Mask) -> int:
        if isinstance(offset, np.ndarray):
            first = int(offset[first_lane(mask)])
            if (apart := both(mask, settled(offset != first))) is not False:
                complaint = f"the index into {self.name} differs between threads"
                raise Violation(complaint, first_lane(apart))
            offset = first
        self._require_inside(offset, width, mask)
        if offset % width:
            complaint = f"misaligned: {width} elements at offset {offset} of {self.name}"
            raise Violation(complaint, first_lane(mask))
        return offset

    def read(self, site: Site, offset: Integers, mask: Mask) -> Sequence[Array]:
        return self._rows_from(self._first(offset, site.width, mask), site.width, mask)

    def shifted(self, site: Site, offset: Integers, mask: Mask) -> Sequence[Array]:
        """What a funnel shift reads: it may start anywhere, and elsewhere in each thread."""
        offsets = np.asarray(offset)
        rows: Sequence[Array] = ()
        for first in np.unique(offsets if mask is True or not offsets.ndim else offsets[mask]):
            own = both(mask, settled(offsets == first)) if offsets.ndim else mask
            self._require_inside(int(first), site.width, own)
            found = self._rows_from(int(first), site.width, own)
            rows = (
                [np.where(own, a, b) for a, b in zip(found, rows, strict=True)] if rows else found
            )
        return rows

    def _rows_from(self, first: int, width: int, mask: Mask) -> Sequence[Array]:
        for at in range(first, first + width):
            written = self._written[at]
            if written is not True and (unset := both(mask, inverse(written))) is not False:
                raise Violation(_unwritten(self.name, at), first_lane(unset))
        return self._rows[first : first + width]

    def write(self, site: Site, offset: Integers, mask: Mask, rows: Sequence[Array]) -> None:
        for at, row in enumerate(rows, self._first(offset, site.width, mask)):
            written = self._written[at]
            if mask is True or mask is self._scope:
                self._rows[at], self._written[at] = row, True
            elif written is False:
                self._rows[at], self._written[at] = row, mask
            else:
                self._rows[at] = np.where(mask, row, self._rows[at])
                self._written[at] = written is True or settled(written | mask)


def _beyond(name: str, offset: int, width: int, low: int, stop: int) -> str:
    what = f"offset {offset}" if width == 1 else f"offsets {offset} to {offset + width - 1}"
    holds = f"spans {low} to {stop - 1}" if stop > low else "is empty"
    return f"out of bounds: {what} of {name}, which {holds}"


def _unwritten(name: str, offset: int) -> str:
    return f"reads unwritten memory: offset {offset} of {name}"


class _Places(NamedTuple):
    """The elements of an access, as flat arrays: the lanes' first elements, then their second."""

    lanes: Array
    offsets: Array  # in the buffer
    elements: Array  # in the whole memory


class Addressed(ABC):
    """Memory that threads share, in which each computes an address of its own."""

    def __init__(self, name: str, layout: Layout, threads: Threads, cell: int) -> None:
        self.name = name
        self.dtype = layout.dtype
        self._align = layout.align
        self._reach = layout.reach()
        self._threads = threads
        self._each = layout.dtype.itemsize // cell
        self._data: Array = np.empty(0)

    @abstractmethod
    def _origins(self, lanes: Array, peer: "Integers | None") -> Integers:
        """Where in the whole memory the buffer starts, for each lane."""

    @abstractmethod
    def _inspect(self, site: Site, places: _Places, cells: Array, lanes: Array) -> None:
        """Check and record the access."""

    def _locate(self, site: Site, offset: Integers, mask: Mask, peer: "Integers | None") -> _Places:
        lanes = self._threads.lanes if mask is True else np.flatnonzero(mask)
        if not isinstance(offset, np.ndarray):
            offsets = np.full(lanes.size, offset)
        else:
            offsets = offset if mask is True else offset[lanes]
        width, (low, stop) = site.width, self._reach
        least, greatest = span(offsets)
        if least < low or greatest + width > stop:
            at = np.argmax((offsets < low) | (offsets + width > stop))
            raise Violation(_beyond(self.name, int(offsets[at]), width, low, stop), lanes[at])
        origins = self._origins(lanes, peer[lanes] if isinstance(peer, np.ndarray) else peer)
        places = _Places(lanes, offsets, offsets + origins)
        if width > 1:
            self._check_alignment(places, width)
            steps = np.arange(width)[:, None]
            places = _Places(np.tile(lanes, width), *((p + steps).ravel() for p in places[1:]))
        cells, lanes = places.elements, places.lanes
        if self._each > 1:
            cells = (cells * self._each + np.arange(self._each)[:, None]).ravel()
            lanes = np.tile(lanes, self._each)
        self._inspect(site, places, cells, lanes)
        return places

    def _check_alignment(self, places: _Places, width: int) -> None:
        size = width * self.dtype.itemsize
        stray = places.offsets & (width - 1)
        if size > self._align or stray.any():
            at = np.argmax(stray != 0)
            raise Violation(
                f"misaligned: {size} bytes at offset {places.offsets[at]} of {self.name}, "
                f"which is aligned to {self._align}",
                places.lanes[at],
            )

    def _require_written(self, written: Array, places: _Places) -> None:
        if not written.all():
            at = np.argmin(written) % places.lanes.size
            raise Violation(_unwritten(self.name, int(places.offsets[at])), places.lanes[at])

    def read(self, site: Site, offset: Integers, mask: Mask) -> Sequence[Array]:
        places = self._locate(site, offset, mask, None)
        rows = numpy_types.decode(self._data[places.elements], self.dtype).reshape(site.width, -1)
        if mask is True:
            return list(rows)
        spread = np.zeros((site.width, self._threads.count), rows.dtype)
        spread[:, places.lanes[: rows.shape[1]]] = rows
        return list(spread)

    def write(
        self,
        site: Site,
        offset: Integers,
        mask: Mask,
        rows: Sequence[Array],
        peer: "Integers | None" = None,
    ) -> None:
        places = self._locate(site, offset, mask, peer)
        values = np.empty((site.width, places.lanes.size // site.width), rows[0].dtype)
        for number, row in enumerate(rows):
            values[number] = row if mask is True or row.size == 1 else row[mask]
        raw = numpy_types.encode(values.ravel(), self.dtype)
        if site.effect is Effect.ACCUMULATE:
            accumulator(site.op).at(self._data, places.elements, raw)
        else:
            self._data[places.elements] = raw


class Global(Addressed):
    """A host buffer. `races` is None if the kernel only reads its storage."""

    def __init__(
        self, name: str, window: Window, threads: Threads, races: RaceDetector | None
    ) -> None:
        storage = self._storage = window.storage
        super().__init__(name, window.layout, threads, storage.cell)
        self._races, self._window = races, window
        size = self.dtype.itemsize
        self._origin, skew = divmod(window.start, size)
        whole = (storage.bytes.size - skew) // size * size
        self._data = storage.bytes[skew : skew + whole].view(numpy_types.storage(self.dtype))

    def box(self, index: Sequence[Array], lane: int) -> Array:
        """The stored elements there, and zeros for those outside the buffer."""
        array, written = self._window.array(), self._storage.written
        inside = np.logical_and.reduce(
            np.broadcast_arrays(
                *((i >= 0) & (i < n) for i, n in zip(index, array.shape, strict=True))
            )
        )
        clipped = tuple(np.clip(i, 0, n - 1) for i, n in zip(index, array.shape, strict=True))
        if written is not None and not self._window.flags(written)[clipped][inside].all():
            raise Violation(f"reads unwritten memory: a tile of {self.name}", lane)
        return np.where(inside, array[clipped], np.zeros(1, array.dtype))

    def _origins(self, lanes: Array, peer: "Integers | None") -> Integers:
        return self._origin

    def _inspect(self, site: Site, places: _Places, cells: Array, lanes: Array) -> None:
        storage = self._storage
        if storage.owned is not None and not (owned := storage.owned[cells]).all():
            at = np.argmin(owned) % places.lanes.size
            complaint = f"out of bounds: offset {places.offsets[at]} is in a gap of {self.name}"
            raise Violation(complaint, places.lanes[at])
        if self._races is not None:
            self._races.touch(site.effect, site.op, cells, lanes, self.name)
        if storage.written is not None:
            if site.effect in (Effect.READ, Effect.ACCUMULATE):
                self._require_written(storage.written[cells], places)
            else:
                storage.written[cells] = True


class SharedBytes:
    """The shared memory of a batch's blocks, one after another."""

    def __init__(self, size: int, cell: int, threads: Threads) -> None:
        self.pitch = -(-size // WIDEST_ACCESS) * WIDEST_ACCESS
        self.size = size
        self.cell = cell
        self.allocations = 0
        self._threads = threads

    def begin(self) -> None:
        self.bytes = np.zeros(self._threads.blocks * self.pitch, np.uint8)
        # The allocation that wrote each cell last: to any other, the cell is unwritten.
        self.author = np.zeros(self.bytes.size // self.cell, np.int32)
        self.races = RaceDetector(self.author.size, self._threads)


class Shared(Addressed):
    def __init__(self, name: str, layout: Layout, threads: Threads, whole: SharedBytes) -> None:
        super().__init__(name, layout, threads, whole.cell)
        self._whole = whole

    def allocate(self, start: int) -> None:
        whole = self._whole
        if start % WIDEST_ACCESS:
            raise Violation(f"misaligned: {self.name} starts at byte {start}")
        if start < 0 or start + self._reach[1] * self.dtype.itemsize > whole.size:
            raise Violation(f"out of bounds: {self.name} leaves the block's {whole.size} bytes")
        whole.allocations += 1
        self._allocation = whole.allocations
        self._start = start // self.dtype.itemsize
        self._data = whole.bytes.view(numpy_types.storage(self.dtype))

    def bytes_at(self, offsets: Array) -> Array:
        """Bytes of this buffer, as bytes of its block's memory."""
        if offsets.min() < 0 or offsets.max() >= self._reach[1] * self.dtype.itemsize:
            raise Violation(f"out of bounds: a tile or a signal leaves {self.name}")
        return offsets + self._start * self.dtype.itemsize

    def _origins(self, lanes: Array, peer: "Integers | None") -> Integers:
        blocks = self._threads.block[lanes] if peer is None else self._threads.visit(lanes, peer)
        return blocks * (self._whole.pitch // self.dtype.itemsize) + self._start

    def _inspect(self, site: Site, places: _Places, cells: Array, lanes: Array) -> None:
        self._whole.races.touch(site.effect, site.op, cells, lanes, self.name)
        if site.effect is Effect.READ:
            self._require_written(self._whole.author[cells] == self._allocation, places)
        else:
            self._whole.author[cells] = self._allocation * site.finished


def rounded(rows: Sequence[Array], source: DType, target: DType) -> Sequence[Array]:
    """What registers of dtype `target` keep of `rows`."""
    if source is target or not target.is_narrow:
        return rows
    return [numpy_types.convert(row, source, target) for row in rows]
