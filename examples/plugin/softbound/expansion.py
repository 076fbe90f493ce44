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
from fusermlir.dialects.types import dtype_of
from fusermlir.passes.base import ProgramPass
from softbound.dialect import BoundOp
from softbound.function import softsign


class ExpandBound(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: BoundOp, rewriter: PatternRewriter) -> None:
        build, dtype = Builder(op), dtype_of(op.source)
        x = build.cast(op.source, dtype.widened)  # narrow floats have no arithmetic
        limit = build.constant(op.limit.data, like=x)
        bounded = build("mul", build(softsign.name, build("div", x, limit)), limit)
        rewriter.replace(op, [], [build.cast(bounded, dtype)])


@dataclass(frozen=True)
class ExpandBounds(ProgramPass):
    """Write each `softbound.bound` with ops of `ftensor`."""

    name = "expand-bounds"
    level = "tensor"

    def run(self, program: ProgramOp) -> None:
        PatternRewriteWalker(ExpandBound()).rewrite_region(program.body)
