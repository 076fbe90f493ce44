"""What a scheduled kernel's accesses ask of memory, counted on the addresses of a few warps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from fusermlir.analysis.cost import Work
from fusermlir.analysis.iter_domain.vector_widths import VectorWidths
from fusermlir.analysis.iter_domain.windows import Window
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import BLOCK, Binding, Space
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.target import LINE, SECTOR, WARP
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import Expr, Relation, dot
from fusermlir.scalars.numpy_types import Array

_SAMPLED_WARPS = 16
_STAYS_IN_L1 = 32 << 10  # bytes of a buffer
_SCRAMBLE = 2654435761
_BANKS, _BANK = 32, 4


def _distinct(values: Array) -> float:
    """Along the last axis, on average."""
    ordered = np.sort(values, axis=-1)
    changes = int(np.count_nonzero(ordered[..., 1:] != ordered[..., :-1]))
    return 1 + changes / math.prod(values.shape[:-1])


def _unique(values: Array) -> Array:
    """NumPy's own imports masked arrays, which takes longer than pricing a kernel."""
    ordered = np.sort(values, axis=None)
    return np.compress(np.append(True, ordered[1:] != ordered[:-1]), ordered)


def _filled(addresses: Array, size: int) -> float:
    """How many sectors accesses of `size` bytes cover whole, along the last axis, on average."""
    ordered, each = np.sort(addresses, axis=-1), max(SECTOR // size, 1)
    first, last = ordered[..., : WARP - each + 1], ordered[..., each - 1 :]
    whole = (first % SECTOR == 0) & (last - first == SECTOR - size)
    return int(np.count_nonzero(whole)) / math.prod(addresses.shape[:-1])


class Traffic:
    """Adds each access to `work`. The sample is from a block, and a step, in the middle."""

    def __init__(
        self, widths: VectorWidths, launch: Mapping[Binding, int], example: Mapping[str, int]
    ) -> None:
        self._widths, self._geometry, self._example = widths, widths.geometry, example
        threads = math.prod(launch.get(dimension, 1) for dimension in BLOCK)
        self._warps = min(-(-threads // WARP), _SAMPLED_WARPS)
        number = np.minimum(np.arange(self._warps * WARP), threads - 1).reshape(-1, WARP)
        self._ids: dict[Binding, Any] = {d: _middle(extent) for d, extent in launch.items()}
        for dimension in BLOCK:
            number, self._ids[dimension] = divmod(number, launch.get(dimension, 1))
        self.steps = cache(self._count_steps)  # of the loops around a stage that are not unrolled
        self._read: dict[tuple[SSAValue, int], list[Array]] = {}
        self._moved: dict[tuple[SSAValue, bool], float] = {}  # bytes for a warp

    def extent(self, axis: SSAValue) -> int:
        return int(self._geometry.extent(axis).evaluate(self._example))

    def _count_steps(self, stage: fiter.Stage) -> int:
        return math.prod(self.extent(a) for a in stage.loops if not binding_of(a).is_unrolled)

    def _sample(
        self, stage: fiter.Stage, offset: Expr, loops: Iterable[SSAValue], width: int
    ) -> Array:
        """The offset of each access, warp and thread."""
        values: dict[str, Any] = dict(self._example)
        for axis in stage.axes:
            values[name_of(axis)] = self._ids.get(binding_of(axis), _middle(self.extent(axis)))
        counts = {axis: self.extent(axis) for axis in loops if binding_of(axis).is_unrolled}
        strides = {axis: width if binding_of(axis) is Binding.LANES else 1 for axis in counts}
        points = np.indices([-(-counts[axis] // strides[axis]) for axis in counts])
        for axis, point in zip(counts, points, strict=True):
            values[name_of(axis)] = point.reshape(-1, 1, 1) * strides[axis]
        for lookup in (value.owner for value in getattr(stage, "lookups", ())):
            extent = max(lookup.extent.data.evaluate(values), 1)
            values[name_of(lookup.result)] = self._pointed_at(lookup, values) % extent
        shape = (points[0].size if counts else 1, self._warps, WARP)
        return np.broadcast_to(offset.evaluate(values), shape)

    def _pointed_at(self, lookup: fiter.LookupOp, values: dict[str, Any]) -> Any:
        """Data point anywhere. What is computed from a position stays near it, as in resizing."""
        sources: list[Any] = [lookup]
        for stage in sources:
            sources += dict.fromkeys(v.owner for v in stage.operands if v.owner not in sources)
        first: Any = next((s for s in reversed(sources) if isinstance(s, fiter.LoadOp)), None)
        first = first or next((s for s in sources if isinstance(s, fiter.IndexOp)), None)
        if first is None:
            return 0
        is_data = isinstance(first, fiter.LoadOp)
        at = dot(first.index.data, buffer_of(first.buffer).strides) if is_data else first.value.data
        at = self._geometry.frame(first).resolve(at, first)
        position = at.evaluate(dict.fromkeys(at.variables, 0) | values)
        return position * _SCRAMBLE % (2**31 - 1) if is_data else position

    def stored_share(self, store: fiter.StoreOp) -> float:
        """Of its unrolled points. The assembler drops those at which no thread stores."""
        passes: Any = np.True_
        for condition in self._geometry.frame(store).guard(store):
            if condition.relation is Relation.GE:
                passes = passes & (self._sample(store, condition.expr, store.loops, 1) >= 0)
        return float(passes.any(axis=(1, 2)).mean()) if passes.shape else 1

    def add_window(self, window: Window, work: Work) -> int:
        """Gives how many instructions it takes in a step."""
        load = next(iter(window.picks))
        pitch = window.pitch.evaluate(self._example)
        chunks = [row * pitch + column for column, rows in window.chunks.items() for row in rows]
        offsets = self._sample(load, window.start, (), 1) + np.reshape(chunks, (-1, 1, 1))
        return self._add_global(load, offsets, window.width, work)

    def add(self, stage: fiter.AccessStage, work: Work) -> int:
        """Gives how many instructions it takes in a step."""
        width, memory = self._widths.widest(stage).lanes, self._widths.memory(stage)
        if isinstance(stage, fiter.CopyOp):
            return 0 if memory is None else self._add_shared(stage, memory.offset, width, work)
        assert isinstance(stage, fiter.LoadOp | fiter.StoreOp)
        buffer = buffer_of(stage.buffer)
        if buffer.space is not Space.GLOBAL:
            return 0
        offset = self._geometry.frame(stage).resolve(dot(stage.index.data, buffer.strides), stage)
        if isinstance(stage, fiter.LoadOp) and (lanes := self._widths.skewed(stage)):
            first = self._sample(stage, offset, stage.loops, lanes) // lanes * lanes
            return self._add_global(stage, np.concatenate([first, first + lanes]), lanes, work)
        offsets = self._sample(stage, offset, stage.loops, width)
        if isinstance(stage, fiter.LoadOp) and not stage.guard.data:
            # The assembler loads equal ones once.
            offsets = np.stack(list({each.tobytes(): each for each in offsets}.values()))
        return self._add_global(stage, offsets, width, work)

    def _add_global(
        self, stage: fiter.LoadOp | fiter.StoreOp, offsets: Array, width: int, work: Work
    ) -> int:
        itemsize, steps, count = dtype_of(stage.buffer).itemsize, self.steps(stage), len(offsets)
        addresses = offsets * itemsize
        lines = _distinct(addresses // LINE)
        work.passes += steps * count * max(lines, width * itemsize / _BANK)
        if isinstance(stage, fiter.LoadOp):
            self._read.setdefault((stage.buffer, steps), []).append(addresses)
        else:  # L1 does not gather stores
            sectors = _distinct(addresses // SECTOR)
            work.torn_sectors += steps * count * (sectors - _filled(addresses, width * itemsize))
            work.torn_lines += steps * count * (lines - sectors * SECTOR / LINE)
            self._beyond_l1(
                stage.buffer, True, steps * count * sectors, steps * count * lines, work
            )
            if stage.accumulate.data:
                self._beyond_l1(stage.buffer, False, steps * count * sectors, 0, work)
        return count

    def _add_shared(self, stage: fiter.CopyOp, offset: Expr, width: int, work: Work) -> int:
        itemsize = dtype_of(stage.result).itemsize
        offsets = self._sample(stage, offset, stage.loops, width)
        phases = max(width * itemsize // _BANK, 1)  # a wide access serves part of a warp at a time
        words = _unique(offsets[0, 0, : WARP // phases] * itemsize // _BANK)
        work.passes += self.steps(stage) * len(offsets) * phases * np.bincount(words % _BANKS).max()
        work.shared_accesses += self.steps(stage) * len(offsets)
        return len(offsets)

    def _beyond_l1(
        self, buffer: SSAValue, writes: bool, sectors: float, lines: float, work: Work
    ) -> None:
        work.sectors += sectors
        work.lines += lines
        self._moved[buffer, writes] = self._moved.get((buffer, writes), 0) + sectors * SECTOR

    def finish(self, work: Work, l2: int) -> None:
        """Neighbouring warps share L1, and a buffer comes from DRAM once unless it is scattered."""
        for (buffer, steps), parts in self._read.items():
            if self._bytes(buffer) > _STAYS_IN_L1:
                sectors = _unique((addresses := np.concatenate(parts)) // SECTOR)
                lines, each = _unique(sectors // (LINE // SECTOR)), steps / self._warps
                self._beyond_l1(buffer, False, sectors.size * each, lines.size * each, work)
                asked = steps * len(addresses) * _distinct(addresses // LINE)
                work.repeated_lines += asked - lines.size * each
                work.footprint += lines.size * LINE / self._warps
        warps = work.blocks * -(-work.threads // WARP)
        for (buffer, _), moved in self._moved.items():
            users = (use.operation for use in buffer.uses)
            scattered = self._bytes(buffer) > l2 and any(getattr(u, "lookups", ()) for u in users)
            work.dram += moved * warps if scattered else min(moved * warps, self._bytes(buffer))

    def _bytes(self, buffer: SSAValue) -> int:
        kind = buffer_of(buffer)
        pairs = zip(kind.shape, kind.strides, strict=True)
        extents = (n.evaluate(self._example) for n, stride in pairs if stride.constant != 0)
        return int(math.prod(extents)) * kind.dtype.itemsize


def _middle(extent: int) -> int:
    """Odd, so that it is no better aligned than most."""
    return min(extent // 2 | 1, max(extent - 1, 0))
