"""Where tensors meet memory: the fusion's inputs and outputs, libraries and segments."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import ClassVar

from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import HasParent, Pure

from fusermlir.dialects.attributes import (
    Assignments,
    Conditions,
    Flag,
    Int,
    Ints,
    Name,
    Options,
    Text,
    Value,
    Values,
)
from fusermlir.dialects.base import is_foreign
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import Kernel, program_of
from fusermlir.dialects.scalar import verify_extremum
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.tensor.base import Requirement, TensorOp
from fusermlir.dialects.tensor.compute import IndexingOp
from fusermlir.dialects.types import (
    BufferType,
    TensorType,
    buffer_type,
    dtype_of,
    shape_of,
    tensor_of,
    tensor_type,
)
from fusermlir.index import Index, const, equal
from fusermlir.scalars.dtypes import DType


@irdl_op_definition
class InputOp(TensorOp):
    """The caller's argument at `position`: dense, row-major and 16-byte aligned unless it says so.

    A `scalar` is a number passed by value, and `equals` makes it a size too. Of a float, that is
    the bits of the same number as an `f64`, which functions such as `f64_mul` take.

    ```mlir
    %x = ftensor.input 0 strides [1, m] align 4 : f32[m, n]
    %width = ftensor.input 1 scalar equals w : i64[]
    ```
    """

    name = "ftensor.input"
    SYNTAX: ClassVar = (
        " $position <<strides $strides>> <<align $align>> <<scalar $scalar>> <<equals $equals>>"
        " : $types"
    )
    position = prop_def(Int)
    strides = opt_prop_def(Values)
    align = prop_def(Int, default_value=Int(WIDEST_ACCESS))
    scalar = prop_def(Flag, default_value=Flag(False))
    equals = opt_prop_def(Value)
    result = result_def(TensorType)

    def buffer_type(self) -> BufferType:
        dtype, shape = tensor_of(self.result)
        space = Space.PARAM if self.scalar.data else Space.GLOBAL
        strides = None if self.strides is None else self.strides.data
        return buffer_type(dtype, shape, space, strides, self.align.data)

    def verify_(self) -> None:
        if self.strides is not None:
            self.verify_rank(self.result, len(self.strides.data), "with these strides the input")
        if self.scalar.data:
            self.verify_rank(self.result, 0, "a scalar")
        self.expect(self.scalar.data or self.equals is None, "only a scalar equals a size")
        align = self.align.data
        self.expect(align > 0 and not align & (align - 1), f"align {align} is no power of two")


@irdl_op_definition
class OutputOp(TensorOp):
    """Returns a tensor. `order` asks for a dense layout, listing axes from outermost to innermost.

    Without it the layout follows the inputs', and a view of an input may share its memory.

    ```mlir
    ftensor.output %y order [0, 2, 3, 1]
    ```
    """

    name = "ftensor.output"
    SYNTAX: ClassVar = " $value <<order $order>>"
    value = operand_def(TensorType)
    order = opt_prop_def(Ints)

    def verify_(self) -> None:
        if self.order is not None:
            self.verify_rank(self.value, len(self.order.data), "with this order the output")
            self.verify_axes(self.order.data, len(self.order.data))


@irdl_op_definition
class UpdateOp(TensorOp):
    """Leaves `value` in an input's memory. Every other op sees the input as it came.

    ```mlir
    ftensor.update %step with %next
    ```
    """

    name = "ftensor.update"
    SYNTAX: ClassVar = " $input with $value"
    input = operand_def(TensorType)
    value = operand_def(TensorType)

    def requirements(self) -> Iterable[Requirement]:
        for axis, pair in enumerate(zip(shape_of(self.value), shape_of(self.input), strict=True)):
            complaint = f"the value has extent {{}} on axis {axis}, but the input it replaces {{}}"
            yield Requirement(equal(*pair), complaint, pair)

    def verify_(self) -> None:
        owner = self.input.owner
        self.expect(isinstance(owner, InputOp) and not owner.scalar.data, "updates an input tensor")
        self.verify_same_dtype(self.input, self.value)
        self.verify_rank(self.value, len(shape_of(self.input)), "the value")
        self.verify_sizes()


@irdl_op_definition
class RequireOp(TensorOp):
    """Refuses a call whose sizes fail `guard`. `complaint` has a `{}` for each of `figures`.

    ```mlir
    ftensor.require (n == k) "matmul: inner extents {} and {} differ" figures [n, k]
    ```
    """

    name = "ftensor.require"
    SYNTAX: ClassVar = " $guard $complaint <<figures $figures>>"
    guard = prop_def(Conditions)
    complaint = prop_def(Text)
    figures = prop_def(Values, default_value=Values(()))

    def requirements(self) -> Iterable[Requirement]:
        return (Requirement(c, self.complaint.data, self.figures.data) for c in self.guard.data)

    def verify_(self) -> None:
        text = self.complaint.data
        slots = text.count("{}") == text.count("{") == text.count("}") == len(self.figures.data)
        self.expect(slots, "the complaint needs a {} for each figure, and no other braces")
        self.verify_sizes()


@irdl_op_definition
class SizeOp(TensorOp):
    """Names an expression of sizes, for the ops after it. `concretize-broadcasts` resolves it.

    A size that is built on an earlier one several times would otherwise grow without bound.

    ```mlir
    ftensor.size kept = max(min(k, n) - 1, 0)
    ```
    """

    name = "ftensor.size"
    SYNTAX: ClassVar = " $variable = $value"
    variable = prop_def(Name)
    value = prop_def(Value)

    @property
    def defined_size(self) -> str:
        return self.variable.data


@irdl_op_definition
class LibraryOp(TensorOp):
    """A function of the caller's array library, such as a matmul. Its results are row-major.

    It may draw random numbers, so two alike are not one.

    ```mlir
    %c = ftensor.library matmul(%a, %b) : f32[m, n]
    ```
    """

    name = "ftensor.library"
    SYNTAX: ClassVar = " $function($inputs) <<options $options>> : $types"
    function = prop_def(Name)
    options = prop_def(Options, default_value=Options(()))
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)


@irdl_op_definition
class ReinterpretOp(TensorOp):
    """Complex elements as a last axis of two real ones, or back. Both sides are the same memory.

    ```mlir
    %parts = ftensor.reinterpret %z : f32[m, 2]
    ```
    """

    name = "ftensor.reinterpret"
    SYNTAX: ClassVar = " $source : $types"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        real, whole = sorted((self.source, self.result), key=lambda v: dtype_of(v).itemsize)
        pairs = ((DType.F32, DType.C64), (DType.F64, DType.C128))
        self.expect((dtype_of(real), dtype_of(whole)) in pairs, "pairs f32 with c64, f64 with c128")
        self.verify_shape(real, (*shape_of(whole), const(2)))


@irdl_op_definition
class CutOp(TensorOp):
    """Its source, by way of global memory: it forces a kernel boundary.

    ```mlir
    %stored = ftensor.cut %x
    ```
    """

    name = "ftensor.cut"
    SYNTAX: ClassVar = " $source"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [operands[0].type]


@irdl_op_definition
class SegmentOp(Kernel):
    """Tensor ops that will be one kernel, over the iteration space of `roots` and their extents.

    ```mlir
    ftensor.segment negate roots (row = m, col = n) {
      %in = ftensor.read %x
      %out = ftensor.map neg(%in) : f32[m, n]
      ftensor.write %out to %y at [row, col]
    }
    ```
    """

    name = "ftensor.segment"
    SYNTAX: ClassVar = " $title roots $roots <<cut $cut>> $body"
    roots = prop_def(Assignments)

    def verify_(self) -> None:
        bound = {*program_of(self).example(), *dict(self.roots.data)}
        for op in filterfalse(is_foreign, self.block.ops):
            self.expect(isinstance(op, TensorOp), f"cannot hold {op.name}")
            assert isinstance(op, TensorOp)
            unknown = sorted(op.variables() - bound - set(getattr(op, "own_variables", ())))
            op.expect(not unknown, f"{', '.join(unknown)} is no root or size")


@irdl_op_definition
class ReadOp(TensorOp):
    """In a segment, what a buffer holds.

    ```mlir
    %in = ftensor.read %x
    ```
    """

    name = "ftensor.read"
    SYNTAX: ClassVar = " $buffer"
    buffer = operand_def(BufferType)
    result = result_def(TensorType)
    traits = traits_def(HasParent(SegmentOp))

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        if not isinstance(operands[0].type, BufferType):
            return [operands[0].type]  # for the verifier to refuse
        return [tensor_type(dtype_of(operands[0]), shape_of(operands[0]))]


@irdl_op_definition
class WriteOp(IndexingOp):
    """In a segment, stores a tensor. Where `guard` holds, the roots meet each element once, `at`.

    With `axes` it scatters, as `ftensor.scatter` does.

    ```mlir
    ftensor.write %out to %y at [row, col] if (col < 8)
    ```
    """

    name = "ftensor.write"
    SYNTAX: ClassVar = (
        " $value to $buffer at $at <<if $guard>> <<axes $axes>> <<indices ($indices)>>"
        " <<accumulate $accumulate>> <<by $by>>"
    )
    value = operand_def(TensorType)
    buffer = operand_def(BufferType)
    indices = var_operand_def(TensorType)
    at = prop_def(Values)
    guard = prop_def(Conditions, default_value=Conditions(()))
    axes = opt_prop_def(Ints)
    accumulate = prop_def(Flag, default_value=Flag(False))
    by = opt_prop_def(Name)
    traits = traits_def(HasParent(SegmentOp))

    def pairing(self) -> tuple[Index, Index, tuple[int, ...], list[SSAValue]]:
        domain = shape_of(self.value)
        axes = tuple(range(len(domain))) if self.axes is None else self.axes.data
        return shape_of(self.buffer), domain, axes, list(self.indices)

    def verify_(self) -> None:
        verify_extremum(self, self.by, self.accumulate.data, dtype_of(self.value))
        self.verify_same_dtype(self.value, self.buffer)
        self.verify_rank(self.value, len(self.at.data), "at these coordinates the value")
        self.verify_pairing()
