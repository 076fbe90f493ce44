"""Cuts a kernel that reduces in two directions."""

from __future__ import annotations

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler
from fusermlir.passes.iter_domain.scheduling.cuts import separate_directions
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


class CutDirections(Scheduler):
    """Give reductions in different directions a kernel each, where they could not share one."""

    name = "cut-directions"

    def wants(self, kernel: fiter.KernelOp) -> bool:
        reductions = [op for op in kernel.block.ops if isinstance(op, fiter.ReduceOp)]
        partly = any(len(op.axes) < len(kernel.roots()) for op in reductions)
        return partly or len({op.over for op in reductions}) > 1

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        separate_directions(schedule, structure)
