"""Works out the loops that only add constants, as when a variance counts its elements."""

from __future__ import annotations

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from fusermlir.dialects import loop
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import ApplyOp, ConstantOp
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import ZERO, Facts
from fusermlir.passes.base import LoopPass
from fusermlir.scalars.dtypes import DType

Known = dict[SSAValue, np.float32]  # values, and single registers, that all threads have alike


def _is_counter(op: loop.LoadOp | loop.StoreOp) -> bool:
    buffer = buffer_of(op.buffer)
    return buffer.is_single_register and buffer.dtype is DType.F32 and not op.guard.data


def _step(op: Operation, known: Known) -> bool:
    """Run `op` on what is known, if that is all it needs."""
    if isinstance(op, ConstantOp) and dtype_of(op.result) is DType.F32:
        if abs(op.value.data) < 2**24:
            known[op.result] = np.float32(op.value.data.real)
        return op.result in known
    if isinstance(op, loop.ForOp):
        steps = range(op.trips.offset)
        return op.binding.data.is_unrolled and all(
            _step(o, known) for _ in steps for o in op.block.ops
        )
    if not op.operands or op.operands[0] not in known:
        return False
    first = known[op.operands[0]]
    if isinstance(op, loop.StoreOp) and _is_counter(op):
        known[op.buffer] = first
    elif isinstance(op, loop.ShuffleOp) or (isinstance(op, loop.LoadOp) and _is_counter(op)):
        known[op.result] = first
    elif isinstance(op, ApplyOp) and op.function.data == "add" and op.operands[1] in known:
        known[op.result] = first + known[op.operands[1]]
    else:
        return False
    return True


def _fold(block: Block, outer: Known) -> None:
    # A register that an enclosing block set may have changed in an earlier step of its loop.
    known = {
        value: number
        for value, number in outer.items()
        if not isinstance(value.owner, loop.AllocOp)
    }
    for op in list(block.ops):
        after = dict(known) if op.regions else known
        if not _step(op, after):
            for inner in op.walk():
                for access in effects_of(inner).accesses:
                    if access.writes:
                        known.pop(access.buffer, None)
            for region in op.regions:
                _fold(region.block, known)
        elif op.regions:
            build = Builder(op)
            for register in dict.fromkeys(
                o.buffer for o in op.walk() if isinstance(o, loop.StoreOp)
            ):
                if register in after:
                    known[register] = after[register]
                    build.store(
                        build.constant(float(after[register]), register),
                        register,
                        (ZERO,),
                        flat=True,
                    )
            block.erase_op(op)


class FoldCounts(LoopPass):
    """Replace an unrolled loop that adds up constants, also through shuffles, by its result."""

    name = "fold-counts"

    def run_on(self, kernel: loop.KernelOp, facts: Facts) -> None:
        if any(isinstance(op, loop.ShuffleOp) for op in kernel.body.walk()):
            _fold(kernel.block, {})
