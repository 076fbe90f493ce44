"""Whether the threads that a barrier joins may disagree on an index expression."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from xdsl.ir import Operation

from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.scopes import around
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding, Scope, Space
from fusermlir.dialects.loop import BindOp, ForOp, IfOp, KernelOp, LetOp
from fusermlir.dialects.types import ScalarType


def divergent_ancestors(op: Operation, scope: Scope, shape: LaunchShape) -> Iterator[ForOp | IfOp]:
    """The loops and branches around `op` that not all threads of `scope` pass alike."""
    return (outer for outer in around(op) if diverges(outer, scope, shape))


def diverges(control: ForOp | IfOp, scope: Scope, shape: LaunchShape) -> bool:
    if isinstance(control, ForOp) and control.binding.data.is_hardware:
        return False  # masking guards its statements, never its barriers
    return varies(control, scope.spanned, shape)


def varies(start: Operation, dimensions: Collection[Binding], shape: LaunchShape) -> bool:
    """Whether `start` may do different things in threads that differ along `dimensions`."""
    ids, across_blocks = shape.ids(dimensions), not set(dimensions) <= set(BLOCK)
    own = (Space.REGISTER, Space.SHARED) if across_blocks else (Space.REGISTER,)
    work, seen = [start], {start}
    while work:
        op = work.pop()
        effects = effects_of(op)
        if effects.unknown or any(not a.writes and a.space in own for a in effects.accesses):
            return True
        sources: list[object] = [
            value.owner for value in op.operands if isinstance(value.type, ScalarType)
        ]
        if op is not start and op.results:
            sources += [region.block.last_op for region in op.regions]
        for name in sorted(op.variables()) if isinstance(op, Op) else ():
            binder = _binder(name, op)
            if isinstance(binder, ForOp) and binder.counts:
                if HARDWARE_IDS.get(binder.binding.data) in ids:
                    return True
            elif binder is not None:
                sources.append(binder)
            elif name in ids:
                return True
        for source in sources:
            if isinstance(source, Operation) and source not in seen:
                seen.add(source)
                work.append(source)
    return False


def _binder(name: str, user: Operation) -> ForOp | LetOp | BindOp | None:
    """What defines `name` at `user`; None for a size or a launched id."""
    op: Operation | None = user
    while op is not None and not isinstance(op, KernelOp):
        before = op.prev_op
        op = before or op.parent_op()
        defines = isinstance(op, LetOp | BindOp) or (isinstance(op, ForOp) and before is None)
        if defines and isinstance(op, LetOp | BindOp | ForOp) and op.variable.data == name:
            return op
    return None
