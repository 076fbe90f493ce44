"""Stages: each computes one value, or a tuple, at every point of its nest.

A stage reads its operands at its own indices. Its `position` is how many of its outer loops it
shares with all its readers; its buffer, in `space`, holds the loops past that. `limit` caps the
position that `max-inline-position` may give it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)

from fusermlir.dialects.attributes import (
    Assignments,
    Conditions,
    Flag,
    HintAttr,
    Int,
    Ints,
    Literal,
    Name,
    Names,
    SpaceAttr,
    Value,
    Values,
)
from fusermlir.dialects.base import Op, is_foreign
from fusermlir.dialects.hardware import CacheHint, Space
from fusermlir.dialects.host import KERNEL_NOTES, Kernel, program_of
from fusermlir.dialects.iter_domain.axes import AxisOp, NestType, Transform, binding_of, name_of
from fusermlir.dialects.scalar import (
    verify_combiner,
    verify_extremum,
    verify_function,
    verify_keys,
    verify_literal,
)
from fusermlir.dialects.types import BufferType, ScalarType, dtype_of, scalar_type, shape_of
from fusermlir.scalars.dtypes import DType, Kind

PLACEMENT = "in $nest <<at $position>> <<limit $limit>> <<space $space>> <<layout $layout>>"
_WIDTH = "<<width $width>> <<ragged $ragged>> <<hint $hint>>"
_USING = "<<using ($lookups)>>"


@irdl_op_definition
class KernelOp(Kernel):
    """Axes and stages. Without a `scheduler`, every stage loops over roots and nothing is bound.

    `disjoint` promises that no two points store to one element, scatters aside.

    ```mlir
    fiter.kernel copy by hand {
      %i = fiter.axis 128
      %t = fiter.parallelize %i block.x
      %all = fiter.nest (%t)
      %v = fiter.load %x[i] in %all
      fiter.store %v to %y[i] in %all
    }
    ```
    """

    name = "fiter.kernel"
    SYNTAX: ClassVar = f" $title {KERNEL_NOTES} $body <<disjoint $disjoint>>"
    disjoint = prop_def(Flag, default_value=Flag(False))

    def roots(self) -> tuple[SSAValue, ...]:
        return tuple(op.result for op in self.block.ops if isinstance(op, AxisOp))

    def stages(self) -> list[Stage]:
        return [op for op in self.block.ops if isinstance(op, Stage)]

    def verify_(self) -> None:
        bound = set(program_of(self).example())
        ours = [op for op in self.block.ops if not is_foreign(op)]
        for op in ours:
            self.expect(op.dialect_name() == "fiter", f"cannot hold {op.name}")
            if isinstance(op, Transform | LookupOp):
                for name in map(name_of, op.results):
                    op.expect(name.isidentifier(), "its name is an index variable, so give it one")
                    op.expect(name not in bound, f"the name {name} is taken")
                    bound.add(name)
        for op in ours:
            assert isinstance(op, Op)
            named = set(op.layout.data if isinstance(op, Stage) and op.layout else ())
            named.update(dict(op.substitutions.data) if isinstance(op, CopyOp) else ())
            unknown = sorted((op.variables() | named) - bound)
            op.expect(not unknown, f"{', '.join(unknown)} is no axis, lookup or size")


class Stage(Op):
    """`nest` is the last operand, since IRDL lists a subclass's operands first."""

    nest = operand_def(NestType)
    position = prop_def(Int, default_value=Int(0))
    limit = opt_prop_def(Int)
    space = prop_def(SpaceAttr, default_value=SpaceAttr(Space.REGISTER))
    layout = opt_prop_def(Names)

    @property
    def axes(self) -> tuple[SSAValue, ...]:
        nest: Any = self.operands[-1].owner
        return tuple(nest.operands)

    @property
    def loops(self) -> tuple[SSAValue, ...]:
        return tuple([axis for axis in self.axes if not binding_of(axis).is_hardware])

    @property
    def reads(self) -> list[SSAValue]:
        """The operands that are values of other stages."""
        return [value for value in self.operands if isinstance(value.type, ScalarType)]

    @property
    def producers(self) -> list[Stage]:
        """The stages that it reads, each once."""
        return list(dict.fromkeys([v.owner for v in self.operands if isinstance(v.owner, Stage)]))

    def move_to(self, nest: SSAValue) -> None:
        self.operands[-1] = nest

    def verify_(self) -> None:
        position, loops = self.position.data, len(self.loops)
        self.expect(0 <= position <= loops, f"position {position} is not among its {loops} loops")
        self.expect(self.space.data is not Space.PARAM, "a stage cannot be a param")
        lookups = getattr(self, "lookups", ())
        self.expect(all(isinstance(v.owner, LookupOp) for v in lookups), "uses only fiter.lookup")


