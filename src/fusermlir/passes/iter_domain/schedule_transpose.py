"""Schedules pointwise kernels whose large tensors disagree about which axis is innermost."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Access, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import LINE, WIDEST_ACCESS, Target
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ZERO, const, var
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import SHARED_BYTES, through_tile

# Each is unrolled over a tile: NVRTC took 30 s for a cat of 32 fp8 pieces.
_MOST_ACCESSES = 24


@dataclass
class _Side:
    """The accesses that agree on an innermost root, and the run of roots contiguous there."""

    accesses: list[Access]
    run: list[SSAValue]
    tile: int = 0
    aligned: int = 0  # the lanes that the start of every row allows
    on_lines: bool = False  # every row starts a cache line

    @property
    def lanes(self) -> int:
        return WIDEST_ACCESS // max(access.itemsize for access in self.accesses)

    @property
    def is_aligned(self) -> bool:
        return self.aligned == self.lanes


def _sides(structure: Structure) -> tuple[_Side, _Side] | None:
    """The side of the main store, where all is computed, and the other."""
    main = structure.main(loads=False)
    dense = [
        a
        for a in structure.heavy
        if a.innermost is not None and a.strides[a.innermost] == 1 and not a.stage.lookups
    ]
    others = [a for a in dense if a.innermost is not main.innermost and main.innermost in a.strides]
    others = [a for a in others if a.innermost in main.strides]
    if main not in dense or not others or len(structure.accesses) > _MOST_ACCESSES:
        return None
    first = max(others, key=lambda access: access.itemsize)
    sides = tuple(
        _Side(
            [lead, *(a for a in dense if a.innermost is lead.innermost and a is not lead)],
            [lead.innermost],
        )
        for lead in (main, first)
        if lead.innermost is not None
    )
    for side in sorted(sides, key=lambda side: structure.sizes.peek(structure.extent(side.run))):
        for root in reversed(structure.in_memory_order(side.accesses[0])[:-1]):
            whole_tiles = structure.sizes.facts.divisor(structure.extent(side.run)) % 64 == 0
            taken = any(root in other.run for other in sides)
            if whole_tiles or taken or not structure.continues(side.accesses[0], root, side.run):
                break
            side.run.insert(0, root)
    for side in sides:
        # Unaligned, neighbouring threads had better take neighbouring elements.
        lead = side.accesses[0]
        start = lead.offset.substitute({name_of(root): ZERO for root in side.run})
        base = buffer_of(lead.stage.buffer).align // lead.itemsize
        step = structure.sizes.facts.divisor(start)
        side.aligned = math.gcd(side.lanes, step, base)
        side.on_lines = side.is_aligned and step * lead.itemsize % LINE == 0
    return sides[0], sides[1]


@dataclass(frozen=True)
class ScheduleTranspose(Scheduler):
    """Pass the tensors of the other layout through tiles of shared memory.

    Both sides use wide accesses to global memory. The tiles are swizzled, so that reading down a
    column meets no bank twice. Where rows start inside a cache line it may meet one twice, which
    costs less than shorter runs would. A small axis is taken whole, and the other side's grows.
    """

    name = "schedule-transpose"
    threads: int = 512

    def wants(self, kernel: fiter.KernelOp) -> bool:
        roots = sum(isinstance(op, fiter.AxisOp) for op in kernel.block.ops)
        return roots > 1 and not combined_axes(kernel, fiter.CombiningStage)

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        sides = _sides(structure)
        if sides is None or not structure.sizes.at_least(
            structure.extent(structure.roots), 1 << 12
        ):
            return
        home, away = sides
        self._size_tiles(structure, home, away)

        (home_tiles, x), (away_tiles, y) = (self._cut(schedule, side) for side in sides)
        rest = [
            root
            for root in structure.in_memory_order(home.accesses[0])
            if root not in home.run + away.run
        ]
        block = schedule.bind(
            schedule.merge([*rest, away_tiles, home_tiles], "tile"),
            Binding.GRID_X,
            "block",
        )
        each = 16 if home.is_aligned and away.is_aligned else 8  # elements for a thread
        threads = min(self.threads, max(power_of_two_from(home.tile * away.tile / each), 32))
        layout = self._layout(schedule, x, y, home, away)

        abroad: list[fiter.Stage] = []
        room = SHARED_BYTES
        for access in away.accesses:
            room -= home.tile * away.tile * access.itemsize
            if room >= 0 and set(home.run + away.run) <= set(access.stage.axes):
                abroad += through_tile(schedule, access.stage, layout)
        at_home = [stage for stage in schedule.kernel.stages() if stage not in abroad]
        down: tuple[SSAValue, ...] = (y, x)
        line = LINE // WIDEST_ACCESS * home.lanes
        if home.on_lines and home.tile > line and not home.tile % line:
            # A warp takes one line of several rows: there are no more chunks to a set of banks.
            lines, along = schedule.split(x, line, ("line", "along"))
            down = (lines, y, along)
        for stages, side, axes in ((at_home, home, down), (abroad, away, (x, y))):
            rest_of_tile, lane = schedule.peel(
                schedule.merge(axes, "element"), side.aligned, Binding.LANES, "lane"
            )
            rest_of_tile, thread = schedule.peel(rest_of_tile, threads, Binding.BLOCK_X, "thread")
            schedule.place(
                [block, thread, schedule.bind(rest_of_tile, Binding.UNROLL, "k"), lane], stages
            )
        for access in structure.accesses:
            if access.loads:
                access.stage.set(limit=0)
        schedule.finish(
            "transpose",
            f"innermost axes differ: tiles of {away.tile} x {home.tile} in shared memory",
        )

    @staticmethod
    def _size_tiles(structure: Structure, home: _Side, away: _Side) -> None:
        home.tile = min(2 * LINE // WIDEST_ACCESS * home.lanes, 64)
        away.tile = max(LINE // WIDEST_ACCESS * away.lanes, 64 if away.lanes > 2 else 32)
        tiled = sum(access.itemsize for access in away.accesses) * home.tile * away.tile
        if tiled <= 8 << 10 and home.aligned > 1:
            # Longer runs suit memory (transpose_add), most where they end in the middle of a line.
            (away if home.is_aligned else home).tile *= 2
        area = home.tile * away.tile
        for small, other in ((home, away), (away, home)):
            length = structure.sizes.capped(structure.extent(small.run), 1 << 12)
            if length < small.tile:
                small.tile = length
                longest = power_of_two_from(
                    structure.sizes.capped(structure.extent(other.run), 1 << 12)
                )
                other.tile = min(area // power_of_two_from(length), longest)
                break

    @staticmethod
    def _cut(schedule: Schedule, side: _Side) -> tuple[SSAValue | None, SSAValue]:
        run = schedule.merge(side.run, "run")
        assert run is not None
        if fiter.extent_of(run).constant == side.tile:
            return None, run
        return schedule.split(run, side.tile, ("tiles", "within"))

    @staticmethod
    def _layout(
        schedule: Schedule, x: SSAValue, y: SSAValue, home: _Side, away: _Side
    ) -> tuple[str, ...]:
        """Rows along the other side's innermost axis, their chunks in a swizzled order."""
        word = max(away.aligned, away.lanes // 4)  # what a thread moves, but at least a bank
        if away.tile < 2 * word or away.tile % word:
            return name_of(x), name_of(y)
        if away.tile != power_of_two_from(away.tile):
            y = schedule.resize(y, ZERO, const(power_of_two_from(away.tile)), "padded")
        chunk, within = schedule.split(y, word, ("chunk", "word"))
        swizzled = schedule.swizzle(chunk, var(name_of(x)) // home.aligned)
        return name_of(x), name_of(swizzled), name_of(within)
