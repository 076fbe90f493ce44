"""`fusermlir.schedule`: ask one automatic scheduler about a fusion, and change what it chose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import tensor as ft
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.text import parse_module
from fusermlir.errors import ScheduleRefused
from fusermlir.frontend.base import flattened
from fusermlir.frontend.nvfuser.heuristics import HeuristicParams
from fusermlir.frontend.nvfuser.methods import Fusion
from fusermlir.frontend.scheduling.enums import SchedulerType

if TYPE_CHECKING:
    from fusermlir.runtime import Program


def _compiled(fusion: Fusion, kind: SchedulerType, inputs: Sequence[Any]) -> Program:
    if not isinstance(kind, SchedulerType):
        raise TypeError(f"expected a SchedulerType, got {kind!r}")
    definition = fusion._definition
    if kind in (SchedulerType.none, SchedulerType.matmul):
        raise ScheduleRefused(f"no scheduler is of type {kind.name}")
    resizes = (
        isinstance(op, ft.SliceOp | ft.PadOp | ft.CatOp) for op in definition.module().walk()
    )
    if kind is SchedulerType.resize and not any(resizes):
        raise ScheduleRefused("the resize scheduler does not apply: there is no slice, pad or cat")
    return definition._by_heuristics(HeuristicParams(kind)).compile(flattened(inputs))


def can_schedule(
    fusion: Fusion, scheduler_type: SchedulerType, inputs: Sequence[Any]
) -> tuple[bool, str]:
    """Whether that scheduler takes the whole fusion for such inputs, and if not, the reason."""
    try:
        _compiled(fusion, scheduler_type, inputs)
    except ScheduleRefused as refusal:
        return False, str(refusal)
    return True, ""


def find_compatible_schedulers(fusion: Fusion, inputs: Sequence[Any]) -> list[SchedulerType]:
    return [kind for kind in SchedulerType if can_schedule(fusion, kind, inputs)[0]]


def compute_heuristics(
    fusion: Fusion, scheduler_type: SchedulerType, inputs: Sequence[Any]
) -> HeuristicParams:
    """What that scheduler chooses for such inputs. Change it, and give it to `manual_execute`."""
    program = _compiled(fusion, scheduler_type, inputs)
    if not program.kernels:
        return HeuristicParams(scheduler_type)
    kernel = next(
        op for op in parse_module(program.ir("iter")).walk() if isinstance(op, fiter.KernelOp)
    )
    axes = [op.result for op in kernel.walk() if isinstance(op, fiter.ParallelizeOp)]

    def longest(binding: Binding) -> int:
        extents = (fiter.extent_of(axis) for axis in axes if fiter.binding_of(axis) is binding)
        return max((int(extent.evaluate(program.sizes)) for extent in extents), default=1)

    return HeuristicParams(
        scheduler_type,
        vectorization_factor=longest(Binding.LANES),
        unroll_factor_inner=longest(Binding.UNROLL),
        threads_per_block=math.prod(program.kernels[0].block),
    )


def schedule(
    fusion: Fusion, scheduler_type: SchedulerType, inputs: Sequence[Any] | HeuristicParams
) -> HeuristicParams:
    """Makes `manual_execute` use that scheduler, with these parameters or those for such inputs."""
    if isinstance(inputs, HeuristicParams):
        params = inputs
    else:
        params = compute_heuristics(fusion, scheduler_type, inputs)
    if params.scheduler_type is not scheduler_type:
        raise ScheduleRefused(
            f"these parameters are for {params.scheduler_type}, not {scheduler_type}"
        )
    fusion._definition._heuristics = params
    return params
