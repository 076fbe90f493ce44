"""Brings a tensor program to its normal form: no dead, repeated or needless work."""

from dataclasses import dataclass
from typing import ClassVar

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import InputOp, MapOp, OutputOp, ReduceOp, ScanOp, ViewOp
from fusermlir.dialects.types import shape_of
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.tensor.builder import Builder
from fusermlir.passes.tensor.peepholes import movement, pointwise, reductions
from fusermlir.passes.tensor.rewriting import (
    Rules,
    ShareRepeated,
    erase_unused,
    is_segmented,
    sweep,
)

_RULES = pointwise.RULES | movement.RULES | reductions.RULES


def _origin(output: OutputOp) -> object:
    """The op that made what `output` is a view of."""
    owner = output.value.owner
    while isinstance(owner, ViewOp):
        owner = owner.source.owner
    return owner


def _keep_own_memory(output: OutputOp) -> None:
    """A view of an input may share its memory, which nobody expects of `x * 1`. So copy it."""
    if isinstance(_origin(output), InputOp):
        value = output.value
        output.operands[0] = Builder(output).make(MapOp, [value], shape_of(value), function="cast")


@dataclass(frozen=True)
class SimplifyTensors(ProgramPass):
    """Fold constants, casts and views, shrink broadcast work, and drop dead and repeated ops."""

    name = "simplify-tensors"
    level: ClassVar[str] = "tensor"

    def run(self, program: ProgramOp) -> None:
        if is_segmented(program):
            return
        erase_unused(program.block.ops)
        outputs = [op for op in program.block.ops if isinstance(op, OutputOp)]
        computed = [op for op in outputs if isinstance(_origin(op), MapOp | ReduceOp | ScanOp)]
        sweep(program, Rules(program, _RULES), ShareRepeated())
        for output in computed:
            _keep_own_memory(output)
