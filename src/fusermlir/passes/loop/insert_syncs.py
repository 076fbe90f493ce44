"""Put a barrier between any two accesses to the same memory by different threads, one a write."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint

from fusermlir.analysis.loop.barrier_flow import BarrierFlow, Sites, barriers_for
from fusermlir.analysis.loop.dependence import Dependences
from fusermlir.analysis.loop.divergence import divergent_ancestors, diverges
from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.memory_sites import (
    Branch,
    Effect,
    Loop,
    Node,
    all_touches,
    memory_effects,
    outline,
    storage_key,
)
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import Binding, Scope, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.loop import BarrierOp, Collective, CopyOp, ForOp, IfOp, KernelOp, StoreOp
from fusermlir.dialects.types import buffer_of
from fusermlir.errors import FusionError
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.editing.predication import dissolve


@dataclass
class BarrierBefore(RewritePattern):
    """Puts a barrier before each of the statements that wait for other threads."""

    waiting: list[Operation]
    scope: Scope

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op in self.waiting:
            barrier = BarrierOp.make(location=op.location, scope=self.scope)
            rewriter.insert(barrier, InsertPoint.before(op))


class _Synchronizer:
    def __init__(
        self, program: ProgramOp, kernel: KernelOp, storages: set[SSAValue | None]
    ) -> None:
        self._kernel = kernel
        self._storages = storages
        self._shape = LaunchShape(kernel, program.facts())
        self._dependences = Dependences(program, self._shape, trusting=True)

    def run(self) -> None:
        nodes = self._outline()
        self._refuse_grid_dependences(nodes)
        # A cluster barrier also does the work of a block barrier, so those go in first.
        if self._shape.ids([Binding.CLUSTER_X]):
            self._synchronize(Scope.CLUSTER, nodes)
            self._await_peer_stores()
            nodes = self._outline()
        self._synchronize(Scope.BLOCK, nodes)

    def _outline(self) -> list[Node]:
        return outline(self._kernel, self._shape, self._storages)

    def _synchronize(self, scope: Scope, nodes: list[Node]) -> None:
        while True:
            waiting = self._plan(scope, nodes)
            obstacle = next(self._obstacles(scope, nodes, waiting), None)
            if obstacle is None:
                break
            _remove_obstacle(obstacle)
            nodes = self._outline()
        if waiting:
            walker = PatternRewriteWalker(BarrierBefore(waiting, scope), apply_recursively=False)
            walker.rewrite_region(self._kernel.body)

    def _plan(self, scope: Scope, nodes: list[Node]) -> list[Operation]:
        waiting: list[Operation] = []

        def judge(op: Operation, earlier: Sites, later: Sites, loops: tuple[str, ...]) -> bool:
            needed = any(
                self._dependences.within(scope, a, b, loops) for b in later for a in earlier
            )
            if needed:
                waiting.append(op)
            return needed

        BarrierFlow(self._shape.facts, set(barriers_for(scope, nodes)), judge).summarize(nodes)
        return waiting

    def _obstacles(
        self, scope: Scope, nodes: list[Node], waiting: list[Operation]
    ) -> Iterator[ForOp | IfOp]:
        """Control flow that parts threads which have to meet inside it."""
        for op in waiting:
            yield from divergent_ancestors(op, scope, self._shape)
        yield from self._racing_branches(scope, nodes, ())

    def _racing_branches(
        self, scope: Scope, nodes: list[Node], loops: tuple[str, ...]
    ) -> Iterator[IfOp]:
        """Those in which some threads run `then` while others, in `else`, touch the same memory."""
        for node in nodes:
            if isinstance(node, Loop):
                yield from self._racing_branches(scope, node.body, (*loops, node.variable))
            elif isinstance(node, Branch):
                if node.then and node.otherwise and diverges(node.op, scope, self._shape):
                    first, second = list(all_touches(node.then)), list(all_touches(node.otherwise))
                    if any(
                        self._dependences.within(scope, a.site, b.site, loops)
                        for a in first
                        for b in second
                    ):
                        yield node.op
                yield from self._racing_branches(scope, node.then + node.otherwise, loops)

    def _await_peer_stores(self) -> None:
        """A block may not end while a peer still writes to its shared memory."""
        nodes = self._outline()
        barriers = set(barriers_for(Scope.CLUSTER, nodes))
        last = BarrierFlow(self._shape.facts, barriers, lambda *_: False).summarize(nodes).tail
        if any(site.peer is not None for site in last):
            barrier = BarrierOp.make(location=self._kernel.location, scope=Scope.CLUSTER)
            self._kernel.block.add_op(barrier)

    def _refuse_grid_dependences(self, nodes: list[Node]) -> None:
        ops = {touch.site: touch.op for touch in all_touches(nodes) if not touch.site.is_shared}
        for write, op in ops.items():
            for other in ops if write.effect is not Effect.READ else ():
                if other.effect is not write.effect and self._dependences.certain_between_blocks(
                    write, other
                ):
                    name = write.buffer.name_hint
                    complaint = (
                        f"in kernel {self._kernel.title.data}, one block {write.effect.value} an "
                        f"element of {'%' + name if name else 'global memory'} that another "
                        f"{other.effect.value}; no barrier joins blocks, so use two kernels"
                    )
                    raise FusionError(describe(op, complaint))


def _remove_obstacle(control: ForOp | IfOp) -> None:
    if isinstance(control, ForOp):
        complaint = (
            f"loop {control.variable.data} needs a barrier inside, but its extent "
            f"{control.extent.data} differs between threads: give it one extent and a guard"
        )
        raise FusionError(describe(control, complaint))
    if any(isinstance(op, Collective) for op in control.walk()):
        complaint = (
            f"the branch on {control.guard.text()} needs a barrier inside, but only some threads "
            "take it and it holds a collective: move the collective out"
        )
        raise FusionError(describe(control, complaint))
    dissolve(control)


def _communicates(storage: SSAValue | None, effects: set[Effect]) -> bool:
    """A schedule gives each element of global memory one writer, or says that it has not."""
    shared = storage is None or buffer_of(storage).space is Space.SHARED
    return shared or (len(effects) > 1 and bool(effects & {Effect.READ, Effect.ACCUMULATE}))


def _stored_twice(kernel: KernelOp) -> set[SSAValue | None]:
    stores = (op for op in kernel.body.walk() if isinstance(op, StoreOp | CopyOp))
    memory = (op.operands[1] for op in stores if buffer_of(op.operands[1]).space is Space.GLOBAL)
    return {storage for storage, count in Counter(map(storage_key, memory)).items() if count > 1}


def synchronize(program: ProgramOp, kernel: KernelOp) -> None:
    """Give `kernel` the barriers that it lacks."""
    storages = {s for s, effects in memory_effects(kernel).items() if _communicates(s, effects)}
    if kernel.scheduler is None:  # a person may clear a buffer, and then store to a part of it
        storages |= _stored_twice(kernel)
    if storages:
        _Synchronizer(program, kernel, storages).run()


@dataclass(frozen=True)
class InsertSyncs(ProgramPass):
    """Insert the barriers that dependences between threads need, as few and as late as can be."""

    name = "insert-syncs"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, KernelOp):
            synchronize(program, kernel)
