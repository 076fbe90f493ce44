"""Shares equal arithmetic, and erases what nothing observes."""

from __future__ import annotations

from math import nan

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.loop import (
    AllocOp,
    BindOp,
    KernelOp,
    LetOp,
    LoadOp,
    StoreOp,
    YieldOp,
)
from fusermlir.dialects.scalar import ApplyOp, ConstantOp
from fusermlir.dialects.types import buffer_of
from fusermlir.index import Facts
from fusermlir.passes.base import LoopPass


def _share(block: Block, outer: dict[object, SSAValue]) -> None:
    known = dict(outer)
    for op in list(block.ops):
        for region in op.regions:
            _share(region.block, known)
        if isinstance(op, ConstantOp):
            same = known.setdefault((repr(op.value.data), op.result.type), op.result)
        elif isinstance(op, ApplyOp):
            key = (op.function.data, op.result.type, *op.operands)
            same = _chosen(op) or known.setdefault(key, op.result)
        else:
            continue
        if same is not op.result:
            op.result.replace_all_uses_with(same)
            block.erase_op(op)


def _forward(block: Block) -> set[SSAValue]:
    """Replace a load of registers by the value just stored there. Gives the buffers written."""
    written: set[SSAValue] = set()
    stored: dict[SSAValue, StoreOp] = {}
    for op in list(block.ops):
        if isinstance(op, LoadOp) and (store := stored.get(op.buffer)) is not None:
            if (store.index, store.flat) == (op.index, op.flat) and not op.guard.data:
                op.result.replace_all_uses_with(store.value)
                block.erase_op(op)
            continue
        changed = set().union(*(_forward(region.block) for region in op.regions))
        changed.update(access.buffer for access in effects_of(op).accesses if access.writes)
        written |= changed
        for registers in changed:
            stored.pop(registers, None)
        if isinstance(op, StoreOp) and not op.guard.data:
            buffer = buffer_of(op.buffer)
            if buffer.space is Space.REGISTER and not buffer.dtype.is_narrow:  # or it rounds
                stored[op.buffer] = op
    return written


def _chosen(op: ApplyOp) -> SSAValue | None:
    if op.function.data == "where" and isinstance(test := op.operands[0].owner, ConstantOp):
        return op.operands[1 if test.value.data else 2]
    if op.function.data == "maximum":
        a, b = (
            v.owner.value.data.real if isinstance(v.owner, ConstantOp) else nan for v in op.operands
        )
        return op.operands[0] if a > b else op.operands[1] if b > a else None
    return None


def _is_never_read(buffer: SSAValue) -> bool:
    if not isinstance(buffer.owner, AllocOp) or buffer_of(buffer).space is not Space.REGISTER:
        return False
    accesses = (a for use in buffer.uses for a in effects_of(use.operation).accesses)
    return all(access.writes for access in accesses if access.buffer is buffer)


def _is_dead(op: Operation, mentioned: set[str]) -> bool:
    if any(result.first_use is not None for result in op.results) or isinstance(op, YieldOp):
        return False
    if isinstance(op, LetOp | BindOp):
        return op.variable.data not in mentioned
    if any(not isinstance(inner, YieldOp) for region in op.regions for inner in region.ops):
        return False
    effects = effects_of(op)
    if effects.orders or effects.finishes or effects.signals or effects.unknown:
        return False
    return all(_is_never_read(access.buffer) for access in effects.accesses if access.writes)


def _sweep(block: Block, mentioned: set[str] | None) -> None:
    """Readers first. `mentioned` gathers the index variables in use, if any definition may ask."""
    overwritten: set[SSAValue] = set()  # single registers that are stored to before any read
    for op in reversed(list(block.ops)):
        for region in op.regions:
            _sweep(region.block, mentioned)
        target = op.buffer if isinstance(op, StoreOp) else None
        if target in overwritten or _is_dead(op, mentioned or set()):
            block.erase_op(op)
            continue
        if mentioned is not None and isinstance(op, Op):
            mentioned |= op.variables()
        if isinstance(op, StoreOp) and not op.guard.data:
            if buffer_of(op.buffer).is_single_register:
                overwritten.add(op.buffer)
        elif overwritten:
            overwritten.difference_update(v for inner in op.walk() for v in inner.operands)


class RemoveDeadCode(LoopPass):
    """Compute equal values once, and erase unused values, unread registers and empty loops.

    A value that is stored to a register and loaded again goes straight to its reader.
    """

    name = "remove-dead-code"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        _forward(kernel.block)
        _share(kernel.block, {})
        defines = any(isinstance(op, LetOp | BindOp) for op in kernel.body.walk())
        _sweep(kernel.block, set() if defines else None)
