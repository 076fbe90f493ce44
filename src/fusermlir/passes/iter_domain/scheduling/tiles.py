"""Passes a load or store through shared memory, so that it can run in a nest of its own."""

from __future__ import annotations

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

SHARED_BYTES = 48 << 10  # for a block's tiles, so that several blocks fit a multiprocessor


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
