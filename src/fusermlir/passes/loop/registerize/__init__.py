"""Scalar replacement: repeated accesses to one element of memory go to a register.

Within a block, a *run* is a stretch of statements that access one element, with nothing among them
that may overlap it. The element is loaded before the run and stored after it. Outer blocks go
first, so an access rises as far as it can.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.loop.hazards import Hazards
from fusermlir.analysis.loop.memory_sites import Site, all_touches
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, Space
from fusermlir.dialects.host import InputOp, storage_of
from fusermlir.dialects.loop import ForOp, KernelOp, LoadOp, StoreOp
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.types import dtype_of
from fusermlir.index import ONE, ZERO, Expr, Facts, Guard
from fusermlir.passes.base import LoopPass
from fusermlir.passes.loop.registerize.element_uses import ElementUse, Statement, statements_of


class _Place(NamedTuple):
    """What is around a block."""

    loops: tuple[str, ...] = ()
    bound: tuple[Binding, ...] = ()


class _Run(NamedTuple):
    first: Operation
    last: Operation
    uses: list[ElementUse]
    guard: Guard  # what all its accesses are under
    preload: bool


class _Registerizer:
    def __init__(self, kernel: KernelOp) -> None:
        self._kernel = kernel
        self._runs: list[_Run] = []

    def run(self, facts: Facts) -> None:
        facts = facts.with_ranges(self._kernel.hardware_ranges())
        self._search(statements_of(self._kernel.block, facts), _Place(), set())
        for run in self._runs:
            _replace(run)

    # The analyses are made on first use: most kernels repeat no access.

    @cached_property
    def _hazards(self) -> Hazards:
        return Hazards(self._kernel)

    @cached_property
    def _sites(self) -> dict[tuple[Operation, SSAValue], list[Site]]:
        """Of the accesses to memory that the kernel writes, by statement and buffer."""
        sites: dict[tuple[Operation, SSAValue], list[Site]] = {}
        for op, site in all_touches(self._hazards.all_nodes) if self._hazards.written else ():
            sites.setdefault((op, site.buffer), []).append(site)
        return sites

    def _sites_of(self, use: ElementUse) -> list[Site]:
        return self._sites.get((use.op, use.access.buffer), [])

    def _search(self, statements: list[Statement], place: _Place, lifted: set[Operation]) -> None:
        elements: dict[tuple[SSAValue, Expr], dict[int, list[ElementUse]]] = {}
        for position, statement in enumerate(statements):
            for use in statement.uses:
                if use.movable and use.op not in lifted:
                    found = elements.setdefault((use.access.buffer, use.offset), {})
                    found.setdefault(position, []).append(use)
        for found in elements.values():
            if _repeated([use for uses in found.values() for use in uses]):
                for stretch in self._stretches(statements, found, place):
                    run = self._run(stretch, place)
                    if run is not None:
                        self._runs.append(run)
                        lifted.update(use.op for use in run.uses)
        for statement in statements:
            for body in statement.bodies:
                self._search(body, _inside(statement.op, place), lifted)

    def _stretches(
        self, statements: list[Statement], found: dict[int, list[ElementUse]], place: _Place
    ) -> Iterator[list[tuple[Operation, list[ElementUse]]]]:
        """The statements that use an element, parted by those that may overlap it."""
        own = {use.op for uses in found.values() for use in uses}
        writes = any(use.access.writes for uses in found.values() for use in uses)
        site = next(iter(self._sites_of(next(iter(found.values()))[0])), None)

        def overlaps(use: ElementUse, element: Site) -> bool:
            if use.op in own or not (writes or use.access.writes):
                return False
            # The other access may be lifted too, and then leaves its guard behind.
            pairs = (
                (element._replace(guard=()), s._replace(guard=())) for s in self._sites_of(use)
            )
            return not all(self._hazards.dependences.disjoint(*pair, place.loops) for pair in pairs)

        stretch: list[tuple[Operation, list[ElementUse]]] = []
        for position in range(min(found), max(found) + 1) if site else found:
            statement = statements[position]
            if site and (statement.fenced or any(overlaps(use, site) for use in statement.uses)):
                yield stretch
                stretch = []
            elif position in found:
                stretch.append((statement.op, found[position]))
        yield stretch

    def _run(self, stretch: list[tuple[Operation, list[ElementUse]]], place: _Place) -> _Run | None:
        while True:
            uses = [use for _, some in stretch for use in some]
            if not _repeated(uses):
                return None
            guard = tuple(c for c in uses[0].outer_guard if all(c in u.outer_guard for u in uses))
            certain = [use for use in uses if self._is_certain(use, guard, place)]
            if not certain:
                return None
            leading = uses[: uses.index(certain[0])]
            preload = not all(use.access.writes for use in (*leading, certain[0]))
            # Only an input is sure to have been written before a load that no access asked for.
            if not (preload and leading) or _is_input(uses[0].access.buffer):
                break
            stretch = stretch[1:]
        if not self._may_store(uses, certain, place):
            return None
        return _Run(stretch[0][0], stretch[-1][0], uses, guard, preload)

    def _may_store(self, uses: list[ElementUse], certain: list[ElementUse], place: _Place) -> bool:
        """Whether every thread may store after the run, though only some did within it."""
        if all(use in certain for use in uses if use.access.writes):
            return True
        site, private = self._sites_of(certain[0])[0], self._hazards.dependences.private
        if not private(site, site, place.loops):
            return False
        if any(use.access.writes for use in certain):
            return True
        # A thread that only read the element now writes it back, which no other may notice.
        own = {use.op for use in uses}
        others = (s for (op, _), sites in self._sites.items() if op not in own for s in sites)
        return all(private(site, other, ()) for other in others)

    def _is_certain(self, use: ElementUse, guard: Guard, place: _Place) -> bool:
        """Whether every thread in which `guard` holds makes the access."""
        if use.conditional or not set(use.access.guard) <= set(guard):
            return False
        return not use.access.writes or not self._hazards.shape.writers(use.access, place.bound)


def _repeated(uses: list[ElementUse]) -> bool:
    return len(uses) > 1 or any(use.in_loop for use in uses)


def _is_input(buffer: SSAValue) -> bool:
    return isinstance(storage_of(buffer).owner, InputOp)


def _inside(op: Operation, place: _Place) -> _Place:
    if not isinstance(op, ForOp):
        return place
    if op.binding.data.is_hardware:
        return place._replace(bound=(*place.bound, op.binding.data))
    if op.variable.data in HARDWARE_IDS.values():
        return place  # to the dependence analysis, the name would mean the id
    return place._replace(loops=(*place.loops, op.variable.data))


def _replace(run: _Run) -> None:
    model = run.uses[0]
    memory, index, flat = model.access.buffer, model.access.index, model.access.flat
    assert index is not None
    build, name = Builder(run.first, model.op.location), f"{memory.name_hint or 'memory'}_element"
    register = build.alloc(name, dtype_of(memory), (ONE,), Space.REGISTER)
    if run.preload:
        build.store(build.load(memory, index, run.guard, flat=flat), register, (ZERO,), flat=flat)
    if any(use.access.writes for use in run.uses):
        build = Builder(run.last.next_op or build.block, build.location)
        final = build.load(register, (ZERO,), run.guard, flat=flat)
        build.store(final, memory, index, run.guard, flat=flat)
    for use in run.uses:
        assert isinstance(use.op, LoadOp | StoreOp)
        use.op.operands[use.access.writes] = register
        use.op.set(index=(ZERO,))


class Registerize(LoopPass):
    """Keep an element that is accessed repeatedly in a register: loaded once and stored once."""

    name = "registerize"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        _Registerizer(kernel).run(facts)
