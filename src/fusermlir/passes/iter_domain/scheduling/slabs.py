"""A normalisation down columns, alone or in short groups, whose block holds a *slab* of them.

Threads hold the slab as it lies in memory, and each reduces what it has of each column. Those parts
pass through shared memory to other threads, which take a group each and merge it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.iter_domain import Stage, name_of
from fusermlir.dialects.target import LINE, WARP, Target
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import ZERO, ceil_div
from fusermlir.passes.iter_domain.scheduling.base import FINE_STEPS, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.overflow import Overflow
from fusermlir.passes.iter_domain.scheduling.recompute import keep_in_shared, keep_the_narrowest
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter, present
from fusermlir.passes.iter_domain.scheduling.teams import (
    MANY,
    THREADS,
    Teams,
    held_bytes,
    shared_room,
    teams_for,
)
from fusermlir.passes.iter_domain.scheduling.tiles import passed_on
from fusermlir.passes.iter_domain.scheduling.tiling import issue_loads_early, short_inner_run
from fusermlir.scalars.combiners import COMBINERS

_SMALL_SLAB = 256  # threads
_HELD, _MOST_UNROLL = 256, 16  # bytes and vectors of a thread
_WIDEST_CLUSTER = 4  # blocks; a larger one loses to reading twice
_OVERFLOW_IN_FLIGHT, _OVERFLOW_UNROLL = 128, 4  # bytes and vectors of a thread; more would spill
_L2_SHARE = 0.75  # that outlasts a pass
_BANK_SKEW = 4  # words between the banks at which two rows of parts start


@dataclass(frozen=True)
class Slab:
    groups: int  # side by side in a block
    threads: int  # for each of them
    unroll: int  # rows that a thread has in flight
    cluster: int = 1
    teams: Teams | None = None
    overflow: int = 0  # of the teams' steps, those that wait in L2

    @property
    def occupancy(self) -> int:
        return max(THREADS // (self.groups * self.threads), 1)

    def __str__(self) -> str:
        parts = [f"{self.groups} x {self.threads} threads x {self.unroll}"]
        parts += [f"clusters of {self.cluster}"] * (self.cluster > 1)
        parts += [str(self.teams)] * bool(self.teams)
        parts += [f"of which {self.overflow} overflow into L2"] * bool(self.overflow)
        return ", ".join(parts)


class Columns:
    """In memory, `inner` are the reduced roots of a group, and the groups are along `beside`."""

    def __init__(self, structure: Structure) -> None:
        self.structure, direction = structure, structure.directions[0]
        main = structure.main(loads=True)
        order = structure.in_memory_order(main)
        self.inner: Roots = short_inner_run(structure, direction)
        self.down: Roots = tuple(r for r in order if r in direction and r not in self.inner)
        run = order[-len(self.inner) - 1 :]
        for root in reversed(order[: -len(run)]):
            if root in direction or not all(
                structure.continues(access, root, run) for access in structure.heavy
            ):
                break
            run = (root, *run)
        self.beside: Roots = run[: len(run) - len(self.inner)]
        self.outer: Roots = tuple(r for r in order if r not in direction and r not in run)
        self.size = structure.extent(self.inner).constant or 0
        start = main.offset.substitute({name_of(root): ZERO for root in run})
        self.lanes = math.gcd(
            structure.lanes(),
            buffer_of(main.stage.buffer).align // main.itemsize,
            *map(structure.sizes.facts.divisor, (start, structure.extent(run))),
        )
        self.itemsize = main.itemsize
        self.vector_bytes = self.lanes * max(structure.loaded_bytes(), 1)
        looks_up = any(isinstance(stage, fiter.LookupOp) for stage in structure.stages)
        dense = main.strides.get(order[-1]) == 1 and self.beside[-1] not in direction
        wide = dense and self.lanes == structure.lanes()
        self._have_slabs = bool(self.size) and wide and not looks_up

    def _widths(self) -> list[int]:
        """The groups in a slab that is a cache line wide, and half of one, or else a few lines."""
        count = self.structure.sizes.capped(self.structure.extent(self.beside), _SMALL_SLAB)
        least = self.lanes // math.gcd(self.lanes, self.size)
        wanted = (min(span / (self.size * self.itemsize), count) for span in (LINE, LINE // 2))
        widths = dict.fromkeys(max(power_of_two_from(groups), least) for groups in wanted)
        # A narrow slab that shares its lines with others loses to reading twice.
        even = self.size == power_of_two_from(self.size)
        return [n for n in widths if even or n * self.size * self.itemsize > 2 * LINE]

    def _depth(self, threads: int) -> int:
        """The vectors that each thread would hold, if one block with so many a group held all."""
        rows = self.structure.sizes.ceiling(self.structure.extent(self.down), FINE_STEPS)
        return math.ceil(rows / (threads * self.lanes // self.size))

    def _shapes(self, block: int) -> Iterator[tuple[int, int]]:
        widths = self._widths() if self._have_slabs else []
        fitting = (groups for groups in widths if groups * self.size <= block * self.lanes)
        return ((groups, block // groups) for groups in fitting)

    def _handed_back(self) -> int:
        """The bytes that each group's owner works out for the threads that hold its columns."""
        structure, reduced = self.structure, set(self.structure.directions[0])
        holding = {stage for stage in structure.stages if not reduced.isdisjoint(stage.axes)}
        owned = {s for s in structure.stages if s not in holding and structure.behind[s]}
        owned.update(structure.reductions)
        read = {value for stage in holding for value in stage.reads if value.owner in owned}
        return sum(dtype_of(value).itemsize for value in read)

    def in_clusters(self, target: Target) -> Iterator[Slab]:
        """Two small blocks on a multiprocessor hide each other's waits, so those come first."""
        most = min(_HELD // self.vector_bytes, _MOST_UNROLL)
        sizes = [size for size in target.cluster_sizes if size <= _WIDEST_CLUSTER]
        for block in (_SMALL_SLAB, THREADS):
            found = []
            for groups, threads in islice(self._shapes(block), 1 + (block < THREADS)):
                depth = self._depth(threads)
                if size := next((n for n in sizes if depth <= n * most), None):
                    found.append(Slab(groups, threads, math.ceil(depth / size), size))
            yield from sorted(found, key=lambda slab: slab.cluster)

    def in_teams(self, target: Target) -> Iterator[Slab]:
        """Only where all slabs fit at once: a block gathers every part of each of its columns."""
        structure, extent = self.structure, self.structure.extent
        for groups, threads in self._shapes(THREADS):
            slabs = extent(self.outer) * ceil_div(extent(self.beside), groups)
            count, width = structure.sizes.capped(slabs, MANY), groups * self.size
            parts = math.ceil(self.lanes * _skewed(width) / width)
            room = shared_room(structure.reductions, target, parts, groups * self._handed_back())
            # Each lane has its own statistics, which leave half as many registers.
            rooms = {Space.REGISTER: _HELD // 2, Space.SHARED: room}
            depth, held = self._depth(threads), self.lanes * held_bytes(structure)
            for unroll, teams in teams_for(max(count, 1), depth, held, rooms, target):
                if teams.number >= count:
                    yield Slab(groups, threads, unroll, teams=teams)
            if self._may_overflow and 0 < count <= target.sms // 2:
                unroll = min(max(_OVERFLOW_IN_FLIGHT // held, 1), _OVERFLOW_UNROLL)
                steps = math.ceil(depth / (target.sms // count) / unroll)
                teams = Teams(count, math.ceil(depth / steps / unroll), steps, Space.SHARED)
                overflow = steps - room // (held * unroll)
                left = overflow * unroll * held * THREADS * teams.blocks * count
                if 0 < overflow < steps and teams.blocks > 1 and left <= _L2_SHARE * target.l2:
                    yield Slab(groups, threads, unroll, teams=teams, overflow=overflow)

    @property
    def _may_overflow(self) -> bool:
        """With one round of reductions, over one tensor. A gradient's two loops would spill."""
        structure = self.structure
        is_alone = sum(access.loads for access in structure.heavy) == 1
        return is_alone and not any(structure.depth[stage] for stage in structure.reductions)

    def write(self, schedule: Schedule, slab: Slab) -> None:
        structure, teams = self.structure, slab.teams
        rows, width = slab.threads * self.lanes // self.size, slab.groups * self.size

        def merged(axes: Sequence[SSAValue], name: str, extent: int = 0) -> SSAValue:
            axis = schedule.join(axes, name)
            return schedule.padded(axis, extent) if extent else axis

        def bound(axis: SSAValue, count: int, *parts: tuple[Binding, str]) -> Roots:
            pairs = zip(schedule.split(axis, count, ("rest", "part")), parts, strict=True)
            return present(*(schedule.bind(part, *how) for part, how in pairs))

        slabs, group = schedule.split(merged(self.beside, "beside"), slab.groups, ("rest", "group"))
        slabs, columns = (
            merged([*self.outer, slabs], "slab"),
            merged([group, *self.inner], "column"),
        )
        vector, lane = schedule.split(columns, self.lanes, ("vector", "part"))
        shares = teams.blocks * teams.steps if teams else slab.cluster
        down = merged(self.down, "down", rows * slab.unroll * shares)
        down, row = schedule.split(down, rows, ("rest", "row"))
        down, own = schedule.split(down, slab.unroll, ("rest", "part"))
        item, lanes = (
            schedule.bind(own, Binding.UNROLL, "k"),
            schedule.bind(lane, Binding.LANES, "lane"),
        )
        if teams:
            *outside, share, step = teams.bind(schedule, slabs, down)
        else:
            outside, step = [schedule.bind(slabs, Binding.GRID_X, "block")], None
            share = schedule.bind(down, Binding.CLUSTER_X, "rank")
        flat = merged([row, vector], "flat", slab.threads * slab.groups)
        holder = bound(flat, slab.threads, (Binding.BLOCK_Y, "slot"), (Binding.BLOCK_X, "thread"))
        parts = merged(
            [row, *self.inner], "parts", -(-rows * self.size // slab.threads) * slab.threads
        )
        each, merger = bound(
            parts, slab.threads, (Binding.UNROLL, "j"), (Binding.BLOCK_X, "merger")
        )
        owner = schedule.bind(group, Binding.BLOCK_Y, "owner")

        aside = _set_aside(schedule, structure)
        home = [stage for stage in schedule.kernel.stages() if stage not in aside]
        schedule.place([*outside, owner], aside)
        overflow = (
            Overflow(schedule, structure, step, slab.overflow) if step and slab.overflow else None
        )
        if overflow:
            step = overflow.kept
            schedule.place([*outside, share, *holder, overflow.again, item, lanes], overflow.stages)
        schedule.place([*outside, share, *holder, step, item, lanes], home)
        layout = name_of(row), name_of(schedule.padded(columns, _skewed(width)))
        merging = present(share, merger, each)
        postponed = []  # going over a step twice would count as two passes, each with its loads
        for stage in structure.reductions:
            steps = _reduce_in_thread(schedule, stage, present(item, step))
            if overflow:
                stage.operands = overflow.operands(stage)
                more = _reduce_in_thread(schedule, stage, present(item, overflow.again))
                merge = COMBINERS[stage.combiner.data].merge
                state = merge(StageEmitter(schedule, stage), steps[-1].results, more[-1].results)
                postponed += [steps[0], more[0]]
            else:
                stage.operands = [*steps[-1].results, stage.operands[-1]]
                schedule.go_over_twice(steps[0])
                state = tuple(stage.inputs)
            axes = present(*outside, owner, *merging)
            passed = [passed_on(schedule, part, axes, stage, layout) for part in state]
            stage.operands = [*passed, schedule.nest(axes)]
            stage.set(over=tuple(map(name_of, merging)))
            schedule.go_over_twice(schedule.rfactor(stage, [each]))
        _hand_back(schedule, owner, present(*outside, *holder, lanes), (name_of(group),))
        if teams and teams.space is Space.SHARED:
            places = present(step, item, *holder, lanes)
            keep_in_shared(schedule, structure, present(step, item), places)
        else:
            keep_the_narrowest(schedule, present(item))
        if overflow:
            overflow.spare_l2()
        for stage in postponed:
            schedule.go_over_twice(stage)
        issue_loads_early(schedule, structure)


def _skewed(width: int) -> int:
    return width + (_BANK_SKEW - width) % WARP


def _set_aside(schedule: Schedule, structure: Structure) -> list[Stage]:
    """The stages that run once for each group. What needs no reduction is copied for the others."""
    reduced, aside = set(structure.directions[0]), []
    copies: dict[SSAValue, SSAValue] = {}
    for stage in structure.stages:
        if not reduced.isdisjoint(stage.axes):
            stage.operands = [copies.get(operand, operand) for operand in stage.operands]
            continue
        aside.append(stage)
        if stage.results and not structure.behind[stage]:
            schedule.kernel.block.insert_op_after(stage.clone(copies), stage)
    return aside


def _reduce_in_thread(
    schedule: Schedule, stage: fiter.ReduceOp, loops: Roots
) -> list[fiter.ReduceOp]:
    made: list[fiter.ReduceOp] = []
    state: Sequence[SSAValue] = stage.inputs
    axes = stage.axes
    for loop in loops:
        over = (name_of(loop),)
        made.append(
            schedule.add(
                fiter.ReduceOp, state, axes, stage, combiner=stage.combiner.data, over=over
            )
        )
        state, axes = made[-1].results, kept_axes(made[-1])
    return made


def _hand_back(schedule: Schedule, owner: SSAValue, home: Roots, layout: tuple[str, ...]) -> None:
    """What a group's owner has worked out goes to the threads that hold its columns."""
    passed: dict[SSAValue, SSAValue] = {}
    for stage in schedule.kernel.stages():
        for value in stage.reads if owner not in stage.axes else ():
            if isinstance(value.owner, Stage) and owner in value.owner.axes:
                if value not in passed:
                    passed[value] = passed_on(schedule, value, home, stage, layout)
                stage.operands = [passed.get(operand, operand) for operand in stage.operands]
