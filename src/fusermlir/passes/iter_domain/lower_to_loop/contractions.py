"""Lowers a contraction to atoms: on tiles in a ring, or on registers.

What comes out waits for each step's tiles and for its atoms. Later passes make them overlap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes, refuse
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import loop, tiles
from fusermlir.dialects.atoms import ATOMS, WARP_ROWS
from fusermlir.dialects.hardware import BLOCK, Binding, Space
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.target import WARP
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import ONE, ZERO, Expr, Index, below, const, delinearize, maximum, minimum, var
from fusermlir.passes.iter_domain.lower_to_loop.rings import Ring, Rings
from fusermlir.passes.iter_domain.lower_to_loop.stage_values import StageValues


class ContractionLowering:
    def __init__(self, values: StageValues) -> None:
        self._values, self._rings = values, Rings(values)
        self._steps: dict[loop.ForOp, tuple[Expr, Expr]] = {}

    def emit(self, stage: fiter.ContractOp) -> None:
        summed = [at for at, axis in enumerate(stage.loops) if name_of(axis) in stage.over.data]
        on_lanes = Binding.BLOCK_X in map(binding_of, stage.axes)
        scheduled = summed and on_lanes if stage.streamed.data else stage.within is not None
        if not scheduled or (summed and summed[0] < stage.position.data):
            missing = "schedule-few-rows" if stage.streamed.data else "schedule-products"
            raise refuse(stage, f"it has no schedule for its atom: run {missing} first")
        self._values.open(stage, stage.loops[: summed[-1] + 1 if summed else stage.position.data])
        if stage.guard.data:
            with self._values.stack.ahead_of(stage.position.data):
                self._values.bind_lookups(stage)
            self._note_steps(stage)
        if stage.streamed.data:
            _Streamed(self._values, stage).emit()
        else:
            _Tiled(self._values, stage).emit(self._rings)

    def _note_steps(self, stage: fiter.ContractOp) -> None:
        steps, geometry = self._values.stack.levels[-1].op, self._values.geometry
        assert isinstance(steps, loop.ForOp)
        name, first, end = steps.variable.data, ZERO, steps.extent.data
        for condition in geometry.frame(stage).resolve_guard(stage.guard.data, stage):
            varying, rest = condition.expr.split_by({name})
            if varying is ZERO and geometry.facts.prove(below(steps.extent.data, 2)):
                varying = -var(name)  # the only step was simplified to 0
            pace = varying.substitute({name: ONE}).constant
            if not pace or varying is not var(name) * pace:
                raise refuse(stage, f"its guard must be linear in {name}")
            if pace > 0:
                first = maximum(first, (pace - 1 - rest) // pace)
            else:
                end = minimum(end, rest // -pace + 1)
        bounds = geometry.facts.simplify(first), geometry.facts.simplify(end)
        if self._steps.setdefault(steps, bounds) != bounds:
            raise refuse(stage, "contractions in one loop must have one guard")

    def skip_steps(self) -> None:
        """Each loop then runs only where its contractions' guard holds, and still counts from 0."""
        for steps, (first, end) in self._steps.items():
            if self._values.geometry.facts.prove(below(end - first, 1)):
                # Its tiles' copies need a loop. One step that is masked whole adds nothing.
                first, end = ZERO, minimum(steps.extent.data, 1)
            steps.substitute({steps.variable.data: var(steps.variable.data) + first})
            steps.set(extent=self._values.geometry.facts.simplify(maximum(end - first, 0)))


class _Atoms:
    """One stage's, which add to its `sums`."""

    def __init__(self, values: StageValues, stage: fiter.ContractOp) -> None:
        self._values, self._geometry = values, values.geometry
        self._stack, self._build = values.stack, values.stack.build
        self._stage, self._atom = stage, ATOMS[stage.atom.data]
        self._sums, _ = values.buffers(stage)
        self._count = buffer_of(self._sums[0]).numel.offset
        with self._stack.ahead_of(stage.position.data):
            self._zero(self._sums)

    def _zero(self, buffers: Sequence[SSAValue]) -> None:
        for buffer in buffers:
            with self._loops(zero=buffer_of(buffer).numel.offset) as (at,):
                self._build.store(self._build.constant(0, buffer), buffer, (at,), flat=True)

    @contextmanager
    def _loops(self, **counts: int) -> Iterator[Index]:
        names = {self._values.fresh(f"{stem}_at"): count for stem, count in counts.items()}
        with self._stack.loops([(name, const(n), Binding.UNROLL) for name, n in names.items()]):
            yield tuple(map(var, names))

    def _mma(self, a: SSAValue, b: SSAValue, sums: Sequence[SSAValue], **properties: Any) -> None:
        self._build.add(tiles.MmaOp, [a, b, *sums], atom=self._atom.name, **properties)

    def _words(self, first: Expr, count: int) -> Index:
        return tuple(first + word * self._atom.per_word for word in range(count))


