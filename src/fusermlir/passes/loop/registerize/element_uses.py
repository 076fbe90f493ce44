"""The accesses to shared and global memory inside a statement, as seen from just before it."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Block, Operation

from fusermlir.analysis.loop.storage import memory_accesses
from fusermlir.dialects.effects import NO_EFFECTS, Access, Effect, effects_of
from fusermlir.dialects.loop import (
    AllocOp,
    BindOp,
    ForOp,
    IfOp,
    LetOp,
    LoadOp,
    StoreOp,
)
from fusermlir.index import ONE, ZERO, Expr, Facts, Guard


class ElementUse(NamedTuple):
    op: Operation
    access: Access
    offset: Expr
    outer_guard: Guard  # those of its own conditions that can be stated before the statement
    movable: bool  # a plain load or store, by this thread, of an element known before the statement
    conditional: bool = False  # under a branch, or in a loop that may run zero times
    in_loop: bool = False


class Statement(NamedTuple):
    op: Operation
    uses: list[ElementUse]
    fenced: bool = False  # it holds a barrier
    bodies: tuple[list[Statement], ...] = ()


def statements_of(block: Block, facts: Facts) -> list[Statement]:
    """Those that access memory or hold a barrier."""
    statements = []
    for op in block.ops:
        if isinstance(op, ForOp | IfOp):
            statement = _nest(op, facts)
        elif (effects := effects_of(op)) is not NO_EFFECTS:
            fenced = effects.orders is not None or effects.finishes
            statement = Statement(op, [_use(op, access) for access in memory_accesses(op)], fenced)
        else:
            continue
        if statement.uses or statement.fenced:
            statements.append(statement)
    return statements


def _use(op: Operation, access: Access) -> ElementUse:
    plain = access.effect in (Effect.READ, Effect.WRITE) and access.peer is None
    movable = plain and isinstance(op, LoadOp | StoreOp)
    return ElementUse(op, access, access.offset if movable else ZERO, access.guard, movable)


def _nest(op: ForOp | IfOp, facts: Facts) -> Statement:
    if isinstance(op, ForOp):
        extent = op.extent.data
        bodies = [statements_of(op.block, facts.with_range(op.variable.data, extent))]
        hidden, same_thread = {op.variable.data}, not op.binding.data.is_hardware
        conditional, repeats = not facts.nonnegative(op.trips - 1), op.trips is not ONE
    else:
        then = statements_of(op.then.block, facts.assume(*op.guard.data))
        bodies = [then, statements_of(op.otherwise.block, facts)]
        hidden, same_thread, conditional, repeats = set(), True, True, False
    inner = [statement for body in bodies for statement in body]
    for region in op.regions if inner else ():
        hidden.update(o.variable.data for o in region.ops if isinstance(o, LetOp | BindOp))

    def from_outside(use: ElementUse) -> ElementUse:
        if not use.movable:
            return use
        known = all(hidden.isdisjoint(index.variables) for index in use.access.index or ())
        alloc = use.access.buffer.owner
        exists = not (isinstance(alloc, AllocOp) and op.is_ancestor(alloc))
        return use._replace(
            outer_guard=tuple(c for c in use.outer_guard if hidden.isdisjoint(c.variables)),
            movable=known and exists and same_thread,
            conditional=use.conditional or conditional,
            in_loop=use.in_loop or repeats,
        )

    uses = [from_outside(use) for statement in inner for use in statement.uses]
    return Statement(op, uses, any(statement.fenced for statement in inner), tuple(bodies))
