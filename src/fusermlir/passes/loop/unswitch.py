"""Gives the threads far from any edge a copy of the code without guards."""

from __future__ import annotations

import enum
import math
import random
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from fusermlir.analysis.loop.scopes import around
from fusermlir.analysis.names import bound_names
from fusermlir.dialects import loop
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding, Scope, Space
from fusermlir.dialects.host import ProgramOp, program_of
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import TestOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.target import WARP
from fusermlir.dialects.tiles import LoadMatricesOp, MmaOp, MmaWaitOp, RoundPairsOp
from fusermlir.dialects.types import buffer_of
from fusermlir.index import Condition, Expr, Facts, Relation, at_least, conjoin
from fusermlir.passes.base import LoopPass
from fusermlir.passes.editing.rings import LANE
from fusermlir.passes.loop.simplify_predicates import set_guard

_GUARDED = (MemoryOp, TestOp, loop.IfOp)
_LONGEST_BODY = 400  # ops; NVRTC's time for a second copy would outweigh the gain
_SAMPLES, _USUAL = 48, 0.85
_USUAL_AMONG_ATOMS = 0.5  # there a warp nearly always takes one side whole
_OFTEN = 32  # copies of a statement, once unrolled
Ranges = list[tuple[str, Expr]]


class _Place(enum.Enum):
    APART = enum.auto()  # threads do not meet there
    AMONG_ATOMS = enum.auto()
    AFTER_ATOMS = enum.auto()


def _is_serial(op: Operation) -> bool:
    return isinstance(op, loop.ForOp) and not op.binding.data.is_unrolled


def _joins_threads(op: Operation) -> bool:
    if isinstance(op, loop.AllocOp):
        return buffer_of(op.result).space is Space.SHARED
    effects = effects_of(op)
    return effects.joins or effects.unknown


def _bodies(block: Block, ranges: Ranges) -> Iterator[tuple[Block, Ranges]]:
    """The largest blocks that are straight code once unrolled, and the loops around each."""
    if not any(_is_serial(op) or _joins_threads(op) for op in block.walk()):
        yield block, ranges
        return
    for op in list(block.ops):
        if isinstance(op, loop.ForOp) and _is_serial(op):
            yield from _bodies(op.block, [*ranges, (op.variable.data, op.extent.data)])


def _keeps_to_registers(op: Operation) -> bool:
    """A load in a branch could not be issued ahead of it."""
    return not _joins_threads(op) and not any(a.in_memory for a in effects_of(op).accesses)


def _among_atoms(kernel: loop.KernelOp) -> Iterator[tuple[Operation, Ranges]]:
    """The nests that mask scores, in a loop whose threads do meet."""
    atoms = (op for op in kernel.body.walk() if isinstance(op, RoundPairsOp))
    for steps in dict.fromkeys(op.parent_op() for op in atoms):
        if isinstance(steps, loop.ForOp):
            ranges = [*kernel.hardware_ranges(), (steps.variable.data, steps.extent.data)]
            nests = [op for op in steps.block.ops if isinstance(op, loop.ForOp)]
            yield from ((op, ranges) for op in nests if all(map(_keeps_to_registers, op.walk())))


def _is_own_to_a_warp(op: Operation) -> bool:
    if isinstance(op, loop.BarrierOp):
        return op.scope.data is Scope.WARP
    effects = effects_of(op)
    return not (
        _is_serial(op) or isinstance(op, MmaOp | MmaWaitOp) or effects.signals or effects.unknown
    )


def _after_atoms(kernel: loop.KernelOp) -> Iterator[tuple[list[Operation], Ranges]]:
    """The epilogue of a product in tiles."""
    atoms = [op for op in kernel.body.walk() if isinstance(op, MmaWaitOp | LoadMatricesOp)]
    steps = next(filter(_is_serial, around(atoms[0])), None) if atoms else None
    if steps is not None and steps.parent is not None:
        last_first = reversed(list(steps.parent.ops))
        tail = takewhile(lambda op: all(map(_is_own_to_a_warp, op.walk())), last_first)
        turns = [op for op in around(steps) if isinstance(op, loop.ForOp)][::-1]
        ranges = [(op.variable.data, op.extent.data) for op in turns]
        yield list(tail)[::-1], [*kernel.hardware_ranges(), *ranges]


def _runs(op: Operation) -> int:
    unrolled = (o for o in around(op) if isinstance(o, loop.ForOp) and not _is_serial(o))
    return math.prod(outer.extent.data.offset for outer in unrolled)


