"""Matrix products, of any rank."""

from collections.abc import Iterable
from typing import ClassVar

from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from fusermlir.dialects.attributes import Flag, Int, Name
from fusermlir.dialects.tensor.base import TensorOp, stretched
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.tiles import verify_atom
from fusermlir.dialects.types import TensorType, dtype_of, shape_of
from fusermlir.index import ONE, Expr, Index
from fusermlir.scalars.dtypes import DType, Kind


def summed_in(a: DType, b: DType) -> DType:
    """The dtype in which products of these are formed and added."""
    return DType.I32 if {a, b} <= {DType.I8, DType.U8} else a.widened


class _Product(CombiningOp):
    """Its first two operands stretch to each other."""

    @property
    def domain(self) -> Index:
        a, b = map(shape_of, self.operands[:2])
        return tuple(second if first is ONE else first for first, second in zip(a, b, strict=True))

    def stretches(self) -> Iterable[tuple[Expr, Expr]]:
        return stretched(self.operands, self.domain)


@irdl_op_definition
class ContractOp(_Product):
    """The sum along `axes` of the products of two tensors, whose axes of extent 1 stretch.

    Narrow floats are summed as f32, and may be rounded once at the end. Bytes are summed as i32. A
    `rough` one may take f32 as TF32, or keep fewer bits of a sum of FP8.

    `choose-atoms` gives it an `atom`. The second operand of a `streamed` one is read just once, so
    it may be computed on its way. In a segment, a reader may move within a `span` of columns.

    ```mlir
    %a = ftensor.input 8 : bf16[m, 1, 64]
    %b = ftensor.input 9 : bf16[1, n, 64]
    %c = ftensor.contract sum(%a, %b) axes [2] : bf16[m, n]
    ```
    """

    name = "ftensor.contract"
    SYNTAX: ClassVar = (
        " $combiner($inputs) axes $axes <<rough $rough>> <<atom $atom>> <<streamed $streamed>>"
        " <<at $at>> <<span $span>> : $types"
    )
    rough = prop_def(Flag, default_value=Flag(False))
    atom = opt_prop_def(Name)
    streamed = prop_def(Flag, default_value=Flag(False))
    span = opt_prop_def(Int)

    def verify_(self) -> None:
        counted = (len(self.inputs), len(self.outputs)) == (2, 1)
        self.expect(counted and self.combiner.data == "sum", "is one sum of two tensors' products")
        self.verify_rank(self.inputs[1], len(shape_of(self.inputs[0])), "the second operand")
        self.verify_axes(self.axes.data, len(self.domain))
        self.verify_shape(self.outputs[0], self.result_shape())
        a, b = map(dtype_of, self.inputs)
        alike = a is b or (a.itemsize == b.itemsize == 1 and a.kind is b.kind)
        self.expect(alike and a.kind is not Kind.BOOL, f"cannot multiply {a} by {b}")
        sums, result = summed_in(a, b), dtype_of(self.outputs[0])
        self.expect(result.widened is sums, f"sums in {sums}, so cannot give {result}")
        if self.atom is not None:
            atom = verify_atom(self, self.atom.data)
            self.expect((atom.a, atom.b) == (a, b), f"{atom.name} cannot multiply {a} by {b}")
        self.verify_sizes()


@irdl_op_definition
class DotOp(TensorOp):
    """A contraction of its operands' last axis that is never stored: a `chain` computes its tiles.

    `along` names the root that a kernel has for that axis.

    ```mlir
    %a = ftensor.input 8 : bf16[m, 1, 64]
    %b = ftensor.input 9 : bf16[1, n, 64]
    %scores = ftensor.dot mma.bf16(%a, %b) along depth : f32[m, n]
    ```
    """

    name = "ftensor.dot"
    SYNTAX: ClassVar = " $atom($inputs) along $along : $types"
    atom = prop_def(Name)
    along = prop_def(Name)
    inputs = var_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def depth(self) -> Expr:
        return shape_of(self.operands[0])[-1]

    def stretches(self) -> Iterable[tuple[Expr, Expr]]:
        return stretched(self.operands, (*shape_of(self.result), self.depth))

    def verify_(self) -> None:
        atom = verify_atom(self, self.atom.data)
        dtypes = [dtype_of(value) for value in (*self.inputs, self.result)]
        self.expect(dtypes == [atom.a, atom.b, atom.sums], f"has the dtypes of {atom.name}")
        for operand in self.inputs:
            self.verify_rank(operand, len(shape_of(self.result)) + 1, "an operand")
        self.verify_sizes()


@irdl_op_definition
class ChainOp(_Product):
    """Contracts its last axis of *scores*, which are computed from `dot`s, with *values*.

    Only the values vary along the axis before that. With `sum` the scores, in f32, are rounded to
    the values' dtype. With `softmax` they stand for `exp(score - max) * weight`, and the weights
    come last. It then also gives each row's maximum, and its sum of `exp(score - max)`. Nothing is
    subtracted where the maximum is -inf. With one column its values are 1: it `only_sums` the
    scores, and need not round them.

    ```mlir
    %s = ftensor.input 8 : f32[m, 1, n]
    %v = ftensor.input 9 : bf16[1, 64, n]
    %o = ftensor.chain sum(%s, %v) axes [2] atom mma.bf16 : f32[m, 64]
    ```
    """

    name = "ftensor.chain"
    SYNTAX: ClassVar = " $combiner($inputs) axes $axes atom $atom <<at $at>> : $types"
    atom = prop_def(Name)

    @property
    def only_sums(self) -> bool:
        return self.domain[-2] is ONE

    def verify_(self) -> None:
        atom, count = verify_atom(self, self.atom.data), len(self.inputs)
        form = (self.combiner.data, count, len(self.outputs))
        self.expect(form in (("sum", 2, 1), ("softmax", 3, 3)), "is a sum, or a weighted softmax")
        dtypes = [dtype_of(value) for value in (*self.inputs, *self.outputs)]
        self.expect(
            dtypes.pop(1) is atom.b and atom.can_turn, f"{atom.name} cannot take its values"
        )
        self.expect(set(dtypes) == {DType.F32}, "all but its values are f32")
        rank = len(shape_of(self.inputs[0]))
        self.verify_stretchable(self.inputs, rank)
        self.expect(rank > 1 and self.axes.data == (rank - 1,), "sums its last axis")
        self.verify_shape(self.outputs[0], self.result_shape())
        for statistic in self.outputs[1:]:
            self.verify_shape(statistic, (*self.domain[:-2], ONE))
        self.verify_sizes()
