"""Schedules reductions along short rows that 16-byte vectors do not divide."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import WARP, WIDEST_ACCESS, Target
from fusermlir.index import ZERO
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent
from fusermlir.passes.iter_domain.schedule_reduction import ScheduleReduction
from fusermlir.passes.iter_domain.scheduling.base import (
    FINE_STEPS,
    SMALL_BLOCK,
    only_reduces,
    power_of_two_from,
)
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import SHARED_BYTES, through_tile

_FEWEST_ELEMENTS = 1 << 13  # for each multiprocessor; with fewer, the detour only adds latency
_MOST_VECTORS = 4  # of a thread
_SLACK = 1.25  # a thread takes this much more before a row gets twice the threads


def _is_flat(structure: Structure, access: Access, order: Roots) -> bool:
    """Whether the access runs through aligned memory in `order`, without a gap."""
    aligned = access.aligned * access.itemsize == WIDEST_ACCESS
    if not aligned or access.start(order) is not ZERO or access.strides.get(order[-1]) != 1:
        return False
    return structure.runs_through(access, order)


@dataclass(frozen=True)
class Batch:
    """The rows that a block moves together."""

    threads: int  # that share a row
    unroll: int  # elements for each of them
    slots: int  # rows that are worked on at once
    repeat: int  # how often


def _flat_accesses(structure: Structure) -> list[Access]:
    order = structure.load_order()
    return [access for access in structure.heavy if _is_flat(structure, access, order)]


def _kept_and_reduced(structure: Structure) -> tuple[Roots, Roots]:
    order, count = structure.load_order(), len(structure.directions[0])
    return order[:-count], order[-count:]


@dataclass(frozen=True)
class ScheduleOddRows(Chooser[Batch]):
    """A block moves several rows at once, as one run of wide accesses, through shared memory.

    There a thread, or part of a warp, takes each row element by element. `longest` is the longest
    such row in vectors, and `elements` how many a thread takes. `threads` and `repeat` set those
    fields of a `Batch`.
    """

    name = "schedule-odd-rows"
    longest: int = 24  # at 32 vectors a row's ragged ends already cost less (softmax)
    elements: int = 32
    threads: int = 0
    repeat: int = 0
    successors = SchedulePersistent(), ScheduleReduction()
    is_priced = False
    wants = staticmethod(only_reduces)

    def candidates(self, structure: Structure, target: Target) -> Iterator[Batch | None]:
        sizes, lanes, (kept, reduced) = (
            structure.sizes,
            structure.lanes(),
            _kept_and_reduced(structure),
        )
        length = structure.extent(reduced)
        if not kept or set(reduced) != set(structure.directions[0]) or lanes == 1:
            return
        flat = [] if sizes.facts.divisor(length) % lanes == 0 else _flat_accesses(structure)
        if structure.main(loads=True) not in flat or sizes.at_least(
            length, self.longest * lanes + 1
        ):
            return
        if not sizes.at_least(structure.extent(structure.roots), target.sms * _FEWEST_ELEMENTS):
            return
        bound, most = sizes.ceiling(length, FINE_STEPS), min(self.elements, _MOST_VECTORS * lanes)
        for elements in (most, max(most // 2, 1)):
            threads = min(power_of_two_from(self.threads or bound / (elements * _SLACK)), WARP)
            unroll, slots = math.ceil(bound / threads), max(SMALL_BLOCK // threads, lanes)
            repeat = self.repeat or max(elements // unroll, 1)
            if sum(access.itemsize for access in flat) * slots * repeat * bound > SHARED_BYTES:
                break
            yield Batch(threads, unroll, slots, repeat)
        yield None

    def write(self, schedule: Schedule, structure: Structure, configuration: Batch) -> None:
        threads, unroll, slots, repeat = astuple(configuration)
        (kept, reduced), lanes = _kept_and_reduced(structure), structure.lanes()
        flat_accesses = _flat_accesses(structure)
        rows, column = schedule.join(kept, "point"), schedule.join(reduced, "run")
        blocks, local = schedule.split(rows, slots * repeat, ("rest", "local"))
        block = schedule.bind(blocks, Binding.GRID_X, "block")
        flat = schedule.join([local, column], "flat")
        moving = [
            stage
            for a in flat_accesses
            for stage in through_tile(schedule, a.stage, (name_of(flat),))
        ]
        computing = [stage for stage in schedule.kernel.stages() if stage not in moving]

        capacity = math.ceil(repeat * unroll / lanes) * lanes * threads * slots
        rest, lane = schedule.peel(schedule.padded(flat, capacity), lanes, Binding.LANES, "lane")
        rest, x = schedule.peel(rest, threads, Binding.BLOCK_X, "mover")
        rest, y = schedule.peel(rest, slots, Binding.BLOCK_Y, "team")
        schedule.place([block, y, x, schedule.bind(rest, Binding.UNROLL, "chunk"), lane], moving)
        for access in flat_accesses:
            if access.loads:
                access.stage.set(limit=0)  # all loads are issued before the first is used

        padded = schedule.padded(column, threads * unroll)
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
