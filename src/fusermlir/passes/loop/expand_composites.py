"""Replaces each composite function by the primitives that define it."""

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import ApplyOp
from fusermlir.dialects.types import dtype_of
from fusermlir.passes.base import ProgramPass
from fusermlir.scalars.dtypes import Kind, Number
from fusermlir.scalars.functions import FUNCTIONS


class _Expansion(Builder):
    """Expands composites at every depth."""

    def __call__(self, function: str, *operands: SSAValue) -> SSAValue:
        if (expand := FUNCTIONS[function].expand) is None:
            return super().__call__(function, *operands)
        expanded: SSAValue = expand(self, *operands)
        return expanded

    def constant(self, value: Number, like: SSAValue) -> SSAValue:
        is_float = dtype_of(like).kind is Kind.FLOAT
        return super().constant(float(value.real) if is_float else value, like)


class ExpandComposites(ProgramPass):
    """Writes sigmoid, relu, lerp and the other composites out as primitives."""

    name = "expand-composites"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for op in list(program.body.walk()):
            if isinstance(op, ApplyOp) and FUNCTIONS[op.function.data].expand is not None:
                value = _Expansion(op)(op.function.data, *op.operands)
                value.name_hint = op.result.name_hint
                Rewriter.replace_op(op, (), [value])
