"""Writes a cat of equal, narrow pieces as a reshaped stack, as in a positional encoding.

Each piece is then needed at one index for all of a row, and is computed once for it.
"""

from __future__ import annotations

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts
from fusermlir.dialects.target import LINE
from fusermlir.dialects.tensor import CatOp, ReshapeOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of, tensor_of
from fusermlir.index import ONE, const, product
from fusermlir.passes.tensor.segment.origins import SMALL_BYTES

LONGEST_ROW = 128  # elements
_FEWEST_PIECES = 3


def _is_narrow(op: CatOp) -> bool:
    if len(op.pieces) < _FEWEST_PIECES:
        return False
    (shape, *others), axis = set(map(shape_of, op.pieces)), op.axis.data
    if others or shape[axis] is ONE or (tensor_of(op.result).numel.constant or 0) < SMALL_BYTES:
        return False
    width = product(shape[axis:]).offset
    return (
        width * tensor_of(op.result).dtype.itemsize < LINE // 2
        and width * len(op.pieces) <= LONGEST_ROW
    )


def stack_narrow_pieces(ops: list[Operation], sizes: Sizes) -> None:
    cats = [op for op in ops if isinstance(op, CatOp) and _is_narrow(op)]
    layouts = Layouts(ops if cats else (), sizes)
    for op in [op for op in cats if (order := layouts.order(op.result)) == sorted(order)]:
        _stack(op)


def _stack(op: CatOp) -> None:
    build, axis, shape = Builder(op), op.axis.data, shape_of(op.pieces[0])
    before, after = shape[:axis], shape[axis:]
    pieces = [build.make(ReshapeOp, [piece], (*before, ONE, *after)) for piece in op.pieces]
    stack = build.make(CatOp, pieces, (*before, const(len(pieces)), *after), axis=axis)
    op.result.replace_all_uses_with(build.make(ReshapeOp, [stack], shape_of(op.result)))
    Rewriter.erase_op(op)
