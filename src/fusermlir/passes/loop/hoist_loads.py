"""Issue global loads ahead of the arithmetic before them, so that their latencies overlap.

A load moves up within its block, and so stays under its guards. An unrolled loop or a branch that
does nothing but load moves as a whole.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import Effects, effects_of
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import kernel_of, storage_of
from fusermlir.dialects.loop import AllocOp, BindOp, ForOp, IfOp, KernelOp, LetOp
from fusermlir.dialects.scalar import ConstantOp
from fusermlir.dialects.types import buffer_of
from fusermlir.index import Facts
from fusermlir.passes.base import LoopPass

# Elements in flight at once. At a register each, it is half of what 512 threads can have.
_MOST_IN_FLIGHT = 64


@dataclass
class _Summary:
    """What a statement does, at any depth."""

    fetched: int = 0  # elements of global memory
    works: bool = False  # it does something other than load and define
    # Nothing may cross it: a barrier orders memory, and across a collective or a long loop a
    # loaded value would hold its register when registers are scarcest.
    wall: bool = False
    reads: set[SSAValue] = field(default_factory=set)
    writes: set[SSAValue] = field(default_factory=set)

    def include(self, other: _Summary) -> None:
        self.fetched += other.fetched
        self.works |= other.works
        self.wall |= other.wall
        self.reads |= other.reads
        self.writes |= other.writes


_NOTHING = _Summary()
_ARITHMETIC = _Summary(works=True)
_WALL = _Summary(works=True, wall=True)


def _visit(op: Operation) -> _Summary:
    """Hoist the loads inside `op`, and say what it does."""
    if isinstance(op, ConstantOp | AllocOp | LetOp):
        return _NOTHING
    if not isinstance(op, ForOp | IfOp):
        declared = effects_of(op)
        if declared.joins or declared.finishes or declared.unknown or op.regions:
            return _WALL
        return _of_accesses(declared) if declared.accesses else _ARITHMETIC
    effects = _Summary()
    for region in op.regions:
        effects.include(_hoist_in(region.block))
    if isinstance(op, ForOp) and op.binding.data.is_unrolled:
        effects.fetched *= max(op.trips.offset, 0)
        updated = effects.reads & effects.writes
        effects.wall |= any(_accumulates(op, buffer) for buffer in updated)
    elif isinstance(op, ForOp):
        effects.works = effects.wall = True
    return effects


def _accumulates(loop: ForOp, buffer: SSAValue) -> bool:
    return buffer_of(buffer).space is Space.REGISTER and not loop.is_ancestor(buffer.owner)


def _of_accesses(declared: Effects) -> _Summary:
    effects = _Summary(works=declared.signals)
    for access in declared.accesses:
        (effects.writes if access.writes else effects.reads).add(storage_of(access.buffer))
        space = access.space
        if space is Space.GLOBAL and not access.writes:
            effects.fetched = access.width
        elif space is not (Space.REGISTER if access.writes else Space.PARAM):
            effects.works = True
    return effects


def _hoist_in(block: Block) -> _Summary:
    ops = list(block.ops)
    summaries = [_visit(op) for op in ops]
    whole, late = _Summary(), False
    for effects in summaries:
        if effects is not _NOTHING:
            late |= whole.works and _only_loads(effects)
            whole.include(effects)
    if late:
        _Hoister(block, ops).run(summaries)
    return whole


def _only_loads(effects: _Summary) -> bool:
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

    def run(self, summaries: list[_Summary]) -> None:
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

    def _last_dependence(self, statement: Operation, effects: _Summary) -> float:
        # A barrier for the grid may come before it, which should serve later stores too.
        written = (buffer_of(s).space for s in effects.reads & self._last_write.keys())
        if Space.GLOBAL in written and kernel_of(statement).cooperative.data:
            return len(self._ops)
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

    def _record(self, op: Operation, effects: _Summary, position: float) -> None:
        self._position[op] = position
        if isinstance(op, LetOp | BindOp):
            self._defined[op.variable.data] = position
        for last, storages in (
            (self._last_read, effects.reads),
            (self._last_write, effects.writes),
        ):
            for storage in storages:
                last[storage] = max(last.get(storage, -1), position)


class HoistLoads(LoopPass):
    """Move global loads up, never past a store that may alias, a barrier or a definition."""

    name = "hoist-loads"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        _hoist_in(kernel.block)
