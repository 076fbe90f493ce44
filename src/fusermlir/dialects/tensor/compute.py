"""Tensor ops that make new values."""

from collections.abc import Iterable
from typing import ClassVar

from xdsl.ir import SSAValue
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
from xdsl.traits import Pure

from fusermlir.dialects.attributes import Flag, Ints, Literal, Name, Value, Values
from fusermlir.dialects.scalar import (
    verify_combiner,
    verify_extremum,
    verify_function,
    verify_keys,
    verify_literal,
)
from fusermlir.dialects.tensor.base import Requirement, TensorOp, stretched
from fusermlir.dialects.types import TensorType, dtype_of, shape_of
from fusermlir.index import Expr, Index, at_least, var
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.sort_keys import LONGEST_SORT


def coordinate(axis: int) -> Expr:
    """The variable that stands for a position along `axis` in `ftensor.index`."""
    return var(f"d{axis}")


@irdl_op_definition
class ConstantOp(TensorOp):
    """A tensor with the same element everywhere.

    ```mlir
    %eps = ftensor.constant 1.0e-05 : f32[]
    ```
    """

    name = "ftensor.constant"
    SYNTAX: ClassVar = " $value : $types"
    value = prop_def(Literal)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_literal(self, self.value.data, dtype_of(self.result))


@irdl_op_definition
class IndexOp(TensorOp):
    """Each element is an expression of sizes and of its own coordinates `d0`, `d1`, ...

    ```mlir
    %position = ftensor.index d0*n + d1 : i64[m, n]
    %count = ftensor.index n : i64[]
    ```
    """

    name = "ftensor.index"
    SYNTAX: ClassVar = " $value : $types"
    value = prop_def(Value)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def own_variables(self) -> list[str]:
        return [str(coordinate(axis)) for axis in range(len(shape_of(self.result)))]

    def verify_(self) -> None:
        self.expect(dtype_of(self.result) is DType.I64, "gives i64")


@irdl_op_definition
class MapOp(TensorOp):
    """A pointwise function. Operands have rank 0 or the result's, and axes of extent 1 stretch.

    ```mlir
    %y = ftensor.map add(%x, %bias) : f32[m, n]
    ```
    """

    name = "ftensor.map"
    SYNTAX: ClassVar = " $function($inputs) : $types"
    function = prop_def(Name)
    inputs = var_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def stretches(self) -> Iterable[tuple[Expr, Expr]]:
        return stretched(self.operands, shape_of(self.result))

    def verify_(self) -> None:
        operands = [dtype_of(value) for value in self.inputs]
        verify_function(self, self.function.data, operands, dtype_of(self.result))
        self.verify_stretchable(self.inputs, len(shape_of(self.result)))
        self.verify_sizes()


class CombiningOp(TensorOp):
    """Combines a tuple of state along `axes`. The first input has the full shape; others stretch.

    In a segment, `at` gives the coordinates of the input in terms of the segment's roots.
    """

    SYNTAX: ClassVar = " $combiner($inputs) axes $axes <<at $at>> : $types"
    combiner = prop_def(Name)
    axes = prop_def(Ints)
    at = opt_prop_def(Values)
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def domain(self) -> Index:
        return shape_of(self.operands[0])

    def result_shape(self) -> Index:
        return tuple(n for axis, n in enumerate(self.domain) if axis not in self.axes.data)

    def stretches(self) -> Iterable[tuple[Expr, Expr]]:
        return stretched(self.operands[1:], self.domain)

    def verify_(self) -> None:
        dtypes = [dtype_of(value) for value in self.inputs]
        verify_combiner(self, self.combiner.data, dtypes)
        self.verify_axes(self.axes.data, len(self.domain))
        self.verify_stretchable(self.inputs, len(self.domain))
        self.expect(
            [dtype_of(v) for v in self.outputs] == dtypes, "results keep the inputs' dtypes"
        )
        for result in self.outputs:
            self.verify_shape(result, self.result_shape())
        self.verify_sizes()


@irdl_op_definition
class ReduceOp(CombiningOp):
    """Merges the states along `axes`, which the results lack. No states give the identity.

    ```mlir
    %total = ftensor.reduce sum(%x) axes [1] : f32[m]
    %mean, %m2, %count = ftensor.reduce welford(%x, %zero, %one) axes [1] : f32[m], f32[m], f32[m]
    ```
    """

    name = "ftensor.reduce"


class AlongOp(CombiningOp):
    """Its results have the input's shape, and each element depends on a whole line of it."""

    def result_shape(self) -> Index:
        return self.domain


