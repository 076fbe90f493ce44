"""Schedules scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial, reduce
from itertools import product
from typing import Any

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import extent_of, name_of
from fusermlir.dialects.target import LINE, SECTOR, WARP, Target
from fusermlir.index import ZERO, const
from fusermlir.passes.iter_domain.scheduling.base import (
    SMALL_BLOCK,
    combined_axes,
    power_of_two_from,
)
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter
from fusermlir.passes.iter_domain.scheduling.tiling import merges_dearly, rows_to_pack, whole_warps
from fusermlir.passes.iter_domain.scheduling.vectors import choose_vectors, turn_reversed_stores
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.sort_keys import LONGEST_SORT

_ELEMENTS = 16, 32, 8  # that a thread scans in a step; the favourite first
_KEYS = 16, 8, 32  # that it sorts
_ROWS_IN_FLIGHT = 4
_IN_FLIGHT = 32  # bytes of a thread
_FULL_WAVES = 32  # blocks for each multiprocessor
_SPANS = LINE, 2 * LINE, LINE // 2, SECTOR  # bytes that a block takes from each row
_FIXED_REGISTERS = 24
_BLOCK = 256  # threads
_MANY_BLOCKS = 4  # for each multiprocessor
_LONG = 1 << 14  # vectors; all longer lines are treated alike


def _scan_by_levels(schedule: Schedule, scan: fiter.ScanOp) -> None:
    """Scan the innermost axis, and merge in an exclusive scan of the totals of each one outside."""
    combiner, emit = scan.combiner.data, StageEmitter(schedule, scan)
    state: Sequence[SSAValue] = scan.inputs
    axes, parts = list(scan.axes), list[Sequence[SSAValue]]()
    for axis in reversed(scan.combined):
        properties: dict[str, Any] = {"combiner": combiner, "over": (name_of(axis),)}
        exclusive = bool(parts) or fiter.binding_of(axis).is_hardware
        parts += [state] * (exclusive and not parts)
        parts.append(
            schedule.add(fiter.ScanOp, state, axes, scan, exclusive=exclusive, **properties).results
        )
        state = schedule.add(fiter.ReduceOp, state, axes, scan, **properties).results
        axes.remove(axis)
    # From the outside in, so that only the last merge is one for each element.
    result = reduce(partial(COMBINERS[combiner].merge, emit), reversed(parts or [state]))
    for old, new in zip(scan.results, result, strict=True):
        old.replace_all_uses_with(new)


@dataclass(frozen=True)
class Sweep:
    """What a block takes of the scanned axis in one step."""

    threads: int  # along it
    unroll: int  # vectors for each of them
    rows: int  # threads across it
    lanes: int = 0  # of a vector; 0 for the most
    turns: int = 1  # short rows that a thread has in flight


class _Lines:
    """A kernel's roots as the lines that are scanned. Vectors run `along` them, or across."""

    def __init__(self, structure: Structure, lanes: int = 0) -> None:
        main, self.line = structure.main(loads=True), structure.scans[0].combined
        self.order = structure.in_memory_order(main)
        self.others = tuple(root for root in self.order if root not in self.line)
        self.sorts = any(isinstance(stage, fiter.SortOp) for stage in structure.scans)
        self.whole = self.sorts or bool(structure.reductions)  # a line must stay on chip
        self.along = self.sorts or self.order[-1] in self.line
        roots = self.line if self.along else self.others
        moving = self.along and not self.sorts
        self.vectors = choose_vectors(structure, main, roots, moving=moving, lanes=lanes)
        count = structure.extent(self.vectors.outer) * self.vectors.chunks
        self.length = count if self.along else structure.extent(self.line)
        self.count = structure.extent(self.others) if self.along else count
        self.vector_bytes = self.vectors.lanes * main.itemsize
        # For each point: its scanned state, what was loaded, and the same for the next step.
        self.point_words = self.vectors.lanes * (1 + structure.loaded_bytes() / 2)


