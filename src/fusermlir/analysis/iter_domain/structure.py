"""What a scheduler needs to know of an unscheduled kernel: its accesses and its reductions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.iter_domain import Stage, extent_of, name_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ONE, ZERO, Expr, const, dot, product, var

Roots = tuple[SSAValue, ...]

_PROBES = (1, 8)


@dataclass(frozen=True, eq=False)
class Access:
    """A load or store of global memory. Numbers are those of the example sizes.

    The `stage` touches `count` elements of `itemsize` bytes, each at an `offset` in elements.
    `strides` has its step along each root that it varies along. Where only a looked-up index varies
    with a root, that step may be anything, and `picked` has the stride of the axis that is indexed.
    """

    stage: fiter.LoadOp | fiter.StoreOp
    offset: Expr
    strides: dict[SSAValue, int]
    count: int
    itemsize: int
    picked: Mapping[SSAValue, int] = field(default_factory=dict)

    @property
    def loads(self) -> bool:
        """Whether it is a load."""
        return isinstance(self.stage, fiter.LoadOp)

    @property
    def innermost(self) -> SSAValue | None:
        """The root with the smallest stride; None if it varies along none."""
        return min(self.strides, key=self.strides.__getitem__, default=None)

    def start(self, roots: Iterable[SSAValue]) -> Expr:
        """The offset where all of `roots` are at 0."""
        return self.offset.substitute({name_of(root): ZERO for root in roots})

    @property
    def aligned(self) -> int:
        """How many elements its buffer's address is a multiple of."""
        return buffer_of(self.stage.buffer).align // self.itemsize

    def coefficient(self, root: SSAValue) -> Expr | None:
        """The stride along `root`, if the offset is linear in it and no guard or lookup cares."""
        name = name_of(root)
        minded = any(name in condition.variables for condition in self.stage.guard.data)
        if minded or any(root in lookup.owner.axes for lookup in self.stage.lookups):  # type: ignore[union-attr]
            return None
        part = self.offset.split_by({name})[0]
        scale = part.substitute({name: ONE})
        return scale if part is scale * var(name) else None


def depths(stages: Sequence[Stage]) -> dict[Stage, int]:
    """For each stage, how many reductions lie one behind another on the way to it."""
    depth: dict[Stage, int] = {}
    for stage in stages:
        behind = (depth[p] + isinstance(p, fiter.ReduceOp) for p in stage.producers)
        depth[stage] = max(behind, default=0)
    return depth


