"""Writes the schedule of a `Box`: one nest for the work, and one for each tensor that is turned."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import Stage, binding_of, extent_of, name_of
from fusermlir.dialects.target import WARP, WIDEST_ACCESS
from fusermlir.index import const, var
from fusermlir.passes.iter_domain.scheduling.base import power_of_two_from
from fusermlir.passes.iter_domain.scheduling.boxes import Box, Boxes, inside_out
from fusermlir.passes.iter_domain.scheduling.cuts import PartialResults
from fusermlir.passes.iter_domain.scheduling.scans import scan_by_levels
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, present
from fusermlir.passes.iter_domain.scheduling.tiles import through_tile
from fusermlir.passes.iter_domain.scheduling.tiling import whole_warps

_WORD = 4  # bytes of a bank


class _Nest(NamedTuple):
    """Parts of a box, each from the inside out."""

    threads: list[SSAValue]
    loops: list[SSAValue]


def _length(axes: Iterable[SSAValue]) -> int:
    return math.prod(extent_of(axis).offset for axis in axes)


def _fill(schedule: Schedule, axes: Iterable[SSAValue], room: int) -> _Nest:
    """Threads take whole axes and part of one more, so that a thread's steps are constants."""
    nest = _Nest([], [])
    for axis in axes:
        extent = _length([axis])
        steps = math.ceil(extent / room)
        taken = room if extent % room == 0 else math.ceil(extent / steps)
        if taken == extent:
            nest.threads.append(axis)
        elif taken == 1:
            nest.loops.append(axis)
        else:
            rest, part = schedule.split(axis, taken, ("rest", "part"))
            nest.threads.append(part)
            nest.loops.append(rest)
        room //= taken
    return nest


def _unrolled(schedule: Schedule, nest: _Nest) -> list[SSAValue]:
    return [schedule.bind(axis, Binding.UNROLL, "k") for axis in reversed(nest.loops)]


def _own_lookups(schedule: Schedule, stage: fiter.LoadOp | fiter.StoreOp) -> list[Stage]:
    """Give an access its own copy of all that its index comes from, to take to another nest."""
    needed: set[object] = {value.owner for value in stage.lookups}
    if not needed:
        return []
    for other in reversed(schedule.kernel.stages()):
        needed.update(value.owner for value in other.reads if other in needed)
    copies: dict[SSAValue, SSAValue] = {}
    made, renamed = [], {}
    for other in (each for each in schedule.kernel.stages() if each in needed):
        made.append(own := other.clone(copies))
        schedule.kernel.block.insert_op_after(own, other)
        if isinstance(own, fiter.LookupOp):
            own.result.name_hint = schedule.names.fresh("pick")
            renamed[name_of(other.results[0])] = var(name_of(own.result))
    stage.operands = [copies[v] if v in stage.lookups else v for v in stage.operands]
    for each in (*made, stage):
        each.rewrite_expressions(lambda expr: expr.substitute(renamed))
    return made


def _bound(
    schedule: Schedule, axes: Sequence[SSAValue], extent: int, binding: Binding
) -> SSAValue | None:
    """`axes`, from the inside out, on so many threads."""
    merged = schedule.merge(reversed(axes), "threads")
    return merged and schedule.bind(schedule.padded(merged, extent), binding, "thread")


def _on_block(schedule: Schedule, axes: Sequence[SSAValue], shape: tuple[int, int]) -> Roots:
    """The same, on all the threads of a block of this shape."""
    merged = schedule.merge(reversed(axes), "movers")
    rest = merged and schedule.padded(merged, math.prod(shape))
    rest, x = schedule.peel(rest, shape[0], Binding.BLOCK_X, "mover")
    return present(schedule.bind(rest, Binding.BLOCK_Y, "team"), x)


def write_box(schedule: Schedule, structure: Structure, box: Box) -> None:
    _Writer(schedule, Boxes(structure), box).write()


