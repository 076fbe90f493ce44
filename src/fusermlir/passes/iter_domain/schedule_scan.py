"""Schedules scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from itertools import product

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.host import program_of
from fusermlir.dialects.iter_domain import extent_of, name_of
from fusermlir.dialects.target import LINE, SECTOR, WARP, Target
from fusermlir.index import ZERO, ceil_div
from fusermlir.passes.iter_domain.scheduling.base import (
    FINE_STEPS,
    SMALL_BLOCK,
    combined_axes,
    power_of_two_from,
)
from fusermlir.passes.iter_domain.scheduling.choosing import BoxChooser
from fusermlir.passes.iter_domain.scheduling.recompute import keep_in_shared
from fusermlir.passes.iter_domain.scheduling.scans import scan_by_levels
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter, present
from fusermlir.passes.iter_domain.scheduling.teams import THREADS, held_bytes, in_steps, shared_room
from fusermlir.passes.iter_domain.scheduling.tiling import merges_dearly, rows_to_pack, whole_warps
from fusermlir.passes.iter_domain.scheduling.vectors import turn_reversed_stores, vectors_for_stores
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
_WORTH_SHARING = 3  # steps of a block, which take as long as a wait for the grid
_SHARING_WORDS, _SHARING_UNROLL = 96, 8  # registers and vectors of a thread in a grid
_SLOTS = 4  # of a thread in shared memory: a scan and a total, in two steps
_WIDE = 8  # bytes of an element, whose shuffles only a whole step's loads can hide
_MANY_WAITS = 8  # for the grid; all longer lines are treated alike
_SHORT_LINE = 32  # elements
_LONG = 1 << 14  # vectors; all longer lines are treated alike


def _totals_first(schedule: Schedule, scan: fiter.ScanOp, outer: Roots) -> list[fiter.ScanOp]:
    """Two scans in its place: of the stretches' totals along `outer`, and within each."""
    combiner, within = scan.combiner.data, [axis for axis in scan.combined if axis not in outer]
    inside, outside = (
        {"combiner": combiner, "over": tuple(map(name_of, axes))} for axes in (within, outer)
    )
    total = schedule.add(fiter.ReduceOp, scan.inputs, scan.axes, scan, None, **inside)
    for binding in (Binding.LANES, Binding.UNROLL, Binding.SERIAL):
        schedule.rfactor(total, [axis for axis in within if fiter.binding_of(axis) is binding])
    axes = kept_axes(total)
    earlier = schedule.add(fiter.ScanOp, total.results, axes, scan, None, exclusive=True, **outside)
    own = schedule.add(fiter.ScanOp, scan.inputs, scan.axes, scan, None, **inside)
    merged = COMBINERS[combiner].merge(StageEmitter(schedule, scan), earlier.results, own.results)
    for old, new in zip(scan.results, merged, strict=True):
        old.replace_all_uses_with(new)
    schedule.kernel.block.erase_op(scan)
    return [earlier, own]


@dataclass(frozen=True)
class Sweep:
    """What a block takes of the scanned axis in one step."""

    threads: int  # along it
    unroll: int  # vectors for each of them
    rows: int  # threads across it
    lanes: int = 0  # of a vector; 0 for the most
    turns: int = 1  # short rows that a thread has in flight
    blocks: int = 1  # along it, in a cooperative grid
    held: int = 1  # steps that each of those keeps in shared memory, between two waits for all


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
        self.vectors = vectors_for_stores(structure, main, roots, moving, lanes)
        count = structure.extent(self.vectors.outer) * self.vectors.chunks
        self.length = count if self.along else structure.extent(self.line)
        self.count = structure.extent(self.others) if self.along else count
        self.vector_bytes = self.vectors.lanes * main.itemsize
        # Neighbours in memory go to neighbouring threads, unless meeting others costs too much.
        self.in_runs = self.sorts or not self.along or any(map(merges_dearly, structure.scans))
        # For each point: its scanned state, what was loaded, and the same for the next step.
        self.point_words = self.vectors.lanes * (1 + structure.loaded_bytes() / 2)


