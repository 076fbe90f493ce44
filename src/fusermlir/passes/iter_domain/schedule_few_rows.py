"""Schedules a product with few rows: its large operand goes from memory straight to the atom.

The operands change places, so that the weights fill the atom's 16 rows and the few rows only its
8 columns. The order of a sum is free, so each lane takes 16 bytes of a row just as they lie.
Which weights' row is which of the atom's is free too, so memory may as well run across the rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.analysis.products.sides import contractions, leading_to, sides_of, varies_along
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.atoms import ATOMS, WARP_ROWS
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Binding, CacheHint
from fusermlir.dialects.host import program_of
from fusermlir.dialects.iter_domain import Stage, extent_of, name_of
from fusermlir.dialects.target import WIDEST_ACCESS, Target
from fusermlir.index import ONE, below, equal, product, var
from fusermlir.passes.iter_domain.scheduling.base import power_of_two_from
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter, prune

_QUAD = 4  # lanes that share a row
_FEWEST_WARPS, _MOST_WARPS = 8, 16
_BUSY_WARPS = 16  # on each multiprocessor, to keep enough loads under way
_FEW_TO_UNPACK = 2  # rows, up to which their loads cost less than unpacking the weights
_MOST_PACKED = 16  # weights in one stored element
# Where memory runs across the rows, a thread has at most so many of each.
_MOST_LANES, _MOST_VECTORS, _MOST_ROWS, _MOST_WEIGHTS, _MOST_SUMS = 8, 8, 16, 128, 64


@dataclass(frozen=True)
class Streaming:
    """A block has `slabs` of 16 weights' rows. Its `warps`, and a `cluster`, share out the sum."""

    slabs: int
    warps: int
    cluster: int
    unroll: int


def _own_copies(schedule: Schedule, products: list[fiter.ContractOp], number: int) -> list[Stage]:
    """The stages behind each product's operand of this number, which no other stage then reads."""
    copies: dict[SSAValue, SSAValue] = {}
    renamed, made = {}, []
    for stage in leading_to([each.inputs[number] for each in products], schedule.kernel.stages()):
        made.append(own := stage.clone(copies))
        schedule.kernel.block.insert_op_after(own, stage)
        if isinstance(own, fiter.LookupOp):
            fresh = named(own.result, schedule.names.fresh("pick"))
            renamed[name_of(stage.results[0])] = var(name_of(fresh))
        own.rewrite_expressions(lambda expr: expr.substitute(renamed))
    for each in products:
        each.operands[number] = copies.get(each.inputs[number], each.inputs[number])
    return made