class Structure:
    """What a kernel with no schedule yet reads, writes and reduces. It changes nothing.

    - `roots` are its axes, and `sizes` is the program's `Sizes`.
    - `stages` are all its stages, producers first. `reductions` and `scans` are some of them.
    - `directions` are the distinct tuples of roots that are reduced over.
    - `behind[stage]` are the reductions that lead to a stage, and `depth[stage]` is how many of
      them lie one behind another.
    - `accesses` has an `Access` for each load and store. The `heavy` ones decide a schedule. The
      other loads, such as that of a broadcast, stay in cache, and are the `light_loads`.
    """

    def __init__(self, kernel: fiter.KernelOp, sizes: Sizes) -> None:
        self.kernel, self.sizes = kernel, sizes
        self.stages = kernel.stages()
        self.roots = kernel.roots()
        self.reductions = [stage for stage in self.stages if isinstance(stage, fiter.ReduceOp)]
        self.scans = [stage for stage in self.stages if isinstance(stage, fiter.AlongStage)]
        self.directions: list[Roots] = list(
            dict.fromkeys(stage.combined for stage in self.reductions)
        )
        self.depth = depths(self.stages)
        self.behind: dict[Stage, frozenset[fiter.ReduceOp]] = {}
        for stage in self.stages:
            producers = stage.producers
            direct = [p for p in producers if isinstance(p, fiter.ReduceOp)]
            self.behind[stage] = frozenset(direct).union(*(self.behind[p] for p in producers))
        self.accesses = [
            self._access(s) for s in self.stages if isinstance(s, fiter.LoadOp | fiter.StoreOp)
        ]
        most = max((access.count for access in self.accesses), default=1)
        widest = max((len(access.strides) for access in self.accesses), default=0)
        self.heavy = [a for a in self.accesses if a.count * 2 > most or len(a.strides) == widest]
        self.light_loads = [a for a in self.accesses if a.loads and a not in self.heavy]

    def _access(self, stage: fiter.LoadOp | fiter.StoreOp) -> Access:
        buffer, peek = buffer_of(stage.buffer), self.sizes.peek
        ranges = [(name_of(root), extent_of(root)) for root in self.roots]
        offset = self.sizes.facts.with_ranges(ranges).simplify(
            dot(stage.index.data, buffer.strides)
        )
        origin = dict.fromkeys(offset.variables - self.sizes.symbols, ZERO)

        def step(variable: SSAValue) -> int:
            # Where elements repeat, as in upsampling, the first step goes nowhere.
            first = offset.substitute(origin)
            ends = (offset.substitute(origin | {name_of(variable): const(n)}) for n in _PROBES)
            steps = (abs(peek(end - first)) // n for end, n in zip(ends, _PROBES, strict=True))
            return next(filter(None, steps), 1)

        strides, picked = {}, {}
        for root in stage.axes:
            if name_of(root) in offset.variables:
                strides[root] = step(root)
            elif picks := [each for each in stage.lookups if root in each.owner.axes]:  # type: ignore[union-attr]
                strides[root], picked[root] = peek(buffer.numel), max(map(step, picks))
        count = math.prod(peek(extent_of(root)) for root in strides)
        return Access(stage, offset, strides, count, buffer.dtype.itemsize, picked)

    def extent(self, roots: Iterable[SSAValue]) -> Expr:
        """The product of their extents."""
        return self.sizes.facts.simplify(product(map(extent_of, roots)))

    def main(self, *, loads: bool) -> Access:
        """The access that moves the most bytes; of the kind asked for, if one of those is heavy."""
        return max(self.heavy, key=lambda a: (a.loads == loads, a.count * a.itemsize))

    def in_memory_order(self, main: Access) -> Roots:
        """The roots from outermost to innermost, as `main` lays them out.

        If it looks up its innermost axis, no order gives it neighbours, so another access decides.
        """
        strides = {**main.strides, **main.picked}
        if main.picked and min(main.picked.values()) <= min(strides.values()):
            plain = (a for a in self.heavy if not a.picked and a.strides.keys() == strides.keys())
            if other := max(plain, key=lambda access: access.itemsize, default=None):
                strides = other.strides
        return tuple(sorted(self.roots, key=lambda root: -strides.get(root, math.inf)))

    def load_order(self) -> Roots:
        """The roots in the memory order of the main load."""
        return self.in_memory_order(self.main(loads=True))

    def lanes(self) -> int:
        """As many as the widest heavy element allows, so that a warp's accesses leave no gaps."""
        return max(WIDEST_ACCESS // max(access.itemsize for access in self.heavy), 1)

    def continues(self, access: Access, outer: SSAValue, run: Sequence[SSAValue]) -> bool:
        """Whether `outer` and the `run` of roots inside it are one axis to `access`."""
        step, unit = access.coefficient(outer), access.coefficient(run[-1])
        return (
            step is not None
            and unit is not None
            and self.sizes.facts.same(step, unit * self.extent(run))
        )

    def runs_through(self, access: Access, roots: Roots) -> bool:
        """Whether all of `roots` are one axis to `access`."""
        return all(self.continues(access, roots[n - 1], roots[n:]) for n in range(1, len(roots)))

    @property
    def is_crosswise(self) -> bool:
        """Whether it reduces the whole along rows and down columns, of one matrix or a batch."""
        whole = all(len(stage.axes) == len(self.roots) for stage in self.reductions)
        reduced = [root for direction in self.directions for root in direction]
        return whole and len(self.directions) == 2 and len({*reduced}) == len(reduced)

    @property
    def batch(self) -> Roots:
        """The roots that no reduction runs over."""
        return tuple(r for r in self.roots if not any(r in each for each in self.directions))

    def reuses(self, direction: Roots) -> bool:
        """Whether a reduction's result meets the roots that it ran over again."""
        return any(
            reduction.combined == direction
            for stage in self.stages
            if not set(direction).isdisjoint(stage.axes)
            for reduction in self.behind[stage]
        )

    def repeats(self, access: Access) -> bool:
        """Whether it meets its elements at several points each, as a broadcast or windows do."""
        extents = {root: self.sizes.peek(extent_of(root)) for root in self.roots}
        span = 1 + sum(stride * (extents[root] - 1) for root, stride in access.strides.items())
        return 2 * min(access.count, span) <= math.prod(extents.values())

    def loaded_bytes(self) -> int:
        """What the heavy loads read for one point, each buffer counted once."""
        return sum({a.stage.buffer: a.itemsize for a in self.heavy if a.loads}.values())

    def moved_bytes(self) -> int:
        """What the kernel must read and write at the example sizes, each buffer counted once."""
        peek = self.sizes.peek
        counts: Counter[tuple[SSAValue, bool]] = Counter()
        for access in self.accesses:
            counts[access.stage.buffer, access.loads] += access.count
        return sum(
            min(count, peek(buffer_of(buffer).numel)) * buffer_of(buffer).dtype.itemsize
            for (buffer, _), count in counts.items()
        )

    def is_regular(self, run: Sequence[SSAValue]) -> bool:
        """Whether each large buffer is gone through once, along memory, and with no guard."""
        once = len({(a.stage.buffer, a.loads) for a in self.heavy}) == len(self.heavy)
        along = all(not run or access.coefficient(run[-1]) is ONE for access in self.heavy)
        along = along and all(
            self.runs_through(access, tuple(run)) for access in self.accesses if access.strides
        )
        return once and along and not any(access.stage.guard.data for access in self.heavy)
