"""Specialises a program on which axes are empty, of extent 1, expanded or equal.

`concrete_sizes` decides that for the call being compiled, and the patterns here write it into the
IR. Afterwards an extent that is 0 or 1 is that number, every other is at least 2, and extents that
meet are spelled alike. So later passes compare extents with `is`, and an axis broadcasts exactly
where its type says 1.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation, Use
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from fusermlir.analysis.tensor.concrete_sizes import concrete_sizes, strides_of
from fusermlir.analysis.tensor.size_decisions import SizeDecisions
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    IndexOp,
    InputOp,
    RequireOp,
    SizeOp,
    SliceOp,
    TensorOp,
    UpdateOp,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of, tensor_of, tensor_type
from fusermlir.index import ONE, ZERO, Index
from fusermlir.passes.base import rewrite
from fusermlir.passes.editing.rules import TensorPass
from fusermlir.passes.remarks import remark


@dataclass
class AssumeSizes(RewritePattern):
    """Makes the decisions the program's own, so that each call is checked against them."""

    sizes: SizeDecisions

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, ProgramOp):
            op.set(sizes=self.sizes.symbols, assumed=self.sizes.assumed)
            rewriter.notify_op_modified(op)
        elif isinstance(op, RequireOp | SizeOp):
            rewriter.erase(op)


@dataclass
class SpellSizes(RewritePattern):
    """Writes the decisions into an op's types and properties."""

    sizes: SizeDecisions

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, TensorOp):
            return
        if isinstance(op, InputOp):
            op.set(strides=strides_of(op, self.sizes))
        # The `min` and `max` of an index op may depend on its coordinates, and so stay.
        comparisons = not isinstance(op, IndexOp)
        op.rewrite_expressions(lambda expr: self.sizes.spell(expr, comparisons=comparisons))
        for result in op.results:
            dtype, old = tensor_of(result)
            new = tuple(map(self.sizes.extent, old))
            if new != old:
                rewriter.replace_value_with_new_type(result, tensor_type(dtype, new))
            for axis in range(len(new)) if isinstance(op, InputOp) else ():
                if new[axis] is ONE and old[axis] is not ONE:
                    remark(op, f"axis {axis} arrives with extent 1, so it broadcasts")


class ExposeExpansion(RewritePattern):
    """Reads an input axis of stride 0 as one element, broadcast."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, InputOp) or op.strides is None or op.next_op is None:
            return
        shape = shape_of(op.result)
        stored = tuple(ONE if s is ZERO else n for n, s in zip(shape, op.strides.data, strict=True))
        if stored == shape or ZERO in shape:
            return
        if readers := [use for use in op.result.uses if _reads_more_than(stored, use)]:
            build = Builder(op.next_op, op.location)
            whole = build.stretch(build.slice(op.result, [ZERO] * len(shape), stored), shape)
            for use in readers:
                use.operation.operands[use.index] = whole
            rewriter.notify_op_modified(op)
            remark(op, f"it is expanded from {list(stored)}, and only that is read")


def _reads_more_than(stored: Index, use: Use) -> bool:
    if isinstance(use.operation, SliceOp):
        return shape_of(use.operation.result) != stored
    return not (isinstance(use.operation, UpdateOp) and use.index == 0)


class DropUnusedSizes(RewritePattern):
    """Forgets the symbols that nothing mentions any more."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, ProgramOp) and op.sizes.data:
            used = set(op.variables())
            for inner in op.block.ops:
                used |= inner.variables() if isinstance(inner, TensorOp) else set()
                used.update(*(n.variables for result in inner.results for n in shape_of(result)))
            op.set(sizes=tuple(pair for pair in op.sizes.data if pair[0] in used))
            rewriter.notify_op_modified(op)


class ConcretizeBroadcasts(TensorPass):
    """Check the sizes of this call, and specialise on which are 0, 1, equal or aligned."""

    name = "concretize-broadcasts"

    def run_on(self, program: ProgramOp) -> None:
        sizes = concrete_sizes(program)
        rewrite(program, AssumeSizes(sizes), SpellSizes(sizes))
        rewrite(program, DropUnusedSizes(), ExposeExpansion())
