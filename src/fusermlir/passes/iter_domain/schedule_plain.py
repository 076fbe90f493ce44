"""The schedule that is legal for any kernel."""

from __future__ import annotations

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.target import Target
from fusermlir.passes.iter_domain.schedule_scan import ScheduleScan
from fusermlir.passes.iter_domain.scheduling.base import SMALL_BLOCK, Scheduler
from fusermlir.passes.iter_domain.scheduling.cuts import separate_directions
from fusermlir.passes.iter_domain.scheduling.recompute import reload_for_each_pass
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


class SchedulePlain(Scheduler):
    """A thread for each kept point, which loops over the rest and reloads after each reduction."""

    name = "schedule-plain"

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return True

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        if any(isinstance(stage, fiter.SortOp) for stage in structure.scans):
            return ScheduleScan().schedule(schedule, structure, target)  # no loop can sort
        if len(structure.directions) > 1:
            separate_directions(schedule, structure)
            schedule, structure = (
                Schedule(schedule.kernel, schedule.sizes),
                Structure(schedule.kernel, schedule.sizes),
            )
        combined = next((stage.combined for stage in (*structure.reductions, *structure.scans)), ())
        reload_for_each_pass(schedule, combined)
        order = structure.load_order()
        kept = schedule.merge((root for root in order if root not in combined), "point")
        blocks, thread = schedule.peel(kept, SMALL_BLOCK, Binding.BLOCK_X, "thread")
        step = schedule.bind(schedule.merge(combined), Binding.SERIAL, "step")
        schedule.place([schedule.bind(blocks, Binding.GRID_X, "block"), thread, step])
        schedule.finish("plain", "no other scheduler took it: a thread for each output")
