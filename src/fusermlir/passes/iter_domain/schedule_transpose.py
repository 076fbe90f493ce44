"""Schedules pointwise kernels whose large tensors disagree about which axis is innermost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Access, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.target import LINE, WARP, WIDEST_ACCESS, Target
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.iter_domain.scheduling.base import combined_axes, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import (
    SHARED_BYTES,
    column_friendly_layout,
    through_tile,
)

# Each is unrolled over a tile: NVRTC took 30 s for a cat of 32 fp8 pieces.
_MOST_ACCESSES = 24
_FEWEST_ELEMENTS = 1 << 12
_LONG = 1 << 12  # elements; all longer runs are treated alike
_EDGE = 64  # elements along a tile's side
_SMALL_TILES = 8 << 10  # bytes
_ALIGNED_SHARE, _UNALIGNED_SHARE = 16, 8  # elements for a thread


@dataclass(frozen=True)
class Tile:
    width: int  # along the memory of the side where all is computed
    height: int  # along that of the other side
    threads: int


@dataclass
class _Side:
    """The accesses that agree on an innermost root, and the run of roots contiguous there."""

    accesses: list[Access]
    run: list[SSAValue]
    aligned: int = 0  # the lanes that the start of every row allows
    on_lines: bool = False  # every row starts a cache line

    @property
    def lanes(self) -> int:
        return WIDEST_ACCESS // max(access.itemsize for access in self.accesses)

    @property
    def is_aligned(self) -> bool:
        return self.aligned == self.lanes


def _sides(structure: Structure) -> tuple[_Side, _Side] | None:
    """The side where all is computed, and the other.

    The first is the main store's, unless that would turn several more tensors than the other.
    """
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
            whole_tiles = structure.sizes.facts.divisor(structure.extent(side.run)) % _EDGE == 0
            taken = any(root in other.run for other in sides)
            if whole_tiles or taken or not structure.continues(side.accesses[0], root, side.run):
                break
            side.run.insert(0, root)
    for side in sides:
        # Unaligned, neighbouring threads had better take neighbouring elements.
        lead = side.accesses[0]
        step = structure.sizes.facts.divisor(lead.start(side.run))
        side.aligned = math.gcd(side.lanes, step, lead.aligned)
        side.on_lines = side.is_aligned and step * lead.itemsize % LINE == 0
    home, away = sides
    tables = [a for a in structure.light_loads if {*home.run, *away.run} <= a.strides.keys()]
    along = [sum(a.innermost is side.run[-1] for a in (*dense, *tables)) for side in sides]
    return (away, home) if along[1] > along[0] + 1 else (home, away)


def _edges(structure: Structure, home: _Side, away: _Side) -> tuple[int, int]:
    edges = [
        min(2 * LINE // WIDEST_ACCESS * home.lanes, _EDGE),
        max(LINE // WIDEST_ACCESS * away.lanes, _EDGE if away.lanes > 2 else _EDGE // 2),
    ]
    tiled = sum(access.itemsize for access in away.accesses) * math.prod(edges)
    if tiled <= _SMALL_TILES and home.aligned > 1:
        # Longer runs suit memory (transpose_add), most where they end in the middle of a line.
        edges[home.is_aligned] *= 2
    area, lengths = math.prod(edges), [structure.extent(side.run) for side in (home, away)]
    for small, other in ((0, 1), (1, 0)):
        if (length := structure.sizes.capped(lengths[small], _LONG)) < edges[small]:
            longest = power_of_two_from(structure.sizes.capped(lengths[other], _LONG))
            edges[small], edges[other] = length, min(area // power_of_two_from(length), longest)
            break
    return edges[0], edges[1]


def _cut(schedule: Schedule, side: _Side, edge: int) -> tuple[SSAValue | None, SSAValue]:
    run = schedule.join(side.run, "run")
    if fiter.extent_of(run).constant == edge:
        return None, run
    return schedule.split(run, edge, ("tiles", "within"))


@dataclass(frozen=True)
class ScheduleTranspose(Chooser[Tile]):
    """Pass the tensors of the other layout through tiles of shared memory.

    Both sides use wide accesses to global memory. The tiles are swizzled, so that reading down a
    column meets no bank twice. Where rows start inside a cache line it may meet one twice, which
    costs less than shorter runs would. A small axis is taken whole, and the other side's grows.
    `threads` bounds a block, and `width` and `height` set those fields of a `Tile`.
    """

    name = "schedule-transpose"
    threads: int = 512
    width: int = 0
    height: int = 0
    successors = (SchedulePointwise(),)

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return len(kernel.roots()) > 1 and not combined_axes(kernel, fiter.CombiningStage)

    def candidates(self, structure: Structure, target: Target) -> Iterator[Tile | None]:
        sides = _sides(structure)
        if not sides or not structure.sizes.at_least(
            structure.extent(structure.roots), _FEWEST_ELEMENTS
        ):
            return
        each = _ALIGNED_SHARE if all(side.is_aligned for side in sides) else _UNALIGNED_SHARE
        width, height = _edges(structure, *sides)
        edges = [(width, height), (width // 2, height), (width, height // 2)]
        for across, down in (*edges, (width * 2, height), (width, height * 2)):
            changed = sides[0] if across != width else sides[1] if down != height else None
            if changed and (
                min(across, down) < 1 or (width if changed is sides[0] else height) < _EDGE // 2
            ):
                continue
            across, down = self.width or across, self.height or down
            threads = min(self.threads, max(power_of_two_from(across * down / each), WARP))
            yield Tile(across, down, threads)
            if not changed:  # fewer threads share the cost of finding a tile
                yield from (Tile(across, down, max(threads // n, WARP)) for n in (2, 4))
        yield None

    def write(self, schedule: Schedule, structure: Structure, configuration: Tile) -> None:
        sides, (width, height, threads) = _sides(structure), astuple(configuration)
        assert sides is not None
        home, away = sides
        home_tiles, x = _cut(schedule, home, width)
        away_tiles, y = _cut(schedule, away, height)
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
        layout = column_friendly_layout(
            schedule, x, y, home.aligned, max(away.aligned, away.lanes // 4)
        )

        abroad: list[fiter.Stage] = []
        room = SHARED_BYTES
        for access in away.accesses:
            room -= width * height * access.itemsize
            if room >= 0 and set(home.run + away.run) <= set(access.stage.axes):
                abroad += through_tile(schedule, access.stage, layout)
        at_home = [stage for stage in schedule.kernel.stages() if stage not in abroad]
        down: tuple[SSAValue, ...] = (y, x)
        line = LINE // WIDEST_ACCESS * home.lanes
        if home.on_lines and width > line and not width % line:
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
        schedule.issue_loads_first()
        reason = f"innermost axes differ: tiles of {height} x {width} in shared memory"
        schedule.finish("transpose", reason)
