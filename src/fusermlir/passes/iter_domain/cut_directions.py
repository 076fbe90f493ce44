"""Cuts a kernel that reduces in two directions."""

from __future__ import annotations

from dataclasses import dataclass

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes
from fusermlir.passes.iter_domain.scheduling.cuts import separate_directions
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


@dataclass(frozen=True)
class CutDirections(Scheduler):
    """Give reductions in two directions a kernel each, where they could not share one."""

    name = "cut-directions"

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return combined_axes(kernel, fiter.ReduceOp) == 2

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        separate_directions(schedule, structure)
