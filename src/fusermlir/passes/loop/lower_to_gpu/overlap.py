"""Lets a kernel start while the one before it ends, and load what that one does not write.

A kernel admits the next only after its own wait. So at most two run at once, and all that earlier
ones wrote is in memory. Admitting it sooner lets more overlap, and makes a decoder slower.
"""

from __future__ import annotations

from collections.abc import Collection, Set
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import gpu, host
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import Effects, effects_of
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.index import Facts, at_least


@dataclass
class _Uses:
    """What some statements touch: buffers, values and the names of index variables."""

    read: set[SSAValue | str] = field(default_factory=set)
    written: set[SSAValue | str] = field(default_factory=set)
    loads: bool = False  # from global memory
    is_light: bool = True  # they are soon over, and no other thread can tell when they ran

    def add(self, statement: Operation) -> _Uses:
        for op in statement.walk():
            assert isinstance(op, Op)
            effects = effects_of(op)
            self.read.update(op.operands, op.variables())
            self.written.update(op.results)
            if isinstance(op, gpu.LetOp | gpu.BindOp):
                self.written.add(op.variable.data)
            if isinstance(op, gpu.ForOp):
                self.read.add(op.variable.data)
                self.is_light &= op.binding.data is not Binding.SERIAL
            self.is_light &= effects == Effects(effects.accesses)
            for access in effects.accesses:
                (self.written if access.writes else self.read).add(host.storage_of(access.buffer))
                self.loads |= access.space is Space.GLOBAL
                self.is_light &= access.space is Space.REGISTER or not access.writes
        return self

    def commute_with(self, other: _Uses) -> bool:
        return not (self.written & (other.read | other.written) or self.read & other.written)


def _first_loads(kernel: gpu.KernelOp, unsettled: Set[SSAValue]) -> list[Operation]:
    """Those that need not wait, with the statements that lead to them.

    They overtake only other loads, whose registers are live at the same time anyway.
    """
    ahead, count, waiting = list[Operation](), 0, _Uses(written={*unsettled})
    for statement in kernel.block.ops:
        uses = _Uses() if isinstance(statement, gpu.ClusterArriveOp) else _Uses().add(statement)
        if not uses.is_light:
            break
        if uses.commute_with(waiting):
            ahead.append(statement)
            count = len(ahead) if uses.loads else count
        elif uses.loads:
            waiting.add(statement)
        else:
            break
    return ahead[:count]


def _start_early(kernel: gpu.KernelOp, unsettled: Set[SSAValue] | None) -> None:
    block = kernel.block
    ahead = [] if unsettled is None else list(map(block.detach_op, _first_loads(kernel, unsettled)))
    ahead.append(gpu.AwaitPreviousOp.make(location=kernel.location))
    if (first := block.first_op) is None:
        block.add_ops(ahead)
    else:
        block.insert_ops_before(ahead, first)


def _written_by(kernel: gpu.KernelOp, facts: Facts) -> set[SSAValue] | None:
    """None if it may be skipped, since the next kernel then overlaps an earlier one."""
    if not facts.prove(*(at_least(extent, 1) for _, extent in kernel.launch.data)):
        return None
    accesses = (access for op in kernel.body.walk() for access in effects_of(op).accesses)
    return {host.storage_of(access.buffer) for access in accesses if access.writes}


def overlap_launches(
    program: host.ProgramOp, chosen: Collection[gpu.KernelOp], facts: Facts
) -> None:
    """Of the `chosen` kernels, for each that follows other work."""
    follows, previous = program.follows.data, None
    for op in program.block.ops:
        if isinstance(op, host.CallOp):
            previous = None
        elif isinstance(op, gpu.KernelOp):
            if follows and op in chosen and not op.cooperative.data:
                _start_early(op, None if previous is None else _written_by(previous, facts))
            follows, previous = True, op
