"""Axes, and the transforms that make new ones.

An axis's name is also the index variable that counts along it. A transform defines the extents of
its results, index maps in both directions, and the condition under which a point of its results is
a point of its operands.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from xdsl.ir import Attribute, OpResult, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    var_operand_def,
)

from fusermlir.dialects.attributes import BindingAttr, Flag, Value
from fusermlir.dialects.base import Op
from fusermlir.dialects.hardware import Binding
from fusermlir.index import Expr, Guard, Index, below, call, ceil_div, var, within

UNKNOWN = var("?")  # the extent of a root in a hand schedule


@irdl_attr_definition
class AxisType(ParametrizedAttribute, TypeAttribute):
    name = "fiter.axis"


@irdl_attr_definition
class NestType(ParametrizedAttribute, TypeAttribute):
    name = "fiter.nest"


_AXIS, _NEST = AxisType(), NestType()


def name_of(axis: SSAValue) -> str:
    return axis.name_hint or ""


def extent_of(axis: SSAValue) -> Expr:
    op = axis.owner
    assert isinstance(op, Transform)
    return op.extents()[op.results.index(axis)]


def binding_of(axis: SSAValue) -> Binding:
    return op.binding.data if isinstance(op := axis.owner, ParallelizeOp) else Binding.SERIAL


def lineage(axis: SSAValue) -> Iterator[OpResult]:
    """`axis` and all that it was made from, each once."""
    waiting, seen = [axis], set()
    while waiting:
        if (axis := waiting.pop()) not in seen:
            assert isinstance(axis, OpResult)
            seen.add(axis)
            yield axis
            waiting += axis.op.operands[::-1]


def roots_of(axis: SSAValue) -> list[SSAValue]:
    """The root axes that `axis` was made from."""
    return [source for source in lineage(axis) if not source.op.operands]


class Transform(Op):
    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [_AXIS] * len(cls.get_irdl_definition().results)

    def extents(self) -> Index:
        return (extent_of(self.operands[0]),)

    def backward(self, index: Index) -> Index:
        """The operands' indices, given the results'."""
        return index

    def forward(self, index: Index) -> Index:
        """The results' indices, given the operands'."""
        return index

    def validity(self, index: Index) -> Guard:
        """What must hold of the operands' indices as `backward` gives them."""
        return ()


@irdl_op_definition
class AxisOp(Transform):
    """A root: an axis of the kernel's iteration space.

    ```mlir
    %row = fiter.axis m
    ```
    """

    name = "fiter.axis"
    SYNTAX: ClassVar = " $extent"
    extent = prop_def(Value)
    result = result_def(AxisType)

    def extents(self) -> Index:
        return (self.extent.data,)

    def verify_(self) -> None:
        extent = self.extent.data
        self.expect(extent.terms or extent.offset >= 0, f"the extent {extent} is negative")


@irdl_op_definition
class SplitOp(Transform):
    """An outer and an inner axis. The inner has extent `factor`; with `outer`, the outer has.

    ```mlir
    %chunk, %lane = fiter.split %col by 8
    ```
    """

    name = "fiter.split"
    SYNTAX: ClassVar = " $source by $factor <<outer $fixes_outer>>"
    source = operand_def(AxisType)
    factor = prop_def(Value)
    fixes_outer = prop_def(Flag, default_value=Flag(False))
    outer = result_def(AxisType)
    inner = result_def(AxisType)

    def extents(self) -> Index:
        factor = self.factor.data
        count = ceil_div(extent_of(self.operands[0]), factor)
        return (factor, count) if self.fixes_outer.data else (count, factor)

    def backward(self, index: Index) -> Index:
        return (index[0] * self.extents()[1] + index[1],)

    def forward(self, index: Index) -> Index:
        inner = self.extents()[1]
        return index[0] // inner, index[0] % inner

    def validity(self, index: Index) -> Guard:
        return (below(index[0], extent_of(self.operands[0])),)

    def verify_(self) -> None:
        factor = self.factor.data
        self.expect(factor.terms or factor.offset > 0, f"the factor must be positive, got {factor}")


