"""A package with an op of its own, and the pass that lowers it."""

from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.universe import Universe


@irdl_op_definition
class IdentityOp(IRDLOperation):
    name = "mine.identity"
    source = operand_def()
    result = result_def()

    @classmethod
    def parse(cls, parser):
        operand = parser.parse_unresolved_operand()
        (source,) = parser.ssa_values[operand.operand_name]
        return cls(operands=[source], result_types=[source.type])

    def print(self, printer):
        printer.print_string(" ")
        printer.print_operand(self.source)


class LowerMine(ModulePass):
    name = "lower-mine"

    def apply(self, ctx, module):
        for op in list(module.walk()):
            if isinstance(op, IdentityOp):
                Rewriter.replace_op(op, [], [op.source])


UNIVERSE = Universe(
    all_dialects={"mine": lambda: Dialect("mine", [IdentityOp])},
    all_passes={"lower-mine": lambda: LowerMine},
)
