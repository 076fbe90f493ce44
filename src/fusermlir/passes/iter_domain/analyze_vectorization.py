"""Makes each access as wide as `VectorWidths` can prove it may be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from fusermlir.analysis.iter_domain.vector_widths import VectorWidths
from fusermlir.analysis.iter_domain.windows import Window
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.host import ProgramOp
from fusermlir.passes.base import ProgramPass, kernels, rewrite
from fusermlir.passes.remarks import remark


@dataclass
class ShareWindow(RewritePattern):
    """Lets a load pick from the aligned chunks that hold its neighbours' elements too."""

    windows: Mapping[fiter.LoadOp, Window]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fiter.LoadOp, rewriter: PatternRewriter, /) -> None:
        if (window := self.windows.get(op)) is not None:
            op.set(width=1, ragged=False, skewed=False, windowed=True)
            rewriter.notify_op_modified(op)
            remark(op, f"windowed: {window.count} chunks of {window.width} serve its loads")


@dataclass
class SkewLoad(RewritePattern):
    """Serves a load whose start is not aligned by the two aligned chunks around it."""

    widths: VectorWidths

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fiter.LoadOp, rewriter: PatternRewriter, /) -> None:
        if lanes := self.widths.skewed(op):
            op.set(width=lanes, ragged=False, skewed=True, windowed=False)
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
            op.set(skewed=False, windowed=False)
        rewriter.notify_op_modified(op)
        if lanes > 1 or limit:
            remark(op, f"width {lanes}" + ", ragged" * ragged + (f": {limit}" if limit else ""))


class AnalyzeVectorization(ProgramPass):
    """Set each access's `width`: the most lanes that have unit stride and an aligned start.

    Every path to a tensor is a load of its own, so one awkward read narrows no other. Where a guard
    may differ across the lanes the access is `ragged`. Loads that lie together share a window.
    """

    name = "analyze-vectorization"
    level = "iter"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, fiter.KernelOp):
            widths = VectorWidths(kernel, program.facts())
            found = widths.windows(lambda load: load.position.data)
            windows = {load: window for window in found for load in window.picks}
            rewrite(kernel, ShareWindow(windows), SkewLoad(widths), WidenAccess(widths))
