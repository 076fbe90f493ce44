"""Schedules reductions that read their input once and never need it again."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import WARP, Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiling import Reduction, Tiling, best_fit

_LEAST_STEPS = 4  # for each block, before a second kernel is worth its launch


@dataclass(frozen=True)
class ScheduleReduction(Scheduler):
    """Stream over the reduced axes, inner or outer, with several wide loads in flight per thread.

    With too few outputs to fill the GPU, a cluster shares each; with fewer still, many blocks do,
    and a second kernel merges their parts in a fixed order.
    """

    name = "schedule-reduction"
    threads: int = 256
    unroll: int = 0
    threads_per_sm: int = 1024
    span: int = 256  # the contiguous bytes that a block takes from each row of an outer reduction

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ReduceOp) == 1

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        if structure.reuses(structure.directions[0]):
            return
        reduction = Reduction(structure, structure.directions[0], folds=True)
        wanted = min(64 // reduction.point_bytes, 32 // reduction.vectors.lanes, 16)
        unroll = self.unroll or max(wanted, 1)
        if not self.unroll and self._resident_threads(reduction, target, unroll) < 1024:
            fits = (
                not reduction.inner and self._resident_threads(reduction, target, 2 * unroll) >= 512
            )
            unroll *= 2 if fits else 1
        tiling = (self._inner if reduction.inner else self._outer)(reduction, target, unroll)
        occupancy = self._occupancy(reduction, target, tiling.threads * tiling.rows, tiling.unroll)
        reduction.write(schedule, tiling)
        reason = f"streams over the {'inner' if reduction.inner else 'outer'} axes: {tiling}"
        schedule.finish(
            "reduction", reason, occupancy if tiling.blocks * tiling.cluster > 1 else None
        )

    def _resident_threads(self, reduction: Reduction, target: Target, unroll: int) -> int:
        """How many fit a multiprocessor without spilling, in steps of 256."""
        fitting = target.registers_per_sm // reduction.registers(unroll) // 256 * 256
        return max(min(self.threads_per_sm, target.threads_per_sm, fitting), 256)

    def _occupancy(self, reduction: Reduction, target: Target, threads: int, unroll: int) -> int:
        return min(max(self._resident_threads(reduction, target, unroll) // threads, 1), 16)

    def _inner(self, reduction: Reduction, target: Target, unroll: int) -> Tiling:
        sizes = reduction.structure.sizes
        if not sizes.at_least(reduction.reduced, self.threads * (unroll + 1) + 1):
            points = max(sizes.ceiling(reduction.reduced), 1)
            few = not sizes.at_least(reduction.kept, target.sms * max(128 * unroll // points, 1))

            fit = best_fit(
                points, 1 if few else unroll, 2 * unroll, 2 * self.threads, reduction.line
            )
            if fit is not None:
                return Tiling(*fit, rows=max(128 // fit[0], 1) if fit[0] <= 2 * WARP else 1)
        # Where lanes cost registers, more threads beat more loads for each (cross_entropy_50257).
        costly = not self.unroll and reduction.registers(unroll) > 56 and unroll > 1
        return self._share(reduction, target, self.threads, unroll // 2 if costly else unroll, 1)

    def _outer(self, reduction: Reduction, target: Target, unroll: int) -> Tiling:
        sizes = reduction.structure.sizes
        depth = max(sizes.capped(reduction.reduced, 1 << 12), 1)
        width = sizes.capped(reduction.kept, target.sms * self.threads_per_sm)
        unroll = min(unroll, depth)
        across = min(max(self.span // reduction.vector_bytes, 1), WARP, power_of_two_from(width))
        # Where a second kernel would not pay, narrower blocks spread the columns over more SMs.
        while (
            across * reduction.vector_bytes > 32 and width < across * target.sms and depth < 1 << 11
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
