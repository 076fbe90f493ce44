"""Makes threads wait wherever two accesses may meet, and one of them writes.

`Hazards` finds those places from the effects that the ops declare. Each pattern here mends one
kind of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from fusermlir.analysis.loop.hazards import Hazard, Hazards
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import Scope
from fusermlir.dialects.host import ProgramOp, program_of
from fusermlir.dialects.loop import AsyncWaitOp, BarrierOp, Collective, ForOp, IfOp, KernelOp
from fusermlir.errors import FusionError
from fusermlir.index import Facts, equal, var
from fusermlir.passes.base import LoopPass, rewrite
from fusermlir.passes.editing.predication import dissolve
from fusermlir.passes.remarks import remark


@dataclass
class FinishAccesses(RewritePattern):
    """Waits for asynchronous accesses before the first statement that may meet one."""

    waiting: Mapping[Operation, Hazard]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op in self.waiting:
            rewriter.insert(AsyncWaitOp.make(location=op.location), InsertPoint.before(op))
            remark(op, f"waits: {self.waiting[op].describe('a copy under way', 'this')}")


@dataclass
class ReuniteThreads(RewritePattern):
    """Turns a branch that parts threads into guards, so that a barrier can stand inside it."""

    obstacle: ForOp | IfOp

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op is not self.obstacle:
            return
        if isinstance(op, ForOp):
            complaint = (
                f"loop {op.variable.data} needs a barrier inside, but its extent "
                f"{op.trips} differs between threads: give it one extent and a guard"
            )
            raise FusionError(describe(op, complaint))
        assert isinstance(op, IfOp)
        if any(isinstance(inner, Collective) for inner in op.walk()):
            complaint = (
                f"the branch on {op.guard.text()} needs a barrier inside, but only some threads "
                "take it and it holds a collective: move the collective out"
            )
            raise FusionError(describe(op, complaint))
        remark(op, "becomes guards: only some threads take it, and all must reach a barrier inside")
        rewriter.replace(op, (), dissolve(op))


@dataclass
class InsertBarrier(RewritePattern):
    """Puts a barrier before each statement that must wait for other threads."""

    waiting: Mapping[Operation, Hazard]
    scope: Scope

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op in self.waiting:
            barrier = BarrierOp.make(location=op.location, scope=self.scope)
            rewriter.insert(barrier, InsertPoint.before(op))
            remark(
                op, f"{self.scope} barrier: {self.waiting[op].describe('one thread', 'another')}"
            )


class OutlivePeers(RewritePattern):
    """Keeps a block from ending while a peer still writes to its shared memory."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: KernelOp, rewriter: PatternRewriter, /) -> None:
        if Hazards(op).ends_before_its_peers():
            barrier = BarrierOp.make(location=op.location, scope=Scope.CLUSTER)
            rewriter.insert(barrier, InsertPoint.at_end(op.block))


def synchronize(kernel: KernelOp) -> None:
    """Give `kernel` the waits and the barriers that it lacks."""
    if not (hazards := Hazards(kernel)):
        return
    if not kernel.cooperative.data:
        _keep_blocks_apart(kernel, hazards)
    if waiting := hazards.unfinished():
        rewrite(kernel, FinishAccesses(waiting))
        hazards = Hazards(kernel)
    for scope in hazards.scopes:
        while obstacles := hazards.obstacles(scope):
            rewrite(kernel, ReuniteThreads(obstacles[0]))
            hazards = Hazards(kernel)
        if waiting := hazards.barriers(scope):
            rewrite(kernel, InsertBarrier(waiting, scope))
        if scope is Scope.CLUSTER:
            rewrite(kernel, OutlivePeers())
        if scope is not Scope.BLOCK:
            hazards = Hazards(kernel)


def _keep_blocks_apart(kernel: KernelOp, hazards: Hazards) -> None:
    """No barrier joins its blocks. The program rules out other sizes at which they would meet."""
    program = program_of(kernel)
    example = program.example()
    if found := hazards.between_blocks(example):
        complaint = (
            f"in kernel {kernel.title.data}, {found[1].describe('one block', 'another')}; "
            "no barrier joins blocks, so use two kernels"
        )
        raise FusionError(describe(found[0], complaint))
    for name in sorted(hazards.placing_variables().intersection(example)):
        if any(map(hazards.between_blocks, _other_sizes(program, name))):
            Sizes(program).holds(equal(var(name), example[name]))
            remark(kernel, f"assumes {name} == {example[name]}: at other sizes its blocks race")


def _other_sizes(program: ProgramOp, name: str) -> Iterator[dict[str, int]]:
    """A few more that the program accepts, which differ from its example in `name`."""
    example = program.example()
    low, high = program.facts().bounds(var(name))
    size = example[name]
    for other in dict.fromkeys(
        (size + 1, size * 2, size * 16, size * 256, size - 1, size // 2, low, high)
    ):
        if isinstance(other, int) and other != size and 0 <= other < 1 << 31:
            sizes = {**example, name: other}
            if all(c.evaluate(sizes) for c in program.assumed.data if name in c.variables):
                yield sizes


class InsertSyncs(LoopPass):
    """Insert the barriers that dependences between threads need, as few and as late as can be.

    It orders a write against a read and against another write, and waits for asynchronous copies.
    An op that declares no effects is taken to touch all memory.
    """

    name = "insert-syncs"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        synchronize(kernel)
