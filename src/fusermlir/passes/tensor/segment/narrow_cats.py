"""Writes a cat of equal, narrow pieces as a reshaped stack, as in a positional encoding.

Each piece is then needed at one index for all of a row, and is computed once for it. The same
serves streamed weights whose low and high bit fields are put side by side.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts
from fusermlir.dialects.target import LINE
from fusermlir.dialects.tensor import CatOp, ContractOp, MapOp, ReshapeOp, ViewOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of, tensor_of
from fusermlir.graphs import reachable
from fusermlir.index import ONE, const, product
from fusermlir.passes.tensor.segment.origins import SMALL_BYTES

LONGEST_ROW = 128  # elements
_FEWEST_PIECES = 3


def _has_equal_pieces(op: CatOp) -> bool:
    shape, *others = set(map(shape_of, op.pieces))
    return not others and shape[op.axis.data] is not ONE


def _is_narrow(op: CatOp) -> bool:
    if len(op.pieces) < _FEWEST_PIECES or (tensor_of(op.result).numel.constant or 0) < SMALL_BYTES:
        return False
    shape, axis = shape_of(op.pieces[0]), op.axis.data
    width = product(shape[axis:]).offset
    return (
        width * tensor_of(op.result).dtype.itemsize < LINE // 2
        and width * len(op.pieces) <= LONGEST_ROW
    )


def _computed_from(value: SSAValue) -> Sequence[SSAValue]:
    return value.owner.operands if isinstance(value.owner, MapOp | ViewOp) else ()


def _unpacks(op: CatOp) -> bool:
    """Whether all its pieces are computed from one tensor."""
    sources = (set(reachable([piece], _computed_from)) for piece in op.pieces)
    return any(shape_of(value) == shape_of(op.pieces[0]) for value in set.intersection(*sources))


def stack_narrow_pieces(ops: list[Operation], sizes: Sizes) -> None:
    cats = [op for op in ops if isinstance(op, CatOp) and _has_equal_pieces(op)]
    streamed = (op.operands[1] for op in ops if isinstance(op, ContractOp) and op.streamed.data)
    weights = set(reachable(streamed, _computed_from))
    narrow = [op for op in cats if _is_narrow(op)]
    layouts = Layouts(ops if narrow else (), sizes)
    narrow = [op for op in narrow if (order := layouts.order(op.result)) == sorted(order)]
    for op in [op for op in cats if op in narrow or (op.result in weights and _unpacks(op))]:
        _stack(op)


def _stack(op: CatOp) -> None:
    build, axis, shape = Builder(op), op.axis.data, shape_of(op.pieces[0])
    before, after = shape[:axis], shape[axis:]
    pieces = [build.make(ReshapeOp, [piece], (*before, ONE, *after)) for piece in op.pieces]
    stack = build.make(CatOp, pieces, (*before, const(len(pieces)), *after), axis=axis)
    op.result.replace_all_uses_with(build.make(ReshapeOp, [stack], shape_of(op.result)))
    Rewriter.erase_op(op)
