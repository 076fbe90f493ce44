"""Schedules reductions along rows and down columns in one pass, as in a norm's backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import SECTOR, WARP, Target
from fusermlir.passes.iter_domain.cut_directions import CutDirections
from fusermlir.passes.iter_domain.cut_reductions import CutReductions
from fusermlir.passes.iter_domain.schedule_odd_rows import ScheduleOddRows
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.iter_domain.schedule_reduction import ScheduleReduction
from fusermlir.passes.iter_domain.schedule_tiles import ScheduleTiles
from fusermlir.passes.iter_domain.scheduling.base import (
    FINE_STEPS,
    SMALL_BLOCK,
    combined_axes,
)
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import parts_that_fit
from fusermlir.passes.iter_domain.scheduling.tiling import Reduction, Tiling, whole_warps

_IN_FLIGHT = 32 << 10  # bytes that a multiprocessor must have on their way, to keep memory busy
_FIXED_REGISTERS, _MOST_REGISTERS = 24, 232  # of a thread; the rest is the assembler's margin
_THREAD_BYTES = 32  # of each row: with fewer, there are many barriers and shuffles for each
_FEWEST_THREADS = 384  # on a multiprocessor, to hide the arithmetic's latency
# What a fit adds to the share of idle threads: for each halving of its threads below half a cache
# line, for each doubling away from the bytes above, and for too few threads.
_SCATTERED, _OFF_BYTES, _LONELY = 0.15, 0.06, 0.1
_MOST_UNROLL, _BATCHED_FITS = 16, 2
_STARTING = 4  # steps' time, for a block to start and to hand on its sums
_LONGEST = 4  # vectors for each thread of the largest cluster


def _resident_threads(reduction: Reduction, unroll: int, target: Target) -> int:
    """A thread holds its columns' sums, this row and the next."""
    reductions = reduction.structure.reductions
    sums = sum(len(stage.results) for stage in reductions if stage.combined != reduction.direction)
    lanes = reduction.vectors.lanes
    unpacked = 2 * lanes if reduction.vector_bytes < 4 * lanes else lanes // 2
    registers = _FIXED_REGISTERS + unroll * (reduction.point_bytes // 2 + lanes * sums + unpacked)
    threads = target.registers_per_sm // registers // SMALL_BLOCK * SMALL_BLOCK
    return 0 if registers > _MOST_REGISTERS else min(threads, target.threads_per_block)


def _fits(
    reduction: Reduction, points: int, target: Target, unrolls: Iterable[int]
) -> list[tuple[int, int, int]]:
    """Threads for a row, vectors for each, and a multiprocessor's rows at once; the best first."""

    def cost(fit: tuple[int, int, int]) -> float:
        threads, unroll, rows = fit
        idle = max(1 - rows * points * reduction.point_bytes / _IN_FLIGHT, 0)
        scattered = max(math.log2(reduction.line / 2 / threads), 0)
        strange = abs(math.log2(unroll * reduction.vector_bytes / _THREAD_BYTES))
        odds = _SCATTERED * scattered + _OFF_BYTES * strange
        return (
            threads * unroll / points + idle + odds + _LONELY * (threads * rows < _FEWEST_THREADS)
        )

    shapes = ((whole_warps(points / unroll), unroll) for unroll in unrolls)
    fits = [(t, u, _resident_threads(reduction, u, target) // t) for t, u in shapes]
    return sorted((fit for fit in fits if fit[2]), key=cost)


def _walkers(groups: int, steps: int, resident: int) -> int:
    """How many blocks share the `steps` of each group, so that all end soonest."""

    def time(count: int) -> int:
        return math.ceil(groups * count / resident) * (math.ceil(steps / count) + _STARTING)

    return min(range(1, min(steps, resident) + 1), key=time)


def _reads_across(structure: Structure) -> bool:
    """Whether a large tensor lies across the rows. Two kernels that turn it may be faster then."""
    innermost = structure.load_order()[-1]
    steps = (access.strides.get(innermost, 0) * access.itemsize for access in structure.heavy)
    return any(step >= SECTOR for step in steps)


def _keep_ahead_of_the_rows(structure: Structure, columns: Roots) -> None:
    """A column's value that is needed after its sums too must not be computed only then."""
    late = {s for s in structure.stages if any(r.combined == columns for r in structure.behind[s])}
    for stage in structure.stages:
        if isinstance(stage, fiter.MapOp) and stage not in late:
            readers = {use.operation for use in stage.result.uses}
            if readers & late and readers - late:
                stage.set(limit=0)


def _reduction(structure: Structure) -> tuple[Reduction, Roots]:
    """Along the rows; and the roots that the columns run over."""
    innermost = structure.load_order()[-1]
    rows, columns = sorted(structure.directions, key=lambda roots: innermost not in roots)
    return Reduction(structure, rows, moving=False), columns


@dataclass(frozen=True)
class ScheduleInnerOuter(Chooser[Tiling]):
    """Persistent blocks walk the rows, prefetching the next, and keep the column sums in registers.

    A second kernel merges the blocks' column sums in a fixed order. Each matrix of a batch has
    blocks of its own, as for a norm with a scale for each sample. The options set the fields of a
    `Tiling`.
    """

    name = "schedule-inner-outer"
    unroll: int = 0
    prefetch: bool = True
    cluster: int = 0
    rows: int = 0
    walkers: int = 0
    occupancy: int = 0
    successors = (
        *(ScheduleTiles(), CutDirections(), ScheduleOddRows(), SchedulePersistent()),
        *(CutReductions(), ScheduleReduction(), SchedulePointwise()),
    )

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ReduceOp) == 2

    def doubts(self, structure: Structure, favourite: Tiling | None) -> bool:
        # Otherwise not: its blocks overlap their own steps, which the cost model sees only roughly.
        return _reads_across(structure) or bool(structure.batch)

    def candidates(self, structure: Structure, target: Target) -> Iterator[Tiling | None]:
        tilings = self._tilings(structure, target)
        if structure.batch:
            return self._batched(structure, target, tilings)
        if _reads_across(structure):
            return (each for first in islice(tilings, 1) for each in (first, None))
        return tilings

    def _batched(
        self, structure: Structure, target: Target, tilings: Iterator[Tiling]
    ) -> Iterator[Tiling | None]:
        batch, order = structure.extent(structure.batch).constant, structure.load_order()
        if not structure.extent(order).constant or not batch or order[-1] in structure.batch:
            return
        tilings = islice((each for each in tilings if each.cluster == 1), _BATCHED_FITS)
        for number, tiling in enumerate(tilings):
            length = structure.extent(_reduction(structure)[1]).offset
            for abreast in (False, True)[: 1 + (1 < tiling.rows <= batch)]:
                groups = math.ceil(batch / (tiling.rows if abreast else 1))
                steps = math.ceil(length / (1 if abreast else tiling.rows))
                walkers = _walkers(groups, steps, target.sms * tiling.occupancy)
                yield replace(tiling, walkers=self.walkers or walkers, abreast=abreast)
            yield from [None] * (not number)

    def _tilings(self, structure: Structure, target: Target) -> Iterator[Tiling]:
        if not structure.is_crosswise:
            return
        sizes, (reduction, columns) = structure.sizes, _reduction(structure)
        longest = _LONGEST * target.cluster * target.threads_per_block
        if sizes.at_least(reduction.reduced, longest) or structure.reuses(columns):
            return
        points = sizes.ceiling(reduction.reduced, FINE_STEPS)
        unrolls = [self.unroll] if self.unroll else range(1, _MOST_UNROLL + 1)
        for cluster in (size for size in target.cluster_sizes if self.cluster in (0, size)):
            if cluster > 1 and points < cluster * SMALL_BLOCK and not self.cluster:
                return
            for fit in _fits(reduction, math.ceil(points / cluster), target, unrolls)[:3]:
                yield self.spelled(self._tiling(reduction, target, cluster, *fit))

    def _tiling(
        self,
        reduction: Reduction,
        target: Target,
        cluster: int,
        threads: int,
        unroll: int,
        rows: int,
    ) -> Tiling:
        # Two blocks hide each other's barriers; more only add partial sums.
        occupancy = next(n for n in (2, 3, 1) if rows % n == 0 and (n == 1 or threads > WARP))
        side_by_side, resident = rows // occupancy, target.resident_clusters(cluster) * occupancy
        structure, warp = reduction.structure, max(WARP // threads, 1)  # rows that shuffles merge
        summed = (each for each in structure.reductions if each.combined != reduction.direction)
        fitting = parts_that_fit(threads * unroll * reduction.vectors.lanes, summed, target)
        side_by_side = min(side_by_side, max(fitting, 1) * warp)
        kept = structure.sizes.capped(reduction.kept, resident * side_by_side)
        walkers = min(resident, math.ceil(kept / side_by_side))
        return Tiling(threads, unroll, side_by_side, cluster, walkers=walkers, occupancy=occupancy)

    def write(self, schedule: Schedule, structure: Structure, configuration: Tiling) -> None:
        reduction, columns = _reduction(structure)
        _keep_ahead_of_the_rows(structure, columns)
        reduction.write(schedule, configuration)
        reason = f"rows and columns are reduced in one pass: {configuration}"
        schedule.finish("inner_outer", reason, configuration.occupancy)
