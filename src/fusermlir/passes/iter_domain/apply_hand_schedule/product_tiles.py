"""Reads a tile from the loops of a product that is bound to `mma`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import BLOCK, GRID, Binding, Space
from fusermlir.dialects.iter_domain import binding_of
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Chain, Step


def unbound(axis: SSAValue) -> SSAValue:
    return axis.owner.operands[0] if isinstance(axis.owner, fiter.ParallelizeOp) else axis


def merged_from(axis: SSAValue) -> Iterator[SSAValue]:
    if isinstance(axis.owner, fiter.MergeOp):
        for source in axis.owner.operands:
            yield from merged_from(source)
    else:
        yield axis


def constant_extent(axis: SSAValue) -> int | None:
    """If the splits alone settle it."""
    if not isinstance(op := axis.owner, fiter.SplitOp):
        return None
    if (axis is op.outer) == op.fixes_outer.data:
        return op.factor.data.offset
    whole = constant_extent(op.source)
    return whole and -(-whole // op.factor.data.offset)


class Side(NamedTuple):
    """The rows or the columns: `whole` is cut in `tiles`, of `teams` that have `each` so many."""

    number: int  # of the axis that is bound to `mma`
    whole: SSAValue
    tiles: SSAValue
    teams: int
    each: int

    @property
    def length(self) -> int:
        return self.teams * self.each


class Tile:
    """A *team* is a warp, or for a warpgroup's atom four. The `outer` loops go over the tiles."""

    def __init__(self, chain: Chain) -> None:
        self.step = step = chain.steps[chain.own]
        if chain.own:
            complaint = "tensor cores sum the whole axis in one block, so it takes no rfactor"
            raise step.refusal(None, complaint)
        kept = [number for number in range(len(step.axes)) if number not in step.reducing]
        if [number for number in step.mma if number in kept] != kept[-2:] or len(kept) < 2:
            complaint = "bind to mma its last two axes that are not reduced: rows, then columns"
            raise step.refusal(None, complaint)
        if step.space is not Space.REGISTER or step.layout or step.tma:
            raise step.refusal(None, "tensor cores keep their sums in registers")
        threads = [number for number in kept if binding_of(step.axes[number]) in BLOCK]
        self.outer = [number for number in kept[:-2] if number not in threads]
        self._teams = {part: n for n in threads for part in merged_from(unbound(step.axes[n]))}
        self.rows, self.columns = map(self._side, kept[-2:])
        for number in self._teams.values():
            raise step.refusal(number, "warps can share out only the rows and columns of one tile")
        self._check_loops(threads)

    def _side(self, number: int) -> Side:
        axis, teams = self.step.axes[number], 1
        split, each = axis.owner, constant_extent(axis)
        refusal = self.step.refusal(
            number, "split the rows or columns into tiles, and perhaps a tile evenly among warps"
        )
        if not isinstance(split, fiter.SplitOp) or axis is not split.inner or each is None:
            raise refusal
        whole, tiles = split.source, split.outer
        if self._teams.pop(split.outer, None) is not None:  # a tile was split among the teams
            first, length = split.source.owner, constant_extent(split.source)
            if not isinstance(first, fiter.SplitOp) or split.source is not first.inner:
                raise refusal
            whole, tiles, teams = first.source, first.outer, constant_extent(split.outer) or 0
            if length != teams * each:
                raise refusal
        for part in list(self._teams):  # or their pieces were gathered in tiles
            op = part.owner
            if isinstance(op, fiter.SplitOp) and op.source is split.outer and part is op.inner:
                tiles, teams = op.outer, constant_extent(part) or 0
                del self._teams[part]
        if not teams or not all(isinstance(a.owner, fiter.AxisOp) for a in merged_from(whole)):
            raise refusal
        return Side(number, whole, tiles, teams, each)

    def _check_loops(self, threads: Iterable[int]) -> None:
        step = self.step
        for number in threads:
            if binding_of(step.axes[number]) is Binding.BLOCK_X:
                complaint = (
                    "an atom has block_x for its own lanes: count warps by block_y or block_z"
                )
                raise step.refusal(number, complaint)
        loops = [number for number in self.outer if binding_of(step.axes[number]) not in GRID]
        for number in loops:
            if binding_of(step.axes[number]) is not Binding.SERIAL:
                raise step.refusal(number, "a loop over tiles is serial, or bound to the grid")
            if number != loops[0]:
                complaint = "only one loop goes over tiles: merge them, or bind some to the grid"
                raise step.refusal(number, complaint)
            if number > min(step.reducing, default=number):
                complaint = "a tile is summed before the next starts: make the mma axes longer"
                raise step.refusal(number, f"{complaint}, or move this one outside the reduced")
        for number in step.reducing:
            if binding_of(step.axes[number]) is not Binding.SERIAL:
                raise step.refusal(number, "a product's reduced axes are serial, or bound to mma")

    def check_depth(self, step_depth: int, atom_depth: int) -> None:
        """A reduced axis may be split only as it will be: into steps, and those into atoms."""
        for number in self.step.reducing:
            extent = constant_extent(self.step.axes[number])
            if extent not in (None, step_depth, atom_depth, step_depth // atom_depth):
                complaint = f"a step sums {step_depth} elements, and an atom {atom_depth}"
                raise self.step.refusal(number, f"{complaint}: split by those, or not at all")

    def is_followed_by(self, step: Step, roots: Sequence[SSAValue]) -> bool:
        """Whether it has some of the product's loops, or has never left its `roots`."""
        if step.tma or any(step.axes[n] not in self._atoms_axes for n in step.mma):
            return False
        if _is_in_order(step.axes, roots):
            return True
        own = [*self.step.axes, *map(unbound, self.step.axes)]
        others = [axis for axis in step.axes if axis not in own]
        shared = [unbound(axis) for axis in step.axes if axis in own]
        untouched = all(isinstance(axis.owner, fiter.AxisOp) for axis in others)
        return bool(shared) and untouched and _is_in_order(shared, own[len(self.step.axes) :])

    @property
    def _atoms_axes(self) -> list[SSAValue]:
        return [self.step.axes[number] for number in self.step.mma]


def _is_in_order(some: Iterable[SSAValue], whole: Iterable[SSAValue]) -> bool:
    rest = iter(whole)
    return all(axis in rest for axis in some)
