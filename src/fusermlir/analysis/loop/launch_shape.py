"""The launch that a kernel's hardware loops ask for, and which of its threads run a store."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import reduce

from xdsl.ir import Block

from fusermlir.analysis.loop.storage import memory_accesses
from fusermlir.dialects.base import describe
from fusermlir.dialects.effects import Access
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding, Space
from fusermlir.dialects.loop import BindOp, ForOp, KernelOp, LetOp
from fusermlir.errors import FusionError
from fusermlir.index import ONE, Expr, Facts, Guard, below, equal, maximum, var


class LaunchShape:
    """The largest extent on each hardware dimension, whether declared or asked for by a loop."""

    def __init__(self, kernel: KernelOp, facts: Facts) -> None:
        self.declared: dict[Binding, Expr] = dict(kernel.launch.data)
        self.has_loops = False
        self._wanted = {dimension: [extent] for dimension, extent in self.declared.items()}
        # For each store, the dimensions that it is bound to.
        self._writers: dict[frozenset[Binding], None] = {}
        self._scan(kernel.block, facts.with_ranges(kernel.hardware_ranges()), {}, frozenset())
        self.extents: dict[Binding, Expr] = {}
        for dimension in HARDWARE_IDS:
            if wanted := self._wanted.get(dimension):
                outside = any(dimension not in bound for bound in self._writers)
                if outside and dimension not in self.declared:
                    wanted.append(ONE)  # index 0 has work even if the loops have none
                largest = reduce(maximum, dict.fromkeys(wanted))
                self.extents[dimension] = facts.simplify(largest) if len(wanted) > 1 else largest
        self.ranges = tuple((HARDWARE_IDS[d], extent) for d, extent in self.extents.items())
        self.facts = facts.with_ranges(self.ranges)

    def ids(self, dimensions: Collection[Binding]) -> tuple[str, ...]:
        """The ids of those of `dimensions` that have more than one index."""
        wide = (d for d, extent in self.extents.items() if extent is not ONE)
        return tuple(HARDWARE_IDS[d] for d in wide if d in dimensions)

    def inside(self, dimension: Binding, extent: Expr) -> Guard:
        """Which indices run a loop of `extent`."""
        if extent is self.extents[dimension]:
            return ()
        condition = below(var(HARDWARE_IDS[dimension]), extent)
        return () if self.facts.prove(condition) else (condition,)

    def writers(self, access: Access, bound: Collection[Binding]) -> Guard:
        """Which threads run a store that is bound to `bound`: index 0 of the other dimensions."""
        space = access.space
        if not access.writes or space is Space.REGISTER:
            return ()
        sharing: Collection[Binding] = HARDWARE_IDS
        if space is Space.SHARED:
            sharing = BLOCK if access.peer is None else (*BLOCK, Binding.CLUSTER_X)
        return self.first_of_the_others(bound, sharing)

    def first_of_the_others(
        self, bound: Collection[Binding], among: Collection[Binding] = HARDWARE_IDS
    ) -> Guard:
        idle = [d for d in among if d not in bound and d not in self.declared]
        return tuple(equal(var(name), 0) for name in self.ids(idle))

    def _scan(
        self, block: Block, facts: Facts, lets: Mapping[str, Expr], bound: frozenset[Binding]
    ) -> None:
        lets = dict(lets)
        for op in block.ops:
            if isinstance(op, LetOp):
                lets[op.variable.data] = op.value.data.substitute(lets)
            elif isinstance(op, BindOp):
                facts = facts.with_range(op.variable.data, op.extent.data.substitute(lets))
            elif isinstance(op, ForOp):
                extent, binding, inner = op.extent.data.substitute(lets), op.binding.data, bound
                if binding.is_hardware:
                    self._want(op, facts.extreme(extent, upper=True))
                    inner = bound | {binding}
                self._scan(op.block, facts.with_range(op.variable.data, extent), lets, inner)
            elif op.regions:
                for region in op.regions:
                    self._scan(region.block, facts, lets, bound)
            elif bound not in self._writers and any(a.writes for a in memory_accesses(op)):
                self._writers[bound] = None

    def _want(self, loop: ForOp, largest: Expr | None) -> None:
        if largest is None:
            complaint = (
                f"cannot launch loop {loop.variable.data} on {loop.binding.data}: "
                f"its extent {loop.extent.data} has no bound that the host can compute"
            )
            raise FusionError(describe(loop, complaint))
        self.has_loops = True
        self._wanted.setdefault(loop.binding.data, []).append(largest)
