"""A scheduler of our own."""

from dataclasses import dataclass

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.target import Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


@dataclass(frozen=True)
class ScheduleGridStride(Scheduler):
    """Give a pointwise kernel one block for each multiprocessor, and loop over the elements."""

    name = "schedule-grid-stride"
    threads: int = 128

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return not any(isinstance(stage, fiter.CombiningStage) for stage in kernel.stages())

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        roots = structure.in_memory_order(structure.main(loads=False))
        rest = schedule.merge(roots, "element")
        rest, thread = schedule.peel(rest, self.threads, Binding.BLOCK_X, "thread")
        rest, block = schedule.peel(rest, target.sms, Binding.GRID_X, "block")
        schedule.place([block, thread, schedule.bind(rest, Binding.SERIAL, "step")])
        schedule.finish("grid_stride", f"{target.sms} blocks stride over the elements")
