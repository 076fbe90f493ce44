"""Tells L2 what a normalisation's second pass will not touch again."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import CacheHint
from fusermlir.dialects.host import ProgramOp, storage_of
from fusermlir.dialects.iter_domain import name_of
from fusermlir.passes.base import ProgramPass, kernels


def _whole_accesses(kernel: fiter.KernelOp) -> list[fiter.LoadOp | fiter.StoreOp]:
    """The wide accesses that touch each element of their buffer once."""
    roots = set(map(name_of, kernel.roots()))
    accesses = [s for s in kernel.stages() if isinstance(s, fiter.LoadOp | fiter.StoreOp)]
    count = Counter(storage_of(access.buffer) for access in accesses)
    return [
        access
        for access in accesses
        if access.width.data > 1
        and count[storage_of(access.buffer)] == 1
        and roots <= access.variables()
    ]


@dataclass(frozen=True)
class ChooseCacheHints(ProgramPass):
    """A kernel that loads a tensor again evicts first what it has done, to keep the rest in L2.

    Anywhere else a hint costs 2 to 3% (swiglu, layer_norm_5120).
    """

    name = "choose-cache-hints"
    level = "iter"
    loads: str = "last_use"
    stores: str = "last_use"

    def __post_init__(self) -> None:
        self.expect_among("loads", list(CacheHint))
        self.expect_among("stores", list(CacheHint))

    def run(self, program: ProgramOp) -> None:
        loaded: set[SSAValue] = set()
        for kernel in kernels(program, fiter.KernelOp):
            accesses = _whole_accesses(kernel)
            loads = {access.buffer for access in accesses if isinstance(access, fiter.LoadOp)}
            for access in accesses if kernel.cut and loads & loaded else ():
                hint = self.loads if isinstance(access, fiter.LoadOp) else self.stores
                access.set(hint=CacheHint(hint))
            loaded |= loads
