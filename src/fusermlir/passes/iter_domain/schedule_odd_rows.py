"""Schedules reductions along short rows that 16-byte vectors do not divide."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import WARP, WIDEST_ACCESS, Target
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ZERO, const
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import SHARED_BYTES, through_tile


def _is_flat(structure: Structure, access: Access, order: Roots) -> bool:
    """Whether the access runs through aligned memory in `order`, without a gap."""
    aligned = buffer_of(access.stage.buffer).align == WIDEST_ACCESS
    start = access.offset.substitute({name_of(root): ZERO for root in order})
    if not aligned or start is not ZERO or access.strides.get(order[-1]) != 1:
        return False
    return structure.runs_through(access, order)


@dataclass(frozen=True)
class ScheduleOddRows(Scheduler):
    """A block moves several rows at once, as one run of wide accesses, through shared memory.

    There a thread, or part of a warp, takes each row element by element. `longest` is the longest
    such row in vectors, and `elements` how many a thread takes.
    """

    name = "schedule-odd-rows"
    longest: int = 24  # at 32 vectors a row's ragged ends already cost less (softmax)
    elements: int = 32

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ReduceOp) == 1

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        sizes, main, lanes = structure.sizes, structure.main(loads=True), structure.lanes()
        order, count = structure.in_memory_order(main), len(structure.directions[0])
        kept, reduced = order[:-count], order[-count:]
        length = structure.extent(reduced)
        if not kept or set(reduced) != set(structure.directions[0]) or lanes == 1:
            return
        if sizes.facts.divisor(length) % lanes == 0 or not _is_flat(structure, main, order):
            return
        if sizes.at_least(length, self.longest * lanes + 1) or not sizes.at_least(
            structure.extent(order), target.sms << 13
        ):
            return
        length_bound = sizes.ceiling(length, (4, 5, 6, 7))
        elements = min(self.elements, 4 * lanes)
        threads = min(power_of_two_from(length_bound / (elements * 1.25)), WARP)
        unroll = math.ceil(length_bound / threads)
        slots, repeat = max(128 // threads, lanes), max(elements // unroll, 1)
        flat_accesses = [a for a in structure.heavy if _is_flat(structure, a, order)]
        if sum(a.itemsize for a in flat_accesses) * slots * repeat * length_bound > SHARED_BYTES:
            return

        rows, column = schedule.merge(kept, "point"), schedule.merge(reduced, "run")
        assert rows is not None and column is not None
        blocks, local = schedule.split(rows, slots * repeat, ("rest", "local"))
        block, flat = (
            schedule.bind(blocks, Binding.GRID_X, "block"),
            schedule.merge([local, column], "flat"),
        )
        assert flat is not None
        moving = [
            stage
            for a in flat_accesses
            for stage in through_tile(schedule, a.stage, (name_of(flat),))
        ]
        computing = [stage for stage in schedule.kernel.stages() if stage not in moving]

        capacity = math.ceil(repeat * unroll / lanes) * lanes * threads * slots
        rest, lane = schedule.peel(
            schedule.resize(flat, ZERO, const(capacity), "padded"), lanes, Binding.LANES, "lane"
        )
        rest, x = schedule.peel(rest, threads, Binding.BLOCK_X, "mover")
        rest, y = schedule.peel(rest, slots, Binding.BLOCK_Y, "team")
        schedule.place([block, y, x, schedule.bind(rest, Binding.UNROLL, "chunk"), lane], moving)
        for access in flat_accesses:
            if access.loads:
                access.stage.set(limit=0)  # all loads are issued before the first is used

        padded = schedule.resize(column, ZERO, const(threads * unroll), "padded")
        items, thread = schedule.peel(padded, threads, Binding.BLOCK_X, "thread")
        turns, slot = schedule.peel(local, slots, Binding.BLOCK_Y, "slot")
        item, turn = (
            schedule.bind(items, Binding.UNROLL, "k"),
            schedule.bind(turns, Binding.UNROLL, "turn"),
        )
        schedule.place([block, slot, thread, turn, item], computing)
        for stage in structure.reductions:
            schedule.go_over_twice(schedule.rfactor(stage, [item]))
        shape = f"{threads} threads x {unroll}"
        schedule.finish("odd_rows", f"{slots * repeat} rows pass through shared memory: {shape}")
