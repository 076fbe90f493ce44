"""`fschedule`: a hand schedule, in the `schedule` region of a program of `ftensor` ops.

Its ops act in order on handles, each of which stands for a tensor, a cache or a partial reduction.
Its axes are those of `fiter`. A root is `fiter.axis ?`, since it takes its extent from the tensors,
and tensor axes with one root can share a loop. `apply-hand-schedule` makes the same axes in each
kernel. A tensor that is not matched is computed where it is read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from xdsl.ir import Attribute, Dialect, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
)

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.attributes import Flag, Int, Ints, Name, SpaceAttr
from fusermlir.dialects.base import Op
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import UNKNOWN, AxisType, binding_of, lineage

# The ways in which a cache can be filled, and the space that each fills.
WAYS = {"cp_async": Space.SHARED, "tma": Space.SHARED, "load_matrix": Space.REGISTER}


@irdl_attr_definition
class HandleType(ParametrizedAttribute, TypeAttribute):
    name = "fschedule.handle"


class ScheduleOp(Op):
    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [HandleType()] * len(cls.get_irdl_definition().results)

    def verify_roots(self, roots: Sequence[SSAValue]) -> None:
        for op in (root.owner for root in roots):
            is_root = isinstance(op, fiter.AxisOp) and op.extent.data is UNKNOWN
            self.expect(is_root, "pairs a tensor's axes with roots, each a `fiter.axis ?`")

    def verify_leaves(self, axes: Sequence[SSAValue]) -> None:
        for axis in axes:
            ops = [source.owner for source in lineage(axis)]
            late = any(isinstance(op, fiter.ParallelizeOp) for op in ops[1:])
            self.expect(not late, "an axis is transformed after it is bound")
            splits = (op for op in ops if isinstance(op, fiter.SplitOp))
            self.expect(not any(op.variables() for op in splits), "a factor must be a constant")
            for root in (op.result for op in ops if isinstance(op, fiter.AxisOp)):
                paired = any(isinstance(use.operation, MatchOp | GivesOp) for use in root.uses)
                self.expect(paired, f"no tensor's axis is paired with %{root.name_hint}")


@irdl_op_definition
class MatchOp(ScheduleOp):
    """The handle of the tensor whose value has this name, and a root for each of its axes.

    The roots of a reduction are those of its input, and `reducing` numbers those that it loses.
    They are its loops until it is placed. Unless the match is `optional`, a generated kernel must
    compute or read the tensor, so a view that would launch nothing is copied.

    ```mlir
    %total = fschedule.match total (%row, %col) reducing [1]
    ```
    """

    name = "fschedule.match"
    SYNTAX: ClassVar = " $tensor ($roots) <<reducing $reducing>> <<optional $optional>>"
    tensor = prop_def(Name)
    roots = var_operand_def(AxisType)
    reducing = prop_def(Ints, default_value=Ints(()))
    optional = prop_def(Flag, default_value=Flag(False))
    result = result_def(HandleType)

    def verify_(self) -> None:
        self.verify_roots(self.roots)
        self.verify_axes(self.reducing.data, len(self.roots))


@irdl_op_definition
class GivesOp(ScheduleOp):
    """A matched reduction or scan stands for this tensor, rather than for its own result.

    So an op made of several, such as a mean, is scheduled as one. It may give several tensors.

    ```mlir
    fschedule.gives %total as mean (%row)
    ```
    """

    name = "fschedule.gives"
    SYNTAX: ClassVar = " $handle as $tensor ($roots)"
    handle = operand_def(HandleType)
    tensor = prop_def(Name)
    roots = var_operand_def(AxisType)

    def verify_(self) -> None:
        self.expect(isinstance(self.handle.owner, MatchOp), "takes the handle of a match")
        self.verify_roots(self.roots)


@irdl_op_definition
class CacheAfterOp(ScheduleOp):
    """A copy that the tensor's readers read instead. It starts on the tensor's loops.

    ```mlir
    %tile = fschedule.cache_after %x
    ```
    """

    name = "fschedule.cache_after"
    SYNTAX: ClassVar = " $handle"
    handle = operand_def(HandleType)
    result = result_def(HandleType)


@irdl_op_definition
class CacheBeforeOp(ScheduleOp):
    """A tensor that takes over the computation and its loops, and which this one then copies.

    ```mlir
    %computed = fschedule.cache_before %total
    ```
    """

    name = "fschedule.cache_before"
    SYNTAX: ClassVar = " $handle"
    handle = operand_def(HandleType)
    result = result_def(HandleType)


@irdl_op_definition
class RfactorOp(ScheduleOp):
    """A producer on the same loops, `reducing` those of these numbers. The tensor does the rest.

    ```mlir
    %partial = fschedule.rfactor %total reducing [1]
    ```
    """

    name = "fschedule.rfactor"
    SYNTAX: ClassVar = " $handle <<reducing $reducing>>"
    handle = operand_def(HandleType)
    reducing = prop_def(Ints, default_value=Ints(()))
    result = result_def(HandleType)


@irdl_op_definition
class PlaceOp(ScheduleOp):
    """The tensor's loops, outermost first, and the numbers of those that it is `reducing`.

    Tensor cores run the loops numbered in `mma`. Those in `tma` are a tile that is copied at once.

    ```mlir
    %step, %part = fiter.split %col by 128
    %thread = fiter.parallelize %part block.x
    fschedule.place %total on (%row, %step, %thread) reducing [1, 2]
    ```
    """

    name = "fschedule.place"
    SYNTAX: ClassVar = " $handle on ($axes) <<reducing $reducing>> <<mma $mma>> <<tma $tma>>"
    handle = operand_def(HandleType)
    axes = var_operand_def(AxisType)
    reducing = prop_def(Ints, default_value=Ints(()))
    mma = prop_def(Ints, default_value=Ints(()))
    tma = prop_def(Ints, default_value=Ints(()))

    def verify_(self) -> None:
        self.verify_leaves(self.axes)
        self.verify_axes(self.reducing.data, len(self.axes))
        self.verify_axes(whole := (*self.mma.data, *self.tma.data), len(self.axes))
        for number in whole:
            self.expect(
                binding_of(self.axes[number]) is Binding.SERIAL, f"binds axis {number} twice"
            )
        bound = [binding for binding in map(binding_of, self.axes) if binding.is_hardware]
        self.expect(
            Binding.CLUSTER_X not in bound, "clusters can be written only in a fiter.kernel"
        )
        for binding in bound:
            self.expect(bound.count(binding) == 1, f"binds two axes to {binding}")


@irdl_op_definition
class SpaceOp(ScheduleOp):
    """Where the tensor's buffer is. At first that is `register`.

    ```mlir
    fschedule.space %total shared
    ```
    """

    name = "fschedule.space"
    SYNTAX: ClassVar = " $handle $space"
    handle = operand_def(HandleType)
    space = prop_def(SpaceAttr)

    def verify_(self) -> None:
        self.expect(self.space.data is not Space.PARAM, "a tensor cannot be a param")


@irdl_op_definition
class TravelOp(ScheduleOp):
    """The instruction that fills a cache: `cp_async` or `tma` in shared memory, or `load_matrix`.

    ```mlir
    %staged = fschedule.cache_after %x
    fschedule.travel %staged by cp_async
    ```
    """

    name = "fschedule.travel"
    SYNTAX: ClassVar = " $handle by $way"
    handle = operand_def(HandleType)
    way = prop_def(Name)

    def verify_(self) -> None:
        self.expect(self.way.data in WAYS, f"the way is one of {', '.join(WAYS)}")
        self.expect(
            isinstance(self.handle.owner, CacheAfterOp), "takes the handle of a cache_after"
        )


@irdl_op_definition
class RingOp(ScheduleOp):
    """A product's tiles of so many `stages` are under way at once.

    It takes the product, or the cache of an operand. A `specialized` one has warps that only copy.

    ```mlir
    fschedule.ring %total stages 4 specialized
    ```
    """

    name = "fschedule.ring"
    SYNTAX: ClassVar = " $handle stages $stages <<specialized $specialized>>"
    handle = operand_def(HandleType)
    stages = prop_def(Int)
    specialized = prop_def(Flag, default_value=Flag(False))

    def verify_(self) -> None:
        self.expect(self.stages.data >= 2, "a ring has 2 stages or more")


@irdl_op_definition
class LayoutOp(ScheduleOp):
    """The axes of the tensor's buffer in memory, outermost first. Shared loops take no room in it.

    `swizzling` numbers pairs of them: the index of each second one is XORed with the first's.

    ```mlir
    fschedule.layout %total as (%col, %row) swizzling [0, 1]
    ```
    """

    name = "fschedule.layout"
    SYNTAX: ClassVar = " $handle as ($axes) <<swizzling $swizzling>>"
    handle = operand_def(HandleType)
    axes = var_operand_def(AxisType)
    swizzling = prop_def(Ints, default_value=Ints(()))

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.swizzling.data[::2], self.swizzling.data[1::2], strict=True))

    def verify_(self) -> None:
        self.verify_leaves(self.axes)
        self.expect(len(self.swizzling.data) % 2 == 0, "swizzling takes pairs of axes")
        self.verify_axes([moved for _, moved in self.pairs()], len(self.axes))
        for key, _ in self.pairs():
            self.verify_axes([key, *(moved for _, moved in self.pairs())], len(self.axes))


@irdl_op_definition
class InlineOp(ScheduleOp):
    """The tensor shares its first `position` loops with its readers, or as many as is legal.

    A position that is not legal is refused, unless with `best_effort` fewer will do.

    ```mlir
    fschedule.inline %total at 1 best_effort
    ```
    """

    name = "fschedule.inline"
    SYNTAX: ClassVar = " $handle <<at $position>> <<best_effort $best_effort>>"
    handle = operand_def(HandleType)
    position = opt_prop_def(Int)
    best_effort = prop_def(Flag, default_value=Flag(False))

    def verify_(self) -> None:
        self.expect(self.position is None or self.position.data >= 0, "the position is negative")


def required_matches(program: ProgramOp) -> Iterator[MatchOp]:
    ops = program.schedule_ops()
    return (op for op in ops if isinstance(op, MatchOp) and not op.optional.data)


FSCHEDULE = Dialect(
    "fschedule",
    [
        MatchOp,
        GivesOp,
        CacheAfterOp,
        CacheBeforeOp,
        RfactorOp,
        PlaceOp,
        SpaceOp,
        TravelOp,
        RingOp,
        LayoutOp,
        InlineOp,
    ],
    [HandleType],
)
