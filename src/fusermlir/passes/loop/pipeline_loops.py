"""Has every thread copy its share of the tiles, some steps ahead of the one that reads them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from fusermlir.analysis.names import Names, names_in_use
from fusermlir.dialects import loop, tiles
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.target import WARP, WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ZERO, Expr, Facts, below, const, dot, equal, minimum, var
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.editing.rings import (
    LANE,
    WARP_ID,
    TiledLoop,
    keep_barriers_in_warps,
    tiled_loops,
)
from fusermlir.passes.remarks import remark

_Sweep = tuple[tiles.TileCopyOp, int]  # as many of a copy's rows as the block takes at once


class _Pipeline:
    def __init__(self, tiled: TiledLoop, kernel: loop.KernelOp, facts: Facts) -> None:
        self._tiled, self._names = tiled, Names(names_in_use(kernel))
        self._facts = facts.with_ranges(kernel.hardware_ranges())
        self._rows_at_once = kernel.extent(Binding.BLOCK_Z).offset * WARP // tiles.PIECES
        self._sweep = self._names.fresh("sweep")

    def run(self) -> None:
        tiled, ahead = self._tiled, self._tiled.stages - 1
        build = Builder(Block(), tiled.op.location)
        for copy in tiled.resident:
            self._fill(build, self._sweeps([copy]), None)
            build.insert_before(copy)
        if isinstance(tiled.op.parent_op(), loop.ForOp):  # the last tile's readers come first
            build.add(tiles.AsyncGroupOp, leaving=0)
            build.add(loop.BarrierOp)
        with build.unrolled(self._names.fresh("ahead"), ahead) as step:
            build.add(tiles.AsyncGroupOp, leaving=tiled.stages)
            self._fill(build, self._sweeps(tiled.copies), step)
        build.insert_before(tiled.op)
        # One barrier shows all threads this step's tiles, and frees the slot of the step before.
        build.add(tiles.AsyncGroupOp, leaving=ahead - 1)
        build.add(loop.BarrierOp)
        build.insert_before(tiled.copies[0])
        self._fill_among_atoms(build, tiled.step + ahead)
        tiled.use_slot(tiled.step % tiled.stages)
        for copy in (*tiled.resident, *tiled.copies):
            Rewriter.erase_op(copy)
        remark(tiled.op, f"its tiles are copied {ahead} steps ahead")

    def _fill_among_atoms(self, build: Builder, step: Expr) -> None:
        """After a barrier the tensor cores are idle, so the atoms' operands go first."""
        tiled, sweeps = self._tiled, self._sweeps(self._tiled.copies)
        loops = [op for op in tiled.op.block.ops if isinstance(op, loop.ForOp) and op.counts]
        if len(loops) != 1 or not loops[0].binding.data.is_unrolled:
            self._fill(build, sweeps, step)
            build.insert_before(tiled.copies[0])
            return
        (parts,), outer = loops, build.block
        each = -(-len(sweeps) // parts.extent.data.offset)
        for part, first in enumerate(range(0, len(sweeps), each)):
            due = equal(var(parts.variable.data), part)
            build.block = build.add(loop.IfOp, guard=(due,)).then.block
            self._fill(build, sweeps[first : first + each], step)
            build.block = outer
        assert parts.block.last_op is not None
        build.insert_before(parts.block.last_op)

    def _sweeps(self, copies: list[tiles.TileCopyOp]) -> list[_Sweep]:
        counts = {copy: -(-copy.rows.data // self._rows_at_once) for copy in copies}
        return [(copy, sweep) for copy in copies for sweep in range(counts[copy])]

    def _fill(self, build: Builder, sweeps: list[_Sweep], step: Expr | None) -> None:
        """Past the last step it reads nothing."""
        for copy, own in groupby(sweeps, key=itemgetter(0)):
            (_, first), *more = own
            with build.unrolled(self._sweep, 1 + len(more)) as sweep:
                facts = self._facts.with_range(self._sweep, 1 + len(more))
                self._share(build, copy, step, first + sweep, facts)

    def _share(
        self, build: Builder, copy: tiles.TileCopyOp, step: Expr | None, sweep: Expr, facts: Facts
    ) -> None:
        """Eight threads take a row."""
        dtype, shape, strides, _, _ = buffer_of(copy.source)
        unit, tiled, piece = WIDEST_ACCESS // dtype.itemsize, self._tiled, LANE % tiles.PIECES
        row = sweep * self._rows_at_once + WARP_ID * (WARP // tiles.PIECES) + LANE // tiles.PIECES
        *batch, first, start = copy.origin.data
        index = (*batch, first + row, start + piece * unit)
        in_any_step = facts.with_range(str(tiled.step), tiled.steps)
        edges = (c for c in map(below, index[-2:], shape[-2:]) if not in_any_step.prove(c))
        later = {} if step is None else {str(tiled.step): step}
        exists = [below(each, tiled.steps) for each in later.values()]
        guard = (
            *exists,
            *(c.substitute(later) for c in (*edges, *copy.guard.data)),
        )
        left = minimum(shape[-1] - index[-1].substitute(later), unit)
        slot = (ZERO if step is None else step) % tiled.stages * buffer_of(copy.ring).strides[0]
        outer = build.block
        if not facts.prove(in_box := below(row, copy.rows.data)):
            build.block = build.add(loop.IfOp, guard=(in_box,)).then.block
        build.add(
            tiles.AsyncFillOp,
            [copy.source, copy.ring],
            start=facts.simplify(dot(index, strides).substitute(later)),
            place=facts.simplify(slot + copy.place.data[1] + tiles.swizzled(row, piece, dtype)),
            count=left if facts.divisor(shape[-1]) % unit else const(unit),
            guard=guard,
        )
        build.block = outer


@dataclass(frozen=True)
class PipelineLoops(ProgramPass):
    """Turn the tile copies that a warp's atoms read into `cp.async`s, issued some steps ahead.

    The loop then has one barrier in each step. Those after it shrink to a warp's where they can.
    """

    name = "pipeline-loops"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, loop.KernelOp):
            if found := [tiled for tiled in tiled_loops(kernel) if not tiled.by_warpgroups]:
                keep_barriers_in_warps(kernel, program.facts())
                for tiled in found:
                    _Pipeline(tiled, kernel, program.facts()).run()
