"""Schedules chained products, as attention is: a block keeps its rows, and steps along the keys."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.iter_domain.masks import as_guard, index_of, parts_of
from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.analysis.products.chains import Stepping, steppings
from fusermlir.analysis.products.sides import contractions, summed_by
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.atoms import WARP_ROWS, WORD
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import Stage, extent_of, name_of
from fusermlir.dialects.target import Target
from fusermlir.dialects.types import dtype_of, scalar_type
from fusermlir.errors import ScheduleRefused
from fusermlir.index import ONE, ZERO, Condition, Expr, Guard, Relation, at_least, below, equal
from fusermlir.passes.iter_domain.schedule_chains.biases import biases_of
from fusermlir.passes.iter_domain.schedule_chains.links import Chain, is_chained
from fusermlir.passes.iter_domain.schedule_chains.online import exponent_of, run_online
from fusermlir.passes.iter_domain.schedule_chains.scales import fold_scales
from fusermlir.passes.iter_domain.schedule_chains.tables import Table
from fusermlir.passes.iter_domain.schedule_products.axes import at, fragments
from fusermlir.passes.iter_domain.schedule_products.matrices import Matrices, in_place, packed
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.schedule import (
    Schedule,
    StageEmitter,
    choose_without_branch,
    prune,
)
from fusermlir.scalars.dtypes import DType

_HALF = WARP_ROWS // 2
_BAND = 8  # heads whose tiles run together, the longest first
# For the sums and the loads ahead of them: in a thread, and in a lane of all warps together.
_THREAD_REGISTERS, _SHARED_REGISTERS = 176, 1408


@dataclass(frozen=True)
class ScheduleChains(Chooser[Stepping]):
    """Products whose first operand is computed from other products, in the registers of their sums.

    A block's `warps` take 16 rows each, and so many `keys` in a step, with the tiles of so many
    `stages` under way. So many `blocks` share a multiprocessor. A softmax runs along, and steps
    that a mask hides are skipped: by proof, or through a table that a kernel before fills. A bias
    that many heads share is packed by such a kernel too, and with `packs` any bias is.
    """

    name = "schedule-chains"
    is_sorted = takes_contractions = True
    warps: int = 0
    keys: int = 0
    stages: int = 0
    blocks: int = 0
    packs: bool = False

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return any(map(is_chained, contractions(kernel)))

    def candidates(self, structure: Structure, target: Target) -> Iterator[Stepping]:
        chain = Chain(structure)
        known = list(steppings(chain.links(), chain.atom, target))
        if not known:
            raise ScheduleRefused("shared memory cannot hold a chain's tiles")
        return map(self.spelled, [each for each in known if self.spelled(each) == each] or known)

    def write(self, schedule: Schedule, structure: Structure, configuration: Stepping) -> None:
        self.expect(configuration.warps in (4, 8), "warps", "4 or 8")
        self.expect(configuration.keys in (64, 128, 192, 256), "keys", "64, 128, 192 or 256")
        self.expect(configuration.stages >= 2, "stages", "at least 2")
        chain = Chain(structure)
        skips = _Writer(schedule, structure, chain, configuration).write(self.packs)
        reason = f"{chain.atom.name} on {configuration.rows} rows, {configuration.keys} keys a step"
        schedule.finish("chains", reason + ", skipping masked steps" * skips, configuration.blocks)


def _spans(roots: Roots, first: Expr, count: int) -> dict[str, tuple[Expr, Expr]]:
    """Where each root starts in a tile of their joint axis, and how many values it takes there."""
    spans = {name_of(root): (ZERO, extent_of(root)) for root in roots}
    inner = math.prod(extent_of(root).constant or 0 for root in roots[1:])
    if inner and not count % inner:
        spans[name_of(roots[0])] = first // inner, ONE * (count // inner)
    return spans


class _Writer:
    def __init__(
        self, schedule: Schedule, structure: Structure, chain: Chain, stepping: Stepping
    ) -> None:
        self._schedule, self._structure = schedule, structure
        self._chain, self._stepping = chain, stepping

    def write(self, packs: bool) -> bool:
        schedule, chain, stepping = self._schedule, self._chain, self._stepping
        split, bind, unmasked = schedule.split, schedule.bind, chain.unmasked()
        tests = [test for test, condition in chain.masks.tests.items() if condition in unmasked]
        table = Table(self._structure, chain, tests, stepping.rows)
        if has_table := not chain.across and table.pays():
            table.make()
        biases = [each for each in biases_of(self._structure, chain) if packs or each.pays()]
        for bias in biases:
            bias.pack()
        registers = min(_THREAD_REGISTERS, _SHARED_REGISTERS // (stepping.warps * stepping.blocks))
        room, rows = registers - chain.links().sums(stepping.keys), self._rows()
        matrices = self._matrices(rows)
        self._hide_overhang()
        self._cheapen_masks()
        totals = list(map(self._as_reduction, chain.totals))
        row_tile, in_rows = split(
            schedule.join(rows, "rows"), stepping.rows, ("row_tile", "tile_row")
        )
        warp, warp_row = split(in_rows, WARP_ROWS, ("warps", "warp_row"))
        halves, groups = split(warp_row, _HALF, ("halves", "groups"))
        steps, in_keys = split(schedule.join(chain.keys, "keys"), stepping.keys, ("steps", "key"))
        self._step = step = bind(schedule.merge(chain.across) or steps, Binding.SERIAL, "step")
        self._first_row = at(row_tile) * stepping.rows
        self._first_key = at(steps if chain.across else step) * stepping.keys
        guard = self._of_tiles(
            tuple(c for c in unmasked if c not in chain.masks.tests.values()), rows
        )
        if chain.across:
            blocks = schedule.join([*chain.batch, row_tile, steps], "tiles")
        else:
            blocks = self._blocks(row_tile, guard)
        block = bind(blocks, Binding.GRID_X, "block")
        self._outer = outer = [block, bind(warp, Binding.BLOCK_Z, "warp")]
        row = bind(groups, Binding.BLOCK_Y, "group"), bind(halves, Binding.UNROLL, "half")
        sums = scores = [*outer, step, *fragments(schedule, in_keys, *row)]
        for column in chain.columns:
            once, in_columns = split(column, chain.width([column]), ("once", "column"))
            sums = [
                *outer,
                bind(once, Binding.GRID_Y, "columns"),
                *fragments(schedule, in_columns, *row),
            ]

        products = (*chain.firsts, *chain.seconds)
        for stage in (each for each in schedule.kernel.stages() if each not in products):
            leaves = sums if set(stage.axes).isdisjoint(chain.keys) else scores
            schedule.place(leaves, [stage])
        for bias in biases:
            bias.read_packed(schedule, scores)
        for total in totals:
            schedule.rfactor(total, [axis for axis in scores if axis is not scores[4]])
        for first in chain.firsts:
            staying, moving = chain.sides[first]
            depth, own = (ZERO, chain.width(summed_by(first))), (self._first_row, stepping.rows)
            if chain.across:
                tiles = [self._tile(matrices[first, staying], first, own, depth)]
            else:
                tiles = [matrices[first, staying].tile(schedule, outer, first, own, depth, 1)]
            tiles.append(self._tile(matrices[first, moving], first, self._keys(), depth))
            first.operands = [*tiles, schedule.nest(scores)]
            first.set(over=(), within=(at(in_rows), at(in_keys)), limit=1)
        count = self._structure.extent(rows)
        if chain.softmax and schedule.sizes.facts.prove(below(count, _HALF + 1)):
            self._drop_second_rows(chain.softmax, row[1])
        decay = [run_online(schedule, chain.softmax, step, scores[4])] if chain.softmax else []
        bounds = table.look_up(schedule, block, at(row_tile), chain.firsts[0]) if has_table else []
        if bounds:
            first_key, end = map(at, bounds)
            guard += (
                below(first_key, self._first_key + stepping.keys),
                below(self._first_key, end),
            )
        if not chain.seconds:
            first.operands = [*first.inputs, *bounds, schedule.nest(scores)]
            first.set(guard=guard)
        for second in chain.seconds:
            columns, weights = (ZERO, chain.width(chain.columns)), second.inputs[0]
            tile = self._tile(matrices[second, second.inputs[1]], second, columns, self._keys())
            second.operands = [
                weights,
                tile,
                *decay,
                *bounds,
                schedule.nest([*outer, step, *sums[2:]]),
            ]
            second.set(over=(name_of(step),), within=(at(in_rows), at(in_columns)))
            second.set(decays=bool(decay), guard=guard)
            for value in (weights, *decay):
                assert isinstance(value.owner, Stage)
                value.owner.set(limit=1)
        prune(schedule.kernel)
        fold_scales(schedule)
        prune(schedule.kernel)
        self._load_early(room)
        return bool(guard)

    def _drop_second_rows(self, softmax: fiter.ReduceOp, half: SSAValue) -> None:
        """A thread's second row does not exist. With constant scores, most of its work folds."""
        add, scores, axes = self._schedule.add, softmax.inputs[0], softmax.axes
        exists = add(fiter.TestOp, [], axes, softmax, guard=(below(at(half), 1),)).result
        operands = [exists, scores, StageEmitter(self._schedule, softmax).constant(0, scores)]
        kept = add(fiter.MapOp, operands, axes, softmax, [scores.type], function="where").result
        for reader in (exponent_of(softmax), softmax):
            reader.operands[0] = kept

    def _as_reduction(self, total: fiter.ContractOp) -> fiter.ReduceOp:
        terms, over = total.inputs[:1], total.over.data
        made = self._schedule.add(
            fiter.ReduceOp, terms, total.axes, total, combiner="sum", over=over
        )
        Rewriter.replace_op(total, [], made.results)
        return made

    def _rows(self) -> Roots:
        """With no rows, a root of extent 1 stands for them."""
        if self._chain.rows:
            return self._chain.rows
        root = self._schedule.root(ONE, "row")
        loaded = {v.owner for v in self._chain.moving}
        for stage in (each for each in self._schedule.kernel.stages() if each not in loaded):
            stage.move_to(self._schedule.nest([*stage.axes, root]))
        return (root,)

    def _keys(self) -> tuple[Expr, int]:
        return self._first_key, self._stepping.keys

    def _tile(
        self, source: Matrices, reader: Stage, side: tuple[Expr, int], summed: tuple[Expr, int]
    ) -> SSAValue:
        axes, stages = [*self._outer, self._step], self._stepping.stages
        return source.tile(self._schedule, axes, reader, side, summed, stages)

    def _matrices(self, rows: Roots) -> dict[tuple[Stage, SSAValue], Matrices]:
        """Keys that both products read are seen as one buffer, so that they share their tiles."""
        chain, found = self._chain, {}
        lenders = {second: chain.lender(second) for second in chain.seconds}

        def read(value: SSAValue, side: Roots, summed: Roots, turns: bool) -> Matrices:
            layout = value, (*chain.batch, *chain.across), side, summed, self._structure
            return in_place(*layout, turns) or packed(*layout)

        for first, (staying, moving) in chain.sides.items():
            turns = not chain.width(depth := summed_by(first)) % 64
            found[first, staying] = read(staying, rows, depth, turns)
            turns = turns and first not in lenders.values()
            found[first, moving] = read(moving, chain.keys, depth, turns)
        for second, lender in lenders.items():
            found[second, second.inputs[1]] = (
                found[lender, chain.sides[lender][1]]._replace(turned=True)
                if lender
                else read(second.inputs[1], chain.columns, chain.keys, True)
            )
        return found  # type: ignore[return-value]

    def _hide_overhang(self) -> None:
        """The last step's scores past the end must weigh nothing. They also get all their axes.

        A factor after the softmax may be infinite there, so its product is hidden too.
        """
        schedule, chain = self._schedule, self._chain
        is_whole = schedule.sizes.facts.prove(
            equal(self._structure.extent(chain.keys) % self._stepping.keys, 0)
        )
        readers: list[list[Stage]] = [[each] for each in chain.seconds]
        if chain.softmax is not None:
            readers = [each for each in readers if parts_of(each[0].operands[0])[0] == "mul"]
            readers.append([chain.softmax, exponent_of(chain.softmax)])
        for first, *others in readers if not is_whole else ():
            value, outermost = first.operands[0], chain.keys[0]
            guard = (below(at(outermost), extent_of(outermost)),)
            inside = schedule.add(fiter.TestOp, [], chain.keys, first, guard=guard).result
            emit = StageEmitter(schedule, first)
            hidden = emit("where", inside, value, emit.constant(-math.inf if others else 0, value))
            for reader in (first, *others):
                reader.operands[0] = named(hidden, "scores")

    def _cheapen_masks(self) -> None:
        """Indices that are values have 64 bits. A branch for each score would serialise them."""
        for stage in self._schedule.kernel.stages():
            if isinstance(stage, fiter.MapOp) and (guard := as_guard(stage.result)):
                test = self._schedule.add(fiter.TestOp, [], stage.axes, stage, guard=guard)
                stage.result.replace_all_uses_with(test.result)
            elif isinstance(stage, fiter.MapOp) and stage.function.data == "cast":
                self._narrow_index(stage)
            else:
                choose_without_branch(stage)

    def _narrow_index(self, cast: fiter.MapOp) -> None:
        """Converting 64 bits to a float, as for a distance, takes as long as an exponential."""
        function, operands = parts_of(source := cast.inputs[0])
        index, schedule = index_of(operands[0] if function == "abs" else source), self._schedule
        if index is None or dtype_of(cast.result) is not DType.F32:
            return
        facts = schedule.sizes.facts.with_ranges((name_of(a), extent_of(a)) for a in cast.axes)
        reach = [facts.extreme(side, upper=True) for side in (index, -index)]
        most = int(DType.I32.limits[1])
        if all(n is not None and not schedule.sizes.at_least(n, most) for n in reach):
            kind = [scalar_type(DType.I32)]
            narrow = schedule.add(fiter.IndexOp, [], cast.axes, cast, kind, value=index).result
            is_size = function == "abs"
            cast.operands[0] = StageEmitter(schedule, cast)("abs", narrow) if is_size else narrow

    def _of_tiles(self, unmasked: Guard, rows: Roots) -> Guard:
        """Each linear condition, at the corner of a tile where it holds best."""
        keys, stepping, found = self._chain.keys, self._stepping, list[Condition]()
        spans = _spans(rows, self._first_row, stepping.rows)
        spans |= _spans(keys, self._first_key, stepping.keys)
        moves = spans[name_of(keys[0])][0] is not ZERO
        for condition in unmasked if moves else ():
            varying, best = condition.expr.split_by(set(spans))
            paces = {
                n: varying.substitute({m: ONE * (m == n) for m in spans}).constant for n in spans
            }
            linear = sum(
                (at(self._schedule.axes[n]) * (pace or 0) for n, pace in paces.items()), ZERO
            )
            matters = self._chain.across or paces[name_of(keys[0])]
            if condition.relation is Relation.GE and linear is varying and matters:
                for name, (first, count) in spans.items():
                    pace = paces[name] or 0
                    best += (first + (count - 1) * (pace > 0)) * pace
                found += self._of_steps(best) if self._chain.across else [at_least(best, 0)]
        return tuple(found)

    def _of_steps(self, best: Expr) -> Guard:
        """That `best` is not negative, in a form that bounds the steps across the batch."""
        (root,) = self._chain.across
        varying, _ = best.split_by({name_of(root)})
        if varying is ZERO:
            return (at_least(best * extent_of(root) + at(root), 0),)
        pace = varying.substitute({name_of(root): ONE}).constant
        return (at_least(best, 0),) if pace and varying is at(root) * pace else ()

    def _blocks(self, row_tile: SSAValue, guard: Guard) -> SSAValue:
        """Under a mask the tiles differ in length, and the longest must not come last."""
        schedule, batch = self._schedule, self._schedule.merge(self._chain.batch, "heads")
        own = {name_of(row_tile)}
        paces = [c.expr.split_by(own)[0].substitute(dict.fromkeys(own, ONE)).offset for c in guard]
        if batch is None or not any(paces):
            return schedule.join([batch, row_tile], "tiles")
        count = schedule.sizes.facts.divisor(schedule.extent(batch))
        width = max(n for n in range(1, _BAND + 1) if not count % n)
        band, inside = schedule.split(batch, width, ("band", "in_band"))
        tiles = schedule.reverse(row_tile) if max(paces) > 0 else row_tile
        return schedule.join([band, tiles, inside], "tiles")

    def _load_early(self, room: int) -> None:
        """A step's loads go ahead of its first product, as far as there are registers."""
        for load in self._schedule.kernel.stages():
            if isinstance(load, fiter.LoadOp) and self._step in load.loops and load.box is None:
                count = math.prod(self._schedule.extent(axis).offset for axis in load.loops[1:])
                needed = count * max(dtype_of(load.result).itemsize, 2) // WORD
                if needed <= room:
                    load.set(limit=1)
                    room -= needed