def _sorted_rows(lines: _Lines, sizes: Sizes, target: Target) -> Iterator[Sweep]:
    points = power_of_two_from(sizes.ceiling(lines.length))
    for keys in _KEYS:
        unroll = min(
            max(keys // lines.vectors.lanes, points // target.threads_per_block, 1), points
        )
        yield Sweep(points // unroll, unroll, rows_to_pack(points // unroll))


def _alone(structure: Structure, lines: _Lines, target: Target) -> Iterator[Sweep]:
    """Threads that share a line merge each element thrice, so one takes all if merges are dear."""
    sizes, busy = structure.sizes, target.sms * target.threads_per_sm // 4
    if lines.sorts or not any(map(merges_dearly, structure.scans)):
        return
    length = structure.extent(lines.line).constant or _SHORT_LINE + 1
    if length <= _SHORT_LINE and sizes.at_least(structure.extent(lines.others), busy):
        yield Sweep(1, lines.length.offset, SMALL_BLOCK, 0 if lines.along else 1)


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


def _on_the_grid(sweep: Sweep, lines: _Lines, structure: Structure, target: Target) -> Sweep:
    """Where the lines are too few to keep the GPU busy, several blocks share each."""
    sizes, threads, most = structure.sizes, sweep.threads, sweep.unroll
    if lines.whole or not sizes.at_least(lines.length, _WORTH_SHARING * threads * most):
        return sweep
    if sizes.at_least(lines.count, target.sms // 2 * sweep.rows + 1):
        return sweep
    count = min(sizes.ceiling(lines.count, FINE_STEPS), target.sms // 2 * sweep.rows)
    blocks, room = target.sms // max(math.ceil(count / sweep.rows), 1), most
    if sweep.rows == 1 and not lines.in_runs:  # memory idles at each wait, so a block takes much
        threads, lanes = THREADS, lines.vectors.lanes
        room = most = min(max(int(_SHARING_WORDS / lines.point_words), 1), _SHARING_UNROLL)
        if lines.vector_bytes < lanes * _WIDE:
            fitting = shared_room(structure.scans, target, _SLOTS) // lanes // held_bytes(structure)
            room *= max(fitting // most, 1)
    points = sizes.capped(lines.length, blocks * threads * room * _MANY_WAITS)
    each = math.ceil(points / blocks / threads)
    steps, unroll = in_steps(math.ceil(each / math.ceil(each / room)), most, room)
    blocks = min(blocks, math.ceil(points / threads / unroll / steps))
    shared = replace(sweep, threads=threads, unroll=unroll, blocks=blocks, held=steps)
    return shared if blocks > 1 else sweep


@dataclass(frozen=True)
class ScheduleScan(BoxChooser[Sweep]):
    """A block scans a row or a few columns: in registers, across threads, and from step to step.

    A row that is sorted, or reduced as well, stays on chip. A few long lines are shared by the
    blocks of a `cooperative` grid. The other options set a `Sweep`'s fields.
    """

    name = "schedule-scan"
    threads: int = field(default=0, kw_only=True)
    unroll: int = field(default=0, kw_only=True)
    rows: int = field(default=0, kw_only=True)
    lanes: int = field(default=0, kw_only=True)
    cooperative: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect(not self.lanes & (self.lanes - 1), "lanes", "a power of two")

    def wants(self, kernel: fiter.KernelOp) -> bool:
        one_way = combined_axes(kernel, fiter.CombiningStage) == 1
        return one_way and bool(combined_axes(kernel, fiter.AlongStage))

    def doubts(self, structure: Structure, favourite: Sweep | None) -> bool:
        # Otherwise not: its steps overlap, which the cost model sees only roughly.
        return any(_alone(structure, _Lines(structure), program_of(structure.kernel).target.data))

    def candidates(self, structure: Structure, target: Target) -> Iterator[Sweep]:
        lines = _Lines(structure, self.lanes)
        if lines.whole and structure.sizes.at_least(structure.extent(lines.line), LONGEST_SORT + 1):
            return
        rows = (_sorted_rows if lines.sorts else _rows)(lines, structure.sizes, target)
        yield from map(self.spelled, _alone(structure, lines, target))
        for sweep in rows if lines.along else _columns(structure, lines, target):
            if self.cooperative:
                own = _Lines(structure, sweep.lanes) if sweep.lanes else lines
                sweep = _on_the_grid(sweep, own, structure, target)
            yield self.spelled(sweep)

    def write(self, schedule: Schedule, structure: Structure, configuration: Sweep) -> None:
        threads, unroll, rows, lanes, turns, blocks, held = astuple(configuration)
        lines = _Lines(structure, lanes)
        chunks, lane = lines.vectors.write(schedule)
        vectors = schedule.merge([*lines.vectors.outer, chunks], "vector")
        points = schedule.merge(lines.others if lines.along else lines.line, "point")
        line, others = (vectors, points) if lines.along else (points, vectors)
        ours, theirs = (Binding.BLOCK_X, Binding.BLOCK_Y)[:: 1 if lines.along else -1]
        if lines.whole and line is not None:
            line = schedule.padded(line, threads * unroll)
        parts = [(threads, ours, "thread"), (unroll, Binding.UNROLL, "k")]
        parts = [*parts[:: -1 if lines.in_runs else 1], (held, Binding.SERIAL, "held")]
        if blocks > 1 and line is not None:
            # One guard then serves all the splits.
            taken = threads * unroll * held * blocks
            line = schedule.resize(line, ZERO, ceil_div(extent_of(line), taken) * taken, "padded")
            if rows == 1 and not (lines.in_runs or threads % WARP):
                # With a stretch for each warp, warps meet once for all their vectors.
                parts = [(WARP, ours, "thread"), *parts[1:], (threads // WARP, theirs, "warp")]
        made: dict[str, SSAValue | None] = {}
        for count, binding, name in parts:
            line, made[name] = schedule.peel(line, count, binding, name)
        inner, put_by = present(*reversed(made.values())), made["held"]
        others, row = schedule.peel(others, rows, theirs, "slot")
        others, turn = schedule.peel(others, turns, Binding.UNROLL, "turn")
        block = schedule.bind(others, Binding.GRID_X, "block")
        line, share = schedule.peel(line, blocks, Binding.GRID_Y, "share")
        if share is not None:
            schedule.kernel.set(cooperative=True)
        step = schedule.bind(line, Binding.UNROLL if lines.whole else Binding.SERIAL, "step")
        schedule.place([block, row, step, turn, share, *inner, lane])
        for reduction in structure.reductions:
            own = [axis for axis in reduction.loops if axis in reduction.combined]
            schedule.go_over_twice(schedule.rfactor(reduction, own))
        scans = [scan for scan in structure.scans if isinstance(scan, fiter.ScanOp)]
        if put_by is not None:
            outer = present(step, share, made.get("warp"))
            scans = [part for scan in scans for part in _totals_first(schedule, scan, outer)]
            places = present(put_by, *(axis for axis in inner if axis is not put_by), lane)
            keep_in_shared(schedule, structure, (put_by,), places)
        for scan in scans:
            scan_by_levels(schedule, scan)
        turn_reversed_stores(schedule, structure, lines.order[-1])
        schedule.issue_loads_first()
        if step is not None and put_by is None and (extent_of(step).constant or 2) > 1:
            for load in (access.stage for access in structure.heavy if access.loads):
                if step in load.axes and not load.lookups:
                    load.set(prefetch=name_of(step))
        verb, line_name = "sort" if lines.sorts else "scan", "row" if lines.along else "column"
        shape = f"{blocks} blocks of " * (blocks > 1) + f"{threads} threads x {unroll}"
        reason = f"it has to {verb} {line_name}s: {shape} to each"
        reason += f", {held} times over into shared memory" * (held > 1)
        schedule.finish("scan", reason, 1 if blocks > 1 else None)
