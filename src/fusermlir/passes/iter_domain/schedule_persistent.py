"""Schedules normalisations: what is reduced stays on chip until the result has been used."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, starmap
from typing import NamedTuple

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.target import LINE, MOST_REGISTERS, SECTOR, WARP, Target
from fusermlir.passes.iter_domain.cut_reductions import CutReductions
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.iter_domain.schedule_reduction import ScheduleReduction
from fusermlir.passes.iter_domain.scheduling.base import (
    FINE_STEPS,
    SMALL_BLOCK,
    only_reduces,
    power_of_two_from,
)
from fusermlir.passes.iter_domain.scheduling.choosing import BoxChooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.slabs import Columns, Slab
from fusermlir.passes.iter_domain.scheduling.teams import (
    MANY,
    THREADS,
    held_bytes,
    shared_room,
    teams_for,
)
from fusermlir.passes.iter_domain.scheduling.tiling import (
    Reduction,
    Tiling,
    best_fit,
    rows_to_pack,
    short_inner_run,
)

# For a thread: bytes, elements and vectors. 128 bytes in flight fill the memory system
# (softmax_4096, layer_norm_5120), and twice that is what its registers hold with ease.
_IN_FLIGHT = 128, 32, 8
_HELD = 256, 64, 16
_HELD_IN_COLUMNS = 128, 64, 16
_MEDIUM_BLOCK, _LARGE_BLOCK = 256, 512
_MANY_COLUMNS = 256
_TIGHT = 1.25  # the assembler finds this much room by loading again
# Threads of a block, and the contiguous bytes that it takes from each row; the best first.
_SPANS = ((_MEDIUM_BLOCK, LINE), (_MEDIUM_BLOCK, LINE // 2))
_NARROW_SPANS = ((_LARGE_BLOCK, LINE // 2), (_LARGE_BLOCK, SECTOR))


class _Bounds(NamedTuple):
    """Within which a row is to be spread."""

    cluster: int
    threads: int  # at most, in a block
    unroll: int  # vectors that a thread would best hold
    most_unroll: int


def _bounds(
    target: Target, unroll: int, most: int, threads: int, *, few: bool
) -> Iterator[_Bounds]:
    """The best first."""
    if few:  # latency decides, so the row goes to as many threads as are worth a barrier
        yield from (_Bounds(c, _LARGE_BLOCK, 1, 2 if c == 1 else 1) for c in target.cluster_sizes)
        yield _Bounds(target.cluster, _LARGE_BLOCK, 2, most)
    else:
        if not threads:
            yield _Bounds(1, _LARGE_BLOCK, unroll, unroll + 1)
        # Several small blocks on a multiprocessor hide each other's wait for their cluster.
        for cluster in target.cluster_sizes:
            yield _Bounds(cluster, threads or _MEDIUM_BLOCK, unroll, min(2 * unroll, most))
        yield _Bounds(target.cluster, _LARGE_BLOCK, unroll, most)
    # A block that fills a multiprocessor's registers still beats reading twice.
    yield _Bounds(target.cluster, target.threads_per_block, unroll, max(most // 2, 1))
    yield _Bounds(target.cluster, _LARGE_BLOCK, unroll, 2 * most)


def _is_beyond_reach(reduction: Reduction, target: Target) -> bool:
    most = _HELD[-1] * target.cluster * target.threads_per_block
    return reduction.structure.sizes.at_least(reduction.reduced, most + 1)


def _rows_on_chip(
    reduction: Reduction, target: Target, unroll: int, threads: int
) -> Iterator[Tiling]:
    """A row in the registers of part of a warp, of a block or of a cluster, if it fits."""
    sizes, most = reduction.structure.sizes, reduction.vectors_within(*_HELD)
    points = sizes.ceiling(reduction.reduced, FINE_STEPS)
    unroll = unroll or reduction.vectors_within(*_IN_FLIGHT)
    few = not sizes.at_least(reduction.kept, target.sms * max(SMALL_BLOCK * unroll // points, 1))
    others = (
        _Bounds(cluster, target.threads_per_block, count, count)
        for cluster in target.cluster_sizes
        for count in (max(unroll // 2, 1), unroll, most)
        if cluster == 1 or points >= cluster * count * SMALL_BLOCK
    )
    for bounds in chain(_bounds(target, unroll, most, threads, few=few), others):
        share, deep = math.ceil(points / bounds.cluster), 0 if few else most
        fit = best_fit(
            share, bounds.unroll, bounds.most_unroll, bounds.threads, reduction.line, deep
        )
        if fit is None or math.prod(fit) * reduction.point_bytes > target.held_bytes:
            continue  # it would spill
        if bounds.cluster == 1 or fit[0] >= WARP:
            yield Tiling(*fit, rows=rows_to_pack(fit[0]), cluster=bounds.cluster)
    yield from reduction.by_few_threads(points, most)


def _rows_in_teams(reduction: Reduction, target: Target) -> Iterator[Tiling]:
    """A team's few warps hide neither ragged edges nor weights that change along the row."""
    structure, sizes = reduction.structure, reduction.structure.sizes
    strides = (load.strides for load in structure.light_loads)
    if not reduction.is_plain or any(set(reduction.direction) & set(each) for each in strides):
        return
    held = reduction.vectors.lanes * held_bytes(structure)
    if not sizes.at_least(reduction.reduced * held, target.sms * target.shared_per_sm):
        depth = math.ceil(sizes.ceiling(reduction.reduced, FINE_STEPS) / THREADS)
        rows = max(sizes.capped(reduction.kept, MANY), 1)
        rooms = {Space.REGISTER: _HELD[0], Space.SHARED: shared_room(structure.reductions, target)}
        for unroll, teams in teams_for(rows, depth, held, rooms, target):
            yield Tiling(THREADS, unroll, occupancy=1, teams=teams)


