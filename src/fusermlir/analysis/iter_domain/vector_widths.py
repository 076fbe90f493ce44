"""Proves, access by access, how many lanes may move at once.

The lanes are written as `chunk*width + lane`. An access of that width exists if its offset is
`lane` plus a multiple of the width, and if its guard can be told from the two ends of the chunk.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from fusermlir.analysis.iter_domain.geometry import Geometry, lanes_of
from fusermlir.analysis.iter_domain.windows import Window, may_read_neighbours, windows_of
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import program_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import Expr, Facts, Relation, dense_strides, dot, equal, var
from fusermlir.scalars.dtypes import DType

_CHUNK, _LANE = "wide.chunk", "wide.lane"
_WORD = 4  # bytes. Two wide loads and a shift beat eight loads of up to this, but not four.
_LEAST_SKEWED = 8
_SKEWED = 2.5  # accesses: two chunks and a shift, or a branch around a guard


class Width(NamedTuple):
    lanes: int
    ragged: bool = False  # the guard may hold for only some of the lanes
    limit: str | None = None  # what rules out twice as many


class _Memory(NamedTuple):
    """The side of a stage that is not registers."""

    offset: Expr
    aligned: int  # the most elements that the buffer's alignment allows


class VectorWidths:
    def __init__(self, kernel: fiter.KernelOp, facts: Facts) -> None:
        self._kernel, self.geometry = kernel, Geometry(kernel, facts)
        self._target = program_of(kernel).target.data
        self.widest, self.memory = cache(self._widest), cache(self._memory)

    def _widest(self, stage: fiter.AccessStage) -> Width:
        lanes, memory = lanes_of(stage), self.memory(stage)
        if lanes is None or memory is None:
            return Width(1)
        if stage.position.data == len(stage.loops):
            return Width(1, limit="it shares its lanes with its readers")
        looked_up = (value.owner for value in getattr(stage, "lookups", ()))
        if any(isinstance(lookup, fiter.Stage) and lanes in lookup.axes for lookup in looked_up):
            return Width(1, limit="each lane looks up its own index")
        count = self.geometry.extent(lanes).offset
        width = max(min(memory.aligned, count & -count), 1)
        limit = (
            "its buffer is not aligned for more"
            if width == memory.aligned < _full(stage, count)
            else None
        )
        while width > 1:
            found = self._try(stage, memory.offset, width)
            if isinstance(found, Width) and _is_asynchronous(stage):
                found = self._try(stage, self._own_offset(stage), width)
            if isinstance(found, Width):
                return found._replace(limit=limit)
            width, limit = width // 2, found
        return Width(1, limit=limit)

    def _try(self, stage: fiter.AccessStage, offset: Expr, width: int) -> Width | str:
        """An access of this width, or why there can be none."""
        geometry, lanes = self.geometry, stage.loops[-1]
        facts = geometry.facts.with_range(_LANE, width)
        facts = facts.with_range(_CHUNK, geometry.extent(lanes) // width)
        split = {fiter.name_of(lanes): var(_CHUNK) * width + var(_LANE)}
        start = facts.simplify(offset.substitute(split)) - var(_LANE)
        if _LANE in start.variables:
            return f"{width} lanes are not neighbours in memory"
        if not facts.prove(equal(start % width, 0)):
            return f"its offset is not known to be a multiple of {width}"
        guard = facts.simplify_guard(
            c.substitute(split) for c in geometry.frame(stage).guard(stage)
        )
        varying = [condition for condition in guard or () if _LANE in condition.variables]
        if not all(c.relation is Relation.GE and _is_monotone(c.expr, facts) for c in varying):
            return f"its guard may fail in the middle of {width} lanes"
        return Width(width, ragged=bool(varying))

    def skewed(self, load: fiter.LoadOp) -> int | None:
        """The lanes of a load that is better served by the two whole chunks around them."""
        lanes, memory, itemsize = lanes_of(load), self.memory(load), dtype_of(load.result).itemsize
        if lanes is None or memory is None or load.position.data == len(load.loops) or load.lookups:
            return None
        if load.asynchronous.data:
            return None
        name, width = fiter.name_of(lanes), WIDEST_ACCESS // itemsize
        if self.widest(load).lanes * itemsize > _WORD or width < _LEAST_SKEWED:
            return None
        whole = memory.aligned == width == self.geometry.extent(lanes).constant
        neighbours = whole and name not in (memory.offset - var(name)).variables
        return width if neighbours and may_overread(load, self.geometry) else None

    def windows(self, position: Callable[[fiter.LoadOp], int]) -> list[Window]:
        """Those that take fewer accesses than their loads would, each on its own."""
        loads = [stage for stage in self._kernel.stages() if isinstance(stage, fiter.LoadOp)]
        loads = [load for load in loads if not load.asynchronous.data]
        readers = Counter(load.buffer for load in loads)

        def accesses(load: fiter.LoadOp) -> float:
            points = math.prod(self.geometry.extent(a).offset for a in load.loops[position(load) :])
            if lanes := self.skewed(load):
                return points / lanes * _SKEWED
            lanes, ragged, _ = self.widest(load)
            return points / lanes * (_SKEWED if ragged and load.guard.data else 1)

        def is_awkward(load: fiter.LoadOp) -> bool:
            narrow = self.widest(load).limit is not None
            return readers[load.buffer] > 1 or narrow or bool(load.guard.data)

        found = windows_of(filter(is_awkward, loads), self.geometry, position)
        return [window for window in found if window.count < sum(map(accesses, window.picks))]

    def _memory(self, stage: fiter.AccessStage) -> _Memory | None:
        """None for a stage that can have no wide access at all."""
        geometry = self.geometry
        if isinstance(stage, fiter.LoadOp | fiter.StoreOp):
            buffer = buffer_of(stage.buffer)
            adds = isinstance(stage, fiter.StoreOp) and stage.accumulate.data
            wide = self._target.has_wide_atomics and buffer.dtype is DType.F32
            if adds and not (wide and getattr(stage, "by", None) is None):
                return None
            direct = stage.space.data is Space.REGISTER or _is_asynchronous(stage)
            if not direct or buffer.space is Space.PARAM:
                return None
            offset = geometry.frame(stage).resolve(dot(stage.index.data, buffer.strides), stage)
            return _Memory(offset, min(buffer.align, WIDEST_ACCESS) // buffer.dtype.itemsize)
        assert isinstance(stage, fiter.CopyOp)
        sides = [s for s in (stage, stage.source.owner) if isinstance(s, fiter.Stage)]
        held = [side for side in sides if side.space.data is not Space.REGISTER]
        if len(held) != 1:
            return None
        aligned = WIDEST_ACCESS // dtype_of(stage.result).itemsize
        if held[0] is stage:
            return _Memory(self._own_offset(stage), aligned)
        axes = geometry.buffer_axes(held[0])
        strides = dense_strides([geometry.extent(axis) for axis in axes])
        return _Memory(dot(geometry.locate(stage, axes), strides), aligned)

    def _own_offset(self, stage: fiter.Stage) -> Expr:
        """In the buffer that it fills."""
        frame, axes = self.geometry.frame(stage), self.geometry.buffer_axes(stage)
        slot = tuple(frame.derive(axis, frame.values, stage) for axis in axes)
        return dot(slot, dense_strides([self.geometry.extent(axis) for axis in axes]))


def _is_asynchronous(stage: fiter.Stage) -> bool:
    return isinstance(stage, fiter.LoadOp) and stage.asynchronous.data


def _full(stage: fiter.AccessStage, lanes: int) -> int:
    return min(lanes, WIDEST_ACCESS // dtype_of(stage.operands[0]).itemsize)


def _is_monotone(expr: Expr, facts: Facts) -> bool:
    """Whether `expr` only rises or only falls along the lane, so that its ends speak for all."""
    terms = expr.split_by({_LANE})[0].terms
    if len(terms) != 1 or len(terms[0][0]) != 1:
        return not terms
    atom = terms[0][0][0]
    if atom.is_call("div"):
        return facts.is_size(atom.args[1]) and _is_monotone(atom.args[0], facts)
    return not atom.args


def may_overread(load: fiter.LoadOp, geometry: Geometry) -> bool:
    """Whether the lanes that are not valid may be read all the same, and need not give 0."""
    own = geometry.frame(load).resolve_guard(load.guard.data, load)
    minds = any(fiter.name_of(load.loops[-1]) in condition.variables for condition in own)
    return not minds and may_read_neighbours(load, geometry)