class _Weights:
    """How the large operand lies. A thread takes `lanes` of the summed roots that are `stored`.

    The `packed` roots choose a part of a stored element, as the two halves of a byte. Memory runs
    along the sum, or else `across` the rows, of which a thread loads up to `width` at once.
    """

    def __init__(self, structure: Structure) -> None:
        self.products = contractions(structure.kernel)
        self.sides = _, _, rows, summed = sides_of(self.products)
        behind = leading_to([each.inputs[1] for each in self.products], structure.stages)
        loads: list[Access] = [access for access in structure.accesses if access.stage in behind]
        main = max(loads, key=lambda access: access.count * access.itemsize, default=None)
        self.across = main is not None and main.innermost in rows
        self.packed = _packed(summed, main, structure)
        self.packed_rows = _packed(rows, main, structure) if self.across else ()
        self.stored = tuple(root for root in summed if root not in self.packed)
        vector = WIDEST_ACCESS // (main.itemsize if main else 2)
        self.rows_in_one = structure.extent(self.packed_rows).offset
        self.width = min(min(vector, _MOST_LANES) * self.rows_in_one, _MOST_ROWS)
        least = 2 * ATOMS[self.products[0].atom.data].per_word
        self.lanes = max(vector, least)
        if self.across:
            each = structure.extent(self.packed).offset
            lanes = min(power_of_two_from(_MOST_WEIGHTS / self.width / each), _MOST_VECTORS)
            self.lanes = max(lanes, least // math.gcd(least, each))


def _packed(roots: Roots, main: Access | None, structure: Structure) -> Roots:
    inner = tuple(root for root in roots[1:] if main and root not in main.strides)
    return inner if 0 < (structure.extent(inner).constant or 0) <= _MOST_PACKED else ()


def _in_one_wave(
    weights: _Weights, batch: int, tokens: int, features: int, vectors: int, target: Target
) -> Iterator[Streaming]:
    """For memory that runs across the rows, where each block has many sums to add up."""
    sums = _QUAD * power_of_two_from(tokens / 8) * len(weights.products)  # for each slab
    warps = min(_FEWEST_WARPS, power_of_two_from(vectors))
    for most in (_MOST_SUMS // sums, weights.width // 4):
        slabs = math.lcm(max(min(2 * most, weights.width), 2), weights.rows_in_one) // 2
        resident = target.sms * (1 if slabs * sums > _MOST_SUMS // 2 else 2)
        room = min(resident // (batch * -(-features // (slabs * WARP_ROWS))), vectors // warps)
        cluster = min(1 << max(room, 1).bit_length() - 1, target.cluster)
        yield from (Streaming(slabs, warps, n, 1) for n in (cluster, max(cluster // 2, 1)))


@dataclass(frozen=True)
class ScheduleFewRows(Chooser[Streaming]):
    """A product with up to 32 rows, at the speed of memory. The weights are computed in registers.

    A block takes `slabs` of 16 weights' rows. Its `warps`, and the blocks of a `cluster`, share out
    the summed axis, of which a thread loads `unroll` vectors at once.
    """

    name = "schedule-few-rows"
    is_sorted = takes_contractions = True
    slabs: int = 0
    warps: int = 0
    cluster: int = 0
    unroll: int = 0

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return any(product.streamed.data for product in contractions(kernel))

    def candidates(self, structure: Structure, target: Target) -> Iterator[Streaming]:
        weights, sizes = _Weights(structure), structure.sizes
        batch, tokens, features, _ = (sizes.ceiling(structure.extent(run)) for run in weights.sides)
        vectors = -(-sizes.ceiling(structure.extent(weights.stored)) // (weights.lanes * _QUAD))
        if weights.across:
            yield from map(
                self.spelled, _in_one_wave(weights, batch, tokens, features, vectors, target)
            )
            return
        is_alone = len(weights.products) == 1
        # More rows of weights to a warp load the other operand less often.
        shares_more = is_alone and tokens > (_FEW_TO_UNPACK if weights.packed else 16)
        usual = 2 if shares_more and batch * features >= 24 * target.sms else 1
        # A second vector pays only while the other operand's part of it takes few registers.
        unroll = 2 if is_alone and tokens <= 16 and not weights.packed else 1
        for slabs in (usual, 3 - usual):
            blocks = batch * -(-features // (slabs * WARP_ROWS))
            wanted = max(power_of_two_from(_BUSY_WARPS * target.sms * 0.9 / blocks), _FEWEST_WARPS)
            shares = min(wanted, power_of_two_from(vectors / unroll))
            for more in (shares, shares * 2, max(shares // 2, 1)):
                cluster = min(max(more // _MOST_WARPS, 1), target.cluster)
                warps = min(more, _MOST_WARPS)
                yield self.spelled(Streaming(slabs, warps, cluster, min(unroll, vectors)))

    def write(self, schedule: Schedule, structure: Structure, configuration: Streaming) -> None:
        target = program_of(schedule.kernel).target.data
        self.expect(configuration.warps <= 32, "warps", "at most 32")
        self.expect(configuration.cluster <= target.cluster, "cluster", f"at most {target.cluster}")
        weights = _Weights(structure)
        whole = not 2 * configuration.slabs % weights.rows_in_one
        self.expect(whole, "slabs", f"enough for the {weights.rows_in_one} rows in one element")
        _Writer(schedule, weights, configuration).write()
        shares = configuration.warps * configuration.cluster
        reason = (
            f"{configuration.slabs * WARP_ROWS} rows of weights to a block, over {shares} warps"
        )
        schedule.finish("few_rows", reason)


class _Writer:
    def __init__(self, schedule: Schedule, weights: _Weights, streaming: Streaming) -> None:
        self._schedule, self._weights, self._streaming = schedule, weights, streaming

    def _peel(
        self, axis: SSAValue, *parts: tuple[int, Binding, str]
    ) -> tuple[SSAValue, list[SSAValue]]:
        """What is left of `axis`, and its bound parts: outermost first, as they are given."""
        bound = []
        for count, binding, name in reversed(parts):
            axis, part = self._schedule.split(axis, count, ("rest", "part"))
            bound.append(self._schedule.bind(part, binding, name))
        return axis, bound[::-1]

    def _side(self, roots: Roots, name: str) -> Roots:
        return roots or (self._schedule.root(ONE, name),)

    def _features(self, roots: Roots) -> tuple[SSAValue, list[SSAValue], list[SSAValue]]:
        """What counts blocks, and a block's slab, half and group of rows.

        Last come a thread's rows, as stored and unpacked, if they lie side by side.
        """
        schedule, slabs, packed = self._schedule, self._streaming.slabs, self._weights.packed_rows
        stored = schedule.join([root for root in roots if root not in packed], "features")
        half, group = (2, Binding.UNROLL, "half"), (8, Binding.BLOCK_Y, "group")
        if not self._weights.across:
            return *self._peel(stored, (slabs, Binding.UNROLL, "slab"), half, group), []
        rest, few = schedule.split(stored, 2 * slabs // self._weights.rows_in_one, ("rest", "few"))
        own = schedule.join([few, *packed], "own")
        (rest, groups), (slab, halves) = self._peel(rest, group), self._peel(own, half)
        return rest, [schedule.bind(slab, Binding.UNROLL, "slab"), *halves, *groups], [few, own]

    def _vectors(self) -> tuple[SSAValue, SSAValue]:
        """Of the sum, and their lanes. The scale of a group of whole vectors has no lanes."""
        schedule, lanes = self._schedule, self._weights.lanes
        *groups, inner = self._weights.stored
        if not schedule.sizes.facts.prove(equal(extent_of(inner) % lanes, 0)):
            groups, inner = [], schedule.join(self._weights.stored, "summed")
        vectors, lane = schedule.split(inner, lanes, ("vectors", "lanes"))
        return schedule.join([*groups, vectors], "vectors"), lane

    def _by_lines(self, stages: list[Stage]) -> set[Stage]:
        """The loads that take several rows at once, and whatever tells them where."""
        rows = set(self._weights.sides.columns)
        loads = [
            stage
            for stage in stages
            if isinstance(stage, fiter.LoadOp) and rows.isdisjoint(varies_along(stage.lookups))
        ]
        return set(leading_to([load.results[0] for load in loads], stages))

    def _across(
        self, stage: Stage, beside: list[SSAValue], depth: SSAValue, by_lines: set[Stage]
    ) -> list[SSAValue]:
        """A load's lanes are the rows. The arithmetic has all in one loop, to pair any two."""
        bind = self._schedule.bind
        own = beside[not set(self._weights.packed_rows).isdisjoint(stage.axes)]
        if stage in by_lines:
            return [bind(depth, Binding.UNROLL, "line"), bind(own, Binding.LANES, "lane")]
        return [bind(self._schedule.join([own, depth], "weights"), Binding.LANES, "lane")]

    def write(self) -> None:
        schedule, weights, streaming = self._schedule, self._weights, self._streaming
        products, unroll, bind = weights.products, Binding.UNROLL, self._schedule.bind
        behind = [_own_copies(schedule, products, number) for number in (0, 1)]
        prune(schedule.kernel)
        after = [s for s in schedule.kernel.stages() if s not in (*behind[0], *behind[1])]
        batch, token_roots, feature_roots, summed = weights.sides
        sides = self._side(token_roots, "token"), self._side(feature_roots, "feature")
        for roots, stages in zip(sides, behind, strict=True):
            for stage in (*after, *stages) if roots not in weights.sides else ():
                stage.move_to(schedule.nest([*stage.axes, *roots]))

        rest, (slab, half, group), beside = self._features(sides[1])
        block = bind(schedule.join([*batch, rest], "blocks"), Binding.GRID_X, "block")
        tokens = schedule.join(sides[0], "tokens")
        most = -(-schedule.sizes.ceiling(schedule.extent(tokens)) // 8)
        all_tokens, inside = schedule.split(tokens, most * 8, ("once", "tokens"))
        atoms, eight = schedule.split(inside, 8, ("atoms", "eight"))
        quad, pair = schedule.split(eight, 2, ("quads", "pairs"))
        once, atom = bind(all_tokens, Binding.GRID_Y, "tokens"), bind(atoms, unroll, "atom")
        columns = [atom, bind(eight, Binding.BLOCK_Y, "token")]
        sums = [slab, group, atom, half, bind(quad, Binding.BLOCK_X, "quad")]
        sums.append(bind(pair, unroll, "pair"))

        vectors, lanes = self._vectors()
        steps, (*sharers, vector, lane_quad) = self._peel(
            vectors,
            *[(streaming.cluster, Binding.CLUSTER_X, "rank")] * (streaming.cluster > 1),
            (streaming.warps, Binding.BLOCK_Z, "warp"),
            *((streaming.unroll, unroll, "vector"), (_QUAD, Binding.BLOCK_X, "quad")),
        )
        step = bind(steps, Binding.SERIAL, "step")
        outer = [block, once, *sharers, step, vector]
        lane = bind(lanes, Binding.LANES, "lane")
        is_last = weights.packed[-1:] == summed[-1:]
        parts = [lanes, *weights.packed] if is_last else [*weights.packed, lanes]
        elements = schedule.join(parts, "elements")
        unpacked = bind(elements, Binding.LANES, "lane")

        by_lines = self._by_lines(behind[1])
        for number, own in enumerate((columns, [slab, half, group])):
            behind[number] += self._complete(products, number, (*sides[number], *summed))
            for stage in behind[number]:
                is_stored = set(weights.packed).isdisjoint(stage.axes)
                inner = [*own, lane_quad, lane if is_stored else unpacked]
                if number and beside:
                    depth = lanes if is_stored else elements
                    inner = [group, lane_quad, *self._across(stage, beside, depth, by_lines)]
                schedule.place([*outer, *inner], [stage])
        schedule.place([block, once, *sums], (stage for stage in after if stage not in products))
        for each in products:
            each.operands = [*each.inputs[::-1], schedule.nest([*outer, *sums])]
            each.set(over=(name_of(step), name_of(vector)), atom=ATOMS[each.atom.data].swapped.name)
            self._add_up(each, sharers)
            for operand in each.inputs:  # an atom takes a whole vector's registers
                assert isinstance(operand.owner, Stage)
                operand.owner.set(limit=2)
        schedule.issue_loads_first()
        # A warp takes only 64 bytes of a row at a time, and its neighbours the rest a little later.
        for load in behind[1]:
            if isinstance(load, fiter.LoadOp) and not load.lookups:
                load.set(hint=CacheHint.AHEAD)
        # Unpacking is bound by arithmetic, to which the moves of a prefetch would add.
        for load in () if weights.packed or weights.packed_rows else schedule.kernel.stages():
            if isinstance(load, fiter.LoadOp) and step in load.loops and not load.lookups:
                load.set(prefetch=name_of(step))

    def _complete(self, products: list[fiter.ContractOp], number: int, roots: Roots) -> list[Stage]:
        """Stages after the operands, so that each spans `roots`, and is zero past the sum's end."""
        schedule, streaming, weights = self._schedule, self._streaming, self._weights
        step = weights.lanes * _QUAD * streaming.unroll * streaming.warps * streaming.cluster
        made: dict[SSAValue, list[Stage]] = {}
        for each in products:
            value = each.inputs[number]
            axes = set(value.owner.axes if isinstance(value.owner, Stage) else ())
            is_load = isinstance(value.owner, fiter.LoadOp)
            unit = weights.lanes if is_load else step
            fits = schedule.sizes.facts.prove(
                equal(product(map(extent_of, weights.stored)) % unit, 0)
            )
            fits &= not (
                is_load and number and weights.across
            )  # its registers are in another order
            if value not in made and not (fits and axes.issuperset(roots)):
                made[value] = self._zeroed(value, [*weights.sides.batch, *roots], products[0], each)
            each.operands[number] = made[value][-1].results[0] if value in made else value
        return [stage for stages in made.values() for stage in stages]

    def _zeroed(
        self, value: SSAValue, roots: list[SSAValue], first: Stage, reader: Stage
    ) -> list[Stage]:
        schedule, stored = self._schedule, self._weights.stored
        guard = (below(var(name_of(stored[0])), extent_of(stored[0])),)
        inside = schedule.add(fiter.TestOp, [], stored, first, guard=guard)
        zero = StageEmitter(schedule, inside).constant(0, value)
        operands = [inside.result, value, zero]
        chosen = schedule.add(fiter.MapOp, operands, roots, reader, [value.type], function="where")
        return [inside, chosen]

    def _add_up(self, stage: fiter.ContractOp, sharers: list[SSAValue]) -> None:
        (sums,), over = stage.results, tuple(map(name_of, sharers))
        operands = [sums, self._schedule.nest(kept_axes(stage))]
        total = fiter.ReduceOp.make(operands, location=stage.location, combiner="sum", over=over)
        self._schedule.kernel.block.insert_op_after(total, stage)
        sums.replace_uses_with_if(total.results[0], lambda use: use.operation is not total)
