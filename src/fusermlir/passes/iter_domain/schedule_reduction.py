"""Schedules reductions that read their input once and never need it again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects.target import LINE, SECTOR, WARP, Target
from fusermlir.passes.iter_domain.scheduling.base import (
    SMALL_BLOCK,
    Scheduler,
    only_reduces,
    power_of_two_from,
)
from fusermlir.passes.iter_domain.scheduling.choosing import BoxChooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiling import Reduction, Tiling, best_fit, rows_to_pack

_LEAST_STEPS = 4  # for each block, before a second kernel is worth its launch
_WAVES = 16  # blocks for each multiprocessor, among which one more or less does not matter
_MANY_STEPS = 8  # of each such block, which hide its start and its merge
_SHORT = 1 << 18  # points
_IN_FLIGHT = 64, 32, 16  # for a thread: bytes, elements and vectors
_BUSY, _HALF_BUSY = 1024, 512  # threads on a multiprocessor, which come in steps of 256
_THREAD_STEP = 256
_MOST_RESIDENT = 16  # blocks
_COSTLY_THREAD = 56  # registers
_DEEP = 1 << 12  # points down a column; all deeper ones are treated alike
_WORTH_MERGING = 1 << 11  # points down a column, for a second kernel


def _reduction(structure: Structure, lanes: int = 0, beside: tuple[int, ...] = ()) -> Reduction:
    return Reduction(structure, structure.directions[0], folds=True, lanes=lanes, beside=beside)


def _steps(tiling: Tiling, reduction: Reduction) -> int:
    """Of one block; none if that is known only at run time."""
    return (reduction.reduced.constant or 0) // (tiling.threads * tiling.unroll * tiling.blocks)


def _in_more_waves(tiling: Tiling, reduction: Reduction, target: Target) -> Tiling | None:
    """A few long blocks leave multiprocessors idle, unless they happen to fill them evenly."""
    if not (tiling.streams and tiling.blocks == 1 and (kept := reduction.kept.constant)):
        return None
    wanted = _WAVES * target.sms // math.ceil(kept / tiling.rows)
    blocks = min(wanted, _steps(tiling, reduction) // _LEAST_STEPS)
    return replace(tiling, blocks=blocks, cluster=1) if blocks > tiling.cluster else None


def _is_short_and_dear(reduction: Reduction) -> bool:
    """As where the parts of variances are merged: all its time is a thread's chain of merges."""
    structure = reduction.structure
    dear = any(len(stage.results) > 1 for stage in structure.reductions)
    if reduction.inner or not dear or structure.kernel.cut is None:
        return False
    return not structure.sizes.at_least(structure.extent(structure.roots), _SHORT)


