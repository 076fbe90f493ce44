"""Turns coordinates into offsets."""

from __future__ import annotations

from dataclasses import dataclass

from fusermlir.analysis.loop.scopes import scoped
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.loop import KernelOp
from fusermlir.dialects.statements import MemoryOp, Transfer
from fusermlir.passes.base import ProgramPass, kernels


@dataclass(frozen=True)
class FlattenIndices(ProgramPass):
    """Give every access one offset. Merged axes that are contiguous lose their division."""

    name = "flatten-indices"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, KernelOp):
            for op, facts in scoped(kernel, program.facts()):
                if isinstance(op, MemoryOp) and not op.is_flat:
                    names = (
                        ("source_index", "target_index") if isinstance(op, Transfer) else ("index",)
                    )
                    offsets = [(facts.simplify(access.offset),) for access in op.accesses()]
                    op.set(flat=True, **dict(zip(names, offsets, strict=True)))