def _columns_on_chip(reduction: Reduction, target: Target) -> Iterator[Tiling | None]:
    """A few columns, at least a sector wide, in the registers of a block or of a cluster."""
    sizes, most = reduction.structure.sizes, reduction.vectors_within(*_HELD_IN_COLUMNS)
    points = sizes.ceiling(reduction.reduced)
    widest = power_of_two_from(sizes.capped(reduction.kept, _MANY_COLUMNS))

    def spread(most_threads: int, span: int, most: int = most) -> Iterator[Tiling]:
        across = min(max(span // reduction.vector_bytes, 1), widest, WARP)
        for cluster in target.cluster_sizes:
            threads = power_of_two_from(points / cluster / most)
            unroll = math.ceil(points / cluster / threads)
            # Each lane has its own statistics and weights, and many of those would spill.
            room = min(target.registers_per_sm // (threads * across), MOST_REGISTERS)
            if threads * across <= most_threads and reduction.registers(unroll) <= _TIGHT * room:
                across = max(across, min(SMALL_BLOCK // threads, widest))
                threads = max(threads, WARP // across if threads > 1 else 1)
                yield Tiling(threads, math.ceil(points / cluster / threads), across, cluster)
                return

    yield from chain.from_iterable(starmap(spread, _SPANS))
    # Narrow spans use memory so badly that a large tensor is better read twice.
    if sizes.at_least(reduction.reduced * reduction.kept * reduction.point_bytes, target.l2 // 4):
        yield None
    yield from chain.from_iterable(starmap(spread, _NARROW_SPANS))
    for span in (2 * LINE, LINE, LINE // 2, SECTOR):
        yield from spread(_LARGE_BLOCK, span, 2 * most)


@dataclass(frozen=True)
class SchedulePersistent(BoxChooser[Tiling | Slab]):
    """Read the inputs of a normalisation once, and keep them in registers across its reductions.

    Short rows share a warp, and long ones spread over a cluster. A reduction over outer axes keeps
    a few columns instead. What no cluster holds may spread over a `cooperative` grid, and wait in
    shared memory too. `unroll` and `threads` guide the vectors that a thread holds and a block's
    size; `rows`, `cluster` and `occupancy` set those fields of a `Tiling`.
    """

    name = "schedule-persistent"
    unroll: int = 0
    threads: int = 0
    occupancy: int = 0
    rows: int = 0
    cluster: int = 0
    cooperative: bool = field(default=True, kw_only=True)
    successors = CutReductions(), ScheduleReduction(), SchedulePointwise()
    wants = staticmethod(only_reduces)

    def doubts(self, structure: Structure, favourite: Tiling | Slab | None) -> bool:
        plain = Reduction(structure, structure.directions[0]).is_plain
        return not plain or favourite is None or favourite.cluster > 1 or bool(favourite.teams)

    def candidates(self, structure: Structure, target: Target) -> Iterator[Tiling | Slab | None]:
        direction = structure.directions[0]
        if not structure.reuses(direction):
            return
        reduction, grouped = Reduction(structure, direction), short_inner_run(structure, direction)
        columns = Columns(structure) if grouped or not reduction.inner else None
        slabs = chain(columns.in_clusters(target), [None]) if grouped and columns else ()
        nearby = chain(slabs, self._allowed(reduction, target), [None])
        if favourite := next(nearby):
            yield from chain([favourite], nearby)
        elif not self.cooperative or self.cluster:
            yield from chain([None], nearby)
        elif columns:
            yield from chain([None], nearby, columns.in_teams(target))
        else:
            yield from chain(_rows_in_teams(reduction, target), [None])

    def _allowed(self, reduction: Reduction, target: Target) -> Iterator[Tiling | None]:
        """Those that the options leave, with the fields that they set."""
        if _is_beyond_reach(reduction, target):
            return
        for tiling in self._tilings(reduction, target):
            if tiling is None:
                yield None
            elif self.cluster in (0, tiling.cluster):
                yield replace(tiling, rows=self.rows or tiling.rows, occupancy=self.occupancy)

    def _tilings(self, reduction: Reduction, target: Target) -> Iterator[Tiling | None]:
        if not reduction.inner:
            yield from _columns_on_chip(reduction, target)
            return
        widest = _rows_on_chip(reduction, target, self.unroll, self.threads)
        yield from islice(widest, 1)
        for lanes in reduction.narrower:
            narrow = Reduction(reduction.structure, reduction.direction, lanes=lanes)
            first = islice(_rows_on_chip(narrow, target, self.unroll, self.threads), 1)
            yield from (replace(tiling, lanes=lanes) for tiling in first)
        yield from widest

    def write(self, schedule: Schedule, structure: Structure, configuration: Tiling | Slab) -> None:
        if isinstance(configuration, Slab):
            Columns(structure).write(schedule, configuration)
            held = "slab of columns"
        else:
            reduction = Reduction(structure, structure.directions[0], lanes=configuration.lanes)
            reduction.write(schedule, configuration)
            held = "row" if reduction.inner else "column"
        reason = f"a {held} stays {'on chip' if configuration.teams else 'in registers'}"
        schedule.finish("persistent", f"{reason}: {configuration}", configuration.occupancy or None)
