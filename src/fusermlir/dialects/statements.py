"""The statements that `floop` and `fgpu` both have. Each dialect gives them its own names.

Index variables are not SSA values but names, bound by a loop, a `let` or a `bind` for the rest of
its block, by the launch shape, or by the program's sizes. So an index expression is one interned
object that passes compare by identity. No name may hide another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import operand_def, opt_prop_def, prop_def, region_def, result_def

from fusermlir.dialects import scalar
from fusermlir.dialects.attributes import (
    BindingAttr,
    Conditions,
    Flag,
    HintAttr,
    Int,
    Launch,
    Name,
    ScopeAttr,
    ShuffleAttr,
    Text,
    Value,
    Values,
)
from fusermlir.dialects.base import BrokenRule, Op
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, CacheHint, Scope, Space
from fusermlir.dialects.host import Kernel, program_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import BufferType, ScalarType, buffer_of, dtype_of, scalar_type
from fusermlir.index import ONE, ZERO, Expr, Index, dot
from fusermlir.scalars.dtypes import DType, Kind


class Access(NamedTuple):
    """`width` consecutive elements of a buffer that a statement reads or writes."""

    buffer: SSAValue
    index: Index  # type: ignore[assignment]  # hides tuple.index
    flat: bool  # the index is one offset, in elements
    writes: bool
    width: int = 1
    peer: Expr | None = None  # the block of the cluster whose shared memory is meant

    @property
    def offset(self) -> Expr:
        return self.index[0] if self.flat else dot(self.index, buffer_of(self.buffer).strides)


class LaunchedKernel(Kernel):
    """A kernel whose `launch` binds the hardware ids: bx, by, bz, cx, tx, ty and tz."""

    launch = prop_def(Launch, default_value=Launch(()))

    def extent(self, dimension: Binding) -> Expr:
        return dict(self.launch.data).get(dimension, ONE)

    def hardware_ranges(self) -> list[tuple[str, Expr]]:
        return [(HARDWARE_IDS[dimension], extent) for dimension, extent in self.launch.data]

    def verify_body(self, sizes: Sequence[str]) -> None:
        dimensions = [dimension for dimension, _ in self.launch.data]
        self.expect(all(d.is_hardware for d in dimensions), "launches only hardware dimensions")
        self.expect(len(set(dimensions)) == len(dimensions), "launches a dimension twice")
        for op in self.body.walk():
            belongs = op.dialect_name() == self.dialect_name() or isinstance(op, scalar.OPS)
            self.expect(belongs, f"cannot hold {op.name}")
        bound = {*sizes, *(name for name, _ in self.hardware_ranges())}
        _verify_scopes(self.block, bound, set(program_of(self).example()))
        _verify_definitions(self.block, self.parent, set())


def _verify_definitions(block: Block, host: Block | None, outer: set[SSAValue]) -> None:
    defined = set(outer)
    for op in block.ops:
        if not all(v in defined or v.owner.parent is host for v in op.operands):
            raise BrokenRule(op, "uses a value that is not defined here")
        for region in op.regions:
            _verify_definitions(region.block, host, defined)
        defined.update(op.results)


def _verify_scopes(block: Block, outer: set[str], sizes: set[str]) -> None:
    bound = set(outer)
    for op in block.ops:
        if not isinstance(op, Op):
            continue
        unknown = sorted(op.variables() - bound)
        op.expect(not unknown, f"{', '.join(unknown)} is not bound here")
        if isinstance(op, Alloc):
            mentioned = frozenset[str]().union(*(e.variables for e in op.result.type.mentions()))
            unknown = sorted(mentioned - bound - sizes)
            op.expect(not unknown, f"{', '.join(unknown)} is not bound here")
        inner = bound
        if isinstance(op, For | Let | Bind):
            name = op.variable.data
            op.expect(name not in bound, f"{name} is already bound")
            inner = bound | {name}
            bound = bound if isinstance(op, For) else inner
        for region in op.regions:
            _verify_scopes(region.block, inner, sizes)


class For(Op):
    SYNTAX: ClassVar = " $variable < $extent $binding $body"
    variable = prop_def(Name)
    extent = prop_def(Value)
    binding = prop_def(BindingAttr, default_value=BindingAttr(Binding.SERIAL))
    body = region_def("single_block")

    @property
    def block(self) -> Block:
        return self.body.block

    def verify_loop(self) -> None:
        fixed = not self.binding.data.is_unrolled or not self.extent.data.terms
        self.expect(fixed, f"an unrolled loop needs a constant extent, got {self.extent.data}")


class If(Op):
    SYNTAX: ClassVar = " $guard $then <<else $otherwise>>"
    guard = prop_def(Conditions)
    then = region_def("single_block")
    otherwise = region_def("single_block")


class Let(Op):
    SYNTAX: ClassVar = " $variable = $value"
    variable = prop_def(Name)
    value = prop_def(Value)


class Bind(Op):
    SYNTAX: ClassVar = " $variable = $source below $extent"
    variable = prop_def(Name)
    source = operand_def(ScalarType)
    extent = prop_def(Value)

    def verify_source(self) -> None:
        dtype = dtype_of(self.source)
        self.expect(dtype.kind is Kind.INTEGER, f"binds an integer, not {dtype}")


class Alloc(Op):
    SYNTAX: ClassVar = " <<at $offset>> : $types"
    offset = opt_prop_def(Value)
    result = result_def(BufferType)

    def verify_space(self) -> None:
        buffer = buffer_of(self.result)
        on_chip = buffer.space in (Space.REGISTER, Space.SHARED)
        self.expect(on_chip, f"a kernel allocates register or shared memory, not {buffer.space}")
        if buffer.space is Space.REGISTER:
            self.expect(
                not buffer.numel.terms, f"registers need a constant count, got {buffer.numel}"
            )
            self.expect(self.offset is None, "only shared memory has an offset")
        offset = ZERO if self.offset is None else self.offset.data
        self.expect(offset.terms or not offset.offset % 16, f"offset {offset} is no multiple of 16")


class MemoryOp(Op):
    """Where `guard` fails, a write does nothing and a read gives zero."""

    ALWAYS_FLAT: ClassVar[bool] = False
    guard = prop_def(Conditions, default_value=Conditions(()))
    flat = prop_def(Flag, default_value=Flag(False))

    @property
    def is_flat(self) -> bool:
        return self.ALWAYS_FLAT or self.flat.data

    def accesses(self) -> tuple[Access, ...]:
        raise NotImplementedError

    def verify_accesses(self) -> None:
        for access in self.accesses():
            buffer = buffer_of(access.buffer)
            rank = 1 if access.flat else len(buffer.shape)
            self.expect(
                len(access.index) == rank, f"expected {rank} indices, got {len(access.index)}"
            )
            self.expect(
                not access.writes or buffer.space is not Space.PARAM, "cannot write a param"
            )
            remote = access.peer is not None
            self.expect(
                not remote or buffer.space is Space.SHARED, "a peer shares only shared memory"
            )

    def verify_element(self, value: DType, stored: DType) -> None:
        self.expect(value in (stored, stored.widened), f"the buffer holds {stored}, not {value}")


class Load(MemoryOp):
    SYNTAX: ClassVar = " $buffer$index <<flat $flat>> <<if $guard>> : $types"
    buffer = operand_def(BufferType)
    index = prop_def(Values)
    result = result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [scalar_type(dtype_of(operands[0]))]

    def accesses(self) -> tuple[Access, ...]:
        return (Access(self.operands[0], self.index.data, self.is_flat, False),)

    def verify_load(self) -> None:
        self.verify_accesses()
        self.verify_element(dtype_of(self.result), dtype_of(self.buffer))


class Store(MemoryOp):
    SYNTAX: ClassVar = (
        " $value to $buffer$index <<flat $flat>> <<peer $peer>> <<accumulate $accumulate>>"
        " <<overlapping $overlapping>> <<if $guard>>"
    )
    value = operand_def(ScalarType)
    buffer = operand_def(BufferType)
    index = prop_def(Values)
    peer = opt_prop_def(Value)
    accumulate = prop_def(Flag, default_value=Flag(False))
    overlapping = prop_def(Flag, default_value=Flag(False))

    def accesses(self) -> tuple[Access, ...]:
        peer = None if self.peer is None else self.peer.data
        return (Access(self.operands[1], self.index.data, self.is_flat, True, 1, peer),)

    def verify_store(self) -> None:
        self.verify_accesses()
        self.verify_element(dtype_of(self.value), dtype_of(self.buffer))
        if self.accumulate.data:
            buffer = buffer_of(self.buffer)
            atomic = buffer.space is Space.GLOBAL and buffer.dtype.itemsize >= 4
            self.expect(atomic, "accumulates into global elements of 32 or 64 bits")


class Copy(MemoryOp):
    SYNTAX: ClassVar = (
        " $source$source_index to $target$target_index width $width <<flat $flat>> <<hint $hint>>"
        " <<if $guard>>"
    )
    source = operand_def(BufferType)
    target = operand_def(BufferType)
    source_index = prop_def(Values)
    target_index = prop_def(Values)
    width = prop_def(Int)
    hint = prop_def(HintAttr, default_value=HintAttr(CacheHint.NONE))

    @property
    def loads(self) -> bool:
        """Whether it goes to registers."""
        return buffer_of(self.operands[1]).space is Space.REGISTER

    def accesses(self) -> tuple[Access, ...]:
        source, target = self.operands
        return (
            Access(source, self.source_index.data, self.is_flat, False, self.width.data),
            Access(target, self.target_index.data, self.is_flat, True, self.width.data),
        )

    def verify_copy(self) -> None:
        self.verify_accesses()
        memory, registers = (buffer_of(b) for b in self.operands[:: 1 if self.loads else -1])
        one_side = registers.space is Space.REGISTER and memory.space is not Space.PARAM
        self.expect(one_side, "copies between registers and global or shared memory")
        if memory.space is Space.REGISTER:
            plain = registers.dtype is memory.dtype and not self.guard.data
            self.expect(plain, "between registers it takes one dtype and no guard")
        self.verify_element(registers.dtype, memory.dtype)
        width, size = self.width.data, self.width.data * memory.dtype.itemsize
        legal = width > 1 and not width & (width - 1) and size <= WIDEST_ACCESS
        self.expect(legal, f"moves a power of two of elements, from 2 up to {WIDEST_ACCESS} bytes")


class Barrier(Op):
    SYNTAX: ClassVar = " $scope"
    scope = prop_def(ScopeAttr, default_value=ScopeAttr(Scope.BLOCK))


class Shuffle(Op):
    SYNTAX: ClassVar = " $source $mode $lane"
    source = operand_def(ScalarType)
    mode = prop_def(ShuffleAttr)
    lane = prop_def(Value)
    result = result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [operands[0].type]


class Fault(Op):
    SYNTAX: ClassVar = " $failed $complaint <<if $guard>>"
    failed = operand_def(ScalarType)
    complaint = prop_def(Text)
    guard = prop_def(Conditions, default_value=Conditions(()))

    def verify_flag(self) -> None:
        self.expect(dtype_of(self.failed) is DType.BOOL, "takes a bool")
