"""Questions that rules ask about how a tensor was made."""

from xdsl.ir import SSAValue

from fusermlir.dialects.tensor import BroadcastOp, ConstantOp, MapOp
from fusermlir.dialects.types import shape_of
from fusermlir.index import ONE
from fusermlir.scalars.dtypes import Number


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
