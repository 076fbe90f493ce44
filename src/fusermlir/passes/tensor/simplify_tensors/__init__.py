"""Brings a tensor program to its normal form: no dead, repeated or needless work."""

from fusermlir.dialects.host import ProgramOp
from fusermlir.passes.editing.rules import (
    Rules,
    ShareRepeated,
    TensorPass,
    erase_unused,
    outputs_kept_apart,
    sweep,
)
from fusermlir.passes.tensor.simplify_tensors import movement, pointwise, reductions

_RULES = pointwise.RULES | movement.RULES | reductions.RULES


class SimplifyTensors(TensorPass):
    """Fold constants, casts and views, shrink broadcast work, and drop dead and repeated ops."""

    name = "simplify-tensors"

    def run_on(self, program: ProgramOp) -> None:
        erase_unused(program.block.ops)
        with outputs_kept_apart(program):
            sweep(program, Rules(program, _RULES), ShareRepeated())