class _Writer:
    def __init__(self, schedule: Schedule, boxes: Boxes, box: Box) -> None:
        self._schedule, self._boxes, self._box = schedule, boxes, box

    def write(self) -> None:
        schedule, box, structure = self._schedule, self._box, self._boxes.structure
        order, partial = structure.load_order(), None
        if box.blocks > 1:
            parts = const(box.blocks)
            partial = PartialResults(schedule, structure, structure.reductions, order, parts)
        within, block, share, step = self._cut(order)
        outside = present(block, share, step)
        home = None if box.home is None else self._boxes.large[box.home]
        roots = inside_out(home) if home else self._away_from_memory(order)
        pieces = self._boxes.pieces if box.stacked else ()
        if pieces:
            roots = list(reversed(structure.in_memory_order(structure.main(loads=False))))
        roots = [root for root in roots if root in within and root not in pieces]
        inside, shape = self._at_home(home, roots, within)
        inside += tuple(schedule.bind(root, Binding.UNROLL, "piece") for root in pieces)
        roots += pieces
        lanes = _length(axis for axis in inside[-1:] if binding_of(axis) is Binding.LANES)

        moving = (a for a in self._boxes.abroad(box) if within.keys() & a.strides.keys())
        chains = {a: _own_lookups(schedule, a.stage) for a in moving if a.stage.parent is not None}
        abroad: list[Stage] = []
        for access, stages in chains.items():
            axes, lane = self._in_memory_order(access, within)
            layout = self._layout(access, roots, within, lanes, _length(present(lane)))
            stages += through_tile(schedule, access.stage, layout)
            nest = _fill(schedule, axes, math.prod(shape))
            movers = _on_block(schedule, nest.threads, shape)
            schedule.place([*outside, *movers, *_unrolled(schedule, nest), lane], stages)
            abroad += stages
        at_home = [stage for stage in schedule.kernel.stages() if stage not in abroad]
        schedule.place([*outside, *inside], at_home)
        if partial is not None and share is not None:
            partial.store(var(name_of(share)), [share])

        for reduction in structure.reductions:
            nearest = schedule.rfactor(reduction, (a for a in inside if binding_of(a).is_unrolled))
            schedule.rfactor(reduction, [step])
            schedule.go_over_twice(nearest)
        for scan in (stage for stage in structure.scans if isinstance(stage, fiter.ScanOp)):
            scan_by_levels(schedule, scan)
        schedule.issue_loads_first()
        for stage in schedule.kernel.stages():
            if stage.layout is not None:  # a tile is filled whole before it is read
                stage.set(limit=int(step in stage.axes))

    def _cut(
        self, order: Roots
    ) -> tuple[dict[SSAValue, SSAValue], SSAValue | None, SSAValue | None, SSAValue | None]:
        """Each root's part of a box; the blocks; and along what is combined, shares and steps."""
        schedule, boxes = self._schedule, self._boxes
        tiles: dict[SSAValue, SSAValue] = {}
        within: dict[SSAValue, SSAValue] = {}
        for root, side in zip(boxes.structure.roots, self._box.sides, strict=True):
            if side == boxes.extents[root]:
                within[root] = root
            elif side == 1:
                tiles[root] = root
            else:
                tiles[root], within[root] = schedule.split(root, side, ("tiles", "within"))
        ahead, beside = (
            schedule.merge((tiles.get(r) for r in order if (r in boxes.combined) == own), "tile")
            for own in (True, False)
        )
        block = schedule.bind(beside, Binding.GRID_X, "block")
        dimension = Binding.GRID_Y if block else Binding.GRID_X
        ahead, share = schedule.peel(ahead, self._box.blocks, dimension, "share")
        return within, block, share, schedule.bind(ahead, Binding.SERIAL, "step")

    def _away_from_memory(self, order: Roots) -> list[SSAValue]:
        """With no home, threads take other roots than the combined, and so rarely have to meet."""
        roots = list(reversed(order))
        roots.sort(key=lambda root: self._boxes.extents[root] < WARP // 2)
        return sorted(roots, key=lambda root: root in self._boxes.combined)

    def _in_memory_order(
        self,
        access: Access,
        within: Mapping[SSAValue, SSAValue],
        widest: int = WIDEST_ACCESS,
    ) -> tuple[list[SSAValue], SSAValue | None]:
        """Its part of `within` from the inside out, and the lanes that were taken from that."""
        structure, roots = self._boxes.structure, [r for r in inside_out(access) if r in within]
        run, widest = roots[:1], min(WIDEST_ACCESS // access.itemsize, access.aligned, widest)
        for root in roots[1:]:  # lanes run on into the next root where they do not fit
            fits = _length(within[each] for each in run) % widest == 0
            if fits or within[run[0]] is not run[0] or not structure.continues(access, root, run):
                break
            run.insert(0, root)
        merged = self._schedule.join((within[root] for root in run), "run")
        start = structure.sizes.facts.divisor(access.start(run))
        lanes = math.gcd(widest, start, _length([merged])) if access.strides[run[-1]] == 1 else 1
        rest, lane = self._schedule.peel(merged, lanes, Binding.LANES, "lane")
        return [*present(rest), *(within[root] for root in roots[len(run) :])], lane

    def _at_home(
        self,
        home: Access | None,
        roots: Sequence[SSAValue],
        within: Mapping[SSAValue, SSAValue],
    ) -> tuple[Roots, tuple[int, int]]:
        """The axes that work is done over, and the block's shape.

        Its first dimension takes the roots that are of the innermost's kind, combined or not.
        """
        inner = roots[0] in self._boxes.combined
        first = {root: within[root] for root in roots if (root in self._boxes.combined) == inner}
        second = [within[root] for root in roots if root not in first]
        axes, lane = list(first.values()), None
        if home is not None:
            axes, lane = self._in_memory_order(home, first, self._boxes.structure.lanes())
        if self._boxes.structure.scans:
            line = within.get(self._boxes.combined[0])
            return self._along(line, [] if inner else axes, lane)
        near = axes if home is None else axes[:1]
        wanted = min(whole_warps(_length(near)), self._box.threads)
        others = min(power_of_two_from(_length(second)), self._box.threads // wanted)
        across = _fill(self._schedule, axes, self._box.threads // others)
        width = whole_warps(_length(across.threads)) if second or inner else self._box.threads
        down = _fill(self._schedule, second, self._box.threads // width)
        shape = width, power_of_two_from(_length(down.threads)) if second else 1
        shape = shape if math.prod(shape) <= self._box.threads else (width, _length(down.threads))
        y = _bound(self._schedule, down.threads, shape[1], Binding.BLOCK_Y)
        x = _bound(self._schedule, across.threads, width, Binding.BLOCK_X)
        loops = [_unrolled(self._schedule, nest) for nest in (down, across)]
        return present(y, x, *loops[0], *loops[1], lane), shape

    def _along(
        self,
        line: SSAValue | None,
        others: Sequence[SSAValue],
        lane: SSAValue | None,
    ) -> tuple[Roots, tuple[int, int]]:
        """The same for a scan or a sort, in which each thread takes a stretch of the line."""
        length = _length(present(line))
        length = power_of_two_from(length) if self._boxes.sorts else length
        spare = self._box.threads // min(whole_warps(_length(others)), self._box.threads)
        count = min(power_of_two_from(spare + 1) // 2, power_of_two_from(length))
        each, beside = (
            math.ceil(length / count),
            _fill(self._schedule, others, self._box.threads // count),
        )
        rows = whole_warps(_length(beside.threads))
        ours, theirs = (Binding.BLOCK_X, Binding.BLOCK_Y)[:: 1 if self._boxes.sorts else -1]
        line = line and self._schedule.padded(line, count * each)
        line, item = self._schedule.peel(line, each, Binding.UNROLL, "k")
        thread = self._schedule.bind(line, ours, "thread") if count > 1 else None
        row = _bound(self._schedule, beside.threads, rows, theirs)
        axes = present(row, *_unrolled(self._schedule, beside), thread, item, lane)
        return axes, (count, rows) if self._boxes.sorts else (rows, count)

    def _layout(
        self,
        access: Access,
        roots: Sequence[SSAValue],
        within: Mapping[SSAValue, SSAValue],
        lanes: int,
        width: int,
    ) -> tuple[str, ...]:
        """A tile lies as its tensor does, in rows that threads in the order of `roots` go down.

        Those have `lanes`, and the tensor's own have `width`. Rows are padded to spare the banks.
        """
        own = [root for root in inside_out(access) if root in within]
        theirs = [root for root in roots if root in own]
        axes = [within[root] for root in own]
        at = next((n for n, root in enumerate(theirs) if root is not own[n]), None)
        turn = 0 if at is None else own.index(theirs[at])
        length, each = _length(axes[:turn]), max(_WORD // access.itemsize, 1)
        if at is None or length % width:
            return tuple(map(name_of, axes[::-1]))
        down, shared, lane = axes[turn], _length(axes[:at]), None
        if theirs[at] is roots[0] and 1 < lanes < _length([down]):
            down, lane = self._schedule.split(down, lanes, ("rest", "part"))
        crossed = min(power_of_two_from(_length([down])), WARP)  # by one warp
        unit = max(WARP // crossed * each, power_of_two_from(shared))
        row = self._schedule.join(reversed(axes[:turn]), "row")
        if length >= 4 * unit or length % (2 * unit) == 0:
            row = self._schedule.padded(row, (math.ceil(length / unit) | 1) * unit)
        return tuple(map(name_of, present(lane, *axes[:turn:-1], down, row)))
