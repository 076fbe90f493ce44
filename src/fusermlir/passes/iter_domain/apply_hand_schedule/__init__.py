"""Writes the user's schedule, in place of `lower-to-iter` and the schedulers."""

from __future__ import annotations

from dataclasses import dataclass

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import host, tensor
from fusermlir.errors import FusionError
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.apply_hand_schedule.inlining import inline
from fusermlir.passes.iter_domain.apply_hand_schedule.marks import MarkedLowering
from fusermlir.passes.iter_domain.apply_hand_schedule.placement import Placement
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import parse_plan
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


@dataclass(frozen=True)
class ApplyHandSchedule(ProgramPass):
    """Turn each `ftensor.segment` into a `fiter.kernel` that is scheduled as `plan` says.

    The front end writes the plan from the user's scheduling calls. It refers to tensors by name.
    A reduction, scan or store that it does not mention runs in one thread.
    """

    name = "apply-hand-schedule"
    level = "tensor"
    plan: str = "()"

    def run(self, program: host.ProgramOp) -> None:
        if not isinstance(program.block.last_op, host.ReturnOp):
            raise FusionError(f"{self.name} needs segments: run segment first")
        plan, sizes = parse_plan(self.plan), Sizes(program)
        for segment in kernels(program, tensor.SegmentOp):
            marked = MarkedLowering(segment, program, plan)
            marked.run()
            program.block.insert_op_before(marked.kernel, segment)
            program.block.erase_op(segment)
            schedule = Schedule(marked.kernel, sizes)
            placed = Placement(marked, schedule, program.target.data).run()
            inline(marked.kernel, placed, sizes.facts)
            schedule.finish("hand", "scheduled by hand")
