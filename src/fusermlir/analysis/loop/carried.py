"""Finds values that a hardware loop is expected to carry from one index to the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.loop.consumers import consumers
from fusermlir.analysis.loop.divergence import varies
from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.scopes import around
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import BLOCK, Space
from fusermlir.dialects.loop import AllocOp, Collective, ForOp, IfOp, KernelOp
from fusermlir.dialects.types import buffer_of


class Carried(NamedTuple):
    """Each index of `loop` fills its own `buffer`, and `store`, outside, uses that of index 0."""

    buffer: SSAValue
    loop: ForOp
    store: Operation


def _filled_apart(buffer: SSAValue, shape: LaunchShape) -> Iterator[ForOp]:
    """The hardware loops whose indices each have their own `buffer`, and fill it differently."""
    in_registers = buffer_of(buffer).space is Space.REGISTER
    for writer in (use.operation for use in buffer.uses):
        for loop in around(writer):
            if loop.is_ancestor(buffer.owner):
                break
            if isinstance(loop, ForOp) and shape.ids(dimension := [loop.binding.data]):
                accesses = effects_of(writer).accesses
                own = (a for a in accesses if a.writes and a.buffer is buffer and a.peer is None)
                if (in_registers or dimension[0] not in BLOCK) and any(own):
                    branches = (outer for outer in around(writer) if isinstance(outer, IfOp))
                    if any(varies(op, dimension, shape) for op in (writer, *branches)):
                        yield loop


def carried_out(kernel: KernelOp, shape: LaunchShape) -> Carried | None:
    allocs = [op for op in kernel.body.walk() if isinstance(op, AllocOp)]
    for alloc in allocs:
        bound = {outer.binding.data for outer in around(alloc) if isinstance(outer, ForOp)}
        for loop in () if bound >= shape.extents.keys() else _filled_apart(alloc.result, shape):
            if (store := _store_outside(alloc.result, loop, kernel)) is not None:
                return Carried(alloc.result, loop, store)
    return None


def _store_outside(buffer: SSAValue, loop: ForOp, kernel: KernelOp) -> Operation | None:
    """One after `loop`, and in none of its dimension, unless a collective merges along that."""
    dimension, ops = loop.binding.data, list(kernel.body.walk())
    later = set(ops[ops.index(loop) :])
    for op, write in sorted(consumers([buffer], later.__contains__), key=lambda c: ops.index(c[0])):
        if isinstance(op, Collective) and dimension in op.dimensions.data:
            return None
        inside = any(isinstance(o, ForOp) and o.binding.data is dimension for o in around(op))
        if write is not None and not inside and (dimension in BLOCK or write.space is Space.GLOBAL):
            return op
    return None
