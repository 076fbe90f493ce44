"""Dissolving a region into the block around it, with guards on its statements in its place."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import dropwhile

from xdsl.ir import Block, Operation, Region, SSAValue

from fusermlir.analysis.names import Names, bound_names, names_in_use
from fusermlir.dialects.base import Op, describe
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.loop import BindOp, CopyOp, FaultOp, IfOp, LetOp, YieldOp
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.types import ScalarType
from fusermlir.errors import FusionError
from fusermlir.index import Guard, conjoin, var
from fusermlir.index.condition import opposite


def restrict(op: Operation, guard: Guard) -> None:
    """Make `op` harmless in the threads where `guard` fails."""
    if not guard:
        return
    if isinstance(op, MemoryOp | FaultOp):
        op.set(guard=conjoin(op.guard.data, guard))
    elif isinstance(op, BindOp):
        # What the other threads computed from zeros may lie outside the promised range.
        build = Builder(op)
        op.operands = [build("where", build.test(guard), op.source, build.constant(0, op.source))]
    elif not (does := effects_of(op)).joins and (does.accesses or does.signals or does.unknown):
        _enclose(op, guard)


def _enclose(op: Operation, guard: Guard) -> None:
    """Put `op` in a branch of its own. In the other threads its results are zero."""
    if not all(isinstance(kind, ScalarType) for kind in op.result_types):
        complaint = f"only some threads may run {op.name}, but all would need its result"
        raise FusionError(describe(op, complaint))
    branch = (build := Builder(op)).add(IfOp, (), op.result_types, guard=guard)
    branch.then.block.add_op(build.block.detach_op(op))
    for old, new in zip(op.results, branch.results, strict=True):
        old.replace_all_uses_with(new)
    if op.results:
        Builder(branch.then.block, op.location).add(YieldOp, op.results)
        build = Builder(branch.otherwise.block, op.location)
        build.add(YieldOp, [build.constant(0, result) for result in op.results])


def restrict_registers(op: Operation, guard: Guard) -> None:
    """Like `restrict`, and the other threads' registers keep their values."""
    if not (guard and isinstance(op, CopyOp) and op.loads):
        restrict(op, guard)
        return
    _enclose(op, guard)  # a copy whose own guard fails writes zeros
    op.set(guard=tuple(condition for condition in op.guard.data if condition not in guard))


def inline_before(block: Block, anchor: Operation) -> None:
    """Move the statements of `block` to just before `anchor`. No name comes to hide another."""
    parent, ops = anchor.parent, [op for op in block.ops if not isinstance(op, YieldOp)]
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
    for op in scope:
        if isinstance(op, Op):
            op.substitute(renaming)


def inline_region(region: Region, branch: IfOp) -> Sequence[SSAValue]:
    """Move one region's statements to just before its branch. Gives what it yields."""
    inline_before(region.block, branch)
    return () if (yielding := region.block.last_op) is None else yielding.operands


def dissolve(branch: IfOp) -> list[SSAValue]:
    """Empty an `if` of its statements, guarded, `then` first. Gives what replaces its results."""
    guard, yielded = branch.guard.data, []
    for region, conditions in ((branch.then, guard), (branch.otherwise, opposite(guard))):
        for op in list(region.walk()):
            restrict_registers(op, conditions)
        yielded.append(inline_region(region, branch))
    build = Builder(branch)
    return [build("where", build.test(guard), *pair) for pair in zip(*yielded, strict=True)]
