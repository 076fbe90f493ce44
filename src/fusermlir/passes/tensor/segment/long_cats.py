"""Makes a cat of very many pieces a cat of cats, each of which one kernel can take.

A kernel tests each element against every piece, at offsets that add up the extents before it.
"""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.tensor import CatOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of
from fusermlir.index import ZERO, Expr, Facts, call, total

_MOST_PIECES = 32
_MOST_SYMBOLS = 8  # in the offsets, whose proofs cost the cube of that


def _bundles(op: CatOp) -> list[list[SSAValue]]:
    bundles: list[list[SSAValue]] = [[]]
    length: Expr = ZERO
    for piece in op.pieces:
        if len(bundles[-1]) == _MOST_PIECES or len(length.terms) >= _MOST_SYMBOLS:
            bundles.append([])
            length = ZERO
        bundles[-1].append(piece)
        length += shape_of(piece)[op.axis.data]
    return bundles


def shortened(count: Expr, facts: Facts) -> Expr:
    """A sum of many extents as one atom, times what is known to divide it."""
    if len(count.terms) <= _MOST_SYMBOLS:
        return count
    factor = facts.divisor(count)
    return call("sealed", facts.simplify(count // factor)) * factor


def bundle_pieces(op: Operation) -> bool:
    """Whether `op` was too long a cat. Its pieces are then to be written one by one."""
    if not isinstance(op, CatOp) or len(bundles := _bundles(op)) == 1:
        return False
    build, axis, shape = Builder(op), op.axis.data, shape_of(op.result)

    def joined(pieces: list[SSAValue]) -> SSAValue:
        length = total(shape_of(piece)[axis] for piece in pieces)
        return build.make(CatOp, pieces, (*shape[:axis], length, *shape[axis + 1 :]), axis=axis)

    op.operands = [joined(pieces) for pieces in bundles]
    return True
