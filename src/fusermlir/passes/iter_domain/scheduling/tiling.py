"""One shape of schedule for all reductions: how reduced and kept points spread over the GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.target import LINE, WARP, WIDEST_ACCESS
from fusermlir.dialects.types import dtype_of
from fusermlir.index import ONE, Expr, ceil_div, const, dense_strides, dot, product, var
from fusermlir.passes.iter_domain.scheduling.base import SMALL_BLOCK, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.cuts import PartialResults
from fusermlir.passes.iter_domain.scheduling.owners import merge_by_owners
from fusermlir.passes.iter_domain.scheduling.recompute import keep_in_shared, keep_the_narrowest
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, present
from fusermlir.passes.iter_domain.scheduling.teams import Teams
from fusermlir.passes.iter_domain.scheduling.vectors import (
    in_periods,
    turn_reversed_stores,
    vectors_for_stores,
)
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.effort import is_dear

# What `best_fit` adds to the share of idle threads: for each doubling away from the wanted unroll,
# and for each halving of the threads below a cache line.
_OFF_UNROLL, _SCATTERED = 0.12, 0.15
_DEEP_ENOUGH = 32  # points of the outer reduced roots, for the short inner ones to wait their turn
_WORTH_FOLDING = 1 << 20  # elements
_WORTH_PERIODS = 1 << 22
_NARROW_ACCESS = 8  # bytes
_FIXED_REGISTERS, _RAGGED_REGISTERS, _STAGES_A_REGISTER = 28, 16, 8
_MOST_BESIDE = 64
_MANY_ROWS = 64  # with fewer, the wait for a light load shows


@dataclass(frozen=True)
class Tiling:
    threads: int  # along the reduced points
    unroll: int  # reduced points that a thread has in flight, or holds
    rows: int = 1  # threads along the kept points
    cluster: int = 1
    # Without `streams`, the above cover all reduced points. With it, blocks loop over them.
    streams: bool = False
    blocks: int = 1  # that share them, through a workspace
    # With reductions in the other direction too: the blocks that loop over the kept points.
    walkers: int = 0
    abreast: bool = False  # a block's `rows` are of as many matrices of a batch, and not of one
    prefetch: bool = False
    occupancy: int = 0  # blocks that must fit a multiprocessor; 0 leaves it to the assembler
    lanes: int = 0  # of a vector; 0 for the most
    teams: Teams | None = None  # that hold the reduced points, and loop over the kept ones
    beside: tuple[int, ...] = ()  # of each root, the kept points that one thread takes together

    def __str__(self) -> str:
        parts = [f"{self.threads} threads x {self.unroll}"]
        parts += [f"clusters of {self.cluster}"] * (self.cluster > 1)
        parts += [f"split over {self.blocks} blocks"] * (self.blocks > 1)
        parts += [str(self.teams)] * bool(self.teams)
        parts += [f"{self.walkers} persistent blocks"] * (self.walkers > 0)
        parts += [f"{self.rows} matrices abreast"] * self.abreast
        parts += [f"{self.lanes} lanes"] * (self.lanes > 0)
        parts += [f"{math.prod(self.beside)} results to a thread"] * bool(self.beside)
        return ", ".join(parts)


def whole_warps(threads: float) -> int:
    """Threads that reduce together are a power of two within a warp, or whole warps."""
    return power_of_two_from(threads) if threads <= WARP else math.ceil(threads / WARP) * WARP


def rows_to_pack(threads: int) -> int:
    """How many rows of so many threads share a block."""
    return max(SMALL_BLOCK // threads, 1) if threads <= 2 * WARP else 1


def best_fit(
    points: int, unroll: int, most_unroll: int, most_threads: int, line: int = 1, deep: int = 0
) -> tuple[int, int] | None:
    """Threads, and points for each, that cover `points` with little waste and near `unroll`.

    `line` threads span a cache line: with fewer, a warp's access touches too many (softmax_64).
    Up to two warps may take as many as `deep` points a thread.
    """

    def cost(fit: tuple[int, int]) -> float:
        threads, count = fit
        scattered = max(math.log2(line / threads), 0)
        strange = abs(math.log2(count / unroll))
        return threads * count / points + _OFF_UNROLL * strange + _SCATTERED * scattered

    fits = [(whole_warps(points / count), count) for count in range(1, max(most_unroll, deep) + 1)]
    fits = [fit for fit in fits if fit[1] <= most_unroll or fit[0] <= 2 * WARP]
    return min((fit for fit in fits if fit[0] <= most_threads), key=cost, default=None)


def merges_dearly(stage: fiter.CombiningStage) -> bool:
    return is_dear(stage.combiner.data, dtype_of(stage.results[0]))


def short_inner_run(structure: Structure, direction: Roots) -> Roots:
    """The innermost reduced roots, if they are too short to read well and most are further out.

    A channels-last group norm has such. They are better kept at first, and merged afterwards.
    """
    main = structure.main(loads=True)
    order = structure.in_memory_order(main)
    run = tuple(takewhile(direction.__contains__, reversed(order)))[::-1]
    others = [root for root in direction if root not in run]
    if not run or not others or not structure.continues(main, order[-len(run) - 1], run):
        return ()
    sizes, length = structure.sizes, structure.extent(run) * main.itemsize
    wide = sizes.facts.divisor(length) % WIDEST_ACCESS == 0
    short = not sizes.at_least(length, LINE if wide else 4 * LINE)
    deep = short and sizes.at_least(structure.extent(others), _DEEP_ENOUGH)
    return run if deep and sizes.at_least(structure.extent(order), _WORTH_FOLDING) else ()


class Reduction:
    """A kernel's roots as *points*: reduced and kept ones, of which the innermost are vectors.

    With `folds`, vectors may run across rows or short reduced roots, which a second kernel merges.
    `beside` is a `Tiling`'s.
    """

    def __init__(
        self,
        structure: Structure,
        direction: Roots,
        *,
        moving: bool = True,
        folds: bool = False,
        lanes: int = 0,
        beside: tuple[int, ...] = (),
    ) -> None:
        self.structure, self.direction = structure, direction
        main, folds = structure.main(loads=True), folds and not beside
        self._beside = {r: n for r, n in zip(structure.roots, beside, strict=False) if n > 1}
        whole = [root for root, n in self._beside.items() if fiter.extent_of(root).constant == n]
        self.order = tuple(root for root in structure.in_memory_order(main) if root not in whole)
        self._folded = short_inner_run(structure, direction) if folds else ()
        reduced = set(direction) - set(self._folded)
        self.inner = self.order[-1] in reduced
        self._across = tuple(root for root in self.order if (root in reduced) != self.inner)
        along = tuple(root for root in self.order if (root in reduced) == self.inner)
        # What is summed down a column must stay with one thread, so rows may not move then.
        moving = moving and self.inner and not beside
        self.vectors = vectors_for_stores(structure, main, along, moving, lanes)
        narrow = (
            folds
            and not lanes
            and not self.inner
            and self.vectors.lanes * main.itemsize < _NARROW_ACCESS
        )
        if narrow and structure.sizes.at_least(structure.extent(self.order), _WORTH_PERIODS):
            periodic = in_periods(structure, main, self._across[-1], *self.vectors[:2])
            self.vectors = periodic or self.vectors
        count = product([structure.extent(self.vectors.outer), self.vectors.chunks])
        other = ceil_div(structure.extent(self._across), self.vectors.period)
        self.reduced: Expr = count if self.inner else other
        self.kept: Expr = other if self.inner else count
        if parted := [n for root, n in self._beside.items() if root not in whole]:
            self.kept = ceil_div(self.kept, math.prod(parted))
        self.vector_bytes = self.vectors.lanes * main.itemsize
        self.line = min(max(LINE // self.vector_bytes, 1), WARP)
        self.point_bytes = max(self.vectors.lanes * structure.loaded_bytes(), 1)

    @property
    def is_plain(self) -> bool:
        """Whether it reads whole, aligned vectors along rows, as the favourites were tuned for."""
        vectors = self.vectors
        whole = vectors.lanes == self.structure.lanes() and vectors.left is None
        cheap = not any(map(merges_dearly, self.structure.reductions))
        return self.inner and whole and cheap and self.structure.is_regular(vectors.run)

    @property
    def narrower(self) -> list[int]:
        """Lanes to try where some access is not along whole vectors."""
        return [] if self.vectors.lanes == 1 or self.structure.is_regular(self.vectors.run) else [1]

    def shared_results(self) -> Iterator[tuple[int, ...]]:
        """Values for `beside`: kept roots along which a load repeats, as in pairwise distances."""
        structure = self.structure
        reduced = set(self.direction)
        loads = [a for a in structure.accesses if a.loads and reduced & a.strides.keys()]
        if not all(map(structure.repeats, loads)):
            return  # memory sets the pace
        extents = {r: fiter.extent_of(r).constant or 0 for r in structure.roots if r not in reduced}
        short = {root: n for root, n in extents.items() if 1 < n <= _MOST_BESIDE // 2}
        long = [
            root
            for root, n in extents.items()
            if n >= _MANY_ROWS and any(root not in access.strides for access in loads)
            if root not in self.vectors.run
        ]
        for whole in (short, {}) if short else ({},):
            for counts in (whole, *(whole | {r: n} for r in long[-1:] for n in (2, 4, 8))):
                if 1 < math.prod(counts.values()) <= _MOST_BESIDE:
                    beside = tuple(counts.get(root, 1) for root in structure.roots)
                    narrowed = Reduction(structure, self.direction, beside=beside)
                    if counts.keys().isdisjoint(narrowed.vectors.run):
                        yield beside

    def by_few_threads(self, points: int, most_unroll: int) -> Iterator[Tiling]:
        """Short rows with fewer threads than read best: merging across threads costs too."""
        for threads in (1, 2, 4, 8):
            if threads < points <= threads * most_unroll:
                yield Tiling(threads, math.ceil(points / threads), rows_to_pack(threads))

    def vectors_within(self, bytes_: int, elements: int, most: int) -> int:
        """How many points a thread can take, and stay within all three limits."""
        return max(min(bytes_ // self.point_bytes, elements // self.vectors.lanes, most), 1)

    def registers(self, unroll: int) -> int:
        """About what a thread needs to stream with `unroll` points in flight."""
        structure, lanes = self.structure, self.vectors.lanes
        state = sum(
            -(-dtype_of(r).itemsize // 4) for stage in structure.reductions for r in stage.results
        )
        twice = sum(
            COMBINERS[stage.combiner.data].two_pass is not None for stage in structure.reductions
        )

        per_lane = sum(self.order[-1] in access.strides for access in structure.light_loads)
        together = math.prod(self._beside.values())
        per_lane += 2 * twice + (0 if self.inner else state * together)
        ragged = _RAGGED_REGISTERS * (self.vectors.left is not None or self.vectors.period > 1)
        return (
            _FIXED_REGISTERS
            + ragged
            + len(structure.stages) // _STAGES_A_REGISTER
            + unroll * self.point_bytes // 4
            + lanes * per_lane
            + 2 * state * (together - 1)
        )

    def write(self, schedule: Schedule, tiling: Tiling) -> None:
        structure = self.structure
        own = [stage for stage in structure.reductions if stage.combined == self.direction]
        crossing = [stage for stage in structure.reductions if stage.combined != self.direction]
        reuses, folded = structure.reuses(self.direction), structure.extent(self._folded)
        parts = folded * self.vectors.period * (tiling.walkers or tiling.blocks)
        partial = None
        if parts is not ONE:
            order = (*self.order, *(root for root in self._beside if root not in self.order))
            partial = PartialResults(schedule, structure, crossing or own, order, parts)

        rests, together = {}, []
        for root, count in self._beside.items():
            rests[root], taken = schedule.peel(root, count, Binding.UNROLL, "own")
            together.append(taken)
        rows, phase = [rests.get(root) or root for root in self._across], None
        if self.vectors.period > 1:
            rows[-1], phase = schedule.split(rows[-1], self.vectors.period, ("rest", "phase"))
        teams = tiling.teams
        sharing = teams.blocks * teams.steps if teams else tiling.cluster
        vectors, capacity = self.vectors, const(tiling.threads * tiling.unroll * sharing)
        if vectors.left is not None and not vectors.outer and not tiling.streams:
            vectors = vectors._replace(chunks=capacity)  # one resize, so one guard
        chunks, lane = vectors.write(schedule, phase)
        along = schedule.merge([*(rests.get(r, r) for r in self.vectors.outer), chunks], "vector")
        batch = [root for root in rows if root in structure.batch] if tiling.walkers else []
        across = schedule.merge((root for root in rows if root not in batch), "point")
        reduced, kept = (along, across) if self.inner else (across, along)
        ours, theirs = (Binding.BLOCK_X, Binding.BLOCK_Y)[:: 1 if self.inner else -1]
        if reduced is not None and not tiling.streams:
            reduced = schedule.padded(reduced, capacity.offset)
        reduced, thread = schedule.peel(reduced, tiling.threads, ours, "thread")
        reduced, item = schedule.peel(reduced, tiling.unroll, Binding.UNROLL, "k")
        reduced, rank = schedule.peel(reduced, tiling.cluster, Binding.CLUSTER_X, "rank")
        matrices = schedule.merge(batch, "matrix")
        if tiling.abreast:
            matrices, row = schedule.peel(matrices, tiling.rows, theirs, "slot")
        else:
            kept, row = schedule.peel(kept, tiling.rows, theirs, "slot")
        turn = None
        if tiling.walkers:
            item = item or schedule.bind(reduced, Binding.UNROLL, "k")  # a row of one vector
            block = schedule.bind(matrices, Binding.GRID_X, "block")
            dimension = Binding.GRID_Y if block else Binding.GRID_X
            kept, share = schedule.peel(kept, tiling.walkers, dimension, "share")
            step = schedule.bind(kept, Binding.SERIAL, "step")
        elif teams:
            block, turn, share, step = teams.bind(schedule, kept, reduced)
        else:
            block = schedule.bind(kept, Binding.GRID_X, "block")
            reduced, share = schedule.peel(
                reduced, tiling.blocks, Binding.GRID_Y if block else Binding.GRID_X, "share"
            )
            step = schedule.bind(reduced, Binding.SERIAL, "step")
        schedule.place([block, share, rank, row, thread, turn, step, item, *together, lane])
        if partial is not None:
            digits = [axis for axis in (share, phase, *self._folded) if axis is not None]
            strides = dense_strides([schedule.extent(axis) for axis in digits])
            part = dot([var(name_of(axis)) for axis in digits], strides)
            partial.store(part, [share] if self.inner else [share, block, row, lane])

        for stage in (*own, *crossing):
            nearest = schedule.rfactor(stage, [item, lane])
            if nearest is not stage:
                schedule.rfactor(stage, [step])
            elif stage in crossing or tiling.streams:
                nearest = schedule.rfactor(stage, [step])
            if merges_dearly(stage):  # a short list takes fewer steps to insert into
                schedule.rfactor(nearest, [lane])
            schedule.go_over_twice(nearest)
        if tiling.streams and not self.inner and row and thread and lane and not together:
            merge_by_owners(schedule, own, thread, row, lane)
        along_lane = lane if self.inner else None
        if teams and teams.space is Space.SHARED:
            places = present(step, item, *(row, thread)[:: 1 if self.inner else -1], lane)
            keep_in_shared(schedule, structure, present(step, item, along_lane), places)
        elif reuses:
            keep_the_narrowest(schedule, present(item, along_lane))
        turn_reversed_stores(schedule, structure, self.order[-1])
        light = bool(structure.light_loads) and not teams
        light = light and not structure.sizes.at_least(self.kept, _MANY_ROWS)
        issue_loads_early(schedule, structure, step if tiling.prefetch else None, light=light)


def issue_loads_early(
    schedule: Schedule,
    structure: Structure,
    prefetch: SSAValue | None = None,
    *,
    light: bool = False,
) -> None:
    """All of a step's heavy loads come before the first is used, and perhaps the `light` too."""
    heavy = {access.stage for access in structure.heavy}
    for load in schedule.kernel.stages():
        if isinstance(load, fiter.LoadOp):
            serial = sum(binding_of(axis) is Binding.SERIAL for axis in load.loops)
            if prefetch is not None and prefetch in load.axes and not load.lookups:
                load.set(limit=serial, prefetch=name_of(prefetch))
            elif load in heavy or light:
                load.set(limit=serial)
