"""Picks one element from each row of a product by a mask, so that the product need not be stored.

That is how a cross entropy takes its label's logit. One that is an output is read back.
"""

from __future__ import annotations

from functools import cache

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    BroadcastOp,
    ContractOp,
    CutOp,
    GatherOp,
    MapOp,
    OutputOp,
    ViewOp,
    coordinate,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of, with_axis
from fusermlir.index import ONE
from fusermlir.passes.editing.rules import Replacement, Rules, sweep
from fusermlir.scalars.dtypes import DType, Kind

_DEEPEST = 16  # ops between the product and the gather


def _behind(value: SSAValue, depth: int = _DEEPEST) -> set[object]:
    """The reductions and contractions from which pointwise work leads to `value`."""
    found: set[object] = set()
    level = {value}
    for _ in range(depth):
        found.update(v.owner for v in level if isinstance(v.owner, CombiningOp))
        ops = (v.owner for v in level if isinstance(v.owner, MapOp | ViewOp))
        level = {operand for op in ops for operand in op.operands}
    return found


def _is_tiled(op: object) -> bool:
    return isinstance(op, ContractOp) and not op.streamed.data


def _restates(op: object) -> bool:
    return isinstance(op, ViewOp) or (isinstance(op, MapOp) and op.function.data == "cast")


def _leaves(value: SSAValue) -> bool:
    """Whether all of it is an output."""
    for user in (use.operation for use in value.uses):
        same = _restates(user) and tensor_of(user.results[0]).numel is tensor_of(value).numel
        same = same and dtype_of(user.results[0]) is dtype_of(value)
        if isinstance(user, OutputOp) or (same and _leaves(user.results[0])):
            return True
    return False


def _read_back(value: SSAValue, build: Builder) -> SSAValue | None:
    """`value` from memory, if it only restates an output."""
    if _leaves(value):
        return build.make(CutOp, [value], shape_of(value))
    op = value.owner
    if isinstance(op, Operation) and _restates(op) and (read := _read_back(op.operands[0], build)):
        return build.insert(op.clone({op.operands[0]: read})).results[0]
    return None


def _pick(op: GatherOp, build: Builder) -> Replacement:
    source, domain = shape_of(op.source), shape_of(op.result)
    axis = len(source) - 1
    rows = [a for a in op.axes.data if a >= 0]
    if op.axes.data[-1:] != (-1,) or rows != list(range(axis)):
        return None
    one_a_row = domain[:axis] == source[:axis] and all(n is ONE for n in domain[axis:])
    if not one_a_row or not any(map(_is_tiled, _behind(op.source))):
        return None

    def gathered(value: SSAValue) -> SSAValue:
        operands = [build.stretch(value, source), *op.indices]
        return build.make(GatherOp, operands, domain, axes=op.axes.data)

    # The gather stays, for its check of the index.
    column = build.index(coordinate(axis), source)
    wanted = build.squeeze(build.cast(gathered(column), DType.I32), range(axis, len(domain)))
    wanted = build.broadcast(wanted, range(axis), with_axis(source, axis, ONE))
    mask = build("eq", build.cast(column, DType.I32), wanted)

    @cache
    def picked(value: SSAValue) -> SSAValue:
        behind, owner, dtype = _behind(value), value.owner, dtype_of(value)
        if shape_of(value)[axis:] == (ONE,):
            return build.broadcast(build.squeeze(value, [axis]), range(axis), domain)
        if isinstance(owner, BroadcastOp) and owner.axes.data == tuple(range(axis + 1)):
            return picked(owner.source)
        if isinstance(owner, BroadcastOp) and axis not in owner.axes.data:
            return build.broadcast(owner.source, owner.axes.data, domain)
        if not any(map(_is_tiled, behind)) or shape_of(value) != source:
            return gathered(value) if shape_of(value) else value
        if isinstance(owner, MapOp) and not all(map(_is_tiled, behind)):
            operands = list(map(picked, owner.operands))
            return build.make(MapOp, operands, domain, dtype, function=owner.function.data)
        if stored := _read_back(value, build):
            return gathered(stored)
        if dtype.kind is not Kind.FLOAT:
            return gathered(value)
        wide = build.cast(value, dtype.widened)
        others = build.constant(float("-inf"), wide)
        found = build.reduce("max", [build("where", mask, wide, others)], [axis])[0]
        return build.broadcast(build.cast(found, dtype), range(axis), domain)

    return picked(op.source)


def pick_by_masks(program: ProgramOp) -> None:
    sweep(program, Rules(program, {GatherOp: [_pick]}), revisit=False)