def _sorted_rows(lines: _Lines, sizes: Sizes, target: Target) -> Iterator[Sweep]:
    points = power_of_two_from(sizes.ceiling(lines.length))
    for keys in _KEYS:
        unroll = min(
            max(keys // lines.vectors.lanes, points // target.threads_per_block, 1), points
        )
        yield Sweep(points // unroll, unroll, rows_to_pack(points // unroll))


def _rows(lines: _Lines, sizes: Sizes, target: Target) -> Iterator[Sweep]:
    points = max(
        sizes.ceiling(lines.length) if lines.whole else sizes.capped(lines.length, _LONG), 1
    )
    many = sizes.at_least(lines.count, _MANY_BLOCKS * target.sms)
    for elements in _ELEMENTS:
        unroll = max(elements // max(lines.vectors.lanes, 2), 1)
        threads = whole_warps(points / unroll)
        if not lines.whole or threads > target.threads_per_block:
            threads = min(threads, _BLOCK if many and not lines.whole else target.threads_per_block)
        threads = max(threads, min(LINE // lines.vector_bytes, power_of_two_from(points), WARP))
        needed = math.ceil(points / threads)
        rows, unroll = rows_to_pack(threads), needed if lines.whole else min(needed, unroll)
        turns = min(max(_IN_FLIGHT // (needed * lines.vector_bytes), 1), _ROWS_IN_FLIGHT)
        busy = turns > 1 and sizes.at_least(lines.count, _FULL_WAVES * target.sms * rows * turns)
        yield Sweep(threads, unroll, rows, turns=turns if busy else 1)


def _columns(structure: Structure, widest: _Lines, target: Target) -> Iterator[Sweep]:
    """Wide spans read best, and narrow ones give more multiprocessors something to do."""
    sizes, busy = structure.sizes, target.sms * target.threads_per_sm // 2
    row = sizes.capped(widest.count, busy) * widest.vector_bytes
    spans = sorted(_SPANS, key=lambda span: (row < span * target.sms) * span)
    for span, halved in product(spans, (False, True)):
        lanes = max(widest.vectors.lanes >> halved, 1)
        lines = _Lines(structure, lanes)
        width = max(sizes.capped(lines.count, busy), 1)
        depth = max(
            sizes.ceiling(lines.length) if lines.whole else sizes.capped(lines.length, _LONG), 1
        )
        unroll = min(_ROWS_IN_FLIGHT, depth)
        across = min(max(span // lines.vector_bytes, 1), WARP, power_of_two_from(width))
        threads = min(power_of_two_from(busy / width), power_of_two_from(depth / unroll))
        few = width < across * _MANY_BLOCKS * target.sms // 2
        needs = power_of_two_from(_FIXED_REGISTERS + (unroll + 2) * lines.point_words)
        most = min(target.threads_per_block, target.registers_per_sm // needs) if few else _BLOCK
        threads = max(min(threads, most // across), 1)
        across = max(across, min(SMALL_BLOCK // threads, power_of_two_from(width)), WARP // threads)
        yield Sweep(threads, math.ceil(depth / threads) if lines.whole else unroll, across, lanes)


@dataclass(frozen=True)
class ScheduleScan(Chooser[Sweep]):
    """A block scans a row or a few columns: in registers, across threads, and from step to step.

    A row that is sorted, or reduced as well, stays on chip. The options set a `Sweep`'s fields.
    """

    name = "schedule-scan"
    threads: int = field(default=0, kw_only=True)
    unroll: int = field(default=0, kw_only=True)
    rows: int = field(default=0, kw_only=True)
    lanes: int = field(default=0, kw_only=True)
    is_priced = False  # its steps overlap, which the cost model sees only roughly

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect(not self.lanes & (self.lanes - 1), "lanes", "a power of two")

    def wants(self, kernel: fiter.KernelOp) -> bool:
        one_way = combined_axes(kernel, fiter.CombiningStage) == 1
        return one_way and bool(combined_axes(kernel, fiter.AlongStage))

    def candidates(self, structure: Structure, target: Target) -> Iterator[Sweep]:
        lines = _Lines(structure, self.lanes)
        if lines.whole and structure.sizes.at_least(structure.extent(lines.line), LONGEST_SORT + 1):
            return
        rows = (_sorted_rows if lines.sorts else _rows)(lines, structure.sizes, target)
        yield from map(self.spelled, rows if lines.along else _columns(structure, lines, target))

    def write(self, schedule: Schedule, structure: Structure, configuration: Sweep) -> None:
        threads, unroll, rows, lanes, turns = astuple(configuration)
        lines = _Lines(structure, lanes)
        chunks, lane = lines.vectors.write(schedule)
        vectors = schedule.merge([*lines.vectors.outer, chunks], "vector")
        points = schedule.merge(lines.others if lines.along else lines.line, "point")
        line, others = (vectors, points) if lines.along else (points, vectors)
        ours, theirs = (Binding.BLOCK_X, Binding.BLOCK_Y)[:: 1 if lines.along else -1]
        if lines.whole and line is not None and extent_of(line).constant != threads * unroll:
            line = schedule.resize(line, ZERO, const(threads * unroll), "padded")
        # Neighbours in memory go to neighbouring threads, unless meeting others costs too much.
        runs = lines.sorts or not lines.along or any(map(merges_dearly, structure.scans))
        parts = [(threads, ours, "thread"), (unroll, Binding.UNROLL, "k")]
        inner: list[SSAValue | None] = []
        for part in parts[::-1] if runs else parts:
            line, axis = schedule.peel(line, *part)
            inner.insert(0, axis)
        others, row = schedule.peel(others, rows, theirs, "slot")
        others, turn = schedule.peel(others, turns, Binding.UNROLL, "turn")
        block = schedule.bind(others, Binding.GRID_X, "block")
        step = schedule.bind(line, Binding.UNROLL if lines.whole else Binding.SERIAL, "step")
        schedule.place([block, row, turn, step, *inner, lane])
        for reduction in structure.reductions:
            own = [axis for axis in reduction.loops if axis in reduction.combined]
            schedule.go_over_twice(schedule.rfactor(reduction, own))
        for scan in structure.scans:
            if isinstance(scan, fiter.ScanOp):
                _scan_by_levels(schedule, scan)
        turn_reversed_stores(schedule, structure, lines.order[-1])
        schedule.issue_loads_first()
        if step is not None and (extent_of(step).constant or 2) > 1:
            for load in (access.stage for access in structure.heavy if access.loads):
                if step in load.axes and not load.lookups:
                    load.set(prefetch=name_of(step))
        verb, line_name = "sort" if lines.sorts else "scan", "row" if lines.along else "column"
        schedule.finish(
            "scan", f"it has to {verb} {line_name}s: {threads} threads x {unroll} to each"
        )
