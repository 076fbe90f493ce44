"""Walks a kernel with what is known at each statement."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Block

from fusermlir.dialects.base import Op
from fusermlir.dialects.loop import BindOp, ForOp, KernelOp
from fusermlir.index import Facts


def scoped(kernel: KernelOp, facts: Facts) -> Iterator[tuple[Op, Facts]]:
    """Each statement in order, with the ranges of the ids and of the loops around it."""
    return _walk(kernel.block, facts.with_ranges(kernel.hardware_ranges()))


def _walk(block: Block, facts: Facts) -> Iterator[tuple[Op, Facts]]:
    for op in list(block.ops):
        assert isinstance(op, Op)
        yield op, facts
        if isinstance(op, BindOp):
            facts = facts.with_range(op.variable.data, op.extent.data)
        elif isinstance(op, ForOp):
            yield from _walk(op.block, facts.with_range(op.variable.data, op.extent.data))
        else:
            for region in op.regions:
                yield from _walk(region.block, facts)
