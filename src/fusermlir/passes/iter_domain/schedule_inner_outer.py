"""Schedules reductions along rows and down columns in one pass, as in a norm's backward pass."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.structure import Structure
from fusermlir.passes.iter_domain.scheduling.tiling import Reduction, Tiling, best_fit

# A thread holds its columns' sums, this row and the next: about 128 registers for 16 elements.
_ELEMENTS = 16
_THREADS_PER_SM = 512


@dataclass(frozen=True)
class ScheduleInnerOuter(Scheduler):
    """Persistent blocks walk the rows, prefetching the next, and keep the column sums in registers.

    A second kernel merges the blocks' column sums in a fixed order.
    """

    name = "schedule-inner-outer"
    elements: int = _ELEMENTS
    threads_per_sm: int = _THREADS_PER_SM
    prefetch: bool = True

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ReduceOp) == 2

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        sizes = structure.sizes
        innermost = structure.in_memory_order(structure.main(loads=True))[-1]
        rows, columns = sorted(structure.directions, key=lambda roots: innermost not in roots)
        reduction = Reduction(structure, rows, moving=False)
        unroll = max(min(self.elements // reduction.vectors.lanes, 128 // reduction.point_bytes), 1)
        too_long = sizes.at_least(
            reduction.reduced, target.cluster * self.threads_per_sm * unroll + 1
        )
        if too_long or structure.reuses(columns) or {*rows, *columns} != set(structure.roots):
            return
        points = sizes.ceiling(reduction.reduced, (4, 5, 6, 7))
        for cluster in (1 << k for k in range(target.cluster.bit_length())):
            fit = best_fit(
                math.ceil(points / cluster),
                unroll,
                unroll,
                self.threads_per_sm,
                reduction.line // 2 or 1,
            )
            if fit is not None:
                break
        else:
            return
        threads, unroll = fit
        side_by_side = max(256 // threads, 1)
        occupancy = max(self.threads_per_sm // (threads * side_by_side), 1)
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
