"""A reduction across blocks leaves partial results, which a second kernel merges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.passes.iter_domain.apply_hand_schedule.axes import Loop, refusal
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import Step
from fusermlir.passes.iter_domain.scheduling.cuts import PartialResults
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


class GridReduction(NamedTuple):
    stage: fiter.ReduceOp
    step: Step
    loop: Loop  # reduced, and bound to the grid


def _rejoins_a_split(axis: SSAValue) -> bool:
    """If so, some blocks may lie past the end, and would leave no partial result."""
    waiting, seen = [axis], set()
    while waiting:
        op = waiting.pop().owner
        if op in seen:
            return True
        seen.add(op)
        waiting += op.operands if isinstance(op, fiter.Transform) else ()
    return False


def cut_at_grid(schedule: Schedule, across: Sequence[GridReduction]) -> PartialResults:
    """What follows the reductions moves to the second kernel, which is scheduled automatically."""
    structure, first = Structure(schedule.kernel, schedule.sizes), across[0]
    for stage, step, loop in across:
        if loop.axis is not first.loop.axis:
            raise refusal(step, loop.number, "a kernel reduces across blocks along only one axis")
        if structure.reuses(stage.combined) or structure.depth[stage]:
            complaint = (
                "blocks cannot wait for one another, so their result cannot be used again here"
            )
            raise refusal(step, loop.number, complaint)
    if _rejoins_a_split(first.loop.axis):
        complaint = "to be reduced across blocks, it must not hold both halves of a split"
        raise refusal(first.step, first.loop.number, complaint)
    if len(structure.reductions) != len(across) or len(structure.directions) > 1:
        complaint = "if one reduction of a kernel runs across blocks, all must, along the same axis"
        raise refusal(first.step, first.loop.number, complaint)
    count = schedule.extent(first.loop.axis)
    return PartialResults(schedule, structure, structure.reductions, structure.roots, count)
