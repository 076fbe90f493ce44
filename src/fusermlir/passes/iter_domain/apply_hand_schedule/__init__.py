"""Follows a program's `schedule`, in place of `lower-to-iter` and the schedulers."""

from dataclasses import dataclass

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import host, tensor
from fusermlir.errors import FusionError
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import read_chains
from fusermlir.passes.iter_domain.apply_hand_schedule.inlining import inline
from fusermlir.passes.iter_domain.apply_hand_schedule.layouts import lay_out
from fusermlir.passes.iter_domain.apply_hand_schedule.lowering import LoweringByHandle
from fusermlir.passes.iter_domain.apply_hand_schedule.matching import match_tensors
from fusermlir.passes.iter_domain.apply_hand_schedule.placing import StagePlacer
from fusermlir.passes.iter_domain.apply_hand_schedule.plan_option import convert_plan
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


@dataclass(frozen=True)
class ApplyHandSchedule(ProgramPass):
    """Turn each `ftensor.segment` into a `fiter.kernel`, scheduled as the `fschedule` ops say.

    It consumes them. A reduction, scan or store that they do not mention runs in one thread.
    `plan` takes a schedule in its older form, a Python tuple, for a program that has none.
    """

    name = "apply-hand-schedule"
    level = "tensor"
    plan: str = "()"

    def run(self, program: host.ProgramOp) -> None:
        # The frontend imports this package, and should not wait for the schedulers.
        from fusermlir.passes.iter_domain.apply_hand_schedule.products import schedule_product

        if not isinstance(program.block.last_op, host.ReturnOp):
            raise FusionError(f"{self.name} needs segments: run segment first")
        if program.schedule is not None and self.plan != "()":
            raise FusionError(f"{self.name} got a plan, but {program.title.data} has a schedule")
        given = program.schedule
        ops = convert_plan(self.plan, program) if given is None else program.detach_region(given)
        chains, sizes = read_chains(ops.block.ops), Sizes(program)
        match_tensors(chains, program)
        for segment in kernels(program, tensor.SegmentOp):
            if any(isinstance(op, tensor.ContractOp) for op in segment.block.ops):
                schedule_product(segment, program, chains, sizes)
                continue
            lowering = LoweringByHandle(segment, program, chains)
            schedule = Schedule(lowering.replace(), sizes)
            placer = StagePlacer(lowering, schedule, program.target.data)
            inline(lowering.kernel, placed := placer.run(), sizes.facts)
            for stage in (stage for stage in placed if stage in placer.layouts):
                lay_out(stage, placed[stage].step, placer.layouts[stage], schedule)
            schedule.finish("hand", "scheduled by hand")
