"""Schedules normalisations: what is reduced stays on chip until the result has been used."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import LINE, SECTOR, WARP, Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiling import (
    Reduction,
    Tiling,
    best_fit,
    short_inner_run,
)

_BLOCK = 128  # threads that short rows are packed up to


class _Room(NamedTuple):
    """A place to try a row in."""

    cluster: int
    threads: int  # at most, in a block
    liked: int  # vectors for a thread
    most: int


def _rooms(target: Target, liked: int, most: int, threads: int, *, few: bool) -> Iterator[_Room]:
    """The best first."""
    if few:  # latency decides, so the row goes to as many threads as are worth a barrier
        yield from (_Room(c, 512, 1, 2 if c == 1 else 1) for c in target.cluster_sizes)
        yield _Room(target.cluster, 512, 2, most)
    else:
        if not threads:
            yield _Room(1, 512, liked, liked + 1)
        # Several small blocks on a multiprocessor hide each other's wait for their cluster.
        for cluster in target.cluster_sizes:
            yield _Room(cluster, threads or 256, liked, min(2 * liked, most))
        yield _Room(target.cluster, 512, liked, most)
    # A block that fills a multiprocessor's registers still beats reading twice.
    yield _Room(target.cluster, 1024, liked, max(most // 2, 1))
    yield _Room(target.cluster, 512, liked, 2 * most)


def _rows_on_chip(reduction: Reduction, target: Target, unroll: int, threads: int) -> Tiling | None:
    """A row in the registers of part of a warp, of a block or of a cluster, if it fits."""
    sizes, lanes = reduction.structure.sizes, reduction.vectors.lanes
    if sizes.at_least(reduction.reduced, 16 * target.cluster * target.threads_per_block + 1):
        return None
    points = sizes.ceiling(reduction.reduced, (4, 5, 6, 7))
    # 64 bytes in flight for each thread fill the memory system (softmax_4096, layer_norm_5120).
    liked = unroll or max(min(128 // reduction.point_bytes, 32 // lanes, 8), 1)
    most = max(min(256 // reduction.point_bytes, 64 // lanes, 16), 1)
    few = not sizes.at_least(reduction.kept, target.sms * max(_BLOCK * liked // points, 1))
    for room in _rooms(target, liked, most, threads, few=few):
        share, deep = math.ceil(points / room.cluster), 0 if few else most
        fit = best_fit(share, room.liked, room.most, room.threads, reduction.line, deep)
        if fit is not None:
            rows = max(_BLOCK // fit[0], 1) if fit[0] <= 2 * WARP else 1
            return Tiling(*fit, rows=rows, cluster=room.cluster)
    return None


def _columns_on_chip(reduction: Reduction, target: Target) -> Tiling | None:
    """A few columns, at least a sector wide, in the registers of a block or of a cluster."""
    sizes = reduction.structure.sizes
    if sizes.at_least(reduction.reduced, 16 * target.cluster * target.threads_per_block):
        return None
    points = sizes.ceiling(reduction.reduced)
    most = max(min(128 // reduction.point_bytes, 64 // reduction.vectors.lanes, 16), 1)
    widest = power_of_two_from(sizes.capped(reduction.kept, 256))
    # Narrow spans use memory so badly that a large tensor is better read twice.
    large = sizes.at_least(
        reduction.reduced * reduction.kept * reduction.point_bytes, target.l2 // 4
    )
    shapes = ((256, LINE), (256, 64), (512, 64), (512, SECTOR))
    for most_threads, span in shapes[: 2 if large else None]:
        across = min(max(span // reduction.vector_bytes, 1), widest, WARP)
        for cluster in target.cluster_sizes:
            threads = power_of_two_from(points / cluster / most)
            if threads * across <= most_threads:
                across = max(across, min(_BLOCK // threads, widest))
                threads = max(threads, WARP // across if threads > 1 else 1)
                return Tiling(threads, math.ceil(points / cluster / threads), across, cluster)
    return None


@dataclass(frozen=True)
class SchedulePersistent(Scheduler):
    """Read the inputs of a normalisation once, and keep them in registers across its reductions.

    Short rows share a warp, and long ones spread over a cluster. A reduction over outer axes keeps
    a few columns instead. `unroll`, `threads` and `occupancy` override the vectors that a thread
    holds, a block's size, and the blocks on a multiprocessor.
    """

    name = "schedule-persistent"
    unroll: int = 0
    threads: int = 0
    occupancy: int = 0

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ReduceOp) == 1

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        direction = structure.directions[0]
        if not structure.reuses(direction) or short_inner_run(structure, direction):
            return
        reduction = Reduction(structure, direction)
        if reduction.inner:
            tiling = _rows_on_chip(reduction, target, self.unroll, self.threads)
        else:
            tiling = _columns_on_chip(reduction, target)
        if tiling is not None:
            reduction.write(schedule, tiling)
            what = "row" if reduction.inner else "column"
            occupancy = self.occupancy or None
            schedule.finish("persistent", f"a {what} stays in registers: {tiling}", occupancy)
