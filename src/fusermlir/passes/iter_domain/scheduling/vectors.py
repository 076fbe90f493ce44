"""Chooses the lanes of a kernel: which roots they run along, and how they meet odd lengths."""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import lanes_of
from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import extent_of
from fusermlir.index import ONE, ZERO, Expr, ceil_div, equal
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

# A row this many vectors long wastes little on the two that stick out of it.
_LONG_ROW = 16
_MANY_ROWS = 256
_SHORT_STRIDES = range(2, 5)  # elements; lanes this far apart still share a window


class Vectors(NamedTuple):
    """Lanes along `run`, the innermost roots, which are merged. `outer` are the other roots.

    With `left`, a row is moved that far so that its vectors fall on aligned addresses. With
    `period`, that many short rows of an outer root are one run, which whole vectors cover.
    """

    outer: Roots
    run: Roots
    lanes: int
    chunks: Expr  # vectors in the run
    left: Expr | None = None
    period: int = 1

    def write(
        self, schedule: Schedule, phase: SSAValue | None = None
    ) -> tuple[SSAValue | None, SSAValue | None]:
        """The axis that counts vectors, and the lanes. `phase` counts the rows of a period."""
        axis = schedule.merge([phase, *self.run], "run")
        if axis is not None and self.left is not None:
            axis = schedule.resize(axis, self.left, self.chunks * self.lanes, "aligned")
        return schedule.peel(axis, self.lanes, Binding.LANES, "lane")


def in_periods(
    structure: Structure, main: Access, root: SSAValue, outer: Roots, run: Roots, lanes: int = 0
) -> Vectors | None:
    """Vectors that run on into the next rows along `root`, if rows are odd and adjacent."""
    length, lanes = structure.extent(run), lanes or structure.lanes()
    period = lanes // math.gcd(lanes, structure.sizes.facts.divisor(length))
    if period == 1 or main.aligned < lanes or main.strides.get(run[-1]) != 1:
        return None
    if not structure.continues(main, root, run) or not structure.sizes.at_least(
        extent_of(root), _MANY_ROWS
    ):
        return None
    chunks = structure.sizes.facts.simplify(length * period // lanes)
    return Vectors(outer, run, lanes, chunks, period=period)


def choose_vectors(
    structure: Structure,
    main: Access,
    roots: Roots,
    *,
    moving: bool = True,
    lanes: int = 0,
    merges: bool | None = None,
) -> Vectors:
    """Vectors for `main` along the innermost of `roots`, which are in memory order.

    `merges` says whether they run on into the next row where that suits `main` alone.
    """
    sizes, facts, lanes = structure.sizes, structure.sizes.facts, lanes or structure.lanes()
    outer, run = roots[:-1], roots[-1:]
    while outer and structure.continues(main, outer[-1], run):
        length = structure.extent(run)
        free = all(structure.continues(access, outer[-1], run) for access in structure.accesses)
        # If merging costs the others their wide accesses, it is only for short, odd rows.
        if not (free or merges) and (
            merges is not None
            or facts.divisor(length) % lanes == 0
            or sizes.at_least(length, _LONG_ROW * lanes)
        ):
            break
        outer, run = outer[:-1], outer[-1:] + run
    length = structure.extent(run)
    if not run or main.strides.get(run[-1]) != 1:
        strided = run and main.strides and main.strides.get(run[-1], 0) not in _SHORT_STRIDES
        lanes = 1 if strided else math.gcd(lanes, facts.divisor(length))
        return Vectors(outer, run, lanes, facts.simplify(length // lanes))
    start = main.start(run)
    if (step := main.coefficient(run[-1])) is not None and step.constant == -1:
        start, moving = start + 1, False  # its first vector ends there
    aligned = main.aligned >= lanes
    if not aligned and not any(access.aligned > 1 for access in structure.heavy):
        return Vectors(outer, run, 1, length)
    fits = math.gcd(lanes, facts.divisor(start), facts.divisor(length))
    if fits == lanes or not sizes.at_least(length, (2 if start is ZERO else _LONG_ROW) * lanes):
        return Vectors(outer, run, fits, facts.simplify(length // fits))
    if facts.prove(equal(start % lanes, 0)) or not aligned or main.stage.lookups:
        return Vectors(outer, run, lanes, facts.simplify(ceil_div(length, lanes)))
    if not moving:
        return Vectors(outer, run, fits, facts.simplify(length // fits))
    chunks = facts.simplify(ceil_div(length + lanes - 1, lanes))
    return Vectors(outer, run, lanes, chunks, facts.simplify(start % lanes))


def vectors_for_stores(
    structure: Structure, main: Access, roots: Roots, moving: bool, lanes: int
) -> Vectors:
    """Those for the load `main`, aligned as a store beside it is: only a load can be shifted."""
    loaded = choose_vectors(structure, main, roots, moving=moving, lanes=lanes)
    store = structure.main(loads=False)
    whole = len(store.strides) == len(structure.roots) and not store.stage.lookups
    if store.loads or not (whole and roots and store.coefficient(roots[-1]) is ONE):
        return loaded
    stored = choose_vectors(structure, store, roots, moving=moving, lanes=lanes)
    alike = stored.run == loaded.run and main.strides.get(roots[-1]) == 1
    return stored if alike and stored.lanes >= loaded.lanes else loaded


def turn_reversed_stores(schedule: Schedule, structure: Structure, root: SSAValue) -> None:
    """Once placed: a store that runs backwards along `root` takes its lanes from their end."""
    for access in structure.accesses:
        stage, step = access.stage, access.coefficient(root)
        lanes = lanes_of(stage) if stage.parent is not None else None
        if lanes is not None and not access.loads and step is not None and step.constant == -1:
            backwards = schedule.reverse(lanes.owner.operands[0])  # type: ignore[union-attr]
            turned = schedule.bind(backwards, Binding.LANES, "lane")
            stage.move_to(schedule.nest(turned if a is lanes and turned else a for a in stage.axes))