@irdl_op_definition
class ConstantOp(Op):
    """The same value for every stage.

    ```mlir
    %eps = fiter.constant 1.0e-05 : f32
    ```
    """

    name = "fiter.constant"
    SYNTAX: ClassVar = " $value : $types"
    value = prop_def(Literal)
    result = result_def(ScalarType)

    def verify_(self) -> None:
        verify_literal(self, self.value.data, dtype_of(self.result))


@irdl_op_definition
class IndexOp(Stage):
    """An index expression as a value.

    ```mlir
    %position = fiter.index row*n + col in %all : i64
    ```
    """

    name = "fiter.index"
    SYNTAX: ClassVar = f" $value {_USING} {PLACEMENT} : $types"
    value = prop_def(Value)
    lookups = var_operand_def(ScalarType)
    result = result_def(ScalarType)

    def verify_(self) -> None:
        super().verify_()
        self.expect(dtype_of(self.result) in (DType.I32, DType.I64), "gives i32 or i64")


@irdl_op_definition
class TestOp(Stage):
    """Whether a guard holds. A pad or a cat selects by it.

    ```mlir
    %left = fiter.test (col < 64) in %all
    ```
    """

    name = "fiter.test"
    SYNTAX: ClassVar = f" $guard {_USING} {PLACEMENT}"
    guard = prop_def(Conditions)
    lookups = var_operand_def(ScalarType)
    result = result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [scalar_type(DType.BOOL)]


@irdl_op_definition
class LookupOp(Stage):
    """A value as an index variable of this name, for the stages that are `using` it.

    A negative value counts from `extent`. One out of range becomes 0, and is a fault where the
    guard holds.

    ```mlir
    %j = fiter.lookup %label below n in %rows
    ```
    """

    name = "fiter.lookup"
    SYNTAX: ClassVar = f" $source below $extent <<if $guard>> {_USING} {PLACEMENT}"
    source = operand_def(ScalarType)
    lookups = var_operand_def(ScalarType)
    extent = prop_def(Value)
    guard = prop_def(Conditions, default_value=Conditions(()))
    result = result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [scalar_type(DType.I64)]

    def verify_(self) -> None:
        super().verify_()
        self.expect(dtype_of(self.source).kind is Kind.INTEGER, "looks up an integer")


@irdl_op_definition
class MapOp(Stage):
    """A pointwise function.

    ```mlir
    %e = fiter.map exp(%d) in %all at 2 : f32
    ```
    """

    name = "fiter.map"
    SYNTAX: ClassVar = f" $function($inputs) {PLACEMENT} : $types"
    function = prop_def(Name)
    inputs = var_operand_def(ScalarType)
    result = result_def(ScalarType)

    def verify_(self) -> None:
        super().verify_()
        operands = [dtype_of(value) for value in self.inputs]
        verify_function(self, self.function.data, operands, dtype_of(self.result))


