"""Schedules a matrix product in tiles on tensor cores, with the work that follows it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.analysis.products import tilings
from fusermlir.analysis.products.sides import Sides, contractions, sides_of
from fusermlir.analysis.products.tilings import PIECE, Extents, Tiling
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.atoms import ATOMS, WARP_ROWS
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.host import program_of
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import WARP, Target
from fusermlir.dialects.tiles import row_length
from fusermlir.errors import ScheduleRefused
from fusermlir.passes.iter_domain.schedule_products.axes import Dealer, TileAxes, at
from fusermlir.passes.iter_domain.schedule_products.early_loads import load_early, park
from fusermlir.passes.iter_domain.schedule_products.epilogue import Epilogue
from fusermlir.passes.iter_domain.schedule_products.matrices import (
    Matrices,
    access_of,
    in_place,
    packed,
)
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, prune

SUMS_OF_A_WARP = 128 * 32
_FRAGMENTS = 32  # registers, of a warp's operands
LONGEST = 256  # rows or columns of a tile


class Product:
    """A kernel's products, turned so that the results' memory runs along the columns."""

    def __init__(self, structure: Structure, sides: Sides | None = None) -> None:
        """A hand schedule gives the `sides`. They may have the first operand along the columns."""
        self._structure, self.epilogue = structure, Epilogue(structure)
        products = self.epilogue.products
        if len({each.inputs[0] for each in products}) > 1:
            raise ScheduleRefused("the products of one kernel must share their first operand")
        self.atom = ATOMS[products[0].atom.data]
        self.operands = [products[0].inputs[0], *(v for each in products for v in each.inputs[1:])]
        given, sides = sides, sides_of(products, self.epilogue.last_column)
        if not sides.rows or not sides.columns:
            raise ScheduleRefused("schedule-products needs a product with both rows and columns")
        if given is not None:
            self.sides = given
            self.operands = self.operands[:: 1 if given.rows[0] in sides.rows else -1]
            return
        stores = [access for access in self.epilogue.heavy if not access.loads]
        free = len(self.operands) == 2 and self.atom.a is self.atom.b
        if free and not self.epilogue.last_column and stores and stores[0].innermost in sides.rows:
            sides, self.operands = sides.swapped(), self.operands[::-1]
        lengths = (
            self._run(sides.rows, self.operands[:1]),
            self._run(sides.columns, self.operands[1:]),
        )
        self.sides = sides.narrowed(*lengths)

    def _run(self, side: Roots, operands: list[SSAValue]) -> int:
        """How many of a side's last roots count as one axis."""
        structure, epilogue, count = self._structure, self.epilogue, 1
        accesses = list(filter(None, (access_of(operand, structure) for operand in operands)))
        for root in side[-2::-1]:
            run = side[-count:]
            alike = epilogue.is_local or (root in epilogue.reduced) == (run[0] in epilogue.reduced)
            joins = all(structure.continues(access, root, run) for access in accesses)
            if not alike or not (joins or structure.sizes.peek(structure.extent(run)) < PIECE):
                break
            count += 1
        return count

    def extents(self) -> Extents:
        structure, count = self._structure, len(self.operands) - 1
        shape = Extents.of(structure.sizes, *map(structure.extent, self.sides))
        return Extents(
            shape.batch,
            shape.rows,
            shape.columns,
            shape.depth,
            count,
            *self.epilogue.figures(self.sides.rows),
        )

    def matrices(self) -> list[Matrices]:
        """Each operand as it lies, or else packed."""
        batch, rows, columns, summed = self.sides
        sides = [rows, *[columns] * len(self.operands[1:])]
        layouts = [
            (operand, batch, side, summed, self._structure)
            for operand, side in zip(self.operands, sides, strict=True)
        ]
        found = [in_place(*each, self.atom.can_turn) for each in layouts]
        if len({each and each.turned for each in found[1:]}) > 1:  # one atom reads them all
            found[1:] = [None if each and each.turned else each for each in found[1:]]
        return [own or packed(*each) for own, each in zip(found, layouts, strict=True)]

    def write(
        self, schedule: Schedule, tiling: Tiling, stages: int, blocks: int | Dealer | None
    ) -> None:
        atom, extents, sides = self.atom, self.extents(), self.sides
        sources, columns = self.matrices(), tiling.columns // extents.products
        axes = TileAxes(schedule, sides, tiling, columns, extents.piece, blocks)
        self.epilogue.place(schedule, axes, sides)

        depth, old = row_length(atom.a), self.epilogue.products
        steps, _ = schedule.split(schedule.join(sides.summed, "summed"), depth, ("steps", "depth"))
        step = schedule.bind(steps, Binding.SERIAL, "step")
        outer, along = [*axes.outer, step], (at(step) * depth, depth)
        spans = [(axes.first_row, tiling.rows), *[(axes.first_column, columns)] * extents.products]
        tiles = [
            source.tile(schedule, outer, old[0], span, along, stages)
            for source, span in zip(sources, spans, strict=True)
        ]
        results = [result for each in old for result in each.results]
        whole = schedule.add(
            fiter.ContractOp,
            tiles,
            [*outer, axes.part, *axes.fragments],
            old[0],
            [result.type for result in results],
            atom=atom.name,
            over=(name_of(step),),
            within=axes.within,
        )
        for before, now in zip(results, whole.results, strict=True):
            before.replace_all_uses_with(named(now, before.name_hint))
        prune(schedule.kernel)
        held = tiling.rows * tiling.columns // (tiling.warps * WARP)
        if tilings.parks_inputs(tiling, extents, atom, program_of(schedule.kernel).target.data):
            park(schedule, axes.part, self.epilogue.plain_loads)
        load_early(schedule, axes.part, held + _FRAGMENTS * (not atom.reads_tiles))


