"""Questions that rules ask about how a tensor was made."""

from collections.abc import Callable
from typing import Any, TypeGuard

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.tensor import (
    BroadcastOp,
    ConstantOp,
    MapOp,
    ReduceOp,
    ScatterOp,
    SqueezeOp,
    UpdateOp,
    ViewOp,
)
from fusermlir.dialects.types import shape_of
from fusermlir.graphs import reachable
from fusermlir.index import ONE
from fusermlir.scalars.dtypes import Number

_SOON = 24  # ops


def constant_of(value: SSAValue) -> Number | None:
    """The element of a constant tensor."""
    owner = value.owner
    return owner.value.data if isinstance(owner, ConstantOp) else None


def arguments_of(value: SSAValue, function: str) -> tuple[SSAValue, ...]:
    """The operands of the map of `function` that made `value`; none if it was made otherwise."""
    owner = value.owner
    if isinstance(owner, MapOp) and owner.function.data == function:
        return tuple(owner.operands)
    return ()


def behind(value: SSAValue, through: Callable[[Operation], bool]) -> list[Operation]:
    """The ops that lead to `value`, as far back as the first that it does not go `through`."""
    last: Any = value.owner
    return list(reachable([last], lambda op: [v.owner for v in op.operands] if through(op) else ()))


def scatters_in_place(value: SSAValue) -> bool:
    """Whether it is a scatter that replaces an input whose old elements nothing else needs."""
    op = value.owner
    if not isinstance(op, ScatterOp):
        return False
    others = [use.operation for use in op.base.uses if (use.operation, use.index) != (op, 1)]
    replaces = [isinstance(x, UpdateOp) and x.value is value for x in others]
    # An index into a single element is not looked up, and the write would pass for a whole one.
    looked_up = [n for n, axis in zip(shape_of(value), op.axes.data, strict=True) if axis < 0]
    return replaces == [True] and any(extent is not ONE for extent in looked_up)


def unbroadcast(value: SSAValue) -> tuple[SSAValue, tuple[int, ...]]:
    """What `value` is a broadcast of, or else itself, and where in `value` that has its axes."""
    owner = value.owner
    if isinstance(owner, BroadcastOp):
        return owner.operands[0], owner.axes.data
    return value, tuple(range(len(shape_of(value))))


def varying_axes(value: SSAValue) -> list[int]:
    """The axes along which the elements of `value` may differ."""
    if isinstance(value.owner, ConstantOp):
        return []
    source, axes = unbroadcast(value)
    return [axis for axis, n in zip(axes, shape_of(source), strict=True) if n is not ONE]


def only_adds_unit_axes(op: BroadcastOp) -> bool:
    old, new = shape_of(op.operands[0]), shape_of(op.results[0])
    return len(old) - old.count(ONE) == len(new) - new.count(ONE)


def is_unit_view(op: object) -> TypeGuard[SqueezeOp | BroadcastOp]:
    """Whether it only drops or adds axes of extent 1."""
    return isinstance(op, SqueezeOp) or (isinstance(op, BroadcastOp) and only_adds_unit_axes(op))


def without_unit_views(value: SSAValue) -> SSAValue:
    """`value` before axes of extent 1 were added or dropped."""
    while is_unit_view(owner := value.owner):
        value = owner.source
    return value


def row_axes(reduction: ReduceOp) -> list[int]:
    """Those of its input that it keeps, but for any of extent 1."""
    return [
        a for a, n in enumerate(reduction.domain) if n is not ONE and a not in reduction.axes.data
    ]


def is_per_row(value: SSAValue, reduction: ReduceOp) -> bool:
    """Whether `value` lines up with the input of `reduction` as a `keepdim` result would."""
    return varying_axes(value) == row_axes(reduction)


def reduction_of(value: SSAValue, combiner: str, x: SSAValue, like: ReduceOp) -> ReduceOp | None:
    """The reduction of `x`, over the same axes as `like`, whose first result `value` is."""
    value = without_unit_views(value)
    op = value.owner
    if not isinstance(op, ReduceOp) or op.combiner.data != combiner or value is not op.results[0]:
        return None
    same = op.operands[0] is x and op.domain == like.domain
    return op if same and sorted(op.axes.data) == sorted(like.axes.data) else None


def soon_after(op: Operation) -> set[Operation]:
    """Itself, and the maps and views that follow within a few steps."""
    found, level = {op}, {op}
    for _ in range(_SOON):
        users = (use.operation for each in level for result in each.results for use in result.uses)
        level = {u for u in users if isinstance(u, MapOp | ViewOp) and u not in found}
        found |= level
    return found


def soon_meet(first: Operation, second: Operation) -> bool:
    """Whether a few pointwise steps lead from the results of both to one value."""
    return not soon_after(first).isdisjoint(soon_after(second))
