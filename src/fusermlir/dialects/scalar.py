"""Arithmetic on one thread's values, shared by `floop` and `fgpu`."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.irdl import irdl_op_definition, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from fusermlir.dialects.attributes import Conditions, Literal, Name, Value
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import WithoutEffects
from fusermlir.dialects.types import ScalarType, dtype_of
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.functions import FUNCTIONS


def verify_function(op: Op, function: str, operands: Sequence[DType], result: DType) -> None:
    remedy = "one that is not built in needs fusermlir.define_function first"
    op.expect(function in FUNCTIONS, f"unknown function {function}: {remedy}")
    complaint = FUNCTIONS[function].complaint(operands, result)
    op.expect(complaint is None, f"{function} {complaint}")


def verify_extremum(op: Op, by: Name | None, accumulates: bool, dtype: DType) -> None:
    """Of a write that accumulates by something other than a sum."""
    known = by is None or (
        by.data in ("maximum", "minimum", "mul") and dtype.kind is not Kind.COMPLEX
    )
    op.expect(
        known and (by is None or accumulates), "only accumulates by a real maximum, minimum or mul"
    )


def verify_keys(op: Op, combiner: str, dtype: DType) -> None:
    op.expect(combiner == "min" and dtype in (DType.I32, DType.I64), "sorts i32 or i64 by min")


def verify_combiner(op: Op, combiner: str, states: Sequence[DType], in_order: bool = False) -> None:
    """`in_order` is whether the op merges its elements one after another."""
    op.expect(combiner in COMBINERS, f"unknown combiner {combiner}")
    op.expect(in_order or combiner != "decaying", "decaying runs only over a thread's own loops")
    parts = COMBINERS[combiner].state
    op.expect(
        len(states) == len(parts), f"{combiner} takes ({', '.join(parts)}), got {len(states)}"
    )
    narrow = [dtype for dtype in states if dtype.is_narrow]
    op.expect(not narrow, f"{narrow and narrow[0]} accumulates in f32: cast it first")
    if combiner in ("welford", "softmax", "logsumexp", "decaying"):
        alike = states[0].kind >= Kind.FLOAT and len(set(states)) == 1
        op.expect(alike, f"{combiner} takes floats of one dtype, got {list(states)}")
    elif combiner in ("argmax", "argmin"):
        op.expect(states[1].kind is Kind.INTEGER, f"a position is an integer, not {states[1]}")


def verify_literal(op: Op, value: Number, dtype: DType) -> None:
    kinds = ((bool, Kind.BOOL), (int, Kind.INTEGER), (float, Kind.FLOAT), (complex, Kind.COMPLEX))
    kind = next(kind for python_type, kind in kinds if isinstance(value, python_type))
    op.expect(kind <= max(dtype.kind, Kind.INTEGER), f"{value} is not a {dtype}")
    if dtype.kind <= Kind.INTEGER:
        low, high = dtype.limits
        op.expect(low <= value.real <= high, f"{value} does not fit {dtype}")


@irdl_op_definition
class ConstantOp(WithoutEffects, Op):
    """The value of this type nearest to the literal.

    ```mlir
    %half = fuser.constant 0.5 : f32
    ```
    """

    name = "fuser.constant"
    SYNTAX: ClassVar = " $value : $types"
    value = prop_def(Literal)
    result = result_def(ScalarType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_literal(self, self.value.data, dtype_of(self.result))


@irdl_op_definition
class ApplyOp(WithoutEffects, Op):
    """One of the pointwise functions in `fusermlir.scalars.functions`.

    ```mlir
    %sum = fuser.apply add(%a, %b) : f32
    ```
    """

    name = "fuser.apply"
    SYNTAX: ClassVar = " $function($inputs) : $types"
    function = prop_def(Name)
    inputs = var_operand_def(ScalarType)
    result = result_def(ScalarType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        operands = [dtype_of(value) for value in self.inputs]
        verify_function(self, self.function.data, operands, dtype_of(self.result))


# The next two read index variables, which are no operands: marked pure, upstream passes would move
# them out of the loops that bind those.


@irdl_op_definition
class IndexOp(WithoutEffects, Op):
    """An index expression as an integer value.

    ```mlir
    %position = fuser.index i*4 + 1 : i64
    ```
    """

    name = "fuser.index"
    SYNTAX: ClassVar = " $value : $types"
    value = prop_def(Value)
    result = result_def(ScalarType)

    def verify_(self) -> None:
        dtype = dtype_of(self.result)
        self.expect(dtype in (DType.I32, DType.I64), f"gives i32 or i64, not {dtype}")


@irdl_op_definition
class TestOp(WithoutEffects, Op):
    """Whether a guard holds, as a value.

    ```mlir
    %inside = fuser.test (i >= 2, i < n) : bool
    ```
    """

    name = "fuser.test"
    SYNTAX: ClassVar = " $guard : $types"
    guard = prop_def(Conditions)
    result = result_def(ScalarType)

    def verify_(self) -> None:
        self.expect(dtype_of(self.result) is DType.BOOL, "gives bool")


OPS = (ConstantOp, ApplyOp, IndexOp, TestOp)
