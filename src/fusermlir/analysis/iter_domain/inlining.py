"""How deep in its readers' loops each stage can lie, and in what order the stages then run.

Loops are decided from the outside in. At each depth a stage, readers first, tries to share one loop
with all its readers, and so with all that those already share it with. It is judged against that
loop nest, the one its readers really end up in, and not pair by pair. Joining two loops can keep
two others apart, so the rolled ones go first: what crosses them needs the large buffers.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from typing import TypeAlias

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import SUMMARIES, Geometry, is_collective
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.iter_domain import Stage, binding_of, extent_of, name_of, roots_of
from fusermlir.index import Facts

_LARGEST_BUFFER = 128  # elements; a stage that would need more is recomputed instead

_Loop: TypeAlias = list[Stage]  # the stages that share one loop


def readers_in(kernel: fiter.KernelOp) -> dict[Stage, list[Stage]]:
    """Each stage, and those that read it, in the kernel's order."""
    readers: dict[Stage, list[Stage]] = {stage: [] for stage in kernel.stages()}
    for stage in readers:
        for producer in stage.producers:
            readers[producer].append(stage)
    return readers


def _exchanged(stages: list[Stage]) -> set[Stage]:
    """Those that a barrier follows. A product's tiles have waits of their own."""
    tiles = not any(isinstance(stage, fiter.ContractOp) for stage in stages)
    return {s for s in stages if is_collective(s) or (tiles and s.space.data is Space.SHARED)}


def _taking_turns(kernel: fiter.KernelOp, facts: Facts) -> set[SSAValue]:
    """The loops whose steps pass through one laid-out buffer, so that each must finish with it."""
    staged = [s for s in kernel.stages() if isinstance(s, fiter.CopyOp) and s.layout is not None]
    if not staged:
        return set()
    geometry = Geometry(kernel, facts)
    apart = ((stage, geometry.determined_by(geometry.buffer_axes(stage))) for stage in staged)
    return {loop for stage, known in apart for loop in stage.loops if loop not in known}


def loops_to_recompute_in(
    stage: Stage, readers: list[Stage], facts: Facts
) -> tuple[SSAValue, ...] | None:
    """The readers' loops, if `stage` lacks some of them and would need a large buffer outside."""
    own = stage.loops
    if not own or not readers or stage.limit is not None:
        return None
    theirs = readers[0].loops
    shared = next(
        (d for d, (a, b) in enumerate(zip(own, theirs, strict=False)) if a is not b), None
    )
    if shared is None or [axis for axis in theirs if axis in own] != list(own):
        return None
    if not set(stage.axes) <= set(readers[0].axes):
        return None  # bound otherwise, it may already run through such a loop's axis
    room = math.prod(facts.simplify(extent_of(a)).constant or math.inf for a in own[shared:])
    wider = theirs[: theirs.index(own[-1]) + 1]
    agreed = all(reader.loops[: len(wider)] == wider for reader in readers)
    return wider if room > _LARGEST_BUFFER and agreed else None