@dataclass(frozen=True)
class ScheduleProducts(Chooser[Tiling]):
    """Tiles of a product on tensor cores. Each warp then finishes the sums that it holds.

    The options are those of a `Tiling`. An operand that no tile can be copied from is packed by a
    kernel before. A reduction over more than a warp's columns leaves parts for a kernel after.
    """

    name = "schedule-products"
    is_sorted = takes_contractions = True
    rows: int = 0
    columns: int = 0
    warps: int = 0
    teams: int = 0
    cluster: int = 0
    across: int = 0
    stages: int = 0

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return any(not product.streamed.data for product in contractions(kernel))

    def candidates(self, structure: Structure, target: Target) -> Iterator[Tiling]:
        product = Product(structure)
        extents, atom = product.extents(), product.atom
        known = list(tilings.tilings(extents, atom, target))
        asked = [each for each in known if self.spelled(each) == each] or known
        if not asked:
            raise ScheduleRefused("a product's epilogue leaves no shared memory for its tiles")
        asked.sort(key=lambda tiling: tilings.price(tiling, extents, atom, target))
        return map(self.spelled, asked)

    def write(self, schedule: Schedule, structure: Structure, configuration: Tiling) -> None:
        tiling, product = configuration, Product(structure)
        target, atom = program_of(schedule.kernel).target.data, product.atom
        stages = tilings.stages_of(tiling, product.extents(), atom, target)
        self._check(tiling, product, stages)
        blocks = target.sms // tiling.cluster if atom.reads_tiles else None
        product.write(schedule, tiling, stages, blocks)
        teams = ", two teams taking turns" * (tiling.teams > 1)
        reason = f"{atom.name} on tiles of {tiling.rows} x {tiling.columns}, {stages} stages{teams}"
        schedule.finish("products", reason, tilings.blocks_at_once(tiling, atom, target))

    def _check(self, tiling: Tiling, product: Product, stages: int) -> None:
        rows, columns, warps, expect = tiling.rows, tiling.columns, tiling.warps, self.expect
        piece = product.epilogue.piece * tiling.across * (len(product.operands) - 1)
        grouped, most = product.atom.reads_tiles, 1 + product.atom.reads_tiles
        expect(not grouped or tiling.across == 1, "across", "1 with warpgroups")
        expect(not grouped or warps in (4, 8 // tiling.teams), "warps", "4, or 8 in one team")
        expect(not warps % tiling.across, "across", "a divisor of the warps")
        unit = math.lcm(PIECE, WARP_ROWS * warps // tiling.across)
        expect(not rows % unit and rows <= LONGEST, "rows", f"a multiple of {unit}, up to 256")
        whole = not columns % piece and columns <= LONGEST
        expect(whole, "columns", f"a multiple of {piece}, up to 256")
        expect(rows * columns <= warps * SUMS_OF_A_WARP, "warps", "enough for 128 sums a thread")
        expect(tiling.teams <= most, "teams", "2 at most, and 1 without warpgroups")
        expect(tiling.cluster <= most, "cluster", "2 at most, and 1 without warpgroups")
        expect(stages >= 2, "stages", "at least 2, which shared memory must hold")
