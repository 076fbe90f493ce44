"""Ends a reduction down columns with one thread, its *owner*, for each column of a block.

Otherwise the first row of threads would merge all its lanes, one after another, while the rest of
the block waits.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import Stage, extent_of, name_of
from fusermlir.dialects.target import WARP
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, present
from fusermlir.passes.iter_domain.scheduling.tiles import SHARED_BYTES, passed_on, state_bytes

_FEWEST_LANES = 4


def merge_by_owners(
    schedule: Schedule,
    reductions: Sequence[fiter.ReduceOp],
    thread: SSAValue,
    row: SSAValue,
    lane: SSAValue,
) -> None:
    """Once placed: `reductions` are left with `thread`, and their columns are `row` and `lane`."""
    threads, rows, lanes = (extent_of(axis).offset for axis in (thread, row, lane))
    state = state_bytes(reductions)
    stages = schedule.kernel.stages()
    if (
        not _FEWEST_LANES <= lanes <= threads <= WARP
        or state * threads * rows * lanes > SHARED_BYTES
    ):
        return
    if any(isinstance(stage, fiter.LookupOp) for stage in stages):
        return
    if not all({thread, row, lane} <= set(stage.axes) for stage in reductions):
        return
    state_of = (value.owner for stage in reductions for value in stage.inputs)
    if not all(isinstance(s, Stage) and {thread, row, lane} <= set(s.axes) for s in state_of):
        return  # a thread has merged nothing yet, and part of its state is a constant or an index
    parts, across, within = (axis.owner.operands[0] for axis in (thread, row, lane))  # type: ignore[union-attr]
    rest, x = schedule.peel(
        schedule.join([across, within], "column"), rows, Binding.BLOCK_X, "owner"
    )
    owners = present(schedule.bind(rest, Binding.BLOCK_Y, "team"), x)
    each, layout = (
        schedule.bind(parts, Binding.UNROLL, "j"),
        tuple(map(name_of, (parts, across, within))),
    )

    def move(stage: Stage) -> None:
        if row in stage.axes or lane in stage.axes:
            others = [axis for axis in stage.axes if axis not in (thread, row, lane)]
            stage.move_to(schedule.nest([*others, *owners, *[each] * (thread in stage.axes)]))

    later: set[object] = set(reductions)
    for stage in stages:
        later.update([stage] * any(value.owner in later for value in stage.reads))
    needed = later.difference(reductions)
    for stage in reversed(stages):
        if stage in needed and stage not in reductions:
            needed.update(value.owner for value in stage.reads)
    copies: dict[SSAValue, SSAValue] = {}
    for stage in (each for each in stages if each in needed and each not in reductions):
        if stage in later:
            stage.operands = [copies.get(operand, operand) for operand in stage.operands]
            move(stage)
        else:  # such as a weight, which the other threads may need too
            schedule.kernel.block.insert_op_after(own := stage.clone(copies), stage)
            move(own)
    for stage in reductions:
        inputs, over = stage.inputs, stage.over.data
        move(stage)
        passed = [passed_on(schedule, value, stage.axes, stage, layout) for value in inputs]
        stage.operands = [*passed, stage.operands[-1]]
        stage.set(over=tuple(name_of(each) if n == name_of(thread) else n for n in over))
        schedule.go_over_twice(schedule.rfactor(stage, [each]))
