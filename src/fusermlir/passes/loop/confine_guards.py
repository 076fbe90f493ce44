"""Says in each guard at which steps of an unrolled loop it can fail."""

from __future__ import annotations

from xdsl.ir import Operation

from fusermlir.analysis.loop.scopes import around, indexing
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.loop import ForOp, IfOp, KernelOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.index import Condition, Expr, Facts, Relation, const, maximum, var
from fusermlir.passes.base import LoopPass


def _unrolled_loops(op: Operation) -> list[ForOp]:
    """Those around `op`, innermost first, but not the lanes."""
    return [o for o in around(op) if isinstance(o, ForOp) and o.binding.data is Binding.UNROLL]


def _safe_steps(expr: Expr, loop: ForOp, facts: Facts) -> Expr | None:
    """Not negative just at the first, or the last, steps of `loop` where `expr` never is."""
    name, count = loop.variable.data, loop.extent.data.offset
    if name not in expr.variables:
        return None
    safe = [facts.bounds(expr.substitute({name: const(k)}))[0] >= 0 for k in range(count)]
    if all(safe):
        return None
    if safe[0]:
        return safe.index(False) - 1 - var(name)
    return var(name) - count + safe[::-1].index(False) if safe[-1] else None


class ConfineGuards(LoopPass):
    """Turn a condition into "a step where it always holds, or the condition".

    Unrolled, the steps in the middle of a row then have no guard. The assembler cannot prove that,
    and holds predicates for all lanes: a softmax of odd length needs twice the registers.
    """

    name = "confine-guards"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        for op, known, lets in indexing(kernel, facts):
            if isinstance(op, MemoryOp | IfOp) and op.guard.data:
                loops = _unrolled_loops(op)
                op.set(guard=tuple(_confined(c, loops, known, lets) for c in op.guard.data))


def _confined(
    condition: Condition, loops: list[ForOp], facts: Facts, lets: dict[str, Expr]
) -> Condition:
    for loop in reversed(loops) if condition.relation is Relation.GE else ():
        if (steps := _safe_steps(condition.expr.substitute(lets), loop, facts)) is not None:
            return condition.with_expr(maximum(steps, condition.expr))
    return condition
