"""Whether two accesses may touch the same memory from different threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from fusermlir.analysis.loop.footprints import counted_apart, witnessed
from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.memory_sites import Site
from fusermlir.analysis.loop.separation import proved_apart, proved_disjoint
from fusermlir.analysis.loop.storage import bytes_spanned, first_byte
from fusermlir.dialects.hardware import BLOCK, GRID, HARDWARE_IDS, Binding, Scope
from fusermlir.dialects.host import storage_of
from fusermlir.dialects.loop import KernelOp
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import Expr, dot, minimum

_FEW_POINTS = 4096  # counting these is quicker than a proof
_MANY_POINTS = 1 << 16  # a block's shared memory holds fewer words


class Dependences:
    """Answers for one kernel. "No" is proved for all the sizes that its program accepts."""

    def __init__(self, kernel: KernelOp, shape: LaunchShape) -> None:
        self._shape = shape
        self._private = set(map(storage_of, kernel.private))
        self._answers: dict[object, bool] = {}
        self._spans: dict[SSAValue, tuple[Expr, Expr]] = {}

    def within(self, scope: Scope, earlier: Site, later: Site, loops: tuple[str, ...]) -> bool:
        """Whether a barrier of `scope` must part two accesses in one iteration of `loops`."""
        if earlier.storage is not later.storage or earlier.effect.commutes_with(later.effect):
            return False
        key = (scope, earlier, later, loops)
        if key not in self._answers:
            alike = [dimension for dimension in HARDWARE_IDS if dimension not in scope.spanned]
            common, ids = self._shape.ids(alike) + loops, self._shape.ids(scope.dimensions)
            private = earlier.is_shared and earlier.peer is None and later.peer is None
            local = scope is not Scope.BLOCK and private
            self._answers[key] = not local and self._may_meet(earlier, later, common, ids)
        return self._answers[key]

    def seen_between_blocks(self, a: Site, b: Site, sizes: Mapping[str, int]) -> bool:
        """Whether, at these sizes, blocks that no barrier can join are seen to meet."""
        ids, apart = self._shape.ids(GRID), a.storage is not b.storage or a.is_shared
        if not ids or apart or a.anywhere or b.anywhere or a.effect.commutes_with(b.effect):
            return False
        return witnessed(a, b, self._shape.facts, sizes, ids)

    def disjoint(self, a: Site, b: Site, loops: tuple[str, ...]) -> bool:
        """Whether no threads of a cluster, not even one alone, touch the same byte in both."""
        if a.storage is not b.storage or self._in_separate_buffers(a, b):
            return True
        common = self._shape.ids(GRID) + loops
        return not (a.anywhere or b.anywhere) and proved_disjoint(a, b, self._shape.facts, common)

    def repeats(self, site: Site, loops: tuple[str, ...]) -> bool:
        """Whether two threads, or two steps of one, may touch the same byte at `site`."""
        steps = (name for name, _ in site.ranges if name not in loops)
        common, ids = self._shape.ids(GRID) + loops, (*self._shape.ids(BLOCK), *steps)
        common += self._shape.ids([Binding.CLUSTER_X])
        return site.anywhere or not proved_apart(site, site, self._shape.facts, common, ids)

    def private(self, a: Site, b: Site, loops: tuple[str, ...]) -> bool:
        """Whether two accesses share an element only within one thread."""
        if a.storage is not b.storage:
            return True
        ids = self._shape.ids((*BLOCK, Binding.CLUSTER_X) if a.is_shared else HARDWARE_IDS)
        if a.is_shared and a.peer is None and b.peer is None:
            ids = self._shape.ids(BLOCK)
        common = tuple(name for name in self._shape.ids(HARDWARE_IDS) if name not in ids)
        return not self._may_meet(a, b, common + loops, ids)

    def _in_separate_buffers(self, a: Site, b: Site) -> bool:
        if a.buffer is b.buffer:
            return False
        (start_a, end_a), (start_b, end_b) = self._span(a.buffer), self._span(b.buffer)
        facts = self._shape.facts
        return facts.nonnegative(start_b - end_a) or facts.nonnegative(start_a - end_b)

    def _span(self, buffer: SSAValue) -> tuple[Expr, Expr]:
        if buffer not in self._spans:
            facts, first = self._shape.facts, first_byte(buffer)
            _, shape, strides, *_ = buffer_of(buffer)
            falling = tuple(facts.simplify(minimum(stride, 0)) for stride in strides)
            before = dot(tuple(extent - 1 for extent in shape), falling) * dtype_of(buffer).itemsize
            self._spans[buffer] = (first + before, first + bytes_spanned(buffer, facts))
        return self._spans[buffer]

    def _may_meet(self, a: Site, b: Site, common: Sequence[str], ids: Sequence[str]) -> bool:
        facts = self._shape.facts
        if not ids or a.storage in self._private or self._in_separate_buffers(a, b):
            return False
        if a.anywhere or b.anywhere:
            return True
        apart = counted_apart(a, b, facts, common, ids, _FEW_POINTS)
        if apart is None:
            apart = proved_apart(a, b, facts, common, ids)
            apart = apart or counted_apart(a, b, facts, common, ids, _MANY_POINTS)
        return not apart
