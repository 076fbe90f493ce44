"""Where a kernel's threads have to wait, and for what."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from itertools import combinations_with_replacement, product
from typing import NamedTuple

from xdsl.ir import Operation

from fusermlir.analysis.loop.barrier_flow import BarrierFlow, Sites, barriers_for
from fusermlir.analysis.loop.dependence import Dependences
from fusermlir.analysis.loop.divergence import divergent_ancestors, diverges
from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.memory_sites import (
    Branch,
    Finish,
    Loop,
    Node,
    Site,
    all_touches,
    leaves,
    outline,
)
from fusermlir.analysis.loop.storage import written_storages
from fusermlir.dialects.effects import Effect
from fusermlir.dialects.hardware import Scope
from fusermlir.dialects.host import program_of, storage_of
from fusermlir.dialects.loop import ForOp, IfOp, KernelOp

Conflict = Callable[[Site, Site, tuple[str, ...]], bool]


class Hazard(NamedTuple):
    """Two accesses that may meet."""

    earlier: Site
    later: Site

    def describe(self, first: str, second: str) -> str:
        name = self.earlier.buffer.name_hint
        memory = (
            f"%{name}" if name else "shared memory" if self.later.is_shared else "global memory"
        )
        return (
            f"{first} {self.earlier.effect.value} an element of {memory} that {second} "
            f"{self.later.effect.value}"
        )


class Hazards:
    """Of a kernel as it is now. After a change to it, ask a new one."""

    def __init__(self, kernel: KernelOp) -> None:
        self._kernel = kernel
        self.written = written_storages(kernel)
        self._contested = self.written - set(map(storage_of, kernel.private))
        self.barriers = cache(self._barriers)

    def __bool__(self) -> bool:
        """Whether there is anything to ask about: most kernels only write what is private."""
        return bool(self._contested)

    @cached_property
    def shape(self) -> LaunchShape:
        return LaunchShape(self._kernel, program_of(self._kernel).facts())

    @cached_property
    def dependences(self) -> Dependences:
        return Dependences(self._kernel, self.shape)

    @cached_property
    def _nodes(self) -> list[Node]:
        return outline(self._kernel, self.shape, self._contested)

    @cached_property
    def all_nodes(self) -> list[Node]:
        """The outline of all that the kernel writes, be it private or not."""
        return outline(self._kernel, self.shape, self.written)

    @property
    def scopes(self) -> list[Scope]:
        """The widest first, since its barriers also do the work of the others'."""
        wide = Scope.GRID if self._kernel.cooperative.data else Scope.CLUSTER
        return [wide, Scope.BLOCK] if self.shape.ids(wide.dimensions) else [Scope.BLOCK]

    def _waiting(
        self, nodes: list[Node], fences: set[Operation], conflict: Conflict
    ) -> dict[Operation, Hazard]:
        found: dict[Operation, Hazard] = {}

        def judge(op: Operation, earlier: Sites, later: Sites, loops: tuple[str, ...]) -> bool:
            pairs = (Hazard(a, b) for b in later for a in earlier if conflict(a, b, loops))
            if (hazard := next(pairs, None)) is not None:
                found[op] = hazard
            return hazard is not None

        BarrierFlow(self.shape.facts, fences, judge).summarize(nodes)
        return found

    def _barriers(self, scope: Scope) -> dict[Operation, Hazard]:
        """The statements that need a barrier of `scope` first: as few and as late as can be."""
        return self._waiting(
            self._nodes,
            set(barriers_for(scope, self._nodes)),
            lambda a, b, loops: self.dependences.within(scope, a, b, loops),
        )

    def unfinished(self) -> dict[Operation, Hazard]:
        """The statements that must wait for an access that is still under way."""
        if all(site.finished for _, site in all_touches(self._nodes)):
            return {}

        def conflict(a: Site, b: Site, loops: tuple[str, ...]) -> bool:
            if a.finished or a.effect.commutes_with(b.effect):
                return False
            if a == b:
                return self.dependences.repeats(a, loops)
            return not self.dependences.disjoint(a, b, loops)

        nodes = self.all_nodes
        return self._waiting(
            nodes, {n.op for n in leaves(nodes) if isinstance(n, Finish)}, conflict
        )

    def obstacles(self, scope: Scope) -> list[ForOp | IfOp]:
        """The loops and branches that part threads which have to meet inside them."""
        around = (divergent_ancestors(op, scope, self.shape) for op in self.barriers(scope))
        found = [control for controls in around for control in controls]
        return [*found, *self._racing_branches(scope, self._nodes, ())]

    def _racing_branches(
        self, scope: Scope, nodes: list[Node], loops: tuple[str, ...]
    ) -> Iterator[IfOp]:
        """Those in which some threads run `then` while others, in `else`, touch the same memory."""
        for node in nodes:
            if isinstance(node, Loop):
                yield from self._racing_branches(scope, node.body, (*loops, node.variable))
            elif isinstance(node, Branch):
                if node.then and node.otherwise and diverges(node.op, scope, self.shape):
                    pairs = product(all_touches(node.then), all_touches(node.otherwise))
                    if any(self.dependences.within(scope, a, b, loops) for (_, a), (_, b) in pairs):
                        yield node.op
                yield from self._racing_branches(scope, node.then + node.otherwise, loops)

    def ends_before_its_peers(self) -> bool:
        """Whether a block may end while another still writes to its shared memory."""
        barriers = set(barriers_for(Scope.CLUSTER, self._nodes))
        flow = BarrierFlow(self.shape.facts, barriers, lambda *_: False)
        return any(site.peer is not None for site in flow.summarize(self._nodes).tail)

    @cached_property
    def _global(self) -> dict[Site, Operation]:
        return {site: op for op, site in all_touches(self._nodes) if not site.is_shared}

    def placing_variables(self) -> set[str]:
        """What decides where the blocks touch global memory that is not private."""
        exprs = [extent for _, extent in self.shape.ranges] if self._global else []
        for site in self._global:
            exprs += [site.start, *(c.expr for c in site.guard), *dict(site.ranges).values()]
        return set().union(*(expr.variables for expr in exprs))

    def between_blocks(self, sizes: Mapping[str, int]) -> tuple[Operation, Hazard] | None:
        """A write that, at these sizes, is seen to meet another block's access."""
        for pair in combinations_with_replacement(self._global, 2):
            write, other = sorted(pair, key=lambda site: site.effect is Effect.READ)
            if self.dependences.seen_between_blocks(write, other, sizes):
                return self._global[write], Hazard(write, other)
        return None
