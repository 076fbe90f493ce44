"""Schedules reductions along rows and down columns in one pass, as in a norm's backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import WARP, Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiling import Reduction, Tiling, whole_warps

_IN_FLIGHT = 32 << 10  # bytes that a multiprocessor must have on their way, to keep memory busy


def _resident_threads(reduction: Reduction, unroll: int, target: Target) -> int:
    """A thread holds its columns' sums, this row and the next."""
    reductions = reduction.structure.reductions
    sums = sum(len(stage.results) for stage in reductions if stage.combined != reduction.direction)
    lanes = reduction.vectors.lanes
    unpacked = 2 * lanes if reduction.vector_bytes < 4 * lanes else lanes // 2
    registers = 24 + unroll * (reduction.point_bytes // 2 + lanes * sums + unpacked)
    threads = target.registers_per_sm // registers // 128 * 128
    return 0 if registers > 232 else min(threads, target.threads_per_block)


def _best_fit(
    reduction: Reduction, points: int, target: Target, unrolls: Iterable[int]
) -> tuple[int, int, int] | None:
    """Threads for a row, vectors for each, and how many rows a multiprocessor has at once."""

    def cost(fit: tuple[int, int, int]) -> float:
        threads, unroll, rows = fit
        idle = max(1 - rows * points * reduction.point_bytes / _IN_FLIGHT, 0)
        scattered = max(math.log2(reduction.line / 2 / threads), 0)
        # Few vectors a thread mean many barriers and shuffles for each.
        strange = abs(math.log2(unroll * reduction.vector_bytes / 32))
        lonely = threads * rows < 384  # too few warps to hide the arithmetic's latency
        return threads * unroll / points + idle + 0.15 * scattered + 0.06 * strange + 0.1 * lonely

    shapes = ((whole_warps(points / unroll), unroll) for unroll in unrolls)
    fits = [(t, u, _resident_threads(reduction, u, target) // t) for t, u in shapes]
    return min((fit for fit in fits if fit[2]), key=cost, default=None)


@dataclass(frozen=True)
class ScheduleInnerOuter(Scheduler):
    """Persistent blocks walk the rows, prefetching the next, and keep the column sums in registers.

    A second kernel merges the blocks' column sums in a fixed order. `unroll` overrides the vectors
    that a thread takes from each row.
    """

    name = "schedule-inner-outer"
    unroll: int = 0
    prefetch: bool = True

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ReduceOp) == 2

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        sizes = structure.sizes
        innermost = structure.in_memory_order(structure.main(loads=True))[-1]
        rows, columns = sorted(structure.directions, key=lambda roots: innermost not in roots)
        reduction = Reduction(structure, rows, moving=False)
        too_long = sizes.at_least(reduction.reduced, target.cluster * 4 * target.threads_per_block)
        if too_long or structure.reuses(columns) or {*rows, *columns} != set(structure.roots):
            return
        points = sizes.ceiling(reduction.reduced, (4, 5, 6, 7))
        unrolls = [self.unroll] if self.unroll else range(1, 17)
        for cluster in target.cluster_sizes:
            fit = _best_fit(reduction, math.ceil(points / cluster), target, unrolls)
            if fit is not None:
                break
        else:
            return
        threads, unroll, at_once = fit
        # Two blocks hide each other's barriers; more only add partial sums.
        occupancy = next(n for n in (2, 3, 1) if at_once % n == 0 and (n == 1 or threads > WARP))
        side_by_side = at_once // occupancy
        resident = target.resident_clusters(cluster) * occupancy
        walkers = min(
            resident,
            math.ceil(sizes.capped(reduction.kept, resident * side_by_side) / side_by_side),
        )
        tiling = Tiling(
            threads, unroll, side_by_side, cluster, walkers=walkers, prefetch=self.prefetch
        )

        reduction.write(schedule, tiling)
        schedule.finish(
            "inner_outer", f"rows and columns are reduced in one pass: {tiling}", occupancy
        )