def _sample_warps(ranges: Ranges, sizes: dict[str, int]) -> list[dict[str, Any]]:
    """A warp in which one thread fails the test runs both copies, so whole warps are tried."""
    chance, warps = random.Random(0), []
    for _ in range(_SAMPLES):
        point: dict[str, Any] = dict(sizes)
        extents = {}
        for name, extent in ranges:
            extents[name] = (
                max(extent.evaluate(point), 1) if extent.variables <= point.keys() else 1
            )
            point[name] = chance.randrange(extents[name])
        ids = [HARDWARE_IDS[dimension] for dimension in BLOCK if HARDWARE_IDS[dimension] in extents]
        threads = math.prod(extents[name] for name in ids)
        number = np.minimum(chance.randrange(0, threads, WARP) + np.arange(WARP), threads - 1)
        for name in ids:
            number, point[name] = divmod(number, extents[name])
        warps.append(point)
    return warps


def _throughout(condition: Condition, facts: Facts) -> Condition | None:
    """What makes `condition` hold at every step of the loops that `facts` has ranges for."""
    least = (
        facts.extreme(condition.expr, upper=False) if condition.relation is Relation.GE else None
    )
    return None if least is None else at_least(least, 0)


def _unswitch(body: list[Operation], ranges: Ranges, program: ProgramOp, place: _Place) -> None:
    among_atoms = place is _Place.AMONG_ATOMS
    ops = [op for each in body for op in each.walk()]
    loops = [op for op in ops if isinstance(op, loop.ForOp)]
    lanes = {op.variable.data for op in loops if among_atoms or op.binding.data is Binding.LANES}
    conditions = dict.fromkeys(c for op in ops if isinstance(op, _GUARDED) for c in op.guard.data)
    # A guard on a whole vector is one predicate. Only those on single lanes cost enough.
    costly = {c for c in conditions if c.variables & lanes}
    costly.update(
        c
        for op in ops
        if isinstance(op, loop.IfOp) and op.otherwise.block.first_op
        for c in op.guard.data
    )
    if place is _Place.AFTER_ATOMS:
        costly = {
            c
            for op in ops
            if isinstance(op, loop.StoreOp) and _runs(op) >= _OFTEN
            for c in op.guard.data
        }
    if not costly or len(ops) > _LONGEST_BODY:
        return
    longest_last = sorted(loops, key=lambda op: op.extent.data.offset)
    # Beside a loop, a `let` or a `bind` may have its name, but not its range.
    defined = {op.variable.data for op in ops if isinstance(op, loop.LetOp | loop.BindOp)}
    inner = {o.variable.data: o.extent.data for o in longest_last if o.variable.data not in defined}
    if place is _Place.AFTER_ATOMS:  # its lanes meet, so they must all take one side
        inner |= {name: extent for name, extent in ranges if name in LANE.variables}
    facts = program.facts().with_ranges(inner.items())
    warps, hidden = _sample_warps(ranges, program.example()), bound_names(body)
    usual: dict[Condition, Condition] = {}
    for condition in conditions:
        test = _throughout(condition, facts)
        if test is not None and not test.variables & hidden and test.variables <= warps[0].keys():
            passing = [warp for warp in warps if np.all(test.expr.evaluate(warp) >= 0)]
            if len(passing) > _SAMPLES * (_USUAL_AMONG_ATOMS if among_atoms else _USUAL):
                usual[condition], warps = test, passing
    if costly.isdisjoint(usual):
        return
    branch = (build := Builder(body[0])).add(loop.IfOp, guard=conjoin(usual.values()))
    copies: dict[SSAValue, SSAValue] = {}
    for op in body:
        branch.then.block.add_op(op.clone(copies))
        branch.otherwise.block.add_op(build.block.detach_op(op))
    for op in reversed(list(branch.then.walk())):
        if isinstance(op, _GUARDED):
            set_guard(op, tuple(c for c in op.guard.data if c not in usual))


class Unswitch(LoopPass):
    """Test once whether all lanes of a thread's step are valid, and run them unguarded if so.

    It applies where guards differ from lane to lane and most warps pass them, in a loop body or a
    kernel in which threads do not meet, to the masks of a chain's scores, and to a product's
    epilogue.
    """

    name = "unswitch"

    def run_on(self, kernel: loop.KernelOp, facts: Facts) -> None:
        for body, ranges in _bodies(kernel.block, kernel.hardware_ranges()):
            _unswitch(list(body.ops), ranges, program_of(kernel), _Place.APART)
        for nest, ranges in list(_among_atoms(kernel)):
            _unswitch([nest], ranges, program_of(kernel), _Place.AMONG_ATOMS)
        for tail, ranges in list(_after_atoms(kernel)):
            _unswitch(tail, ranges, program_of(kernel), _Place.AFTER_ATOMS)
