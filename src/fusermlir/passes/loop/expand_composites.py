"""Replaces each composite function by the primitives that define it."""

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.scalar import ApplyOp, ConstantOp
from fusermlir.dialects.types import dtype_of, scalar_type
from fusermlir.passes.base import ProgramPass
from fusermlir.scalars.dtypes import Kind, Number
from fusermlir.scalars.functions import FUNCTIONS


class _Expansion:
    """An `Emit` that builds in front of one op, and expands composites at every depth."""

    def __init__(self, site: Operation) -> None:
        self._site = site

    def __call__(self, function: str, *operands: SSAValue) -> SSAValue:
        row = FUNCTIONS[function]
        if row.expand is not None:
            expanded: SSAValue = row.expand(self, *operands)
            return expanded
        result = scalar_type(row.result_dtype([dtype_of(operand) for operand in operands]))
        return self._insert(ApplyOp.make(operands, [result], function=function))

    def constant(self, value: Number, like: SSAValue) -> SSAValue:
        if dtype_of(like).kind is Kind.FLOAT:
            value = float(value.real)
        return self._insert(ConstantOp.make((), [like.type], value=value))

    def _insert(self, op: Operation) -> SSAValue:
        assert self._site.parent is not None
        op.location = self._site.location
        self._site.parent.insert_op_before(op, self._site)
        return op.results[0]


class ExpandComposites(ProgramPass):
    """Writes sigmoid, relu, lerp and the other composites out as primitives."""

    name = "expand-composites"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for op in list(program.body.walk()):
            if isinstance(op, ApplyOp) and FUNCTIONS[op.function.data].expand is not None:
                value = _Expansion(op)(op.function.data, *op.operands)
                value.name_hint = op.result.name_hint
                op.result.replace_all_uses_with(value)
                Rewriter.erase_op(op)