@dataclass(frozen=True)
class ScheduleReduction(BoxChooser[Tiling]):
    """Stream over the reduced axes, inner or outer, with several wide loads in flight per thread.

    With too few outputs to fill the GPU, a cluster shares each; with fewer still, many blocks do,
    and a second kernel merges their parts in a fixed order. `threads` is a block's size, and `span`
    the contiguous bytes that it takes from each row of an outer reduction. `unroll`, `cluster`,
    `blocks` and `occupancy` set those fields of a `Tiling`. Where all loads repeat, as in pairwise
    distances, a thread may take several `results`: that picks one such way, counted from 1.
    """

    name = "schedule-reduction"
    threads: int = 256
    unroll: int = 0
    threads_per_sm: int = _BUSY
    span: int = 2 * LINE
    cluster: int = 0
    blocks: int = 0
    occupancy: int = 0
    results: int = field(default=0, kw_only=True)
    wants = staticmethod(only_reduces)

    @property
    def successors(self) -> tuple[Scheduler, ...]:
        return (ScheduleReduction(),)  # for the kernel that merges

    def doubts(self, structure: Structure, favourite: Tiling | None) -> bool:
        reduction = _reduction(structure)
        return not reduction.is_plain or any(reduction.shared_results())

    def candidates(self, structure: Structure, target: Target) -> Iterator[Tiling]:
        if structure.reuses(structure.directions[0]):
            return
        reduction = _reduction(structure)
        if self.results:
            yield from list(self._sharing(reduction, target))[: self.results][-1:]
        first = self._tiling(reduction, target)
        spread = None if self.cluster or self.blocks else _in_more_waves(first, reduction, target)
        if _is_short_and_dear(reduction):
            yield replace(self._tiling(_reduction(structure, 1), target), lanes=1)
        elif spread and not reduction.inner and _steps(spread, reduction) >= _MANY_STEPS:
            yield spread
        yield from filter(None, (first, spread))
        yield from self._sharing(reduction, target)
        for lanes in reduction.narrower:
            yield replace(self._tiling(_reduction(structure, lanes), target), lanes=lanes)
        wanted = reduction.vectors_within(*_IN_FLIGHT)
        for unroll in [self.unroll] if self.unroll else (max(wanted // 2, 1), wanted, 2 * wanted):
            for scale in (1, 2, 4):
                varied = (
                    {"threads": self.threads * scale // 2}
                    if reduction.inner
                    else {"span": self.span * scale // 2}
                )
                yield replace(self, unroll=unroll, **varied)._tiling(reduction, target)
        if reduction.inner and (points := reduction.reduced.constant) and not self.unroll:
            yield from reduction.by_few_threads(points, 2 * wanted)

    def _sharing(self, reduction: Reduction, target: Target) -> Iterator[Tiling]:
        """Several results fill a thread's registers, so it has little else in flight."""
        for beside, lanes in product(reduction.shared_results(), (0, 1)):
            shared = _reduction(reduction.structure, lanes, beside)
            tiling = replace(self, unroll=self.unroll or 1 + lanes)._tiling(shared, target)
            yield replace(tiling, lanes=lanes, beside=beside)

    def write(self, schedule: Schedule, structure: Structure, configuration: Tiling) -> None:
        reduction = _reduction(structure, configuration.lanes, configuration.beside)
        reduction.write(schedule, configuration)
        reason = f"streams over the {'inner' if reduction.inner else 'outer'} axes: {configuration}"
        schedule.finish("reduction", reason, configuration.occupancy or None)

    def _tiling(self, reduction: Reduction, target: Target) -> Tiling:
        unroll = self.unroll or reduction.vectors_within(*_IN_FLIGHT)
        if not self.unroll and not reduction.inner:
            few, fewer = (self._resident_threads(reduction, target, n * unroll) for n in (1, 2))
            unroll *= 2 if few < _BUSY and fewer >= _HALF_BUSY else 1
        tiling = (self._inner if reduction.inner else self._outer)(reduction, target, unroll)
        if self.cluster or self.blocks:
            cluster, blocks = min(self.cluster or 1, target.cluster), self.blocks or 1
            tiling = replace(tiling, streams=True, cluster=cluster, blocks=blocks)
        fitting = self._occupancy(reduction, target, tiling.threads * tiling.rows, tiling.unroll)
        shared = tiling.blocks * tiling.cluster > 1
        return replace(tiling, occupancy=self.occupancy or fitting * shared)

    def _resident_threads(self, reduction: Reduction, target: Target, unroll: int) -> int:
        """How many fit a multiprocessor without spilling."""
        steps = target.registers_per_sm // reduction.registers(unroll) // _THREAD_STEP
        most = min(self.threads_per_sm, target.threads_per_sm, steps * _THREAD_STEP)
        return max(most, _THREAD_STEP)

    def _occupancy(self, reduction: Reduction, target: Target, threads: int, unroll: int) -> int:
        fitting = self._resident_threads(reduction, target, unroll) // threads
        return min(max(fitting, 1), _MOST_RESIDENT)

    def _inner(self, reduction: Reduction, target: Target, unroll: int) -> Tiling:
        sizes = reduction.structure.sizes
        if not sizes.at_least(reduction.reduced, self.threads * (unroll + 1) + 1):
            points = max(sizes.ceiling(reduction.reduced), 1)
            enough = target.sms * max(SMALL_BLOCK * unroll // points, 1)
            wanted = unroll if sizes.at_least(reduction.kept, enough) else 1
            most_threads = min(2 * self.threads, target.threads_per_block)
            if fit := best_fit(points, wanted, 2 * unroll, most_threads, reduction.line):
                return Tiling(*fit, rows=rows_to_pack(fit[0]))
        # Where lanes cost registers, more threads beat more loads for each (cross_entropy_50257).
        costly = not self.unroll and reduction.registers(unroll) > _COSTLY_THREAD and unroll > 1
        return self._share(reduction, target, self.threads, unroll // 2 if costly else unroll, 1)

    def _outer(self, reduction: Reduction, target: Target, unroll: int) -> Tiling:
        sizes = reduction.structure.sizes
        depth = max(sizes.capped(reduction.reduced, _DEEP), 1)
        width = sizes.capped(reduction.kept, target.sms * self.threads_per_sm)
        unroll = min(unroll, depth)
        across = min(max(self.span // reduction.vector_bytes, 1), WARP, power_of_two_from(width))
        # Where a second kernel would not pay, narrower blocks spread the columns over more SMs.
        while (
            across * reduction.vector_bytes > SECTOR
            and width < across * target.sms
            and depth < _WORTH_MERGING
        ):
            across //= 2
        threads = min(self.threads // across, power_of_two_from(depth / unroll))
        if width >= target.sms * self.threads_per_sm:
            threads = 1
        across = max(
            across, min(self.threads // threads, power_of_two_from(width)), WARP // threads
        )
        return self._share(reduction, target, threads, unroll, across)

    def _share(
        self, reduction: Reduction, target: Target, threads: int, unroll: int, rows: int
    ) -> Tiling:
        """Spread each output over as many blocks as fill the GPU once."""
        sizes = reduction.structure.sizes
        resident = target.sms * self._occupancy(reduction, target, threads * rows, unroll)
        busy = math.ceil(max(sizes.capped(reduction.kept, resident * rows), 1) / rows)
        wanted = resident // busy
        if wanted > 1:
            steps = sizes.capped(reduction.reduced, wanted * threads * unroll * _LEAST_STEPS) / (
                threads * unroll
            )
            if wanted > target.cluster and steps > target.cluster * _LEAST_STEPS:
                return Tiling(
                    threads, unroll, rows, streams=True, blocks=min(wanted, int(steps / 2))
                )
            cluster = min(power_of_two_from(min(wanted, steps / 2) + 1) // 2, target.cluster)
            return Tiling(threads, unroll, rows, max(cluster, 1), streams=True)
        return Tiling(threads, unroll, rows, streams=True)
