"""Writes a reduction over a few elements out, where it would otherwise cut a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import cast

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    CatOp,
    ConstantOp,
    GatherOp,
    IndexOp,
    MapOp,
    OutputOp,
    PadOp,
    ReduceOp,
    RemapOp,
    ScanOp,
    ScatterOp,
    SliceOp,
    ViewOp,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.graphs import reachable
from fusermlir.index import ONE, ZERO, const
from fusermlir.passes.editing.rules import Replacement, Rule, Rules, TensorPass, sweep
from fusermlir.scalars.combiners import COMBINERS

_MOST_STAGES = 400
_LOOK_AHEAD = 16  # values
_MOST_REPEATS = 4  # of a statistic, for results that share it
_WORTH_IT = 1 << 16  # elements; a smaller result costs next to nothing to store


def _count(op: ReduceOp, longest: int) -> int:
    """Its elements; more than `longest` if there are none, or their number is not fixed."""
    return math.prod(op.domain[axis].constant or longest + 1 for axis in op.axes.data)


def _is_stack(op: object) -> bool:
    return isinstance(op, CatOp) and all(shape_of(p)[op.axis.data] is ONE for p in op.pieces)


class _Inputs:
    """What one element of a tensor takes: its stages, and the largest tensor that they read."""

    def __init__(self, value: SSAValue, sizes: Sizes) -> None:
        self.stages = self.largest = 0
        waiting: list[tuple[SSAValue, SSAValue | None]] = [(value, None)]
        seen = set()
        while waiting and self.stages <= _MOST_STAGES:
            if (found := waiting.pop()) in seen:
                continue
            seen.add(found)
            (value, through), op = found, found[0].owner
            self.stages += not isinstance(op, ViewOp | ConstantOp)
            if isinstance(op, MapOp | ViewOp | PadOp) or _is_stack(op):
                # Each slice asks for other elements of what lies behind it.
                through = value if isinstance(op, SliceOp) else through
                waiting += ((operand, through) for operand in cast("Operation", op).operands)
            elif not isinstance(op, ConstantOp | IndexOp):
                self.largest = max(self.largest, sizes.peek(tensor_of(value).numel))


def _is_reduced_again(op: ReduceOp) -> bool:
    count = tensor_of(op.results[0]).numel
    reached: list[SSAValue] = list(op.results)
    for value in islice(reached, _LOOK_AHEAD):
        for user in (use.operation for use in value.uses):
            if isinstance(user, ReduceOp):
                return True
            if isinstance(user, MapOp | ViewOp) and tensor_of(user.result).numel is count:
                reached.append(user.result)
    return False


def _is_rearranged(op: ReduceOp, sizes: Sizes, layouts: Layouts) -> bool:
    """Whether its result is read at other places, or stored across the memory that it came from.

    Not once it has outgrown the input, since every copy would repeat the reduction.
    """
    most, count = sizes.peek(tensor_of(op.operands[0]).numel), tensor_of(op.results[0]).numel
    reached: list[SSAValue] = list(op.results)
    for value in islice(reached, _LOOK_AHEAD):
        for user in (use.operation for use in value.uses):
            if isinstance(user, OutputOp) and user.order is not None:
                turned = layouts.innermost(value) != layouts.innermost(value, user.order.data)
                if turned and tensor_of(value).numel is count:  # `schedule-tiles` turns a norm
                    return True
            elif user.results and sizes.peek(tensor_of(user.results[0]).numel) <= most:
                if isinstance(user, SliceOp | RemapOp | PadOp | CatOp | GatherOp | ScatterOp):
                    return True
                if isinstance(user, MapOp | ViewOp) and user.result not in reached:
                    reached.append(user.result)
    return False


def _merges(op: ReduceOp | ScanOp, build: Builder) -> Iterator[Sequence[SSAValue]]:
    """The state after each element in turn, with an extent of 1 along the op's axes."""
    combiner, axes, domain = COMBINERS[op.combiner.data], op.axes.data, op.domain
    whole = [build.stretch(value, domain) for value in op.operands]
    shape = tuple(ONE if axis in axes else n for axis, n in enumerate(domain))
    identity = combiner.identity(dtype_of(whole[0]))
    state: Sequence[SSAValue] = list(map(build.constant, identity, whole))
    for point in product(*(range(domain[axis].offset) for axis in axes)):
        start = [const(point[axes.index(a)]) if a in axes else ZERO for a in range(len(domain))]
        state = combiner.merge(build, state, [build.slice(v, start, shape) for v in whole])
        yield state


