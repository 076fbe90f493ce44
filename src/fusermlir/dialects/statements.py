"""The statements that `floop` and `fgpu` both have. Each dialect gives them its own names.

Index variables are not SSA values but names, bound by a loop, a `let` or a `bind` for the rest of
its block, by the launch shape, or by the program's sizes. So an index expression is one interned
object that passes compare by identity. No name may hide another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import (
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import NoTerminator

from fusermlir.dialects import scalar, tiles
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
    listed,
)
from fusermlir.dialects.base import BrokenRule, Op, is_foreign
from fusermlir.dialects.effects import Access, Effect, Effects, WithoutEffects
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, CacheHint, Scope, Space
from fusermlir.dialects.host import Kernel, program_of
from fusermlir.dialects.scalar import verify_extremum
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import BufferType, ScalarType, buffer_of, dtype_of, scalar_type
from fusermlir.index import ONE, ZERO, Expr, Guard, ceil_div
from fusermlir.scalars.dtypes import DType, Kind

_AT_BOTH_LEVELS = (*scalar.OPS, *tiles.OPS)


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
        cooperates = self.cooperative.data
        self.expect(
            not cooperates or Binding.CLUSTER_X not in dimensions,
            "a cooperative kernel has no clusters",
        )
        for op in self.body.walk():
            if not cooperates and getattr(op, "joins_the_grid", False):
                raise BrokenRule(op, "blocks wait for the grid only in a cooperative kernel")
            belongs = op.dialect_name() == self.dialect_name() or isinstance(op, _AT_BOTH_LEVELS)
            self.expect(belongs or is_foreign(op), f"cannot hold {op.name}")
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


class For(WithoutEffects, Op):
    SYNTAX: ClassVar = " $variable < $extent <<from $start>> <<step $step>> $binding $body"
    variable = prop_def(Name)
    extent = prop_def(Value)
    start = prop_def(Value, default_value=Value(ZERO))
    step = prop_def(Value, default_value=Value(ONE))
    binding = prop_def(BindingAttr, default_value=BindingAttr(Binding.SERIAL))
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def counts(self) -> bool:
        """Whether the variable takes every value from 0 up to the extent."""
        return self.start.data is ZERO and self.step.data is ONE

    @property
    def trips(self) -> Expr:
        """How often the body runs, if that is not negative."""
        return ceil_div(self.extent.data - self.start.data, self.step.data)

    def verify_(self) -> None:
        binding, start, step = self.binding.data, self.start.data, self.step.data
        for part, value in (("extent", self.extent.data), ("start", start), ("step", step)):
            fixed = not binding.is_unrolled or not value.terms
            self.expect(fixed, f"an unrolled loop needs a constant {part}, got {value}")
        self.expect(start.terms or start.offset >= 0, f"the start {start} is negative")
        self.expect(step.terms or step.offset > 0, f"the step must be positive, got {step}")
        sequential = binding in (Binding.SERIAL, Binding.UNROLL)
        self.expect(self.counts or sequential, f"a {binding} loop has no start and no step")


class If(WithoutEffects, Op):
    SYNTAX: ClassVar = " $guard <<yields $types>> $then <<else $otherwise>>"
    guard = prop_def(Conditions)
    values = var_result_def(ScalarType)
    then = region_def("single_block")
    otherwise = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        for region in self.regions if self.results else ():
            self.expect(isinstance(region.block.last_op, Yield), "each region must end in a yield")


class Yield(WithoutEffects, Op):
    SYNTAX: ClassVar = " ($values)"
    values = var_operand_def(ScalarType)

    def verify_(self) -> None:
        branch = self.parent_op()
        self.expect(isinstance(branch, If) and self.next_op is None, "must end a region of an if")
        assert branch is not None
        wanted, given = ([dtype_of(v) for v in part] for part in (branch.results, self.operands))
        self.expect(given == wanted, f"the branch yields {listed(wanted)}, not {listed(given)}")


class Let(WithoutEffects, Op):
    SYNTAX: ClassVar = " $variable = $value"
    variable = prop_def(Name)
    value = prop_def(Value)


class Bind(WithoutEffects, Op):
    SYNTAX: ClassVar = " $variable = $source below $extent"
    variable = prop_def(Name)
    source = operand_def(ScalarType)
    extent = prop_def(Value)

    def verify_(self) -> None:
        dtype = dtype_of(self.source)
        self.expect(dtype.kind is Kind.INTEGER, f"binds an integer, not {dtype}")


class Alloc(WithoutEffects, Op):
    SYNTAX: ClassVar = " <<at $offset>> : $types"
    offset = opt_prop_def(Value)
    result = result_def(BufferType)

    def verify_(self) -> None:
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

    def effects(self) -> Effects:
        """Most passes ask, so the answer is kept while the operands and properties stay."""
        known: tuple[Any, Any, Effects] | None = getattr(self, "_known", None)
        if known is None or known[0] is not self.operands or known[1] != self.properties:
            known = self._known = self.operands, dict(self.properties), Effects(self.accesses())
        return known[2]

    def verify_accesses(self) -> None:
        for access in self.accesses():
            assert access.index is not None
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
        return (
            Access(self.buffer, Effect.READ, self.index.data, self.is_flat, 1, self.guard.data),
        )

    def verify_(self) -> None:
        self.verify_accesses()
        self.verify_element(dtype_of(self.result), dtype_of(self.buffer))


def _effect(accumulate: Flag, overlapping: Flag) -> Effect:
    if accumulate.data:
        return Effect.ACCUMULATE
    return Effect.OVERLAP if overlapping.data else Effect.WRITE


class Store(MemoryOp):
    SYNTAX: ClassVar = (
        " $value to $buffer$index <<flat $flat>> <<peer $peer>> <<accumulate $accumulate>>"
        " <<by $by>> <<overlapping $overlapping>> <<if $guard>>"
    )
    value = operand_def(ScalarType)
    buffer = operand_def(BufferType)
    index = prop_def(Values)
    peer = opt_prop_def(Value)
    accumulate = prop_def(Flag, default_value=Flag(False))
    by = opt_prop_def(Name)
    overlapping = prop_def(Flag, default_value=Flag(False))

    def accesses(self) -> tuple[Access, ...]:
        peer = None if self.peer is None else self.peer.data
        effect = _effect(self.accumulate, self.overlapping)
        return (
            Access(self.buffer, effect, self.index.data, self.is_flat, 1, self.guard.data, peer),
        )

    def verify_(self) -> None:
        self.verify_accesses()
        self.verify_element(dtype_of(self.value), dtype_of(self.buffer))
        verify_extremum(self, self.by, self.accumulate.data, dtype_of(self.buffer))
        if self.accumulate.data:
            buffer = buffer_of(self.buffer)
            atomic = buffer.space is Space.GLOBAL and buffer.dtype.itemsize >= 4
            self.expect(atomic, "accumulates into global elements of 32 or 64 bits")


class Transfer(MemoryOp):
    """Moves `width` consecutive elements from one buffer to another."""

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

    def ends(self, written: Guard, *, finished: bool) -> tuple[Access, ...]:
        (source, target), flat, width = self.operands, self.is_flat, self.width.data
        read = self.guard.data
        return (
            Access(source, Effect.READ, self.source_index.data, flat, width, read, None, finished),
            Access(
                target, Effect.WRITE, self.target_index.data, flat, width, written, None, finished
            ),
        )


class Copy(Transfer):
    SYNTAX: ClassVar = f"{Transfer.SYNTAX} <<accumulate $accumulate>> <<overlapping $overlapping>>"
    accumulate = prop_def(Flag, default_value=Flag(False))
    overlapping = prop_def(Flag, default_value=Flag(False))

    @property
    def loads(self) -> bool:
        """Whether it goes to registers."""
        return buffer_of(self.operands[1]).space is Space.REGISTER

    def accesses(self) -> tuple[Access, ...]:
        read, written = self.ends(() if self.loads else self.guard.data, finished=True)
        return read, written._replace(effect=_effect(self.accumulate, self.overlapping))

    def verify_(self) -> None:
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
        if self.accumulate.data:
            adds = not self.loads and memory.space is Space.GLOBAL and memory.dtype is DType.F32
            self.expect(adds, "accumulates into global f32")


class AsyncCopy(Transfer):
    def accesses(self) -> tuple[Access, ...]:
        return self.ends(self.guard.data, finished=False)

    def verify_(self) -> None:
        self.verify_accesses()
        source, target = map(buffer_of, self.operands)
        inward = (source.space, target.space) == (Space.GLOBAL, Space.SHARED)
        self.expect(
            inward and source.dtype is target.dtype, "copies global to shared memory of one dtype"
        )
        size = self.width.data * source.dtype.itemsize
        self.expect(size in (4, 8, WIDEST_ACCESS), f"moves 4, 8 or 16 bytes, not {size}")


class AsyncWait(Op):
    SYNTAX: ClassVar = ""

    def effects(self) -> Effects:
        return Effects(finishes=True)


class Barrier(Op):
    SYNTAX: ClassVar = " $scope"
    scope = prop_def(ScopeAttr, default_value=ScopeAttr(Scope.BLOCK))

    @property
    def joins_the_grid(self) -> bool:
        return self.scope.data is Scope.GRID

    def effects(self) -> Effects:
        return Effects(joins=True, orders=self.scope.data)


class Shuffle(Op):
    SYNTAX: ClassVar = " $source $mode $lane"
    source = operand_def(ScalarType)
    mode = prop_def(ShuffleAttr)
    lane = prop_def(Value)
    result = result_def(ScalarType)

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        return [operands[0].type]

    def effects(self) -> Effects:
        return Effects(joins=True)


class Fault(Op):
    SYNTAX: ClassVar = " $failed $complaint <<if $guard>>"
    failed = operand_def(ScalarType)
    complaint = prop_def(Text)
    guard = prop_def(Conditions, default_value=Conditions(()))

    def effects(self) -> Effects:
        return Effects(signals=True)

    def verify_(self) -> None:
        self.expect(dtype_of(self.failed) is DType.BOOL, "takes a bool")
