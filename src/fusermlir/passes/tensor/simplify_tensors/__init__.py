"""Brings a tensor program to its normal form: no dead, repeated or needless work."""

from dataclasses import dataclass
from typing import ClassVar

from fusermlir.dialects.host import ProgramOp
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.editing.rules import (
    Rules,
    ShareRepeated,
    erase_unused,
    is_segmented,
    outputs_kept_apart,
    sweep,
)
from fusermlir.passes.tensor.simplify_tensors import movement, pointwise, reductions

_RULES = pointwise.RULES | movement.RULES | reductions.RULES


@dataclass(frozen=True)
class SimplifyTensors(ProgramPass):
    """Fold constants, casts and views, shrink broadcast work, and drop dead and repeated ops."""

    name = "simplify-tensors"
    level: ClassVar[str] = "tensor"

    def run(self, program: ProgramOp) -> None:
        if is_segmented(program):
            return
        erase_unused(program.block.ops)
        with outputs_kept_apart(program):
            sweep(program, Rules(program, _RULES), ShareRepeated())
