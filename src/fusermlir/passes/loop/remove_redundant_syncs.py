"""Drop the barriers that order nothing, and narrow those that order only a block's threads."""

from __future__ import annotations

from typing import TypeAlias

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from fusermlir.analysis.loop.barrier_flow import BarrierFlow, Sites, barriers_for
from fusermlir.analysis.loop.hazards import Hazards
from fusermlir.analysis.loop.memory_sites import Site
from fusermlir.dialects.hardware import Scope
from fusermlir.dialects.loop import BarrierOp, KernelOp
from fusermlir.index import Facts
from fusermlir.passes.base import LoopPass

# Two accesses with no barrier between them, and the loops in one iteration of which both lie. None
# stands for the end of the kernel, which a peer's store must not cross.
Pair: TypeAlias = tuple[Operation | None, Site, Site | None, tuple[str, ...]]


class _Pruner:
    def __init__(self, kernel: KernelOp) -> None:
        self._hazards = Hazards(kernel)
        self._nodes = self._hazards.all_nodes

    def redundant(self, scope: Scope) -> list[BarrierOp]:
        """The barriers that `scope` does not need. Of two that can do the same, the later stays."""
        barriers = barriers_for(scope, self._nodes)
        if not barriers:
            return []
        kept = set(barriers)
        unordered = self._unordered(kept)
        for barrier in barriers:
            if not isinstance(barrier, BarrierOp) or barrier.scope.data is not scope:
                continue
            without = self._unordered(kept - {barrier})
            exposed = sorted((pair for pair in without if pair not in unordered), key=_cost)
            if not any(self._races(scope, pair) for pair in exposed):
                kept.remove(barrier)
                unordered = without
        return [
            barrier
            for barrier in barriers
            if isinstance(barrier, BarrierOp) and barrier not in kept
        ]

    def _unordered(self, barriers: set[Operation]) -> dict[Pair, None]:
        pairs: dict[Pair, None] = {}

        def note(op: Operation, earlier: Sites, later: Sites, loops: tuple[str, ...]) -> bool:
            for b in later:
                pairs.update({(op, a, b, loops): None for a in earlier if a.storage is b.storage})
            return False

        whole = BarrierFlow(self._hazards.shape.facts, barriers, note).summarize(self._nodes)
        pairs.update({(None, s, None, ()): None for s in whole.tail if s.peer is not None})
        return pairs

    def _races(self, scope: Scope, pair: Pair) -> bool:
        _, earlier, later, loops = pair
        if later is None:
            return scope is Scope.CLUSTER
        return self._hazards.dependences.within(scope, earlier, later, loops)


def _cost(pair: Pair) -> tuple[bool, bool]:
    """Most barriers stand between a shared write and a read, so one question settles them."""
    _, earlier, later, _ = pair
    if later is None:
        return False, False
    return not earlier.is_shared, earlier.effect is later.effect


class RemoveRedundantSyncs(LoopPass):
    """Remove each barrier without which no two threads can race.

    It serves loops written by hand, and runs before `insert-syncs`: a generated kernel has no
    barrier yet, and costs it nothing.
    """

    name = "remove-redundant-syncs"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        if not any(isinstance(op, BarrierOp) for op in kernel.body.walk()):
            return
        pruner = _Pruner(kernel)
        wide = Scope.GRID if kernel.cooperative.data else Scope.CLUSTER
        for barrier in pruner.redundant(wide):
            barrier.set(scope=Scope.BLOCK)
        for barrier in pruner.redundant(Scope.BLOCK):
            Rewriter.erase_op(barrier)
