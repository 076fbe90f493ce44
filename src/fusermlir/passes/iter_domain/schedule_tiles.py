"""Schedules kernels that keep a tile with two sides on chip."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product, takewhile

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import BLOCK, Binding
from fusermlir.dialects.target import LINE, SECTOR, WARP, WIDEST_ACCESS, Target
from fusermlir.passes.iter_domain.cut_directions import CutDirections
from fusermlir.passes.iter_domain.cut_reductions import CutReductions
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.iter_domain.schedule_reduction import ScheduleReduction
from fusermlir.passes.iter_domain.schedule_transpose import ScheduleTranspose
from fusermlir.passes.iter_domain.scheduling.base import (
    FINE_STEPS,
    SMALL_BLOCK,
    combined_axes,
    power_of_two_from,
)
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.recompute import keep_the_narrowest
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import (
    column_friendly_layout,
    parts_that_fit,
    through_tile,
)
from fusermlir.passes.iter_domain.scheduling.tiling import whole_warps
from fusermlir.passes.iter_domain.scheduling.vectors import choose_vectors

_BEST_BYTES, _MOST_BYTES = 64, 192  # that a thread holds
_MOST_VECTORS = 12
_BEST_THREADS = 256
# What a shape adds to the share of idle threads, for each doubling: of the cluster, away from the
# bytes and the threads above, and of the lines that a warp touches for want of threads along them.
_CLUSTERED, _OFF_BYTES, _OFF_THREADS, _SCATTERED = 0.03, 0.06, 0.04, 0.15
_OFFERED = 4
_FEWEST_TURNED = 1 << 16  # elements


@dataclass(frozen=True)
class Spread:
    """Threads along both sides of a tile, and what each takes of them."""

    threads: int  # across, along memory
    unroll: int  # vectors
    rows: int  # threads down
    turns: int  # rows for each of them
    cluster: int = 1  # blocks across
    stack: int = 1  # or down
    abreast: int = 1  # small tiles that share a block


class _Sides:
    """`across` are the reduced roots along which memory runs.

    `down` are the others that are reduced. If there are none, they are those along which the
    accesses that are `away` run, and a tile `is_cut` from them.
    """

    def __init__(self, structure: Structure, home: Access) -> None:
        directions, self.order = structure.directions, structure.in_memory_order(home)
        tile = [root for root in self.order if any(root in d for d in directions)]
        dense = [a for a in structure.heavy if 1 in a.strides.values() and not a.stage.lookups]
        away = [
            a for a in dense if a.innermost is not home.innermost and set(tile) <= set(a.strides)
        ]
        turn = away[0].innermost if away else None
        self.across: Roots = tuple(
            root for root in tile if all((root in d) == (tile[-1] in d) for d in directions)
        )
        if len(directions) == 1 and turn in tile:
            self.across = tuple(takewhile(lambda root: root is not turn, reversed(tile)))[::-1]
        self.down: Roots = tuple(root for root in tile if root not in self.across)
        self.is_cut = not self.down and turn is not None
        if self.is_cut:
            for root in reversed(structure.in_memory_order(away[0])):
                if root in tile or (
                    self.down and not structure.continues(away[0], root, self.down)
                ):
                    break
                self.down = (root, *self.down)
        self.away = [a for a in away if self.down and a.innermost is self.down[-1]]
        self.vectors = choose_vectors(structure, home, self.across, moving=False)
        self.width = structure.extent(self.vectors.outer) * self.vectors.chunks
        self.vector_bytes = self.vectors.lanes * home.itemsize
        # All loads are under way at once, a stencil's taps too.
        loaded = sum(access.itemsize for access in structure.heavy if access.loads)
        self.point_bytes = self.vectors.lanes * max(loaded, 1)


def _sides(structure: Structure) -> _Sides | None:
    reduced = {root for direction in structure.directions for root in direction}
    homes = [access for access in structure.heavy if access.innermost in reduced]
    if not homes:
        return None
    sides = _Sides(structure, max(homes, key=lambda a: (a.count * a.itemsize, a.loads)))
    shapes = [{*sides.across}, {*sides.down}, {*sides.across, *sides.down}]
    if not sides.down or any({*direction} not in shapes for direction in structure.directions):
        return None
    large = structure.sizes.at_least(structure.extent(structure.roots), _FEWEST_TURNED)
    return sides if len(structure.directions) > 1 or (sides.away and large) else None


def _spreads(sides: _Sides, width: int, height: int, target: Target) -> list[tuple[float, Spread]]:
    """Each way to cover a tile, with how far it is from what has proved good."""
    most = min(_MOST_BYTES // sides.point_bytes, _MOST_VECTORS)
    counts = [(a, b) for a in range(1, most + 1) for b in range(1, most // a + 1)]
    sizes = [1] if sides.away else target.cluster_sizes
    clusters = [(size, 1) for size in sizes] + [(1, size) for size in sizes[1:]]
    line, found = min(LINE // sides.vector_bytes, width, WARP), []
    shares = not sides.away and len(sides.order) > len(sides.across + sides.down)
    for (unroll, turns), (cluster, stack) in product(counts, clusters):
        threads = whole_warps(width / unroll / cluster)
        rows = math.ceil(height / turns / stack)
        if shares and threads * rows < WARP and cluster * stack == 1:
            rows = power_of_two_from(rows)
            abreast = SMALL_BLOCK // (threads * rows)
        else:
            rows, abreast = rows + -rows % max(WARP // threads, 1), 1
        held, block = unroll * turns * sides.point_bytes, threads * rows * abreast
        if block <= target.threads_per_block and block * held <= target.held_bytes:
            odds = (
                _CLUSTERED * math.log2(cluster * stack)
                + _OFF_BYTES * abs(math.log2(held / _BEST_BYTES))
                + _OFF_THREADS * abs(math.log2(block / _BEST_THREADS))
                + _SCATTERED * max(math.log2(line / threads), 0)
            )
            covered = block * unroll * turns * cluster * stack / (width * height * abreast)
            spread = Spread(threads, unroll, rows, turns, cluster, stack, abreast)
            found.append((covered + odds, spread))
    return found


def _can_meet(structure: Structure, sides: _Sides, spread: Spread, target: Target) -> bool:
    """Whether shared memory holds what each warp, and then each block, has of the columns."""
    down = [stage for stage in structure.reductions if {*stage.combined} == {*sides.down}]
    warps = math.ceil(spread.rows / max(WARP // spread.threads, 1))
    parts = warps * (warps > 1) + spread.stack * (spread.stack > 1)
    columns = spread.threads * spread.unroll * sides.vectors.lanes
    return parts * (1 + bool(sides.away)) <= parts_that_fit(columns, down, target)


@dataclass(frozen=True)
class ScheduleTiles(Chooser[Spread]):
    """Keep a tile in the registers of a block or cluster, and reduce over either side or both.

    That serves a norm that smaller reductions precede or follow. Tensors of another layout pass
    through shared memory, so it also serves a norm with a transpose. The options set the fields of
    a `Spread`.
    """

    name = "schedule-tiles"
    threads: int = 0
    unroll: int = 0
    rows: int = 0
    turns: int = 0
    cluster: int = 0
    stack: int = 0
    successors = (
        *(CutDirections(), SchedulePersistent(), CutReductions(), ScheduleReduction()),
        *(ScheduleTranspose(), SchedulePointwise()),
    )

    def wants(self, kernel: fiter.KernelOp) -> bool:
        reduces = len(kernel.roots()) > 1 and combined_axes(kernel, fiter.ReduceOp) > 0
        return reduces and not combined_axes(kernel, fiter.AlongStage)

    def candidates(self, structure: Structure, target: Target) -> Iterator[Spread | None]:
        sides, sizes = _sides(structure), structure.sizes
        room = target.cluster * target.held_bytes
        if sides is None or sizes.at_least(sides.width * sides.point_bytes, room + 1):
            return
        width, length = sizes.ceiling(sides.width, FINE_STEPS), structure.extent(sides.down)
        if sides.is_cut:
            spans = (max(span // sides.away[0].itemsize, 1) for span in (LINE, LINE // 2, SECTOR))
            heights = [min(span, power_of_two_from(sizes.capped(length, span))) for span in spans]
        else:
            heights = [] if sizes.at_least(length, room) else [sizes.ceiling(length, FINE_STEPS)]
        turned = width * sides.vectors.lanes * sum(access.itemsize for access in sides.away)
        found = [
            (odds + _OFF_BYTES * number, spread)
            for number, height in enumerate(heights)
            if width * height
            for odds, spread in _spreads(sides, width, height, target)
            if turned * spread.rows * spread.turns <= target.tile_bytes
            and _can_meet(structure, sides, spread, target)
        ]
        best = sorted(found, key=lambda pair: pair[0])[:_OFFERED]
        yield from (self.spelled(spread) for _, spread in best)
        yield None

    def write(self, schedule: Schedule, structure: Structure, configuration: Spread) -> None:
        sides, spread = _sides(structure), configuration
        assert sides is not None
        height = spread.rows * spread.turns * spread.stack
        width = spread.threads * spread.unroll * spread.cluster
        outside: list[SSAValue | None] = [
            r for r in sides.order if r not in sides.across + sides.down
        ]
        down, across = schedule.join(sides.down, "down"), schedule.join(sides.across, "across")
        if sides.is_cut:
            tiles, down = schedule.split(down, height, ("tiles", "within"))
            outside.append(tiles)
        down = schedule.padded(down, height)
        across = schedule.padded(across, width * sides.vectors.lanes)
        free = BLOCK[(spread.threads > 1) + (spread.rows > 1)]
        rest, own = schedule.peel(schedule.merge(outside, "tile"), spread.abreast, free, "own")
        block = schedule.bind(rest, Binding.GRID_X, "block")
        abroad = self._turn(schedule, sides, spread, block, across, down)

        rest, lane = schedule.peel(across, sides.vectors.lanes, Binding.LANES, "lane")
        rest, thread = schedule.peel(rest, spread.threads, Binding.BLOCK_X, "thread")
        rest, item = schedule.peel(rest, spread.unroll, Binding.UNROLL, "k")
        beside = schedule.bind(
            rest, Binding.CLUSTER_X if spread.cluster > 1 else Binding.UNROLL, "rank"
        )
        second = BLOCK[spread.threads > 1 or spread.abreast == 1]
        rest, row = schedule.peel(down, spread.rows, second, "slot")
        rest, turn = schedule.peel(rest, spread.turns, Binding.UNROLL, "turn")
        below = schedule.bind(
            rest, Binding.CLUSTER_X if spread.stack > 1 else Binding.UNROLL, "rank"
        )
        at_home = [stage for stage in schedule.kernel.stages() if stage not in abroad]
        schedule.place([block, below, beside, own, row, thread, turn, item, lane], at_home)
        for stage in structure.reductions:
            schedule.go_over_twice(schedule.rfactor(stage, [turn, item, lane]))
        if not abroad:
            keep_the_narrowest(schedule, tuple(axis for axis in (turn, item, lane) if axis))
        for access in structure.heavy:
            if access.loads:
                access.stage.set(limit=0)
        shape = f"{spread.rows} x {spread.threads} threads hold {spread.turns} x {spread.unroll}"
        clusters = f", clusters of {n}" if (n := spread.cluster * spread.stack) > 1 else ""
        clusters += f", {spread.abreast} to a block" * (spread.abreast > 1)
        turned = ", turned in shared memory" * bool(abroad)
        schedule.finish("tiles", f"a tile stays on chip: {shape}{clusters}{turned}")

    def _turn(
        self,
        schedule: Schedule,
        sides: _Sides,
        spread: Spread,
        block: SSAValue | None,
        across: SSAValue,
        down: SSAValue,
    ) -> list[fiter.Stage]:
        """Place the accesses that run down the tile, each with its half of a copy."""
        if not sides.away:
            return []
        lead, facts = sides.away[0], schedule.sizes.facts
        widest = WIDEST_ACCESS // max(access.itemsize for access in sides.away)
        step = facts.divisor(lead.start(sides.down))
        lanes = math.gcd(widest, lead.aligned, step, spread.rows * spread.turns)
        layout = column_friendly_layout(schedule, down, across, lanes, sides.vectors.lanes)
        stages = [s for access in sides.away for s in through_tile(schedule, access.stage, layout)]
        rest, lane = schedule.peel(
            schedule.merge([across, down], "element"), lanes, Binding.LANES, "lane"
        )
        rest, x = schedule.peel(rest, spread.threads, Binding.BLOCK_X, "mover")
        rest, y = schedule.peel(rest, spread.rows, Binding.BLOCK_Y, "team")
        schedule.place([block, y, x, schedule.bind(rest, Binding.UNROLL, "chunk"), lane], stages)
        return stages
