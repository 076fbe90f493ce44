"""Loads that take whole aligned chunks of memory, and ignore the lanes that nobody asked for.

A row of odd length then needs no load of single elements, which would hold up the loads after it.
"""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.windows import Window
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import loop
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import (
    ZERO,
    Expr,
    Guard,
    Index,
    Relation,
    at_least,
    below,
    const,
    dot,
    var,
    within,
)
from fusermlir.passes.iter_domain.lower_to_loop.stage_values import StageValues


def any_lane(guard: Guard, first: Mapping[str, Expr], last: Mapping[str, Expr]) -> Guard:
    """Conditions that hold wherever `guard` does in some lane."""
    found = []
    for condition in guard:
        rise = (condition.expr.substitute(last) - condition.expr.substitute(first)).constant
        if condition.variables.isdisjoint(first):
            found.append(condition)
        elif rise and condition.relation is Relation.GE and _is_linear(condition.expr, first):
            found.append(condition.substitute(last if rise > 0 else first))
    return tuple(found)


def _is_linear(expr: Expr, lanes: Mapping[str, Expr]) -> bool:
    return not any(atom.args for atom in expr.split_by(set(lanes))[0].atoms())


def load_chunks(
    values: StageValues, load: fiter.LoadOp, at: Index, target: SSAValue, slot: Index, guard: Guard
) -> None:
    """Load `load.width` elements from `at` on, as far as they are inside the buffer."""
    stack, build, width = values.stack, values.stack.build, load.width.data
    facts, count = values.geometry.facts, buffer_of(load.buffer).numel
    offset = facts.simplify(dot(at, buffer_of(load.buffer).strides))
    place = dot(slot, buffer_of(target).strides)
    first = offset // width * width if load.skewed.data else offset
    starts = [first, first + width] if load.skewed.data else [first]

    def chunk(start: Expr, into: SSAValue, to: Expr) -> None:
        inside = (*guard, at_least(start, 0), below(start + width - 1, count))
        build.copy(load.buffer, start, into, to, width=width, hint=load.hint.data, guard=inside)

    def wide() -> None:
        if not load.skewed.data:
            return chunk(first, target, place)
        window = build.alloc("window", dtype_of(target), [const(2 * width)], Space.REGISTER)
        for start in starts:
            chunk(start, window, start - first)
        build.copy(window, offset % width, target, place, width=width)

    if facts.simplify(count % width) is ZERO:
        return wide()
    # The buffer's last chunk is partly outside it.
    branch = build.add(loop.IfOp, guard=(below(starts[-1] + width - 1, count),))
    with stack.within(branch.then.block):
        wide()
    name = fiter.name_of(load.loops[-1])
    with stack.within(branch.otherwise.block), stack.loops([(name, const(width), Binding.UNROLL)]):
        index = offset + var(name)
        valid = (*guard, at_least(index, 0), below(index, count))
        element = build.load(load.buffer, (index,), valid, flat=True)
        build.store(element, target, (place + var(name),), flat=True)


def load_window(values: StageValues, window: Window) -> SSAValue:
    """Registers with the window's chunks. What lies outside the buffer is zero."""
    build, source = values.stack.build, window.buffer
    shape = [const(window.rows), const(window.columns)]
    held = build.alloc("window", dtype_of(source), shape, Space.REGISTER)
    step = values.fresh("window_row")
    for column, rows in window.chunks.items():
        with values.stack.loops([(step, const(len(rows)), Binding.UNROLL)] * (len(rows) > 1)):
            row = const(rows.start) + (var(step) if len(rows) > 1 else 0)
            start, slot = window.start + row * window.pitch + column, row * window.columns + column
            guard = (*window.guard, *within(start, buffer_of(source).numel))
            if window.width == 1:
                build.store(
                    build.load(source, (start,), guard, flat=True), held, (slot,), flat=True
                )
            else:
                build.copy(source, start, held, slot, width=window.width, guard=guard)
    return held
