"""Removes the guards, branches and loops that the known ranges decide."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.loop import BindOp, CopyOp, FaultOp, ForOp, IfOp, KernelOp, LetOp
from fusermlir.dialects.scalar import ApplyOp, ConstantOp, TestOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.tiles import TileCopyOp
from fusermlir.index import ONE, ZERO, Expr, Facts, Guard, below, const
from fusermlir.passes.base import LoopPass
from fusermlir.passes.editing.predication import inline_before, inline_region

_NEVER: Guard = (below(0, 0),)
_LONGEST_INLINED = 200  # characters; a chain of lets could otherwise double at each link


def _simplify_block(block: Block, facts: Facts, lets: Mapping[str, Expr]) -> None:
    lets = dict(lets)
    for op in list(block.ops):
        if isinstance(op, ApplyOp | ConstantOp) or not isinstance(op, Op):
            continue
        if lets:
            op.rewrite_expressions(lambda expr: expr.substitute(lets))
        op.rewrite_expressions(facts.simplify)
        if isinstance(op, LetOp) and len(repr(op.value.data)) <= _LONGEST_INLINED:
            lets[op.variable.data] = op.value.data
            Rewriter.erase_op(op)
        elif isinstance(op, BindOp):
            facts = facts.with_range(op.variable.data, op.extent.data)
        elif isinstance(op, ForOp):
            _simplify_loop(op, facts, lets)
        elif isinstance(op, IfOp):
            _simplify_branch(op, facts, lets)
        elif isinstance(op, MemoryOp | FaultOp | TestOp) and (op.guard.data or op.results):
            set_guard(op, facts.simplify_guard(op.guard.data))


def _steps_that_show(loop: ForOp, facts: Facts, lets: Mapping[str, Expr]) -> int:
    """Of an unrolled loop: its last steps may do nothing but fail the guards of its stores."""
    steps, guards = loop.extent.data.offset, []
    for op in loop.body.walk():
        effects = effects_of(op)
        if isinstance(op, ForOp) and op.counts:
            facts = facts.with_range(op.variable.data, op.extent.data)
        elif op.regions or effects.orders or effects.finishes or effects.signals or effects.unknown:
            return steps
        for access in effects.accesses:
            if access.writes and not loop.is_ancestor(access.buffer.owner):
                if not access.guard:
                    return steps
                guards.append([condition.substitute(lets) for condition in access.guard])
    while steps > 1 and guards:
        last = {loop.variable.data: const(steps - 1)}
        at_last = (tuple(condition.substitute(last) for condition in guard) for guard in guards)
        if any(facts.simplify_guard(guard) is not None for guard in at_last):
            break
        steps -= 1
    return steps


def _simplify_loop(loop: ForOp, facts: Facts, lets: Mapping[str, Expr]) -> None:
    if loop.binding.data is Binding.UNROLL and loop.counts and not loop.extent.data.terms:
        loop.set(extent=const(_steps_that_show(loop, facts, lets)))
    name, extent = loop.variable.data, loop.extent.data
    # The passes that pipeline a loop over tiles look for it, however short it is.
    pipelined = extent is ONE and any(isinstance(op, TileCopyOp) for op in loop.block.ops)
    if loop.binding.data.is_hardware or extent not in (ZERO, ONE) or not loop.counts or pipelined:
        _simplify_block(loop.block, facts.with_range(name, extent), lets)
        return
    if extent is ONE:
        _simplify_block(loop.block, facts, {**lets, name: ZERO})
        inline_before(loop.block, loop)
    Rewriter.erase_op(loop)


def _simplify_branch(branch: IfOp, facts: Facts, lets: Mapping[str, Expr]) -> None:
    guard = facts.simplify_guard(branch.guard.data)
    if guard is not None:
        _simplify_block(branch.then.block, facts.assume(*guard), lets)
    if guard != () and branch.otherwise.block.first_op is not None:
        otherwise = facts.assume(guard[0].negated()) if guard and len(guard) == 1 else facts
        _simplify_block(branch.otherwise.block, otherwise, lets)
    set_guard(branch, guard)


def set_guard(op: MemoryOp | FaultOp | TestOp | IfOp, guard: Guard | None) -> None:
    """Change a guard, and drop what that decides. None is a guard that never holds."""
    if guard:
        if guard != op.guard.data:
            op.set(guard=guard)
    elif isinstance(op, IfOp):
        Rewriter.replace_op(op, (), inline_region(op.otherwise if guard is None else op.then, op))
    elif isinstance(op, TestOp) or (guard is None and op.results):
        value = guard is not None if isinstance(op, TestOp) else 0
        Rewriter.replace_op(
            op, ConstantOp.make((), op.result_types, location=op.location, value=value)
        )
    elif guard is not None:
        if op.guard.data:
            op.set(guard=())
    elif isinstance(op, CopyOp) and op.loads:
        op.set(guard=_NEVER)  # it still fills its registers with zeros
    else:
        Rewriter.erase_op(op)


class SimplifyPredicates(LoopPass):
    """Drop each condition that follows from the ids' and loops' ranges, or from a branch around it.

    A statement that can never run goes, and so do a loop of one step and the last steps of an
    unrolled loop that can store nothing.
    """

    name = "simplify-predicates"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        _simplify_block(kernel.block, facts.with_ranges(kernel.hardware_ranges()), {})