class AccessStage(Stage):
    """Moves data. `analyze-vectorization` sets how many of its `lanes` one access covers.

    A `ragged` access is wide only where all its lanes are valid, and goes lane by lane elsewhere.
    """

    width = prop_def(Int, default_value=Int(1))
    ragged = prop_def(Flag, default_value=Flag(False))
    hint = prop_def(HintAttr, default_value=HintAttr(CacheHint.NONE))

    def verify_(self) -> None:
        super().verify_()
        width = self.width.data
        self.expect(width > 0 and not width & (width - 1), f"width {width} is no power of two")


@irdl_op_definition
class LoadOp(AccessStage):
    """Reads a buffer, or gives zero where the guard fails.

    With `prefetch`, each step of that loop issues the next step's load. A `skewed` load starts
    between aligned addresses: it loads the two chunks around it, and shifts. `windowed` loads that
    lie at known distances from each other pick from chunks that are loaded once for all of them.

    An `asynchronous` load goes straight to shared memory, 4, 8 or 16 bytes at a time.

    With a `box`, the block loads a tile of that shape from the index on, for a `fiter.contract`.
    Those of so many `stages` are under way at once. A `turned` one runs across the summed axis.

    ```mlir
    %v = fiter.load %x[row, col] in %all width 8
    ```
    """

    name = "fiter.load"
    SYNTAX: ClassVar = (
        f" $buffer$index <<if $guard>> {_USING} {PLACEMENT} {_WIDTH} <<skewed $skewed>>"
        " <<windowed $windowed>> <<prefetch $prefetch>> <<box $box>> <<turned $turned>>"
        " <<stages $stages>> <<asynchronous $asynchronous>>"
    )
    buffer = operand_def(BufferType)
    lookups = var_operand_def(ScalarType)
    index = prop_def(Values)
    guard = prop_def(Conditions, default_value=Conditions(()))
    skewed = prop_def(Flag, default_value=Flag(False))
    windowed = prop_def(Flag, default_value=Flag(False))
    prefetch = opt_prop_def(Name)
    box = opt_prop_def(Ints)
    turned = prop_def(Flag, default_value=Flag(False))
    stages = prop_def(Int, default_value=Int(1))
    asynchronous = prop_def(Flag, default_value=Flag(False))
    result = result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        known = isinstance(operands[0].type, BufferType)
        return [scalar_type(dtype_of(operands[0]) if known else DType.F32)]

    def verify_(self) -> None:
        super().verify_()
        rank = len(shape_of(self.buffer))
        self.expect(len(self.index.data) == rank, f"expected {rank} indices")
        self.expect(self.box is None or len(self.box.data) == 2, "a box has two sides")
        if self.asynchronous.data:
            plain = not (self.guard.data or self.skewed.data or self.windowed.data or self.prefetch)
            self.expect(plain and self.space.data is Space.SHARED, "fills shared memory, plainly")
        if self.prefetch is not None:
            loop = self.prefetch.data
            self.expect(loop in map(name_of, self.loops), f"{loop} is not one of its loops")
            self.expect(not self.lookups, "cannot prefetch at an index that is looked up")


@irdl_op_definition
class StoreOp(AccessStage):
    """Writes, or with `accumulate` adds to, a buffer where the guard holds.

    It runs at index 0 of the hardware dimensions and merged-in roots that it does not use.

    ```mlir
    fiter.store %v to %y[row, col] in %all width 8
    ```
    """

    name = "fiter.store"
    SYNTAX: ClassVar = (
        f" $value to $buffer$index <<accumulate $accumulate>> <<by $by>> <<if $guard>> {_USING}"
        f" {PLACEMENT} {_WIDTH}"
    )
    value = operand_def(ScalarType)
    buffer = operand_def(BufferType)
    lookups = var_operand_def(ScalarType)
    index = prop_def(Values)
    guard = prop_def(Conditions, default_value=Conditions(()))
    accumulate = prop_def(Flag, default_value=Flag(False))
    by = opt_prop_def(Name)

    def verify_(self) -> None:
        super().verify_()
        rank, held = len(shape_of(self.buffer)), dtype_of(self.buffer)
        self.expect(len(self.index.data) == rank, f"expected {rank} indices")
        self.expect(dtype_of(self.value) is held, f"the buffer holds {held}")
        verify_extremum(self, self.by, self.accumulate.data, dtype_of(self.value))


