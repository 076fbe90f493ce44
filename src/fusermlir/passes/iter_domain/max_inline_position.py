"""Puts each stage as deep in its readers' loops as `Inlining` finds legal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint

from fusermlir.analysis.iter_domain.inlining import Inlining, loops_to_recompute_in, readers_in
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.host import ProgramOp
from fusermlir.index import Facts
from fusermlir.passes.base import ProgramPass, kernels, rewrite
from fusermlir.passes.remarks import remark


@dataclass
class RecomputeInReadersLoops(RewritePattern):
    """Gives a stage the outer loops that it lacks, where its buffer would otherwise be large.

    Walk backwards, so that a stage follows readers that have moved.
    """

    readers: Mapping[fiter.Stage, list[fiter.Stage]]
    facts: Facts

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, fiter.Stage):
            return
        if loops := loops_to_recompute_in(op, self.readers[op], self.facts):
            hardware = [axis for axis in op.axes if axis not in loops]
            nest = rewriter.insert(fiter.NestOp.make([*hardware, *loops]), InsertPoint.before(op))
            op.move_to(named(nest.result, "nest"))
            remark(op, "recomputed in its readers' loops: outside, its buffer would be too large")


@dataclass
class InlineStage(RewritePattern):
    """Gives a stage its deepest position, which decides what its buffer holds."""

    inlining: Inlining

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, fiter.Stage):
            return
        op.set(position=self.inlining.positions[op])
        rewriter.notify_op_modified(op)
        if obstacle := self.inlining.obstacles.get(op):
            remark(op, f"inlined at {op.position.data} of {len(op.loops)} loops: {obstacle}")


@dataclass
class OrderStages(RewritePattern):
    """Brings the stages that share a loop next to each other."""

    inlining: Inlining

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, fiter.KernelOp):
            op.block.add_ops([op.block.detach_op(stage) for stage in self.inlining.order])
            rewriter.notify_op_modified(op)


def inline_most(kernel: fiter.KernelOp, facts: Facts) -> None:
    rewrite(kernel, RecomputeInReadersLoops(readers_in(kernel), facts), reverse=True)
    inlining = Inlining(kernel, facts)
    rewrite(kernel, InlineStage(inlining), OrderStages(inlining))


class MaxInlinePosition(ProgramPass):
    """Give each stage the deepest legal position in its readers' loops, which sizes its buffer.

    No reader of a reduction lands in a loop that it reduces, no load or store shares a `lanes`
    loop, and a stage's `limit` is respected. What must outlive a reduction so stays outside.
    """

    name = "max-inline-position"
    level = "iter"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, fiter.KernelOp):
            inline_most(kernel, program.facts())
