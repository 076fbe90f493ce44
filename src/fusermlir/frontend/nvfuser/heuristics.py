"""nvFuser's types of scheduler and their parameters, as a pass that runs one of ours."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError, ScheduleRefused
from fusermlir.frontend.scheduling.enums import SchedulerType
from fusermlir.passes.base import kernels
from fusermlir.passes.iter_domain.schedule_inner_outer import ScheduleInnerOuter
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.iter_domain.schedule_reduction import ScheduleReduction
from fusermlir.passes.iter_domain.schedule_transpose import ScheduleTranspose
from fusermlir.passes.iter_domain.scheduling.base import Scheduler
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiling import Reduction

_POINTWISE = SchedulePointwise, "no reduction or scan"
# Each type's pass, and the kernels that it takes.
_PASSES: dict[SchedulerType, tuple[type[Scheduler], str]] = {
    SchedulerType.pointwise: _POINTWISE,
    SchedulerType.resize: _POINTWISE,
    SchedulerType.transpose: (ScheduleTranspose, "large tensors whose innermost axes differ"),
    SchedulerType.reduction: (ScheduleReduction, "reductions whose inputs are not read again"),
    SchedulerType.inner_persistent: (
        SchedulePersistent,
        "a normalisation of rows that fit on chip",
    ),
    SchedulerType.outer_persistent: (
        SchedulePersistent,
        "a normalisation of columns that fit on chip",
    ),
    SchedulerType.inner_outer_persistent: (ScheduleInnerOuter, "reductions of rows and of columns"),
}
_REDUCES_INNER = {SchedulerType.inner_persistent: True, SchedulerType.outer_persistent: False}


class _Narrowed(Structure):
    most_lanes = 0

    def lanes(self) -> int:
        return min(super().lanes(), self.most_lanes)


@dataclass(frozen=True)
class ForceScheduler(Scheduler):
    """Gives the whole fusion to one type of scheduler, or refuses it with the reason."""

    name = "force-scheduler"
    kind: SchedulerType = SchedulerType.none
    chosen: Scheduler | None = None
    most_lanes: int = 0

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return self.chosen is not None and self.chosen.wants(kernel)

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        assert self.chosen is not None
        if self.most_lanes:
            structure = narrowed = _Narrowed(schedule.kernel, schedule.sizes)
            narrowed.most_lanes = self.most_lanes
        inner = _REDUCES_INNER.get(self.kind)
        if inner is None or Reduction(structure, structure.directions[0]).inner == inner:
            self.chosen.schedule(schedule, structure, target)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for program in host.programs(op):  # also one with no kernel, which other passes skip
            self.run(program)

    def run(self, program: host.ProgramOp) -> None:
        found = list(kernels(program, fiter.KernelOp))
        called = (op.function.data for op in program.block.ops if isinstance(op, host.CallOp))
        library = next((name for name in called if name != "rng_state"), None)
        if library and self.kind is not SchedulerType.expr_eval:
            raise self._refusal(f"{library} is a library call")
        if len(found) != (self.chosen is not None):
            raise self._refusal(f"the fusion makes {len(found)} kernel{'s' * (len(found) != 1)}")
        if found:
            super().run(program)
            if found[0].scheduler is None:
                raise self._refusal(f"it takes a kernel with {_PASSES[self.kind][1]}")

    def _refusal(self, reason: str) -> ScheduleRefused:
        return ScheduleRefused(f"the {self.kind.name} scheduler does not apply: {reason}")

    def before_others(self, passes: list[ModulePass]) -> list[ModulePass]:
        """The others stay, for a kernel that this one adds to merge partial results."""
        first = next((n for n, step in enumerate(passes) if isinstance(step, Scheduler)), None)
        if first is None:
            raise FusionError("the definition's passes include no scheduler")
        return [*passes[:first], self, *passes[first:]]


@dataclass(slots=True)
class HeuristicParams:
    """What a scheduler chose. A figure that is changed becomes the option of its pass."""

    scheduler_type: SchedulerType
    vectorization_factor: int = 1
    unroll_factor_inner: int = 1
    unroll_factor_outer: int = 1
    threads_per_block: int = 1
    _chosen: dict[str, int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._chosen = self._options()

    def _options(self) -> dict[str, int]:
        for each in fields(self)[1:-1]:
            if type(value := getattr(self, each.name)) is not int or value < 1:
                raise FusionError(f"{each.name} must be a positive integer, got {value!r}")
        if (lanes := self.vectorization_factor).bit_count() != 1:
            raise FusionError(f"vectorization_factor must be a power of two, got {lanes}")
        unroll = self.unroll_factor_inner * self.unroll_factor_outer
        return {"lanes": lanes, "unroll": unroll, "threads": self.threads_per_block}

    def _as_pass(self) -> ForceScheduler:
        kind = self.scheduler_type
        changed: dict[str, Any] = dict(self._options().items() - self._chosen.items())
        scheduler = _PASSES[kind][0] if kind in _PASSES else None
        offered = {option.name for option in fields(scheduler)} if scheduler else set()
        offered |= {"lanes"} if scheduler not in (None, ScheduleTranspose) else set()
        for name in sorted(changed.keys() - offered):
            raise FusionError(f"the {kind.name} scheduler has no choice of {name}")
        lanes = changed.pop("lanes", 0)
        return ForceScheduler(kind, scheduler(**changed) if scheduler else None, lanes)