class _Streamed(_Atoms):
    def emit(self) -> None:
        """The operands' loops are rows and then depth. Only the first has pairs of rows."""
        stage, both = self._stage, 2 * self._atom.per_word
        kept = {root for axis in self._geometry.buffer_axes(stage) for root in fiter.roots_of(axis)}
        a, *others = (self._values.fragment(value, kept, stage) for value in stage.inputs)
        for b, sums in zip(others, self._sums, strict=True):
            slabs, atoms, depth = a.lines // 2, b.lines, a.depth
            if b.depth != depth or depth % both or slabs * atoms * 4 != self._count:
                raise refuse(stage, f"its operands' registers do not make whole {self._atom.name}s")
            with self._loops(depth=depth // both, slab=slabs, atom=atoms) as (k, i, j):
                upper = self._words(a.start + k * both + i * 2 * depth, 2)
                self._mma(
                    *(a.buffer, b.buffer, [sums]),
                    a_place=tuple(word + half * depth for word in upper for half in (0, 1)),
                    b_place=self._words(b.start + k * both + j * depth, 2),
                    start=(i * atoms + j) * 4,
                )


class _Tiled(_Atoms):
    """A thread's sums are `slabs` of 16 rows, each with so many registers `across`."""

    def emit(self, rings: Rings) -> None:
        stage = self._stage
        bound = {binding_of(axis): name_of(axis) for axis in kept_axes(stage)}
        self._ids = [bound.get(dimension, "") for dimension in BLOCK]
        self._lane = var(self._ids[1]) * 4 + var(self._ids[0])
        self._across = self._check_places()
        self._slabs = self._count // self._across
        first, *others = stage.factors
        is_tile = isinstance(first.owner, fiter.LoadOp) and first.owner.box is not None
        a = rings.of([first], stage) if is_tile else None
        b = rings.of(others, stage)
        if stage.decay is not None:
            self._scale(stage.decay)
        rows = a or self._rounded(first, b.depth)
        if self._atom.reads_tiles:
            self._by_warpgroups(rows, b)
        else:
            self._by_warps(rows, b)

    def _place(self, register: Expr) -> Index:
        """The row and the column of a register's sum, in the tile."""
        stage, geometry = self._stage, self._geometry
        assert stage.within is not None
        axes, frame = geometry.buffer_axes(stage), geometry.frame(stage)
        index = delinearize(register, [geometry.extent(axis) for axis in axes])
        values = dict(zip(map(name_of, axes), index, strict=True))
        return tuple(frame.resolve(i, stage).substitute(values) for i in stage.within.data)

    def _corner(self, index: Expr, count: int, registers: int) -> Index:
        """Where, for a warp's first lane, one of `count` runs of so many registers starts."""
        facts = self._geometry.facts.with_range(str(index), count)
        first_lane = dict.fromkeys(self._ids[:2], ZERO)
        return tuple(
            facts.simplify(i.substitute(first_lane)) for i in self._place(index * registers)
        )

    def _check_places(self) -> int:
        """The registers of one slab. It refuses sums that do not lie as the atom has them."""
        stage, ids, register = self._stage, self._ids, np.arange(self._count)[:, None]
        extents = {name_of(a): self._geometry.extent(a).constant or 1 for a in stage.axes}
        thread, team = np.arange(WARP * extents.get(ids[2], 1)), self._atom.threads
        values = dict.fromkeys(extents, 0) | {"register.at": register}
        values |= dict(zip(ids, (thread % 4, thread % WARP // 4, thread // WARP), strict=True))
        shape, places = (self._count, thread.size), self._place(var("register.at"))
        found = [np.broadcast_to(place.evaluate(values), shape) for place in places]
        across = int(np.sum(found[0][:, 0] < WARP_ROWS))
        firsts = register // across * across, thread - thread % team
        wanted = self._atom.sum_place(thread % team, register % across)
        agree = ((at - at[firsts] == place).all() for at, place in zip(found, wanted, strict=True))
        if [extents.get(name) for name in ids[:2]] != [4, 8] or not all(agree):
            raise refuse(stage, f"its axes do not hold the sums as {self._atom.name} does")
        return across

    def _scale(self, decay: SSAValue) -> None:
        axes = self._geometry.buffer_axes(self._stage)
        with self._stack.loops([self._values.loop_of(axis) for axis in axes]):
            slot, factor = (
                self._values.slot(self._stage, axes),
                self._values.read(decay, self._stage),
            )
            for sums in self._sums:
                scaled = self._build("mul", self._build.load(sums, slot), factor)
                self._build.store(scaled, sums, slot)

    def _rounded(self, value: SSAValue, depth: int) -> SSAValue:
        """Sums lie just as the first operand of the next atom does, 16 columns at a time."""
        held, count = self._values.whole(value, self._stage), self._slabs * depth // 2
        if buffer_of(held).numel is not const(count) or dtype_of(held) is not self._atom.sums:
            raise refuse(
                self._stage, "its first operand must lie as the sums of its tiles' depth do"
            )
        rounded = self._build.alloc("rounded", self._atom.a, [const(count)], Space.REGISTER)
        self._build.add(tiles.RoundPairsOp, [held, rounded])
        return rounded

    def _by_warpgroups(self, a: Ring | SSAValue, b: Ring) -> None:
        atom, lent = self._atom, [*self._sums, *[a] * isinstance(a, SSAValue)]
        self._build.add(tiles.MmaBeginOp, [each for each in lent if isinstance(each, SSAValue)])
        with self._loops(depth=b.depth // atom.depth, slab=self._slabs) as (k, i):
            if isinstance(a, Ring):
                row = self._corner(i, self._slabs, self._across)[0] // atom.rows * atom.rows
                place = a.start(self._geometry.facts.simplify(row), k * atom.depth)
            else:
                place = self._words(i * b.depth // 2 + k * 8, 4)
            self._mma(
                *(a.buffer if isinstance(a, Ring) else a, b.buffer, self._sums),
                a_place=place,
                b_place=b.start(ZERO, k * atom.depth),
                a_turned=isinstance(a, Ring) and a.turned,
                b_turned=b.turned,
                start=i * self._across,
                columns=self._across * 2 * len(self._sums),
            )
        self._build.add(tiles.MmaWaitOp, self._sums, leaving=0)

    def _by_warps(self, a: Ring | SSAValue, b: Ring) -> None:
        """In a loop of steps the atoms lag behind their loads, so as to run across its barrier."""
        stage, size, pairs = self._stage, 4 * self._atom.per_word, self._across // 8
        lag = int(isinstance(a, Ring) and bool(stage.over.data))
        of_rows, of_columns = self._slabs * size, len(self._sums) * pairs * size
        with self._stack.ahead_of(stage.position.data):
            columns = self._fragments("columns", 1, of_columns, lag)
            rows = self._fragments("rows", 0, of_rows, lag) if isinstance(a, Ring) else a

        def multiply(k: Expr) -> None:
            half = k % (1 + lag)
            for number, sums in enumerate(self._sums):
                with self._loops(atom=pairs * 2, slab=self._slabs) as (j, i):
                    own = half * of_rows + i * size if a is not rows else i * b.depth // 2 + k * 8
                    theirs = half * of_columns + (number * pairs * 2 + j) * size // 2
                    places = {"a_place": self._words(own, 4), "b_place": self._words(theirs, 2)}
                    self._mma(rows, columns, [sums], start=i * self._across + j * 4, **places)

        with self._loops(depth=b.depth // self._atom.depth) as (k,):
            low, high, half = self._lane // 8 % 2, self._lane // 16, k % (1 + lag)
            if isinstance(a, Ring):
                with self._loops(slab=self._slabs) as (i,):
                    first = self._corner(i, self._slabs, self._across)[0] + low * 8
                    self._load(a, first, k * 2 + high, rows, half * of_rows + i * size)
            with self._loops(operand=len(self._sums), pair=pairs) as (number, j):
                first = self._corner(j, pairs, 8)[1] + number * b.length + high * 8
                start = half * of_columns + (number * pairs + j) * size
                self._load(b, first, k * 2 + low, columns, start)
            multiply(k + lag)
        if lag:
            self._stack.close_to(stage.position.data)
            multiply(ONE)

    def _fragments(self, name: str, side: int, size: int, lag: int) -> SSAValue:
        dtype = (self._atom.a, self._atom.b)[side]
        registers = self._build.alloc(name, dtype, [const(size * (1 + lag))], Space.REGISTER)
        self._zero([registers] * lag)
        return registers

    def _load(self, ring: Ring, first: Expr, piece: Expr, target: SSAValue, start: Expr) -> None:
        place, operands = ring.matrix_row(first, piece, self._lane % 8), [ring.buffer, target]
        self._build.add(
            tiles.LoadMatricesOp, operands, place=place, start=start, turned=ring.turned
        )
