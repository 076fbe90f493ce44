"""Lets a norm run over the space that its result is padded to, so that one kernel does both."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.matching import behind
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import BroadcastOp, MapOp, PadOp, ReduceOp, SliceOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.index import at_least
from fusermlir.passes.editing.rules import TensorPass
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import Number

_WORTH_IT = 1 << 16  # elements; a smaller input is read again from cache


def _norms_behind(pad: PadOp) -> list[ReduceOp]:
    """The reductions over the source's own shape that it is made from, point by point."""
    reached = behind(pad.source, lambda op: isinstance(op, MapOp | BroadcastOp | ReduceOp))
    return [op for op in reached if isinstance(op, ReduceOp) and op.domain == shape_of(pad.source)]


def _is_window(pad: PadOp) -> bool:
    """Whether it is read at several places for each point, which takes a second kernel anyway."""
    return sum(isinstance(use.operation, SliceOp | PadOp) for use in pad.result.uses) > 1


def _grows_a_little(pad: PadOp, sizes: Sizes) -> bool:
    old, new = (sizes.peek(tensor_of(value).numel) for value in (pad.source, pad.result))
    extents = zip(pad.before.data, shape_of(pad.source), shape_of(pad.result), strict=True)
    return _WORTH_IT <= old < new <= 2 * old and all(
        sizes.holds(at_least(before, 0)) and sizes.holds(at_least(whole, before + part))
        for before, part, whole in extents
    )


def _widen(op: ReduceOp, pad: PadOp) -> None:
    build, axes, shape, before = Builder(op), op.axes.data, shape_of(pad.result), pad.before.data
    lengthens = any(shape[axis] is not op.domain[axis] for axis in axes)

    def padded(value: SSAValue, identity: Number) -> SSAValue:
        if not shape_of(value) and not lengthens:
            return value  # the rows that it adds to are dropped
        operands = [build.stretch(value, op.domain), build.constant(identity, value)]
        return build.make(PadOp, operands, shape, before=before)

    identity = COMBINERS[op.combiner.data].identity(dtype_of(op.operands[0]))
    results = build.reduce(op.combiner.data, list(map(padded, op.operands, identity)), axes)
    start = [offset for axis, offset in enumerate(before) if axis not in axes]
    for old, new in zip(op.results, results, strict=True):
        same = shape_of(old) == shape_of(new)
        old.replace_all_uses_with(new if same else build.slice(new, start, shape_of(old)))
    Rewriter.erase_op(op)


class WidenReductions(TensorPass):
    """Where a norm's result is padded, pad its reductions' inputs alike, with the identity.

    The padded tensor, and any roll or permutation of it, then has a place in the norm's kernel.
    """

    name = "widen-reductions"

    def run_on(self, program: ProgramOp) -> None:
        pads = [op for op in program.block.ops if isinstance(op, PadOp)]
        if not any(isinstance(op, ReduceOp) for op in program.block.ops):
            return
        sizes = Sizes(program)
        for pad in pads:
            if (
                not _is_window(pad)
                and (norms := _norms_behind(pad))
                and _grows_a_little(pad, sizes)
            ):
                for op in norms:
                    _widen(op, pad)
