"""What every scheduler pass does: offer itself each kernel that has no schedule yet."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import fields

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.analysis.products.sides import contractions
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.target import Target
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

# A run-time length is rounded up to one of these times a power of two: by a quarter at most.
FINE_STEPS = (4, 5, 6, 7)
SMALL_BLOCK = 128  # threads; short rows are packed until a block has as many


def is_unscheduled(kernel: fiter.KernelOp) -> bool:
    only_roots = all(not op.operands for op in kernel.block.ops if isinstance(op, fiter.Transform))
    stores = any(isinstance(op, fiter.StoreOp) for op in kernel.block.ops)
    return kernel.scheduler is None and only_roots and stores


def power_of_two_from(number: float) -> int:
    """The least power of two that is not below `number`."""
    return 1 << max(int(-(-number // 1)) - 1, 0).bit_length()


class Scheduler(ProgramPass):
    """Writes a schedule, or leaves the kernel to a later scheduler. It may add kernels after it."""

    level = "iter"
    takes_contractions = False  # they need a schedule that is made for their atom

    def __post_init__(self) -> None:
        for option in fields(self):
            if type(option.default) is int:
                least = min(option.default, 1)
                self.expect(getattr(self, option.name) >= least, option.name, f"at least {least}")

    @abstractmethod
    def wants(self, kernel: fiter.KernelOp) -> bool:
        """A cheap first look."""

    @abstractmethod
    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None: ...

    def run(self, program: ProgramOp) -> None:
        if all(kernel.scheduler is not None for kernel in kernels(program, fiter.KernelOp)):
            return
        sizes = Sizes(program)
        op = program.block.first_op
        while op is not None:
            if (
                isinstance(op, fiter.KernelOp)
                and op.scheduler is None
                and self.wants(op)
                and is_unscheduled(op)
                and (self.takes_contractions or not contractions(op))
            ):
                self.schedule(Schedule(op, sizes), Structure(op, sizes), program.target.data)
            op = op.next_op


def combined_axes(kernel: fiter.KernelOp, kind: type[fiter.CombiningStage]) -> int:
    """In how many directions the kernel's stages of this kind run."""
    return len({op.over.data for op in kernel.block.ops if isinstance(op, kind)})


def only_reduces(kernel: fiter.KernelOp) -> bool:
    """Whether it has reductions, all in one direction, and no scan or sort."""
    return combined_axes(kernel, fiter.ReduceOp) == 1 and not combined_axes(
        kernel, fiter.AlongStage
    )
