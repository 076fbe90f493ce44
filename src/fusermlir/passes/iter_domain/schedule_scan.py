"""Schedules a scan along the innermost axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes, power_of_two_from
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter
from fusermlir.passes.iter_domain.scheduling.vectors import choose_vectors
from fusermlir.scalars.combiners import COMBINERS


def _scan_by_levels(schedule: Schedule, scan: fiter.ScanOp) -> None:
    """Scan the innermost axis, and merge in an exclusive scan of the totals of each one outside."""
    combiner, emit = scan.combiner.data, StageEmitter(schedule, scan)
    state: list[SSAValue] = list(scan.inputs)
    axes = list(scan.axes)
    result: list[SSAValue] | None = None
    for axis in reversed(scan.combined):
        properties: dict[str, Any] = {"combiner": combiner, "over": (name_of(axis),)}
        exclusive = result is not None or fiter.binding_of(axis).is_hardware
        before = schedule.add(
            fiter.ScanOp, state, axes, scan, exclusive=exclusive, **properties
        ).results
        result = list(
            COMBINERS[combiner].merge(emit, before, result or state) if exclusive else before
        )
        state = list(schedule.add(fiter.ReduceOp, state, axes, scan, **properties).results)
        axes.remove(axis)
    for old, new in zip(scan.results, result or state, strict=True):
        old.replace_all_uses_with(new)


@dataclass(frozen=True)
class ScheduleScan(Scheduler):
    """A block scans each row: along the lanes, across its threads, and on from step to step."""

    name = "schedule-scan"

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ScanOp) == 1 and not combined_axes(
            kernel, fiter.ReduceOp
        )

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        main, along = structure.main(loads=True), structure.scans[0].combined
        order = structure.in_memory_order(main)
        others = [root for root in order if root not in along]
        many = structure.sizes.at_least(structure.extent(others), target.sms * 64)
        if len(along) > 1 or (order[-1] not in along and many):
            return  # a thread for each column is then the better schedule, and the plain one
        vectors = choose_vectors(structure, main, along)
        threads = power_of_two_from(structure.sizes.capped(vectors.chunks, 256 if many else 1024))
        chunks, lane = vectors.write(schedule)
        steps, thread = schedule.peel(chunks, threads, Binding.BLOCK_X, "thread")
        rows, row = schedule.peel(
            schedule.merge(others, "point"), max(128 // threads, 1), Binding.BLOCK_Y, "slot"
        )
        block, step = (
            schedule.bind(rows, Binding.GRID_X, "block"),
            schedule.bind(steps, Binding.SERIAL, "step"),
        )
        schedule.place([block, row, step, thread, lane])
        for scan in structure.scans:
            _scan_by_levels(schedule, scan)
        schedule.finish("scan", f"{threads} threads scan each row")
