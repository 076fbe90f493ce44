"""Issue global loads ahead of the arithmetic before them, so that their latencies overlap.

A load moves up within its block, and so stays under its guards. An unrolled loop or a branch that
does nothing but load moves as a whole.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.dialects.base import Op
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import ProgramOp, storage_of
from fusermlir.dialects.loop import AllocOp, BindOp, FaultOp, ForOp, IfOp, KernelOp, LetOp
from fusermlir.dialects.scalar import ApplyOp, ConstantOp, IndexOp, TestOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.types import buffer_of
from fusermlir.passes.base import ProgramPass, kernels

# Elements in flight at once. At a register each, it is half of what 512 threads can have.
_MOST_IN_FLIGHT = 64


@dataclass
class _Effects:
    """What a statement does, at any depth."""

    fetched: int = 0  # elements of global memory
    works: bool = False  # it does something other than load and define
    # Nothing may cross it: a barrier orders memory, and across a collective or a long loop a
    # loaded value would hold its register when registers are scarcest.
    wall: bool = False
    reads: set[SSAValue] = field(default_factory=set)
    writes: set[SSAValue] = field(default_factory=set)

    def include(self, other: _Effects) -> None:
        self.fetched += other.fetched
        self.works |= other.works
        self.wall |= other.wall
        self.reads |= other.reads
        self.writes |= other.writes


_NOTHING = _Effects()
_ARITHMETIC = _Effects(works=True)
_WALL = _Effects(works=True, wall=True)
_PLAIN: dict[type[Operation], _Effects] = {
    **dict.fromkeys((ConstantOp, AllocOp, LetOp), _NOTHING),
    **dict.fromkeys((ApplyOp, IndexOp, TestOp, BindOp, FaultOp), _ARITHMETIC),
}


def _visit(op: Operation) -> _Effects:
    """Hoist the loads inside `op`, and say what it does."""
    if (plain := _PLAIN.get(type(op))) is not None:
        return plain
    if isinstance(op, MemoryOp):
        return _memory_effects(op)
    if not isinstance(op, ForOp | IfOp):
        return _WALL
    effects = _Effects()
    for region in op.regions:
        effects.include(_hoist_in(region.block))
    if isinstance(op, ForOp) and op.binding.data.is_unrolled:
        effects.fetched *= op.extent.data.offset
        updated = effects.reads & effects.writes
        effects.wall |= any(_accumulates(op, buffer) for buffer in updated)
    elif isinstance(op, ForOp):
        effects.works = effects.wall = True
    return effects


def _accumulates(loop: ForOp, buffer: SSAValue) -> bool:
    return buffer_of(buffer).space is Space.REGISTER and not loop.is_ancestor(buffer.owner)


def _memory_effects(op: MemoryOp) -> _Effects:
    effects = _Effects()
    for access in op.accesses():
        (effects.writes if access.writes else effects.reads).add(storage_of(access.buffer))
        space = buffer_of(access.buffer).space
        if space is Space.GLOBAL and not access.writes:
            effects.fetched = access.width
        elif space is not (Space.REGISTER if access.writes else Space.PARAM):
            effects.works = True
    return effects


def _hoist_in(block: Block) -> _Effects:
    ops = list(block.ops)
    summaries = [_visit(op) for op in ops]
    whole, late = _Effects(), False
    for effects in summaries:
        if effects is not _NOTHING:
            late |= whole.works and _only_loads(effects)
            whole.include(effects)
    if late:
        _Hoister(block, ops).run(summaries)
    return whole


def _only_loads(effects: _Effects) -> bool:
    return effects.fetched > 0 and not effects.works


class _Hoister:
    """Positions count the block's statements; a moved one is half a step before its successor."""

    def __init__(self, block: Block, ops: list[Operation]) -> None:
        self._block = block
        self._ops = ops
        self._position: dict[object, float] = {}
        self._defined: dict[str, float] = {}
        self._last_read: dict[SSAValue, float] = {}
        self._last_write: dict[SSAValue, float] = {}

    def run(self, summaries: list[_Effects]) -> None:
        work: list[int] = []
        wall, in_flight = -1, 0
        for index, (op, effects) in enumerate(zip(self._ops, summaries, strict=True)):
            position: float = index
            if _only_loads(effects):
                in_flight += effects.fetched
                if in_flight > _MOST_IN_FLIGHT:
                    wall, in_flight = index, effects.fetched
                passed = bisect_right(work, max(wall, self._last_dependence(op, effects)))
                if passed < len(work):
                    position = self._move(op, work[passed])
            elif effects.works:
                work.append(index)
                if effects.wall:
                    wall, in_flight = index, 0
            self._record(op, effects, position)

    def _last_dependence(self, statement: Operation, effects: _Effects) -> float:
        found = [self._last_write.get(storage, -1) for storage in effects.reads | effects.writes]
        found += [self._last_read.get(storage, -1) for storage in effects.writes]
        for op in statement.walk():
            if isinstance(op, Op):
                found += [self._defined.get(name, -1) for name in op.variables()]
            owners = (operand.owner for operand in op.operands)
            found += [self._position.get(o, -1) for o in owners if not isinstance(o, AllocOp)]
        return max(found)

    def _move(self, statement: Operation, before: int) -> float:
        """Move it, with the allocations of the registers that it fills."""
        owners = dict.fromkeys(value.owner for op in statement.walk() for value in op.operands)
        allocs = [
            o for o in owners if isinstance(o, AllocOp) and self._position.get(o, -1) > before
        ]
        for op in (*allocs, statement):
            self._block.detach_op(op)
            self._block.insert_op_before(op, self._ops[before])
            self._position[op] = before - 0.5
        return before - 0.5

    def _record(self, op: Operation, effects: _Effects, position: float) -> None:
        self._position[op] = position
        if isinstance(op, LetOp | BindOp):
            self._defined[op.variable.data] = position
        for last, storages in (
            (self._last_read, effects.reads),
            (self._last_write, effects.writes),
        ):
            for storage in storages:
                last[storage] = max(last.get(storage, -1), position)


@dataclass(frozen=True)
class HoistLoads(ProgramPass):
    """Move global loads up, never past a store that may alias, a barrier or a definition."""

    name = "hoist-loads"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, KernelOp):
            _hoist_in(kernel.block)
