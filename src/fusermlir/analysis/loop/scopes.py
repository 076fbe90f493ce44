"""Walks a kernel with what is known at each statement."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Block, Operation

from fusermlir.dialects.base import Op
from fusermlir.dialects.loop import BindOp, ForOp, IfOp, KernelOp, LetOp
from fusermlir.dialects.scalar import ApplyOp, ConstantOp
from fusermlir.index import Expr, Facts


def around(op: Operation) -> Iterator[ForOp | IfOp]:
    """The loops and branches that `op` lies in, innermost first."""
    while isinstance(outer := op.parent_op(), ForOp | IfOp):
        yield (op := outer)


def scoped(kernel: KernelOp, facts: Facts) -> Iterator[tuple[Op, Facts]]:
    """Each statement in order, with the ranges of the ids and of the loops around it."""
    return _walk(kernel.block, facts.with_ranges(kernel.hardware_ranges()))


def _walk(block: Block, facts: Facts) -> Iterator[tuple[Op, Facts]]:
    for op in list(block.ops):
        if not isinstance(op, Op):
            continue
        yield op, facts
        if isinstance(op, BindOp):
            facts = facts.with_range(op.variable.data, op.extent.data)
        elif isinstance(op, ForOp):
            yield from _walk(op.block, facts.with_range(op.variable.data, op.extent.data))
        else:
            for region in op.regions:
                yield from _walk(region.block, facts)


def indexing(kernel: KernelOp, facts: Facts) -> Iterator[tuple[Op, Facts, dict[str, Expr]]]:
    """The statements that may hold an index, each with the values of the lets that it sees."""
    lets: dict[str, Expr] = {}
    for op, known in scoped(kernel, facts):
        if isinstance(op, ApplyOp | ConstantOp):
            continue
        yield op, known, lets
        if isinstance(op, LetOp):
            lets = {**lets, op.variable.data: op.value.data.substitute(lets)}
        elif isinstance(op, ForOp | BindOp) and op.variable.data in lets:
            lets = {name: value for name, value in lets.items() if name != op.variable.data}