@irdl_op_definition
class CopyOp(AccessStage):
    """Another stage's value: in another space or nest, or `with` other indices for some roots.

    ```mlir
    %tile = fiter.copy %v in %all space shared layout [row, col]
    %turned = fiter.copy %v with (col = (col + 64) mod 128) in %all
    ```
    """

    name = "fiter.copy"
    SYNTAX: ClassVar = f" $source <<with $substitutions>> {PLACEMENT} {_WIDTH}"
    source = operand_def(ScalarType)
    substitutions = prop_def(Assignments, default_value=Assignments(()))
    result = result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [operands[0].type]


class CombiningStage(Stage):
    """Merges a tuple of state `over` some of its axes: first loops, then hardware dimensions.

    Points outside the iteration space contribute the identity.
    """

    combiner = prop_def(Name)
    over = prop_def(Names)
    inputs = var_operand_def(ScalarType)
    outputs = var_result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [value.type for value in operands[:-1]]

    @property
    def combined(self) -> tuple[SSAValue, ...]:
        return tuple(axis for axis in self.axes if name_of(axis) in self.over.data)

    def verify_(self) -> None:
        super().verify_()
        in_order = not any(binding_of(axis).is_hardware for axis in self.combined)
        verify_combiner(self, self.combiner.data, list(map(dtype_of, self.inputs)), in_order)
        for name in self.over.data:
            self.expect(name in map(name_of, self.axes), f"{name} is not in its nest")


@irdl_op_definition
class ReduceOp(CombiningStage):
    """A reduction. Its results lack the axes that it runs `over`, and no reader shares those loops.

    The inputs of a `padded` one are the identity outside the iteration space, so it has no guard.

    ```mlir
    %part = fiter.reduce sum(%e) over [k, v] in %all
    %whole = fiter.reduce sum(%part) over [t] in %threads
    ```
    """

    name = "fiter.reduce"
    SYNTAX: ClassVar = f" $combiner($inputs) over $over <<padded $padded>> {PLACEMENT}"
    padded = prop_def(Flag, default_value=Flag(False))

    def verify_(self) -> None:
        super().verify_()
        for axis in self.loops[: self.position.data]:
            shared = name_of(axis) in self.over.data
            self.expect(not shared, f"its readers cannot share {name_of(axis)}, which it reduces")


class AlongStage(CombiningStage):
    """It has a result at every point of the axes that it runs over."""


@irdl_op_definition
class SortOp(AlongStage):
    """Integers in rising order over `block.x` and then unrolled loops, each a power of two long.

    ```mlir
    %rising = fiter.sort min(%key) over [k, v] in %all
    ```
    """

    name = "fiter.sort"
    SYNTAX: ClassVar = f" $combiner($inputs) over $over {PLACEMENT}"

    def verify_(self) -> None:
        super().verify_()
        verify_keys(self, self.combiner.data, dtype_of(self.inputs[0]))


@irdl_op_definition
class ScanOp(AlongStage):
    """A running merge over loops, or across threads. An `exclusive` one leaves out its own point.

    ```mlir
    %running = fiter.scan sum(%e) over [v] in %all
    ```
    """

    name = "fiter.scan"
    SYNTAX: ClassVar = f" $combiner($inputs) over $over <<exclusive $exclusive>> {PLACEMENT}"
    exclusive = prop_def(Flag, default_value=Flag(False))

    def verify_(self) -> None:
        super().verify_()
        if any(binding_of(axis).is_hardware for axis in self.combined):
            alone = len(self.combined) == 1 and self.exclusive.data
            self.expect(alone, "across threads it is exclusive and over one axis")
