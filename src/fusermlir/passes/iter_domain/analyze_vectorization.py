"""Makes each access as wide as `VectorWidths` can prove it may be."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fusermlir.analysis.iter_domain.vector_widths import VectorWidths
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.types import dtype_of
from fusermlir.passes.base import ProgramPass, kernels, rewrite
from fusermlir.passes.remarks import remark

_WORD = 4  # bytes. Two wide loads and a shift beat eight loads of up to this, but not four.
_LEAST_SKEWED = 8


@dataclass
class SkewLoad(RewritePattern):
    """Serves a load whose start is not aligned by the two aligned chunks around it."""

    widths: VectorWidths

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fiter.LoadOp, rewriter: PatternRewriter, /) -> None:
        if self.widths.widest(op).lanes * dtype_of(op.result).itemsize > _WORD:
            return
        if (lanes := self.widths.skewed(op) or 0) >= _LEAST_SKEWED:
            op.set(width=lanes, ragged=False, skewed=True)
            rewriter.notify_op_modified(op)
            remark(op, f"width {lanes}, skewed: its start is not aligned")


@dataclass
class WidenAccess(RewritePattern):
    """Gives a load, a store or a copy the most lanes that can move at once."""

    widths: VectorWidths

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, fiter.AccessStage):
            return
        lanes, ragged, limit = self.widths.widest(op)
        op.set(width=lanes, ragged=ragged)
        if isinstance(op, fiter.LoadOp):
            op.set(skewed=False)
        rewriter.notify_op_modified(op)
        if lanes > 1 or limit:
            remark(op, f"width {lanes}" + ", ragged" * ragged + (f": {limit}" if limit else ""))


@dataclass(frozen=True)
class AnalyzeVectorization(ProgramPass):
    """Set each access's `width`: the most lanes that have unit stride and an aligned start.

    Every path to a tensor is a load of its own, so one awkward read narrows no other. Where a guard
    may differ across the lanes the access is `ragged`.
    """

    name = "analyze-vectorization"
    level = "iter"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, fiter.KernelOp):
            widths = VectorWidths(kernel, program.facts())
            rewrite(kernel, SkewLoad(widths), WidenAccess(widths))
