"""Turns `inline_at` and `inline_most` into the limits that `max-inline-position` keeps to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.iter_domain import Stage, binding_of, extent_of
from fusermlir.index import Facts
from fusermlir.passes.iter_domain.apply_hand_schedule.axes import Loop, refusal
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import Step
from fusermlir.passes.iter_domain.max_inline_position import inline_most


class Placed(NamedTuple):
    step: Step
    loops: list[Loop]

    @property
    def wanted(self) -> list[Loop]:
        """The loops that it is to share with its readers."""
        count = len(self.step.leaves) if self.step.inline is None else self.step.inline
        loops = (loop for loop in self.loops if not binding_of(loop.axis).is_hardware)
        return [loop for loop in loops if loop.number < count]


def _limit(stage: Stage, placed: Placed) -> int:
    wanted = [loop.axis for loop in placed.wanted]
    return max((depth + 1 for depth, axis in enumerate(stage.loops) if axis in wanted), default=0)


def _is_stored(stage: Stage) -> bool:
    uses = (use for result in stage.results for use in result.uses)
    return any(isinstance(use.operation, fiter.StoreOp) for use in uses)


def inline(kernel: fiter.KernelOp, stages: Mapping[Stage, Placed], facts: Facts) -> None:
    """An output has no buffer for the user to size, so it is always inlined as far as is legal."""
    capped = {s: p for s, p in stages.items() if p.step.inline is not None and not _is_stored(s)}
    for stage, placed in capped.items():
        stage.set(limit=_limit(stage, placed) and None)
    inline_most(kernel, facts)  # first, since a stage without a limit may take on outer loops
    if any(stage.limit is None for stage in capped):
        for stage, placed in capped.items():
            stage.set(limit=_limit(stage, placed))
        inline_most(kernel, facts)
    for stage in stages:
        held = stage.loops[stage.position.data :]
        endless = any(facts.simplify(extent_of(axis)).terms for axis in held)
        if endless and _is_stored(stage) and not isinstance(stage, fiter.CombiningStage):
            stage.set(space=Space.GLOBAL)  # where its other readers expect an output to be
    nests = {stage.loops for stage in kernel.stages()}
    for stage, placed in capped.items():
        if placed.step.strict:
            _check_reached(stage, placed, nests)
    for stage, placed in stages.items():
        _check_registers(stage, placed, facts)


def _check_registers(stage: Stage, placed: Placed, facts: Facts) -> None:
    """The lowering would refuse this too, but it does not know the user's numbers for the axes."""
    held = stage.loops[stage.position.data :] if stage.space.data is Space.REGISTER else ()
    for number, axis, reduced in reversed(placed.loops):
        extent = facts.simplify(extent_of(axis))
        if axis in held and not reduced and extent.terms:
            complaint = (
                f"registers cannot hold an axis whose extent, {extent}, varies: "
                "inline the tensor past it, bind it, or use shared memory"
            )
            raise refusal(placed.step, number, complaint)


def _check_reached(stage: Stage, placed: Placed, nests: set[tuple[SSAValue, ...]]) -> None:
    for number, axis, reduced in placed.wanted:
        if reduced:
            complaint = "its readers cannot share a loop that it reduces"
        elif axis not in stage.loops[stage.position.data :]:
            continue
        elif any(set(n[: n.index(axis)]) - set(stage.loops) for n in nests if axis in n):
            return  # it does not vary along an outer loop, and is computed once ahead of that
        else:
            complaint = "its readers lack that loop there, or need all of it at once"
        raise refusal(placed.step, number, f"cannot inline: {complaint}; try best_effort=True")
