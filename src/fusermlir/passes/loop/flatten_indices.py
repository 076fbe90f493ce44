"""Turns coordinates into offsets."""

from __future__ import annotations

from fusermlir.analysis.loop.scopes import scoped
from fusermlir.dialects.loop import KernelOp
from fusermlir.dialects.statements import MemoryOp, Transfer
from fusermlir.index import Facts
from fusermlir.passes.base import LoopPass


class FlattenIndices(LoopPass):
    """Give every access one offset. Merged axes that are contiguous lose their division."""

    name = "flatten-indices"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        for op, known in scoped(kernel, facts):
            if isinstance(op, MemoryOp) and not op.is_flat:
                names = ("source_index", "target_index") if isinstance(op, Transfer) else ("index",)
                offsets = [(known.simplify(access.offset),) for access in op.accesses()]
                op.set(flat=True, **dict(zip(names, offsets, strict=True)))