@irdl_op_definition
class SortOp(AlongOp):
    """Integers in rising order along one axis, of at most 8192. Its combiner is `min`.

    ```mlir
    %rising = ftensor.sort min(%labels) axes [0] : i64[m]
    ```
    """

    name = "ftensor.sort"

    def requirements(self) -> Iterable[Requirement]:
        length = self.domain[self.axes.data[0]]
        yield Requirement(at_least(LONGEST_SORT, length), "cannot sort {} elements", (length,))

    def verify_(self) -> None:
        self.expect(len(self.axes.data) == 1, "sorts one axis")
        super().verify_()
        verify_keys(self, self.combiner.data, dtype_of(self.inputs[0]))


@irdl_op_definition
class ScanOp(AlongOp):
    """Each result merges the states up to and including its own along one axis.

    ```mlir
    %running = ftensor.scan sum(%x) axes [1] : f32[m, n]
    ```
    """

    name = "ftensor.scan"

    def verify_(self) -> None:
        self.expect(len(self.axes.data) == 1, "scans one axis")
        super().verify_()


class IndexingOp(TensorOp):
    """Pairs each point of a domain with an element of an indexed tensor.

    `axes` has an entry for each axis of the indexed tensor: the axis of the domain whose coordinate
    it takes, or -1 for the next of `indices`, which stretch to the domain. A negative index counts
    from the end. One that is out of range is an error, and touches nothing outside the tensor.
    """

    def pairing(self) -> tuple[Index, Index, tuple[int, ...], list[SSAValue]]:
        """The indexed shape, the domain, `axes` and `indices`."""
        raise NotImplementedError

    def stretches(self) -> Iterable[tuple[Expr, Expr]]:
        _, domain, _, indices = self.pairing()
        return stretched(indices, domain)

    def requirements(self) -> Iterable[Requirement]:
        indexed, domain, axes, _ = self.pairing()
        for extent, axis in zip(indexed, axes, strict=True):
            if axis >= 0:
                complaint = "the index has extent {} where the tensor has only {}"
                yield Requirement(at_least(extent, domain[axis]), complaint, (domain[axis], extent))

    def verify_pairing(self) -> None:
        indexed, domain, axes, indices = self.pairing()
        self.expect(len(axes) == len(indexed), f"expected {len(indexed)} axes, got {len(axes)}")
        self.verify_axes([axis for axis in axes if axis != -1], len(domain))
        self.expect(axes.count(-1) == len(indices), f"expected {axes.count(-1)} index tensors")
        self.expect(all(dtype_of(i).kind is Kind.INTEGER for i in indices), "indices are integers")
        self.verify_stretchable(indices, len(domain))
        self.verify_sizes()


@irdl_op_definition
class GatherOp(IndexingOp):
    """Reads `source` at indices from other tensors. The domain is the result.

    ```mlir
    %picked = ftensor.gather %logits axes [0, -1] indices (%labels) : f32[m]
    ```
    """

    name = "ftensor.gather"
    SYNTAX: ClassVar = " $source axes $axes indices ($indices) : $types"
    source = operand_def(TensorType)
    indices = var_operand_def(TensorType)
    axes = prop_def(Ints)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def pairing(self) -> tuple[Index, Index, tuple[int, ...], list[SSAValue]]:
        return shape_of(self.source), shape_of(self.result), self.axes.data, list(self.indices)

    def verify_(self) -> None:
        self.verify_same_dtype(self.source, self.result)
        self.verify_pairing()


@irdl_op_definition
class ScatterOp(IndexingOp):
    """A copy of `base` with `updates` written, or added, at indices. The domain is `updates`.

    Where indices repeat, any one update is written, and sums are formed in any order.
    `accumulate by maximum`, `minimum` or `mul` merges so instead.

    ```mlir
    %grad = ftensor.scatter %rows into %zeros axes [-1, 1] indices (%ids) accumulate : f32[v, n]
    ```
    """

    name = "ftensor.scatter"
    SYNTAX: ClassVar = (
        " $updates into $base axes $axes indices ($indices) <<accumulate $accumulate>>"
        " <<by $by>> : $types"
    )
    updates = operand_def(TensorType)
    base = operand_def(TensorType)
    indices = var_operand_def(TensorType)
    axes = prop_def(Ints)
    accumulate = prop_def(Flag, default_value=Flag(False))
    by = opt_prop_def(Name)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def pairing(self) -> tuple[Index, Index, tuple[int, ...], list[SSAValue]]:
        return shape_of(self.base), shape_of(self.updates), self.axes.data, list(self.indices)

    def verify_(self) -> None:
        self.verify_same_dtype(self.updates, self.base, self.result)
        self.verify_shape(self.result, shape_of(self.base))
        atomic = dtype_of(self.result) in (DType.I32, DType.I64, DType.U64, DType.F32, DType.F64)
        complex_parts = dtype_of(self.result).kind is Kind.COMPLEX
        self.expect(atomic or complex_parts or not self.accumulate.data, "adds 32 or 64 bits")
        verify_extremum(self, self.by, self.accumulate.data, dtype_of(self.result))
        self.verify_pairing()
