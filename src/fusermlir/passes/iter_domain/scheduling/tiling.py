"""One shape of schedule for all reductions: how reduced and kept points spread over the GPU."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.target import WARP
from fusermlir.index import ZERO, Expr, const, product
from fusermlir.passes.iter_domain.scheduling.base import power_of_two_from
from fusermlir.passes.iter_domain.scheduling.cuts import PartialResults
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.structure import Roots, Structure
from fusermlir.passes.iter_domain.scheduling.vectors import choose_vectors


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
    prefetch: bool = False

    def __str__(self) -> str:
        parts = [f"{self.threads} threads x {self.unroll}"]
        parts += [f"clusters of {self.cluster}"] * (self.cluster > 1)
        parts += [f"split over {self.blocks} blocks"] * (self.blocks > 1)
        parts += [f"{self.walkers} persistent blocks"] * (self.walkers > 0)
        return ", ".join(parts)


def whole_warps(threads: float) -> int:
    """Threads that reduce together are a power of two within a warp, or whole warps."""
    return power_of_two_from(threads) if threads <= WARP else math.ceil(threads / WARP) * WARP


def best_fit(
    points: int, unroll: int, most_unroll: int, most_threads: int, least_threads: int = 1
) -> tuple[int, int] | None:
    """Threads, and points for each, that cover `points` with little waste and near `unroll`."""

    def cost(fit: tuple[int, int]) -> float:
        return fit[0] * fit[1] / points + 0.08 * abs(math.log2(fit[1] / unroll))

    fits = [(whole_warps(points / count), count) for count in range(1, most_unroll + 1)]
    floor = min(least_threads, power_of_two_from(points))
    return min((fit for fit in fits if floor <= fit[0] <= most_threads), key=cost, default=None)


class Reduction:
    """A kernel's roots as *points*: reduced and kept ones, of which the innermost are vectors."""

    def __init__(self, structure: Structure, direction: Roots, *, moving: bool = True) -> None:
        self.structure, self.direction = structure, direction
        main = structure.main(loads=True)
        self.order = structure.in_memory_order(main)
        self.inner = self.order[-1] in direction
        self._across = tuple(root for root in self.order if (root in direction) != self.inner)
        along = tuple(root for root in self.order if (root in direction) == self.inner)
        # What is summed down a column must stay with one thread, so rows may not move then.
        self.vectors = choose_vectors(structure, main, along, moving=moving and self.inner)
        count = product([structure.extent(self.vectors.outer), self.vectors.chunks])
        other = structure.extent(self._across)
        self.reduced: Expr = count if self.inner else other
        self.kept: Expr = other if self.inner else count
        self.vector_bytes = self.vectors.lanes * main.itemsize
        self.point_bytes = max(self.vectors.lanes * structure.loaded_bytes(), 1)

    def write(self, schedule: Schedule, tiling: Tiling) -> None:
        structure = self.structure
        own = [stage for stage in structure.reductions if stage.combined == self.direction]
        crossing = [stage for stage in structure.reductions if stage.combined != self.direction]
        partial = None
        if max(tiling.blocks, tiling.walkers) > 1:
            partial = PartialResults(
                schedule, structure, crossing or own, self.order, tiling.walkers or tiling.blocks
            )

        chunks, lane = self.vectors.write(schedule)
        along = schedule.merge([*self.vectors.outer, chunks], "vector")
        across = schedule.merge(self._across, "point")
        reduced, kept = (along, across) if self.inner else (across, along)
        ours, theirs = (Binding.BLOCK_X, Binding.BLOCK_Y)[:: 1 if self.inner else -1]
        capacity = const(tiling.threads * tiling.unroll * tiling.cluster)
        if reduced is not None and not tiling.streams and schedule.extent(reduced) is not capacity:
            reduced = schedule.resize(reduced, ZERO, capacity, "padded")
        reduced, thread = schedule.peel(reduced, tiling.threads, ours, "thread")
        reduced, item = schedule.peel(reduced, tiling.unroll, Binding.UNROLL, "k")
        reduced, rank = schedule.peel(reduced, tiling.cluster, Binding.CLUSTER_X, "rank")
        kept, row = schedule.peel(kept, tiling.rows, theirs, "slot")
        if tiling.walkers:
            kept, share = schedule.peel(kept, tiling.walkers, Binding.GRID_X, "share")
            step, block = schedule.bind(kept, Binding.SERIAL, "step"), None
        else:
            block = schedule.bind(kept, Binding.GRID_X, "block")
            reduced, share = schedule.peel(
                reduced, tiling.blocks, Binding.GRID_Y if block else Binding.GRID_X, "share"
            )
            step = schedule.bind(reduced, Binding.SERIAL, "step")
        schedule.place([block, share, rank, row, thread, step, item, lane])
        if partial is not None and share is not None:
            partial.store(share)

        for stage in (*own, *crossing):
            nearest = schedule.rfactor(stage, [item, lane])
            if nearest is not stage:
                schedule.rfactor(stage, [step])
            elif stage in crossing or tiling.streams:
                nearest = schedule.rfactor(stage, [step])
            schedule.go_over_twice(nearest)
        for load in schedule.kernel.stages():
            if isinstance(load, fiter.LoadOp):
                # Issue all of a step's loads before the first is used.
                serial = sum(binding_of(axis) is Binding.SERIAL for axis in load.loops)
                if any(
                    access.stage is load for access in structure.heavy
                ) or not structure.sizes.at_least(self.kept, 64):
                    load.set(limit=serial)
                if tiling.prefetch and step in load.axes and not load.lookups:
                    load.set(limit=serial, prefetch=step and name_of(step))
