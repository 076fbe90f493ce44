"""Dissolving a region into the block around it, with guards on its statements in its place."""

from __future__ import annotations

from itertools import dropwhile

from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

from fusermlir.analysis.names import Names, bound_names, names_in_use
from fusermlir.dialects.base import Op
from fusermlir.dialects.loop import BindOp, CopyOp, FaultOp, IfOp, LetOp
from fusermlir.dialects.scalar import ApplyOp, ConstantOp, TestOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.types import scalar_type
from fusermlir.index import Guard, conjoin, var
from fusermlir.index.condition import opposite
from fusermlir.scalars.dtypes import DType


def restrict(op: Operation, guard: Guard) -> None:
    """Make `op` harmless in the threads where `guard` fails."""
    if not guard:
        return
    if isinstance(op, MemoryOp | FaultOp):
        op.set(guard=conjoin(op.guard.data, guard))
    elif isinstance(op, BindOp):
        # What the other threads computed from zeros may lie outside the promised range.
        kind, at = [op.source.type], op.location
        active = TestOp.make((), [scalar_type(DType.BOOL)], location=at, guard=guard)
        zero = ConstantOp.make((), kind, location=at, value=0)
        choices = (active.result, op.source, zero.result)
        chosen = ApplyOp.make(choices, kind, location=at, function="where")
        assert op.parent is not None
        op.parent.insert_ops_before([active, zero, chosen], op)
        op.operands = [chosen.result]


def restrict_registers(op: Operation, guard: Guard) -> None:
    """Like `restrict`, and the other threads' registers keep their values."""
    if not (guard and isinstance(op, CopyOp) and op.loads):
        restrict(op, guard)
        return
    # A copy whose own guard fails writes zeros.
    branch = IfOp.make(location=op.location, guard=guard)
    assert op.parent is not None
    op.parent.insert_op_before(branch, op)
    branch.then.block.add_op(op.parent.detach_op(op))
    op.set(guard=tuple(condition for condition in op.guard.data if condition not in guard))


def inline_before(block: Block, anchor: Operation) -> None:
    """Move the statements of `block` to just before `anchor`. No name comes to hide another."""
    parent, ops = anchor.parent, list(block.ops)
    assert parent is not None
    for op in ops:
        block.detach_op(op)
    parent.insert_ops_before(ops, anchor)
    definitions = [op for op in ops if isinstance(op, LetOp | BindOp)]
    if not definitions:
        return
    following = list(dropwhile(lambda op: op is not anchor, parent.ops))
    hidden = bound_names(following[1:]).union(*(bound_names(r.ops) for r in anchor.regions))
    for definition in definitions:
        if definition.variable.data in hidden:
            _rename(definition, ops[ops.index(definition) :])


def _rename(definition: LetOp | BindOp, scope: list[Operation]) -> None:
    name = Names(names_in_use(definition)).fresh(definition.variable.data)
    renaming = {definition.variable.data: var(name)}
    definition.set(variable=name)
    for op in (inner for statement in scope for inner in statement.walk()):
        if isinstance(op, Op):
            op.rewrite_expressions(lambda expr: expr.substitute(renaming))


def dissolve(branch: IfOp) -> None:
    """Replace an `if` by its statements, guarded: first those of `then`, then those of `else`."""
    guard = branch.guard.data
    for region, conditions in ((branch.then, guard), (branch.otherwise, opposite(guard))):
        for op in list(region.walk()):
            restrict_registers(op, conditions)
        inline_before(region.block, branch)
    Rewriter.erase_op(branch)
