"""Orders a kernel's stages, and puts each as deep in its readers' loops as is legal.

Loops are decided from the outside in. At each depth a stage, readers first, tries to share one loop
with all its readers, and so with all that those already share it with. It is judged against that
loop nest, the one its readers really end up in, and not pair by pair.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)

from fusermlir.analysis.iter_domain.geometry import is_collective
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import Stage, binding_of, extent_of, name_of, roots_of
from fusermlir.index import Facts
from fusermlir.passes.base import ProgramPass, kernels

_LARGEST_BUFFER = 128  # elements; a stage that would need more is recomputed instead


class _Nesting:
    def __init__(self, stages: list[Stage], facts: Facts) -> None:
        self._number = {stage: number for number, stage in enumerate(stages)}
        self._readers: dict[Stage, list[Stage]] = {stage: [] for stage in stages}
        self._level: dict[Stage, int] = {}  # how many collectives lead up to it
        for stage in stages:
            producers = [v.owner for v in stage.reads if isinstance(v.owner, Stage)]
            for producer in dict.fromkeys(producers):
                self._readers[producer].append(stage)
            self._level[stage] = max(
                (self._level[p] + is_collective(p) for p in producers), default=0
            )
        self.loops = {stage: stage.loops for stage in stages}
        for stage in reversed(stages):
            self._adopt_outer_loops(stage, facts)
        self.positions = dict.fromkeys(stages, 0)
        self.order = self._nest(stages, 0)

    def _adopt_outer_loops(self, stage: Stage, facts: Facts) -> None:
        """Recompute a stage in loops that it lacks, if keeping it outside takes too much room."""
        own, readers = self.loops[stage], self._readers[stage]
        if not own or not readers or stage.limit is not None:
            return
        theirs = self.loops[readers[0]]
        shared = next(
            (d for d, (a, b) in enumerate(zip(own, theirs, strict=False)) if a is not b), None
        )
        if shared is None or [axis for axis in theirs if axis in own] != list(own):
            return
        if not set(stage.axes) <= {*readers[0].axes, *theirs}:
            return  # bound otherwise, it may already run through such a loop's axis
        room = math.prod(facts.simplify(extent_of(a)).constant or math.inf for a in own[shared:])
        wider = theirs[: theirs.index(own[-1]) + 1]
        if room > _LARGEST_BUFFER and all(self.loops[r][: len(wider)] == wider for r in readers):
            self.loops[stage] = wider

    def _may_share(self, producer: Stage, reader: Stage, depth: int) -> bool:
        loop = self.loops[producer][depth : depth + 1]
        if not loop or loop != self.loops[reader][depth : depth + 1]:
            return False
        binding = binding_of(loop[0])
        if isinstance(producer, fiter.ReduceOp) and name_of(loop[0]) in producer.over.data:
            return False
        if binding.is_unrolled and is_collective(producer):
            return False  # one exchange for the whole buffer
        if isinstance(reader, fiter.CopyOp):
            changed = {name for name, _ in reader.substitutions.data}
            if changed.intersection(map(name_of, roots_of(loop[0]))):
                return False
        moves = isinstance(producer, fiter.AccessStage) or isinstance(reader, fiter.AccessStage)
        return not (moves and binding is Binding.LANES)

    def _nest(self, stages: list[Stage], depth: int) -> list[Stage]:
        """Order `stages`, which all sit in the same `depth` loops."""
        if len(stages) == 1:
            return stages
        loop_of = {stage: [stage] for stage in stages}  # the stages in each loop at this depth
        for stage in reversed(stages):
            readers = self._readers[stage]
            deeper = self.positions[stage] == depth and (
                stage.limit is None or stage.limit.data > depth
            )
            if readers and deeper and all(self._may_share(stage, r, depth) for r in readers):
                parts = list({id(loop_of[r]): loop_of[r] for r in readers}.values())
                if len(parts) == 1 or self._can_fuse(parts, loop_of, depth):
                    whole = max(parts, key=len)
                    for member in [
                        stage,
                        *(m for part in parts if part is not whole for m in part),
                    ]:
                        whole.append(member)
                        loop_of[member] = whole
                    self.positions[stage] = depth + 1
        return [stage for loop in self._sorted(loop_of) for stage in self._nest(loop, depth + 1)]

    def _can_fuse(
        self, parts: list[list[Stage]], loop_of: dict[Stage, list[Stage]], depth: int
    ) -> bool:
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
                        if id(loop) not in fused or not self._may_share(producer, reader, depth):
                            return False
                    elif id(target) not in seen:
                        seen.add(id(target))
                        waiting.append(target)
        return True

    def _sorted(self, loop_of: dict[Stage, list[Stage]]) -> list[list[Stage]]:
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
            return max(self._level[stage] for stage in loop), computes, self._number[loop[0]], key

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


@dataclass
class _SetPosition(RewritePattern):
    nesting: _Nesting

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, Stage):
            return
        loops = self.nesting.loops[op]
        if len(loops) != len(op.loops):
            bound: list[SSAValue] = [axis for axis in op.axes if axis not in loops]
            nest = rewriter.insert(fiter.NestOp.make([*bound, *loops]))
            op.move_to(named(nest.result, "nest"))
        op.set(position=self.nesting.positions[op])
        rewriter.notify_op_modified(op)


def inline_most(kernel: fiter.KernelOp, facts: Facts) -> None:
    nesting = _Nesting(kernel.stages(), facts)
    for stage in nesting.order:
        kernel.block.add_op(kernel.block.detach_op(stage))
    PatternRewriteWalker(_SetPosition(nesting), apply_recursively=False).rewrite_region(kernel.body)


@dataclass(frozen=True)
class MaxInlinePosition(ProgramPass):
    """Give each stage the deepest legal position in its readers' loops, which sizes its buffer.

    No reader of a reduction lands in a loop that it reduces, no load or store shares a `lanes`
    loop, and a stage's `limit` is respected. What must outlive a reduction so stays outside.
    """

    name = "max-inline-position"
    level = "iter"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, fiter.KernelOp):
            inline_most(kernel, program.facts())
