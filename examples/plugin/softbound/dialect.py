"""An op of our own."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def

from fusermlir.dialects.attributes import Literal
from fusermlir.dialects.tensor import TensorOp
from fusermlir.dialects.types import TensorType


@irdl_op_definition
class BoundOp(TensorOp):
    """Squeezes each element smoothly into (-limit, limit): `%y = softbound.bound %x by 2.0`."""

    name = "softbound.bound"
    SYNTAX: ClassVar = " $source by $limit"
    source = operand_def(TensorType)
    limit = prop_def(Literal)
    result = result_def(TensorType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [operands[0].type]

    def verify_(self) -> None:
        self.expect(self.limit.data > 0, "the limit must be positive")


SOFTBOUND = Dialect("softbound", [BoundOp])
