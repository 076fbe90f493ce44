"""A pass of our own."""

from dataclasses import dataclass

from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.passes.base import ProgramPass
from softbound.dialect import BoundOp
from softbound.function import softsign


class ExpandBound(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: BoundOp, rewriter: PatternRewriter) -> None:
        build = Builder(op)
        limit = build.constant(op.limit.data, like=op.source)
        squeezed = build(softsign.name, build("div", op.source, limit))
        rewriter.replace(op, [], [build("mul", squeezed, limit)])


@dataclass(frozen=True)
class ExpandBounds(ProgramPass):
    """Write each `softbound.bound` with ops of `ftensor`."""

    name = "expand-bounds"
    level = "tensor"

    def run(self, program: ProgramOp) -> None:
        PatternRewriteWalker(ExpandBound()).rewrite_region(program.body)
