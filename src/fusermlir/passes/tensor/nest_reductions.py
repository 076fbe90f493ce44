"""Lets a reduction over many axes share its pass over the data with one over fewer of them."""

from collections import defaultdict

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.families import Families
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import MapOp, ReduceOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of, tensor_of
from fusermlir.index import product
from fusermlir.passes.editing.rules import (
    ShareRepeated,
    TensorPass,
    outputs_kept_apart,
    sweep,
)

_SHORTEST = 8  # elements behind each partial result; with fewer, storing it costs as much


def _largest_dependants(ops: list[Operation], sizes: Sizes) -> dict[Operation, int]:
    """For each op, the most elements in anything that is computed from it."""
    largest: dict[Operation, int] = defaultdict(int)
    for op in reversed(ops):
        own = max((sizes.peek(tensor_of(result).numel) for result in op.results), default=0)
        for operand in op.operands:
            assert isinstance(operand.owner, Operation)
            largest[operand.owner] = max(largest[operand.owner], largest[op], own)
    return largest


def _split(op: ReduceOp, first: frozenset[int]) -> None:
    build, combiner = Builder(op), op.combiner.data
    left = [axis for axis in range(len(op.domain)) if axis not in first]
    partial = build.reduce(combiner, op.operands, first)
    merged = build.reduce(combiner, partial, (left.index(a) for a in op.axes.data if a in left))
    Rewriter.replace_op(op, (), merged)


class NestReductions(TensorPass):
    """Reduce first over the axes of a neighbouring reduction, and then over the others.

    The largest element of a normalised tensor so becomes each row's largest, found in the norm's
    kernel, and the largest of those. A result that meets the whole tensor again is left alone.
    """

    name = "nest-reductions"

    def run_on(self, program: ProgramOp) -> None:
        ops = list(program.block.ops)
        reductions = [op for op in ops if isinstance(op, ReduceOp)]
        if len({op.axes.data for op in reductions}) < 2:
            return
        sizes = Sizes(program)
        families = Families(
            (op.result, operand)
            for op in ops
            if isinstance(op, MapOp)
            for operand in op.operands
            if shape_of(operand) == shape_of(op.result)
        )
        directions: defaultdict[SSAValue, dict[frozenset[int], int]] = defaultdict(dict)
        for op in reductions:
            count = sizes.peek(product(op.domain[axis] for axis in op.axes.data))
            if count >= _SHORTEST:
                directions[families.head(op.operands[0])][frozenset(op.axes.data)] = count
        largest = _largest_dependants(ops, sizes)
        for op in reductions:
            offered = directions[families.head(op.operands[0])]
            fewer = [axes for axes in offered if axes < frozenset(op.axes.data)]
            if fewer and largest[op] < sizes.peek(product(op.domain)):
                _split(op, min(fewer, key=offered.__getitem__))
        if any(op.parent is None for op in reductions):
            with outputs_kept_apart(program):
                sweep(program, ShareRepeated())