@irdl_op_definition
class MergeOp(Transform):
    """One axis that runs through two, the second faster.

    ```mlir
    %element = fiter.merge %row, %col
    ```
    """

    name = "fiter.merge"
    SYNTAX: ClassVar = " $outer, $inner"
    outer = operand_def(AxisType)
    inner = operand_def(AxisType)
    result = result_def(AxisType)

    def extents(self) -> Index:
        return (extent_of(self.operands[0]) * extent_of(self._operands[1]),)

    def backward(self, index: Index) -> Index:
        inner = extent_of(self.operands[1])
        return index[0] // inner, index[0] % inner

    def forward(self, index: Index) -> Index:
        return (index[0] * extent_of(self.operands[1]) + index[1],)

    def verify_(self) -> None:
        self.expect(self.outer is not self.inner, "merges an axis with itself")


@irdl_op_definition
class ResizeOp(Transform):
    """A longer axis in which the source starts at `left`. That may depend on other axes.

    It lines a row of odd pitch up with the 16-byte chunks of memory.

    ```mlir
    %aligned = fiter.resize %col left (row*4099) mod 8 extent 4106
    ```
    """

    name = "fiter.resize"
    SYNTAX: ClassVar = " $source left $left extent $extent"
    source = operand_def(AxisType)
    left = prop_def(Value)
    extent = prop_def(Value)
    result = result_def(AxisType)

    def extents(self) -> Index:
        return (self.extent.data,)

    def backward(self, index: Index) -> Index:
        return (index[0] - self.left.data,)

    def forward(self, index: Index) -> Index:
        return (index[0] + self.left.data,)

    def validity(self, index: Index) -> Guard:
        return within(index[0], extent_of(self.operands[0]))


@irdl_op_definition
class ReverseOp(Transform):
    """The axis from its end. A second pass over data so begins with what the cache still holds.

    ```mlir
    %backwards = fiter.reverse %row
    ```
    """

    name = "fiter.reverse"
    SYNTAX: ClassVar = " $source"
    source = operand_def(AxisType)
    result = result_def(AxisType)

    def backward(self, index: Index) -> Index:
        return (self.extents()[0] - 1 - index[0],)

    forward = backward


@irdl_op_definition
class SwizzleOp(Transform):
    """The axis, whose extent is a power of two, in an order XORed with `key` modulo that extent.

    In a shared buffer's layout it spreads a column over the banks.

    ```mlir
    %spread = fiter.swizzle %chunk by row
    ```
    """

    name = "fiter.swizzle"
    SYNTAX: ClassVar = " $source by $key"
    source = operand_def(AxisType)
    key = prop_def(Value)
    result = result_def(AxisType)

    def backward(self, index: Index) -> Index:
        return (call("xor", index[0], self.key.data % self.extents()[0]),)

    forward = backward

    def verify_(self) -> None:
        extent = self.extents()[0]
        power = not extent.terms and extent.offset > 0 and not extent.offset & (extent.offset - 1)
        self.expect(power, f"the extent must be a power of two, got {extent}")


@irdl_op_definition
class ParallelizeOp(Transform):
    """The same axis, bound to a hardware dimension, unrolled, or made the lanes of a wide access.

    ```mlir
    %block = fiter.parallelize %row grid.x
    ```
    """

    name = "fiter.parallelize"
    SYNTAX: ClassVar = " $source $binding"
    source = operand_def(AxisType)
    binding = prop_def(BindingAttr)
    result = result_def(AxisType)

    def verify_(self) -> None:
        binding, extent = self.binding.data, self.extents()[0]
        if binding.is_unrolled or binding is Binding.CLUSTER_X:
            constant = extent.variables <= UNKNOWN.variables
            self.expect(constant, f"{binding} needs a constant extent, got {extent}")


@irdl_op_definition
class NestOp(Op):
    """The axes that a stage runs over. Those not bound to hardware are loops, outermost first.

    ```mlir
    %all = fiter.nest (%block, %chunk, %lane)
    ```
    """

    name = "fiter.nest"
    SYNTAX: ClassVar = " ($axes)"
    axes = var_operand_def(AxisType)
    result = result_def(NestType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [_NEST]

    def verify_(self) -> None:
        self.expect(len(set(self.axes)) == len(self.axes), "lists an axis twice")
        bound = [binding for binding in map(binding_of, self.axes) if binding.is_hardware]
        for binding in bound:
            self.expect(bound.count(binding) == 1, f"binds two axes to {binding}")
