"""Asks L2 for what an epilogue will load, before the product's sums begin."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.ir import Block, Operation

from fusermlir.dialects import loop, tiles
from fusermlir.dialects.effects import Effect, effects_of
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.target import LINE, WIDEST_ACCESS
from fusermlir.dialects.types import dtype_of
from fusermlir.index import below
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.editing.rings import tiled_loops


def _prefetch(ops: Iterable[Operation], build: Builder) -> None:
    """In loops like those of the loads. An index that is named on the way ends the search."""
    for op in ops:
        if isinstance(op, loop.BindOp | loop.LetOp):
            return
        if isinstance(op, loop.ForOp) and op.binding.data.is_unrolled:
            twin = op.clone_without_regions()
            twin.body.add_block(Block())
            _prefetch(op.block.ops, Builder(twin.block, op.location))
            build.block.add_ops([twin] if twin.block.ops else [])
        for access in effects_of(op).accesses:
            size = dtype_of(access.buffer).itemsize
            wide = access.width * size == WIDEST_ACCESS
            if (
                wide
                and access.finished
                and (access.space, access.effect) == (Space.GLOBAL, Effect.READ)
            ):
                # Each lane's is a request of its own, so only a line's first asks.
                guard = (*access.guard, below(access.offset * size % LINE, WIDEST_ACCESS))
                build.add(tiles.PrefetchOp, [access.buffer], start=access.offset, guard=guard)


@dataclass(frozen=True)
class PrefetchEpilogues(ProgramPass):
    """Put a `fuser.prefetch` before a loop over tiles, for each wide load that follows that loop.

    The sums leave no registers to load into, and too few warps run to hide a wait for memory.
    """

    name = "prefetch-epilogues"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, loop.KernelOp):
            for steps in [tiled.op for tiled in tiled_loops(kernel)]:
                assert steps.parent is not None
                ops, build = list(steps.parent.ops), Builder(Block(), steps.location)
                _prefetch(ops[ops.index(steps) + 1 :], build)
                build.insert_before(steps)