def _can_unroll(op: ReduceOp, sizes: Sizes, longest: int) -> bool:
    combiner = COMBINERS[op.combiner.data]
    is_simple = len(combiner.state) <= 2 and not combiner.two_pass
    is_large = sizes.peek(tensor_of(op.operands[0]).numel) >= _WORTH_IT
    return 0 < _count(op, longest) <= longest and is_simple and is_large


def _pays(op: ReduceOp, sizes: Sizes, longest: int, rearranged: set[ReduceOp]) -> bool:
    count, inputs = _count(op, longest), _Inputs(op.operands[0], sizes)
    if inputs.stages * count > _MOST_STAGES:
        return False
    if 2 * inputs.largest <= sizes.peek(tensor_of(op.operands[0]).numel):
        return True
    return count <= longest // 4 and (op in rearranged or _is_reduced_again(op))


def _statistics_of(op: ReduceOp, sizes: Sizes, longest: int) -> list[ReduceOp]:
    """The reductions that normalise its terms, as a softmax does the weights of a sum."""

    def sources(value: SSAValue) -> Sequence[SSAValue]:
        return value.owner.operands if isinstance(value.owner, MapOp | ViewOp) else ()

    count, elements = _count(op, longest), sizes.peek(tensor_of(op.operands[0]).numel)
    behind = (value.owner for value in islice(reachable(op.operands, sources), 2 * _LOOK_AHEAD))
    found = [each for each in dict.fromkeys(behind) if isinstance(each, ReduceOp)]
    found = [
        each
        for each in found
        if _count(each, longest) == count and _can_unroll(each, sizes, longest)
        if elements <= _MOST_REPEATS * sizes.peek(tensor_of(each.operands[0]).numel)
    ]
    stages = sum(_Inputs(each.operands[0], sizes).stages for each in (op, *found))
    return found if stages * count <= _MOST_STAGES else []


def _unroll(
    sizes: Sizes, longest: int, rearranged: set[ReduceOp], op: ReduceOp, build: Builder
) -> Replacement:
    if not _can_unroll(op, sizes, longest) or not _pays(op, sizes, longest, rearranged):
        return None
    for each in _statistics_of(op, sizes, longest):
        for old, new in zip(each.results, _written_out(each, Builder(each)), strict=True):
            old.replace_all_uses_with(new)
    return _written_out(op, build)


def _written_out(op: ReduceOp, build: Builder) -> list[SSAValue]:
    *_, state = _merges(op, build)
    return [build.squeeze(value, op.axes.data) for value in state]


def _unroll_scan(sizes: Sizes, longest: int, op: ScanOp, build: Builder) -> Replacement:
    (axis,), domain = op.axes.data, op.domain
    count, elements = domain[axis].constant, sizes.peek(tensor_of(op.results[0]).numel)
    if not count or count > longest // 8 or elements < _WORTH_IT:
        return None
    if _Inputs(op.operands[0], sizes).stages * count > _MOST_STAGES:
        return None
    pieces = zip(*_merges(op, build), strict=True)
    return [build.make(CatOp, list(each), domain, axis=axis) for each in pieces]


@dataclass(frozen=True)
class UnrollReductions(TensorPass):
    """Turn a reduction over at most `longest` elements into pointwise work on its slices.

    That is done where a broadcast made its input, as in distances and small matrix products, and
    for a very short one whose result is reduced again, moved or transposed. A softmax of its terms
    goes with it. No tensor in between is then stored. A scan an eighth as long is written out too.
    """

    name = "unroll-reductions"
    longest: int = 32

    def __post_init__(self) -> None:
        self.expect(self.longest >= 1, "longest", "at least 1")

    def run_on(self, program: ProgramOp) -> None:
        if any(isinstance(op, ReduceOp | ScanOp) for op in program.block.ops):
            sizes, ops = Sizes(program), list(program.block.ops)
            reductions = (op for op in ops if isinstance(op, ReduceOp))
            short = [op for op in reductions if _count(op, self.longest) <= self.longest // 4]
            layouts = Layouts(ops if short else (), sizes)
            rearranged = {op for op in short if _is_rearranged(op, sizes, layouts)}
            rules: dict[type[Operation], list[Rule]] = {
                ReduceOp: [partial(_unroll, sizes, self.longest, rearranged)],
                ScanOp: [partial(_unroll_scan, sizes, self.longest)],
            }
            sweep(program, Rules(program, rules), revisit=False)
