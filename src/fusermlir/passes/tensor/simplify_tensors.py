"""Brings a tensor program to its normal form: no dead, repeated or needless work."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import InputOp, LibraryOp
from fusermlir.dialects.types import tensor_of
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.tensor.peepholes import movement, pointwise, reductions
from fusermlir.passes.tensor.rewriting import Rules, erase_unused, is_segmented, sweep

_RULES = pointwise.RULES | movement.RULES | reductions.RULES


class _ShareRepeated(RewritePattern):
    """Replaces an op by an earlier one that computes the same."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Operation] = {}

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not op.results or isinstance(op, InputOp | LibraryOp):
            return
        properties = frozenset(op.properties.items())
        key = (type(op), tuple(op.operands), tensor_of(op.results[0]), properties)
        earlier = self._seen.get(key)
        if earlier is None or earlier.parent is None:
            self._seen[key] = op
        else:
            rewriter.replace(op, (), earlier.results)


@dataclass(frozen=True)
class SimplifyTensors(ProgramPass):
    """Fold constants, casts and views, shrink broadcast work, and drop dead and repeated ops."""

    name = "simplify-tensors"
    level: ClassVar[str] = "tensor"

    def run(self, program: ProgramOp) -> None:
        if is_segmented(program):
            return
        erase_unused(program.block.ops)
        sweep(program, Rules(program, _RULES), _ShareRepeated())
