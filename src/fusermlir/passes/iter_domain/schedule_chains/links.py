"""The parts of an unscheduled kernel that chains products."""

from __future__ import annotations

import math
from collections.abc import Iterable

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.iter_domain.masks import Masks
from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.analysis.products.chains import Links
from fusermlir.analysis.products.sides import contractions, summed_by, varies_along
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.atoms import ATOMS
from fusermlir.dialects.iter_domain import extent_of, name_of
from fusermlir.errors import ScheduleRefused
from fusermlir.index import Guard, var
from fusermlir.passes.iter_domain.schedule_products.matrices import access_of

_STEP = 64  # keys; each step takes a multiple of this
_ENOUGH_ROWS = 64  # that a tile need not take those of several heads


def is_chained(stage: fiter.ContractOp) -> bool:
    """Whether its first operand is another's sums, or follows from them."""
    return stage.inputs[0].type == stage.outputs[0].type != stage.inputs[1].type


class Chain:
    """Each of the `firsts` multiplies an operand that stays by one that moves along the `keys`.

    The `seconds` sum over those, and so do the `totals`, which have no values. What moves varies
    along the `batch`, and not along the `rows`. Or there are only totals, which sum `across` a root
    of the batch: then a block keeps its keys too, and both operands move.
    """

    def __init__(self, structure: Structure) -> None:
        self._structure, products = structure, contractions(structure.kernel)
        chained = [each for each in products if is_chained(each)]
        self.totals = [
            each for each in chained if isinstance(each.inputs[1].owner, fiter.ConstantOp)
        ]
        self.seconds = [each for each in chained if each not in self.totals]
        self.firsts = [each for each in products if not is_chained(each)]
        self.atom, lead = ATOMS[products[0].atom.data], (self.seconds or self.totals)[0]
        kept, self.keys = list(kept_axes(lead)), summed_by(lead)
        self.columns: Roots = (kept.pop(),) if self.seconds else ()
        self.across: Roots = ()
        if not self.seconds and self._are_sides(kept[-2:]):
            self.across, self.keys = self.keys, (kept.pop(),)
        self.sides = {each: sorted(each.inputs, key=self._motion) for each in self.firsts}
        staying = [operands[0] for operands in self.sides.values()]
        if not self.firsts or not varies_along(staying).isdisjoint(self.keys):
            raise ScheduleRefused("a chain needs a first product with an operand that stays")
        if not self.seconds and not self.firsts[1:]:
            raise ScheduleRefused("a chain that only sums needs two first products")
        moving = varies_along(self.moving)
        free = [root for root in kept if root not in moving]
        self.rows = (kept[-1],) if self.across else self._run(free)
        self.batch = tuple(root for root in kept if root not in self.rows)
        self.masks = Masks(structure.stages)
        on_keys = (stage for stage in structure.reductions if set(stage.combined) == set(self.keys))
        self.softmax = next(on_keys, None)
        self.keys = self._masked_first(self.keys)

    def _masked_first(self, keys: Roots) -> Roots:
        """Only the outermost root bounds the steps, and a sum over groups of heads has two."""
        tested = {name for condition in self.unmasked() for name in condition.expr.variables}
        masked = [root for root in keys if name_of(root) in tested]
        others = [root for root in keys if root not in masked]
        inner = self._structure.extent(others).constant
        return (*masked, *others) if len(masked) == 1 and inner and not _STEP % inner else keys

    def _are_sides(self, roots: list[SSAValue]) -> bool:
        """Whether no operand has both, and none has the same as its fellow."""
        pairs = ([varies_along([x]) & {*roots} for x in each.inputs] for each in self.firsts)
        return len(roots) == 2 and all(
            len(a) < 2 > len(b) and not a & b and a | b for a, b in pairs
        )

    def _motion(self, operand: SSAValue) -> tuple[bool, int]:
        """One that is broadcast along the keys, as the gradient of a mean is, has fewer axes."""
        roots = varies_along([operand])
        return not roots.isdisjoint(self.keys), -len(roots)

    @property
    def moving(self) -> list[SSAValue]:
        return [*(both[1] for both in self.sides.values()), *(s.inputs[1] for s in self.seconds)]

    def _run(self, free: list[SSAValue]) -> Roots:
        """One long root, or the last few: heads with few rows and the same keys share a tile."""
        structure = self._structure
        runs = [*([root] for root in reversed(free)), *(free[-n:] for n in range(2, len(free)))]
        long = (r for r in runs if structure.sizes.at_least(structure.extent(r), _ENOUGH_ROWS))
        return tuple(next(long, free) if free[1:] else free)

    def width(self, roots: Iterable[SSAValue]) -> int:
        return -(-self._structure.sizes.peek(self._structure.extent(roots)) // 16) * 16

    def links(self) -> Links:
        structure, width = self._structure, self.width(self.columns)
        lengths = (structure.extent(run) for run in (self.rows, self.keys))
        rows, keys = (structure.sizes.capped(n, 256) if n.terms else n.offset for n in lengths)
        depths = tuple(self.width(summed_by(each)) for each in self.firsts)
        own = [width for second in self.seconds if self.lender(second) is None]
        loads = sum(a.loads and self.keys[-1] in a.strides for a in structure.accesses)
        results = (64,) * len(self.totals) if self.across else (width,) * len(self.seconds)
        tiles = structure.sizes.peek(structure.extent(self.batch))
        loads -= len(set(self.moving))
        return Links(rows, keys, depths, (*depths, *own), results, loads, not self.across, tiles)

    def lender(self, second: fiter.ContractOp) -> fiter.ContractOp | None:
        """The first product whose moving tiles are also this one's, as in a backward.

        Tiles lie alike only in steps of 64 keys, which a chain with several first products takes.
        """
        structure, ours = self._structure, access_of(second.inputs[1], self._structure)
        for first in self.firsts if len(self.firsts) > 1 else ():
            theirs, (depth, *more) = access_of(self.sides[first][1], structure), summed_by(first)
            if ours and theirs and not more and ours.stage.buffer is theirs.stage.buffer:
                offset = theirs.offset.substitute({name_of(depth): var(name_of(self.columns[0]))})
                is_as_wide = structure.sizes.same(extent_of(depth), structure.extent(self.columns))
                if is_as_wide and structure.sizes.facts.same(offset, ours.offset):
                    return first
        return None

    def unmasked(self) -> Guard:
        """Where a point can add to the results. Scores that are stored are all needed."""
        masks = self.masks
        stores = (stage for stage in self._structure.stages if isinstance(stage, fiter.StoreOp))
        if any((self.across or self.keys)[0] in store.axes for store in stores):
            return ()
        if self.softmax is not None:
            return masks[self.softmax.inputs[0]].get(-math.inf, ())
        first, *others = (
            masks[each.inputs[0]].get(0, ()) for each in (*self.seconds, *self.totals)
        )
        return tuple(c for c in first if all(c in other for other in others))