class Inlining:
    """`positions` has the loops that each stage shares, and `obstacles` why it shares no more."""

    def __init__(self, kernel: fiter.KernelOp, facts: Facts) -> None:
        self._readers, self._taking_turns = readers_in(kernel), _taking_turns(kernel, facts)
        stages = list(self._readers)
        self._number = {stage: number for number, stage in enumerate(stages)}
        self._loops = {stage: stage.loops for stage in stages}
        self._exchanges: dict[Stage, int] = {}  # how many between threads lead up to it
        exchanged = _exchanged(stages)
        for stage in stages:
            behind = (self._exchanges[p] + (p in exchanged) for p in stage.producers)
            self._exchanges[stage] = max(behind, default=0)
        self.positions = dict.fromkeys(stages, 0)
        self.obstacles: dict[Stage, str] = {}
        self.order = self._nest(stages, 0)

    def _nest(self, stages: list[Stage], depth: int) -> list[Stage]:
        """Order `stages`, which all sit in the same `depth` loops."""
        if len(stages) == 1:
            return stages
        loop_of = {stage: [stage] for stage in stages}
        read = (stage for stage in reversed(stages) if self._readers[stage])
        movable = [s for s in read if self.positions[s] == depth < len(self._loops[s])]
        unrolled = {s: None for s in movable if binding_of(self._loops[s][depth]).is_unrolled}
        for stage in movable:
            if stage not in unrolled:
                self._try_to_inline(stage, loop_of, depth)
        # A rolled loop may now hold both what a stage reads and what follows from its readers.
        is_entangled = any(len(loop) > 1 for loop in loop_of.values())
        for stage in unrolled:
            self._try_to_inline(stage, loop_of, depth, is_entangled)
        return [stage for loop in self._sorted(loop_of) for stage in self._nest(loop, depth + 1)]

    def _try_to_inline(
        self, stage: Stage, loop_of: dict[Stage, _Loop], depth: int, is_entangled: bool = False
    ) -> None:
        readers = self._readers[stage]
        obstacle = next(filter(None, (self._obstacle(stage, r, depth) for r in readers)), None)
        if stage.limit is not None and stage.limit.data <= depth:
            obstacle = "that is its limit"
        parts = [] if obstacle else list({id(loop_of[r]): loop_of[r] for r in readers}.values())
        joined = [*parts, loop_of[stage]] if parts and is_entangled else parts
        if len(joined) > 1 and not self._can_fuse(joined, loop_of, depth):
            obstacle = "its readers are in loops that cannot be one"
        if obstacle:
            self.obstacles[stage] = obstacle
            return
        whole = max(parts, key=len)
        for member in [stage, *(m for part in parts if part is not whole for m in part)]:
            whole.append(member)
            loop_of[member] = whole
        self.positions[stage] = depth + 1

    def _obstacle(self, producer: Stage, reader: Stage, depth: int) -> str | None:
        """What keeps the two from sharing the producer's loop at `depth`."""
        loop = self._loops[producer][depth : depth + 1]
        if not loop or loop != self._loops[reader][depth : depth + 1]:
            return "a reader has another loop there"
        binding = binding_of(loop[0])
        if isinstance(producer, SUMMARIES) and name_of(loop[0]) in producer.over.data:
            return "it reduces the next loop"
        if binding.is_unrolled and is_collective(producer) and loop[0] not in self._taking_turns:
            return "one exchange between threads serves its whole buffer"
        if isinstance(reader, fiter.CopyOp):
            changed = {name for name, _ in reader.substitutions.data}
            if changed.intersection(map(name_of, roots_of(loop[0]))):
                return "a copy reads it at another index"
        moves = isinstance(producer, fiter.AccessStage) or isinstance(reader, fiter.AccessStage)
        return (
            "a wide access takes all lanes at once" if moves and binding is Binding.LANES else None
        )

    def _can_fuse(self, parts: list[_Loop], loop_of: dict[Stage, _Loop], depth: int) -> bool:
        """No read between the parts forbids it, and nothing has to run between them."""
        fused, seen = {id(part) for part in parts}, set()
        waiting = list(parts)
        while waiting:
            loop = waiting.pop()
            for producer in loop:
                for reader in self._readers[producer]:
                    target = loop_of.get(reader, loop)
                    if target is loop:
                        continue
                    if id(target) in fused:
                        if id(loop) not in fused or self._obstacle(producer, reader, depth):
                            return False
                    elif id(target) not in seen:
                        seen.add(id(target))
                        waiting.append(target)
        return True

    def _sorted(self, loop_of: dict[Stage, _Loop]) -> list[_Loop]:
        """Producers first, and all that can precede a collective before it, to share a barrier."""
        loops = {id(loop): loop for loop in loop_of.values()}
        later: defaultdict[int, list[int]] = defaultdict(list)
        needs = dict.fromkeys(loops, 0)
        for key, loop in loops.items():
            loop.sort(key=self._number.__getitem__)
            for reader in (r for stage in loop for r in self._readers[stage]):
                if loop_of.get(reader, loop) is not loop:
                    later[key].append(id(loop_of[reader]))
                    needs[id(loop_of[reader])] += 1

        def rank(key: int) -> tuple[int, bool, int, int]:
            loop = loops[key]
            computes = not all(isinstance(stage, fiter.LoadOp) for stage in loop)
            return (
                max(self._exchanges[stage] for stage in loop),
                computes,
                self._number[loop[0]],
                key,
            )

        ready = sorted(rank(key) for key in loops if not needs[key])
        ordered = []
        while ready:
            key = heapq.heappop(ready)[-1]
            ordered.append(loops[key])
            for successor in later[key]:
                needs[successor] -= 1
                if not needs[successor]:
                    heapq.heappush(ready, rank(successor))
        return ordered
