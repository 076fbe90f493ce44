"""The program and its host side, the same at every level: buffers, library calls and kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse
from typing import ClassVar, Generic, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    opt_region_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import HasParent, NoTerminator

from fusermlir.dialects.attributes import (
    Assignments,
    Conditions,
    Flag,
    Int,
    Name,
    Options,
    Plain,
    TargetAttr,
    Text,
    Value,
)
from fusermlir.dialects.base import BrokenRule, Op, is_foreign
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.target import DEFAULT_TARGET
from fusermlir.dialects.types import BufferType, buffer_of, shape_of
from fusermlir.index import ZERO, Facts

_SCHEDULE_AXES = {"fiter.axis", "fiter.split", "fiter.merge", "fiter.parallelize"}
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class _Same(Generic[T]):
    """A cache key that stands for one object. Hashing thousands of sizes would cost too much."""

    held: T

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.held is self.held


@lru_cache(maxsize=8)
def _example(sizes: _Same[Assignments]) -> dict[str, int]:
    return {name: value.offset for name, value in sizes.held.data}


@lru_cache(maxsize=8)
def _facts(sizes: _Same[Assignments], assumed: _Same[Conditions]) -> Facts:
    return Facts(_example(sizes)).assume(*assumed.held.data)


@irdl_op_definition
class ProgramOp(Op):
    """One fusion. Its body runs in order, on one stream.

    `sizes` declares the symbols, each with the value that it had in the call being compiled. The
    program is right for all values that satisfy `assume`; a pass that looks at a value adds what it
    relied on, and the runtime checks it on every call. `schedule` holds a hand schedule. One that
    `follows` other work on its stream has its first kernel launched while that ends.

    ```mlir
    fuser.program scale sizes (m = 1024) assume (m >= 2) target sm_90 {
      %x = ftensor.input 0 : f32[m]
      ftensor.output %x
    }
    ```
    """

    name = "fuser.program"
    SYNTAX: ClassVar = (
        " $title <<sizes $sizes>> <<assume $assumed>> <<target $target>> <<follows $follows>>"
        " $body <<schedule $schedule>>"
    )
    title = prop_def(Name)
    sizes = prop_def(Assignments, default_value=Assignments(()))
    assumed = prop_def(Conditions, default_value=Conditions(()))
    target = prop_def(TargetAttr, default_value=TargetAttr(DEFAULT_TARGET))
    follows = prop_def(Flag, default_value=Flag(False))
    body = region_def("single_block")
    schedule = opt_region_def("single_block")
    traits = traits_def(NoTerminator())

    @property
    def block(self) -> Block:
        return self.body.block

    def schedule_ops(self) -> list[Operation]:
        return [] if self.schedule is None else list(self.schedule.block.ops)

    def example(self) -> dict[str, int]:
        return dict(_example(_Same(self.sizes)))

    def facts(self) -> Facts:
        return _facts(_Same(self.sizes), _Same(self.assumed)).afresh()

    def verify_(self) -> None:
        example = self.example()
        self.expect(len(example) == len(self.sizes.data), "a size is declared twice")
        for name, value in self.sizes.data:
            self.expect(not value.terms, f"size {name} needs a number, got {value}")
            self.expect(abs(value.offset) <= 2**63, f"size {name} does not fit 64 bits")
        self._verify_members()
        known = set(example)
        for op in (self, *self.block.ops):
            mentioned = set(op.variables()) if isinstance(op, Op) else set()
            for result in op.results:
                if isinstance(result.type, Plain):
                    mentioned.update(*(expr.variables for expr in result.type.mentions()))
            mentioned -= set(getattr(op, "own_variables", ()))
            unknown = sorted(mentioned - known)
            if unknown:
                raise BrokenRule(op, f"uses {', '.join(unknown)}, not among the sizes")
            if (defined := getattr(op, "defined_size", None)) is not None:
                if defined in known:
                    raise BrokenRule(op, f"the size {defined} is defined twice")
                known.add(defined)
        for condition in self.assumed.data:
            self.expect(condition.evaluate(example), f"the sizes given contradict {condition}")

    def _verify_members(self) -> None:
        for op in self.schedule_ops():
            if op.dialect_name() != "fschedule" and op.name not in _SCHEDULE_AXES:
                raise BrokenRule(op, "cannot be in a schedule")
        positions = set()
        for op in filterfalse(is_foreign, self.block.ops):
            on_host = isinstance(op, (Kernel, *OPS)) or op.dialect_name() == "ftensor"
            self.expect(on_host, f"cannot hold {op.name} outside a kernel")
            assert isinstance(op, Op)
            if isinstance(position := op.properties.get("position"), Int):
                op.expect(0 <= position.data < 2**16, f"{position.data} is no argument's position")
                op.expect(
                    position.data not in positions, f"input {position.data} is declared twice"
                )
                positions.add(position.data)
            if position is not None or isinstance(op, AllocOp):
                shape = shape_of(op.results[0])
                negative = any(not extent.terms and extent.offset < 0 for extent in shape)
                op.expect(not negative, "an extent is negative: name a size that varies in `sizes`")


def programs(module: ModuleOp) -> Iterator[ProgramOp]:
    return (op for op in module.regions[0].block.ops if isinstance(op, ProgramOp))


def _around(op: Operation | None, kind: type[T]) -> T:
    while not isinstance(op, kind):
        assert op is not None
        op = op.parent_op()
    return op


def program_of(op: Operation) -> ProgramOp:
    return _around(op, ProgramOp)


def kernel_of(op: Operation) -> Kernel:
    return _around(op, Kernel)


@irdl_op_definition
class InputOp(Op):
    """The caller's argument at `position`.

    A size is bound by the first extent, stride or `equals` that is just that symbol, and all else
    is checked. The stride of an axis of extent 1 is free. A `param` is a number passed by value.

    ```mlir
    %x = fuser.input 0 : bf16[m, 64] global strides [pitch, 1]
    %width = fuser.input 1 equals w : i64[] param
    ```
    """

    name = "fuser.input"
    SYNTAX: ClassVar = " $position <<equals $equals>> : $types"
    position = prop_def(Int)
    equals = opt_prop_def(Value)
    result = result_def(BufferType)

    def verify_(self) -> None:
        buffer = buffer_of(self.result)
        self.expect(buffer.space in (Space.GLOBAL, Space.PARAM), f"cannot be {buffer.space}")
        self.expect(buffer.space is Space.GLOBAL or not buffer.shape, "a param has rank 0")


@irdl_op_definition
class AllocOp(Op):
    """Fresh global memory, dense in some order of its axes: an output or a workspace.

    ```mlir
    %y = fuser.alloc : f32[m, 64] global
    ```
    """

    name = "fuser.alloc"
    SYNTAX: ClassVar = " : $types"
    result = result_def(BufferType)

    def verify_(self) -> None:
        self.expect(
            buffer_of(self.result).space is Space.GLOBAL, "the host allocates global memory"
        )


@irdl_op_definition
class ViewOp(Op):
    """The same memory under another type, from `offset` elements of that type further on.

    ```mlir
    %half = fuser.view %x offset 32 : bf16[m, 32] global strides [64, 1]
    ```
    """

    name = "fuser.view"
    SYNTAX: ClassVar = " $source <<offset $offset>> : $types"
    source = operand_def(BufferType)
    offset = prop_def(Value, default_value=Value(ZERO))
    result = result_def(BufferType)

    def verify_(self) -> None:
        old, new = buffer_of(self.source).space, buffer_of(self.result).space
        self.expect(old is new, f"cannot see {old} memory as {new}")


def storage_of(buffer: SSAValue) -> SSAValue:
    """The input, allocation or call result that `buffer` is, or is a view of."""
    while isinstance(buffer.owner, ViewOp):
        buffer = buffer.owner.source
    return buffer


@irdl_op_definition
class CallOp(Op):
    """A function of the caller's array library. Its results get the layout that their types say.

    ```mlir
    %c = fuser.call matmul(%a, %b) : f32[m, 64] global
    ```
    """

    name = "fuser.call"
    SYNTAX: ClassVar = " $function($inputs) <<options $options>> : $types"
    function = prop_def(Name)
    options = prop_def(Options, default_value=Options(()))
    inputs = var_operand_def(BufferType)
    outputs = var_result_def(BufferType)


@irdl_op_definition
class ReturnOp(Op):
    """What the caller gets.

    ```mlir
    fuser.return (%y, %x)
    ```
    """

    name = "fuser.return"
    SYNTAX: ClassVar = " ($buffers)"
    buffers = var_operand_def(BufferType)

    def verify_(self) -> None:
        self.expect(self.next_op is None, "must end the program")


class Kernel(Op):
    """One launch, at any level. It uses the host's buffers and sizes directly.

    `scheduler` and `reason` say who chose its shape and why, and `cut` why it is not part of the
    kernel before it. `occupancy` asks the assembler to fit that many blocks on a multiprocessor.
    The blocks of a `cooperative` kernel all run at once, at most one on each multiprocessor, and so
    may wait for each other.
    """

    title = prop_def(Name)
    scheduler = opt_prop_def(Name)
    reason = opt_prop_def(Text)
    cut = opt_prop_def(Text)
    occupancy = opt_prop_def(Int)
    cooperative = prop_def(Flag, default_value=Flag(False))
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), HasParent(ProgramOp))

    @property
    def block(self) -> Block:
        return self.body.block

    def captured(self) -> list[SSAValue]:
        """The host's buffers that the body uses, in order of first use."""
        return list(
            dict.fromkeys(
                operand
                for op in self.body.walk()
                for operand in op.operands
                if operand.owner.parent is self.parent
            )
        )

    def header(self) -> dict[str, object]:
        """The properties that every level's kernel has, as keywords for `make`."""
        names = ("title", "scheduler", "reason", "cut", "occupancy", "cooperative")
        return {name: getattr(self, name).data for name in names if name in self.properties}


KERNEL_NOTES = (
    "<<by $scheduler>> <<because $reason>> <<cut $cut>> <<occupancy $occupancy>>"
    " <<cooperative $cooperative>>"
)

OPS = (ProgramOp, InputOp, AllocOp, ViewOp, CallOp, ReturnOp)
