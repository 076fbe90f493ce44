"""Passes a load or store through shared memory, so that it can run in a nest of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import Target
from fusermlir.dialects.types import dtype_of
from fusermlir.index import ZERO, const, var
from fusermlir.passes.iter_domain.scheduling.base import power_of_two_from
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

SHARED_BYTES = 48 << 10  # for a block's tiles, so that several blocks fit a multiprocessor
_OTHER_SLOTS = 16 << 10  # bytes, in which the threads of a row meet


def state_bytes(stages: Iterable[fiter.CombiningStage]) -> int:
    return sum(dtype_of(result).itemsize for stage in stages for result in stage.results)


def parts_that_fit(columns: int, stages: Iterable[fiter.CombiningStage], target: Target) -> int:
    """How many partial results of so many columns can meet in a block's shared memory."""
    return (target.shared_per_block - _OTHER_SLOTS) // max(columns * state_bytes(stages), 1)


def through_tile(
    schedule: Schedule, stage: fiter.LoadOp | fiter.StoreOp, layout: tuple[str, ...]
) -> list[fiter.Stage]:
    """Put a tile after a load or before a store. Gives the stages on the side of global memory."""
    loads = isinstance(stage, fiter.LoadOp)
    value = stage.results[0] if loads else stage.operands[0]
    before = stage.next_op if loads else stage
    while not isinstance(before, fiter.Stage):
        assert before is not None
        before = before.next_op
    tile = schedule.add(
        fiter.CopyOp, [value], stage.axes, before, space=Space.SHARED, layout=layout
    )
    turned = schedule.add(fiter.CopyOp, [tile.result], stage.axes, before)
    tile.result.name_hint = "tile"
    if loads:
        value.replace_uses_with_if(turned.result, lambda use: use.operation is not tile)
        return [stage, tile]
    stage.operands[0] = turned.result
    return [turned, stage]


def passed_on(
    schedule: Schedule,
    value: SSAValue,
    to: Sequence[SSAValue],
    before: fiter.Stage,
    layout: tuple[str, ...],
) -> SSAValue:
    """`value` in a nest of other threads."""
    assert isinstance(value.owner, fiter.Stage)
    axes = kept_axes(value.owner)
    tile = schedule.add(fiter.CopyOp, [value], axes, before, space=Space.SHARED, layout=layout)
    return schedule.add(fiter.CopyOp, [tile.result], to, before).result


def column_friendly_layout(
    schedule: Schedule, x: SSAValue, y: SSAValue, lanes: int, word: int
) -> tuple[str, ...]:
    """Rows along `y`, whose chunks are swizzled so that a warp can go down `x` in steps of `lanes`.

    A chunk has `word` elements: what a thread moves along `y`, but at least a bank.
    """
    length = schedule.extent(y).offset
    if length < 2 * word or length % word:
        return name_of(x), name_of(y)
    if length != power_of_two_from(length):
        y = schedule.resize(y, ZERO, const(power_of_two_from(length)), "padded")
    chunk, within = schedule.split(y, word, ("chunk", "word"))
    swizzled = schedule.swizzle(chunk, var(name_of(x)) // lanes)
    return name_of(x), name_of(swizzled), name_of(within)
