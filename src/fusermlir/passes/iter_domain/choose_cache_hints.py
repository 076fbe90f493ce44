"""Tells the caches which wide accesses will not come again."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import CacheHint
from fusermlir.dialects.host import ProgramOp, storage_of
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.types import dtype_of
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.geometry import lanes_of


@dataclass(frozen=True)
class ChooseCacheHints(ProgramPass):
    """Keep out of L1 what a kernel loads exactly once, so that broadcast operands stay there."""

    name = "choose-cache-hints"
    level = "iter"
    loads: str = "stream"
    stores: str = "none"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, fiter.KernelOp):
            roots = {name_of(op.result) for op in kernel.block.ops if isinstance(op, fiter.AxisOp)}
            accesses = [s for s in kernel.stages() if isinstance(s, fiter.LoadOp | fiter.StoreOp)]
            count = Counter(storage_of(access.buffer) for access in accesses)
            for access in accesses:
                lanes, width = lanes_of(access), access.width.data
                whole = lanes is not None and fiter.extent_of(lanes).constant == width
                once = count[storage_of(access.buffer)] == 1 and roots <= access.variables()
                if whole and once and width * dtype_of(access.buffer).itemsize >= 8:
                    access.set(
                        hint=CacheHint(
                            self.loads if isinstance(access, fiter.LoadOp) else self.stores
                        )
                    )
