"""What the passes that pipeline a loop over tiles share."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from xdsl.ir import Operation

from fusermlir.analysis.loop.scopes import indexing
from fusermlir.analysis.loop.storage import memory_accesses
from fusermlir.dialects import loop, tiles
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, Scope, Space
from fusermlir.dialects.target import WARP
from fusermlir.dialects.types import buffer_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import ZERO, Condition, Expr, Facts, var, within

WARP_ID = var(HARDWARE_IDS[Binding.BLOCK_Z])
LANE = var(HARDWARE_IDS[Binding.BLOCK_Y]) * 4 + var(HARDWARE_IDS[Binding.BLOCK_X])
_MOST_TRIED = 1 << 18


class TiledLoop:
    """A loop whose steps copy tiles to rings. Those that stay `resident` are copied before it."""

    def __init__(self, op: loop.ForOp, kernel: loop.KernelOp) -> None:
        self.op, self.step, self.steps = op, var(op.variable.data), op.extent.data
        self.copies = [each for each in op.block.ops if isinstance(each, tiles.TileCopyOp)]
        self.resident = [each for each in kernel.block.ops if isinstance(each, tiles.TileCopyOp)]
        self.stages = shape_of(self.copies[0].ring)[0].offset
        self.by_warpgroups = any(isinstance(each, tiles.MmaWaitOp) for each in op.block.ops)
        shape = [kernel.extent(each).constant for each in (Binding.BLOCK_X, Binding.BLOCK_Y)]
        alike = all(shape_of(copy.ring)[0].offset == self.stages for copy in self.copies)
        if shape != [4, WARP // 4] or not op.counts or not alike or self.stages < 2:
            complaint = (
                "tiles need a block of 4 x 8 x warps, a loop from 0, and rings of as many slots as "
                "each other, 2 or more"
            )
            raise FusionError(describe(op, complaint))

    def use_slot(self, slot: Expr) -> None:
        """Has the step's readers find their tiles there."""
        rings = {copy.ring for copy in self.copies}
        for op in self.op.body.walk():
            if isinstance(op, tiles.LoadMatricesOp) and op.ring in rings:
                op.set(place=(slot, op.place.data[1]))
            elif isinstance(op, tiles.MmaOp):
                for operand, name in ((op.a, "a_place"), (op.b, "b_place")):
                    if operand in rings:
                        op.set(**{name: (slot, getattr(op, name).data[1])})


def tiled_loops(kernel: loop.KernelOp) -> Iterator[TiledLoop]:
    """Those whose copies have no way to travel yet."""
    copies = (
        op for op in kernel.body.walk() if isinstance(op, tiles.TileCopyOp) and not op.signals
    )
    for outer in dict.fromkeys(copy.parent_op() for copy in copies):
        if isinstance(outer, loop.ForOp):
            yield TiledLoop(outer, kernel)


def _holds_at_each_point(condition: Condition, facts: Facts) -> bool:
    """For columns too shuffled for a proof. Lanes and unrolled loops are few enough to try."""
    names = sorted(condition.variables)
    tops = (facts.extreme(var(name), upper=True) for name in names)
    counts = [top.offset + 1 for top in tops if top is not None and not top.terms]
    if len(counts) < len(names) or math.prod(counts) > _MOST_TRIED:
        return False
    return bool(np.all(condition.evaluate(dict(zip(names, np.indices(counts), strict=True)))))


def _stays_in_its_warp(op: Operation, facts: Facts, lets: dict[str, Expr]) -> bool:
    for access in memory_accesses(op):
        if access.space is Space.SHARED:
            if access.index is None or access.peer is not None:
                return False
            each = buffer_of(access.buffer).strides[0]
            own = facts.simplify(access.offset.substitute(lets) - WARP_ID * each)
            inside = () if own is ZERO else within(own, each)
            unproved = (c for c in inside if not facts.assume(*access.guard).prove(c))
            if not all(_holds_at_each_point(condition, facts) for condition in unproved):
                return False
    return True


def keep_barriers_in_warps(kernel: loop.KernelOp, facts: Facts) -> bool:
    """If each warp keeps to its own part of the shared buffers, none need wait for another."""
    barriers = [op for op in kernel.body.walk() if isinstance(op, loop.BarrierOp)]
    shared = [op for op in kernel.body.walk() if isinstance(op, loop.AllocOp) and op.offset]
    starts = [op.offset for op in shared]
    if (
        barriers
        and len(set(starts)) == len(starts)
        and all(_stays_in_its_warp(*each) for each in indexing(kernel, facts))
    ):
        for barrier in barriers:
            barrier.set(scope=Scope.WARP)
    return all(barrier.scope.data is Scope.WARP for barrier in barriers)
