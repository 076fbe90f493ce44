"""Which reductions, scans and sorts the schedulers can take in one kernel."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from xdsl.ir import SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts
from fusermlir.dialects.target import SECTOR, Target
from fusermlir.dialects.tensor.compute import AlongOp, CombiningOp, ScanOp
from fusermlir.dialects.types import dtype_of
from fusermlir.index import ZERO, Atom, Expr, call, dense_strides, dot, product, var
from fusermlir.passes.tensor.segment.anchors import Anchor, Direction, Group, Refused
from fusermlir.passes.tensor.segment.origins import SMALL_BYTES, Origins
from fusermlir.passes.tensor.segment.placement import Embedding, mentioned
from fusermlir.scalars.sort_keys import LONGEST_SORT

MOST_REDUCTIONS = 16  # NVRTC's time grows faster than a kernel's length
_WORTH_BOXES, _LONGEST_BOXED = 1 << 21, 256  # points of a kernel, and of a line that it holds
_MOST_BOXED_STAGES = 128
_MANY_LINES = 1 << 13  # so that boxes of them fill the GPU
_FEW_STEPS = 8
_LOOK_AHEAD = 24  # values between a small reduction and the large tensor that it meets


def parts_of(op: CombiningOp, placement: Embedding, group: Group) -> tuple[Direction, Direction]:
    """The roots that it combines, and those that it keeps."""
    over = [i for a, i in enumerate(placement.at) if a in op.axes.data]
    kept = [i for a, i in enumerate(placement.at) if a not in op.axes.data]
    return frozenset(mentioned(over, group.roots)), frozenset(mentioned(kept, group.roots))


def _runs_forward(index: Expr, group: Group) -> bool:
    """Whether it counts through its roots in their own order, as a scan over them does."""
    names = mentioned([index], group.roots)
    return index is dot(tuple(map(var, names)), dense_strides([group.roots[n] for n in names]))


def _quick_roots(index: Expr, group: Group) -> list[str]:
    """Those that move `index` within a few steps, unlike the `i` of `i div 64`."""

    def slow(atom: Atom) -> Expr | None:
        if atom.is_call("div") and (atom.args[1].constant or _FEW_STEPS + 1) > _FEW_STEPS:
            return ZERO
        return call(atom.name, *(a.map_atoms(slow) for a in atom.args)) if atom.args else None

    return mentioned([index.map_atoms(slow)], group.roots)


class Directions:
    """A kernel combines along one direction, along rows and down columns, or within *tiles*.

    A tile has two sides and stays on chip. Any reduction over one side or both can work on it.
    """

    def __init__(self, sizes: Sizes, layouts: Layouts, origins: Origins, target: Target) -> None:
        self._sizes, self._layouts, self._origins, self._target = sizes, layouts, origins, target

    def admit(self, anchor: Anchor, placement: Embedding, group: Group) -> bool:
        """Whether the kernel needs tiles with this anchor. Refuses what it cannot take."""
        if anchor.combines is not None and group.anchors:
            return self._admit_direction(anchor.combines, placement, group)
        if self._crosses_in_part(anchor, placement, group):
            raise Refused("it writes across the order of the kernel before, at only some points")
        if self._crosses(anchor, placement, group):
            if not self._can_turn(anchor, placement, group):
                # A scan's own result has no other kernel to be written by.
                has_sides = not any(atom.args for at in placement.at for atom in at.atoms())
                boxed = has_sides and self._boxes_serve(group)
                if boxed or isinstance(anchor.value.owner, CombiningOp):
                    return group.tiled
                raise Refused("it writes across the order in which the kernel before reduces")
            return True
        return group.tiled

    def _admit_direction(self, op: CombiningOp, placement: Embedding, group: Group) -> bool:
        reduced, kept = parts_of(op, placement, group)
        directions, whole = group.directions | {reduced}, reduced | kept == group.roots.keys()
        if len(group.combining) >= MOST_REDUCTIONS:
            raise Refused("the kernel before has as many reductions as fit")
        if placement.guard or reduced & kept:
            raise Refused("it reduces another iteration space than the kernel before")
        if isinstance(op, AlongOp) and not _runs_forward(placement.at[op.axes.data[0]], group):
            raise Refused("it scans or sorts in another order than the kernel before runs")
        if any(isinstance(other, AlongOp) for other in (op, *group.combining)):
            if not (whole and len(directions) == 1 and self._holds_rows(group, reduced)):
                raise Refused("a scan or sort shares its kernel only along rows that stay on chip")
            return False
        crosswise = reduced and kept and directions == {reduced, kept} and not group.tiled
        if whole and (len(directions) == 1 or crosswise):
            return group.tiled
        tile = frozenset().union(*directions)
        if whole and self._is_batch_of_matrices(group, directions):
            return False
        sides = {tuple(root in direction for direction in directions) for root in tile}
        if len(sides) != 2 or not all(directions) or group.roots.keys() - tile - kept:
            raise Refused("it reduces other axes than the kernel before")
        if not whole and not self.meets_again(
            op, self._sizes.peek(self._extent(group, group.roots))
        ):
            raise Refused("it reduces another iteration space than the kernel before")
        if self._innermost(group) not in tile or not self._fits(group, tile):
            raise Refused("it reduces other axes than the kernel before, in tiles that do not fit")
        return True

    def _is_batch_of_matrices(self, group: Group, directions: set[Direction]) -> bool:
        """Of rows that stay on chip, and columns that are only summed, where no tile would fit."""
        rows = [direction for direction in directions if self._holds_rows(group, direction)]
        if len(directions) != 2 or len(rows) != 1 or frozenset.intersection(*directions):
            return False
        fixed = self._extent(group, group.roots).constant
        large = fixed and not self._fits(group, frozenset.union(*directions))
        return bool(large) and all(directions) and group.reused <= set(rows)

    def meets_again(self, op: CombiningOp, count: int) -> bool:
        """Whether something of `count` elements is soon computed from its result."""
        reached: dict[SSAValue, None] = dict.fromkeys(op.results)
        for number in range(_LOOK_AHEAD):
            for value in islice(list(reached), number, number + 1):
                if self._origins.count(value) >= count:
                    return True
                reached.update((r, None) for use in value.uses for r in use.operation.results)
        return False

    def _extent(self, group: Group, roots: Iterable[str]) -> Expr:
        return product(group.roots[root] for root in roots)

    def keeps_rows(self, group: Group) -> bool:
        """Whether it only reduces along rows that stay on chip."""
        plain = len(group.directions) == 1 and not (group.products or group.chains)
        return plain and self._holds_rows(group, *group.directions)

    def _holds_rows(self, group: Group, row: Direction) -> bool:
        short = not self._sizes.at_least(self._extent(group, row), LONGEST_SORT + 1)
        return short and not group.tiled and self._innermost(group) in row

    def _fits(self, group: Group, tile: Direction) -> bool:
        """In the registers of a cluster."""
        whole = self._sizes.peek(self._extent(group, group.roots))
        large = (v for v in group.reads if 2 * self._origins.count(v) > whole)
        each = max(sum(dtype_of(value).itemsize for value in large), 2)
        room = self._target.cluster * self._target.held_bytes
        return not self._sizes.at_least(self._extent(group, tile) * each, room + 1)

    def _innermost(self, group: Group) -> str | None:
        """The root along which the memory of what it combines runs."""
        main = next((other for other in group.anchors if other.combines), group.anchors[0])
        along = (main.placement.at[axis] for axis in self._layouts.order(main.value))
        return next(
            reversed(mentioned([i for i in along if i is not ZERO][-1:], group.roots)), None
        )

    def _crosses(self, anchor: Anchor, placement: Embedding, group: Group) -> bool:
        """Whether a large write would transpose."""
        if not group.combining or anchor.innermost is None:
            return False
        written = _quick_roots(placement.at[anchor.innermost], group)
        whole = len(mentioned(placement.at, group.roots)) == len(group.roots)
        large = self._origins.bytes_of(anchor.value) > SMALL_BYTES
        return whole and large and self._innermost(group) not in written

    def _crosses_in_part(self, anchor: Anchor, placement: Embedding, group: Group) -> bool:
        """No tile can turn a write that some of a pointwise kernel's roots do not move."""
        if group.combining or not group.anchors or anchor.innermost is None:
            return False
        used, main = mentioned(placement.at, group.roots), group.anchors[0]
        if len(used) == len(group.roots) or self._origins.bytes_of(anchor.value) <= SMALL_BYTES:
            return False
        if main.innermost is None:
            return False
        theirs = _quick_roots(main.placement.at[main.innermost], group)[-1:]
        mine = _quick_roots(placement.at[anchor.innermost], group)
        return any(root in used and root not in mine for root in theirs)

    def _boxes_serve(self, group: Group) -> bool:
        """Whether its scheduler can turn what it writes, a box at a time."""
        points = self._extent(group, group.roots).constant
        if not points or group.tiled or points < _WORTH_BOXES or group.stages > _MOST_BOXED_STAGES:
            return False
        if len(group.directions) > 1:
            # Rows that lie across memory are cut from the columns' sums, which then take the write.
            along_memory = any(self._innermost(group) in row for row in group.reused)
            return len(group.reused) == 1 and not along_memory
        (line,) = group.directions
        if not any(isinstance(op, AlongOp) for op in group.combining):
            return not group.reused
        length = self._extent(group, line).offset
        streams = all(isinstance(op, ScanOp) for op in group.combining)
        fits = points >= _MANY_LINES * length if streams else length <= _LONGEST_BOXED
        return len(line) == 1 and fits

    def _can_turn(self, anchor: Anchor, placement: Embedding, group: Group) -> bool:
        """Whether shared memory holds a tile with whole sectors in both orders."""
        assert anchor.innermost is not None
        tile = frozenset().union(*group.directions)
        ends = [
            self._innermost(group),
            *mentioned([placement.at[anchor.innermost]], group.roots)[-1:],
        ]
        inside = sum(end in tile for end in ends)
        if (
            any(isinstance(op, AlongOp) for op in group.combining)
            or len(set(ends)) < 2
            or not inside
        ):
            return False
        if len(group.directions) > 1 and not (group.tiled and inside == 2):
            return False
        each = dtype_of(anchor.value).itemsize if inside == 2 else SECTOR
        return not self._sizes.at_least(
            self._extent(group, tile) * each, self._target.tile_bytes + 1
        )
