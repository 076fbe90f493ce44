"""For tensors that disagree about layout: a block takes a *box*, with a side along every root.

The sides are chosen so that each tensor has long runs of memory in it. Work is done in the order of
one tensor, the *home*, or of none. The others move in their own order, through shared memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.iter_domain import extent_of
from fusermlir.dialects.target import LINE, SECTOR, WIDEST_ACCESS, Target
from fusermlir.passes.iter_domain.scheduling.base import power_of_two_from

Sides = Mapping[SSAValue, int]

_SHAPES = ((4096, 256), (2048, 128), (8192, 256))  # points of a box, and its threads
_MOST_THREADS, _MOST_POINTS = 512, 64  # of a block, and of each of its threads
_STACKS = ((128, 1), (128, 4))  # threads, and the stacks that each takes
_FEWEST_PIECES, _VECTOR = 3, 8
_LONG_RUN = 2 * LINE  # bytes; memory is no faster for a longer one
_PARTIAL_STORE = 3  # times as costly as such a load
_NEGLIGIBLE = 16  # times fewer bytes than the largest tensor
_RAGGED = 1.1  # how much more than a root its boxes may cover
_MOST_TILES, _MOST_HOMES = 12, 2
_MOST_WORK = 4096  # stages times points of a thread
_FEWEST_POINTS = 1 << 12
_BLOCKS_WANTED, _LEAST_STEPS = 8, 4  # for each multiprocessor, and for each block


@dataclass(frozen=True)
class Box:
    sides: tuple[int, ...]  # along each root
    threads: int
    home: int | None  # among the large accesses
    blocks: int = 1  # that share what is reduced, through a workspace
    stacked: bool = False  # each thread takes all the pieces of the kernel's stacks

    def __str__(self) -> str:
        sides = " x ".join(str(side) for side in self.sides if side > 1)
        shared = f", split over {self.blocks} blocks" * (self.blocks > 1)
        return f"boxes of {sides} for {self.threads} threads{shared}"

    @property
    def reason(self) -> str:
        why = "a thread takes a whole stack" if self.stacked else "its tensors lie differently"
        return f"{why}: {self}"


def inside_out(access: Access) -> list[SSAValue]:
    return sorted(access.strides, key=access.strides.__getitem__)


def _bytes(access: Access) -> int:
    return access.count * access.itemsize


def _longer(side: int, extent: int) -> int:
    """About twice as long, and such that little of the last box is empty."""
    side = power_of_two_from(1.5 * side)
    if extent <= 1.5 * side:
        return extent
    count, unit = math.ceil(extent / side), math.gcd(extent, side // 2, WIDEST_ACCESS)
    return side if count * side <= _RAGGED * extent else math.ceil(extent / count / unit) * unit


class Boxes:
    """For a kernel of constant sizes that combines in one direction at most."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.extents = {root: extent_of(root).constant or 0 for root in structure.roots}
        combining = [*structure.reductions, *structure.scans]
        self.combined: Roots = combining[0].combined if combining else ()
        self.sorts = any(isinstance(stage, fiter.SortOp) for stage in structure.scans)
        mixed = bool(structure.scans and structure.reductions)
        self._whole = self.sorts or mixed or structure.reuses(self.combined)
        most = max(map(_bytes, structure.accesses), default=0)
        plain = (a for a in structure.accesses if self._can_be_turned(a))
        large = (a for a in plain if _bytes(a) * _NEGLIGIBLE >= most)
        self.large = [a for a in large if self._run(a, self.extents)[0] > a.itemsize]

    @cached_property
    def pieces(self) -> Roots:
        """The short roots that only choose among a stack's pieces. Unrolled, they cost no tests."""
        if self.combined:
            return ()
        tests = (stage for stage in self.structure.stages if isinstance(stage, fiter.TestOp))
        choices = Counter(stage.axes[0] for stage in tests if len(stage.axes) == 1)
        found = tuple(root for root, count in choices.items() if 2 * count >= self.extents[root])
        fits = _FEWEST_PIECES <= math.prod(self.extents[root] for root in found) <= _MOST_POINTS
        return found if fits else ()

    def _can_be_turned(self, access: Access) -> bool:
        """A tile has a slot for each element, and only one thread may fill that."""
        roots, every = set(access.strides), set(self.extents)
        once = access.loads or roots in (every, every.difference(self.combined))
        return once and len(roots) == len(access.stage.axes)

    def _run(self, access: Access, sides: Sides) -> tuple[int, SSAValue | None]:
        """The bytes that it takes in a row, small gaps and all; and the root that ends them."""
        length = 1
        for root in inside_out(access):
            if (access.strides[root] - length) * access.itemsize >= SECTOR:
                break
            length = max(length, access.strides[root] * (sides[root] - 1) + length)
            if sides[root] < self.extents[root]:
                return length * access.itemsize, root
        return length * access.itemsize, None

    def _shared_run(self, access: Access, home: Access) -> list[SSAValue]:
        """The roots that threads in the order of `home` go through in the order of `access`."""
        theirs = (root for root in inside_out(home) if root in access.strides)
        run: list[SSAValue] = []
        for mine, other in zip(inside_out(access), theirs, strict=False):
            if mine is not other:
                break
            run.append(mine)
        return run

    def _agrees(self, access: Access, home: Access) -> bool:
        run = self._shared_run(access, home)
        sides = {root: extent if root in run else 1 for root, extent in self.extents.items()}
        reach, end = self._run(access, sides)
        return end is None or reach >= LINE // 2

    def _is_interleaved(self, access: Access) -> bool:
        """Whether combined and other roots alternate within a few bytes."""
        inner = access.innermost in self.combined
        sides = {r: n if (r in self.combined) == inner else 1 for r, n in self.extents.items()}
        reach, end = self._run(access, sides)
        return end is not None and reach < SECTOR

    @property
    def are_promising(self) -> bool:
        """Whether one order of threads cannot serve all its large tensors well."""
        structure = self.structure
        if not self.large or math.prod(self.extents.values()) < _FEWEST_POINTS:
            return False
        if structure.scans and len(self.combined) > 1:
            return False
        main = max(self.large, key=_bytes)
        across = self.sorts and main.innermost not in self.combined
        agreed = all(self._agrees(access, main) for access in self.large)
        return across or not agreed or self._is_interleaved(main)

    def _homes(self) -> list[int | None]:
        """Those with which most bytes agree come first."""
        homes: list[int] = []
        whole = [a for a in self.large if len(a.strides) == len(self.extents)]
        whole.sort(key=lambda h: -sum(_bytes(a) for a in self.large if self._agrees(a, h)))
        for access in whole:
            along = self.structure.scans and (self.sorts or access.innermost in self.combined)
            new = not any(self._agrees(access, self.large[home]) for home in homes)
            if new and not along and not self._is_interleaved(access):
                homes.append(self.large.index(access))
        return [*homes[:_MOST_HOMES], None]

    def abroad(self, box: Box) -> list[Access]:
        """The accesses that pass through shared memory."""
        if box.stacked:
            return [a for a in self.large if a.strides.keys() >= set(self.pieces)]
        if box.home is None:
            return self.large
        return [a for a in self.large if not self._agrees(a, self.large[box.home])]

    def _sides(self, points: int) -> Sides:
        """Always lengthen the side that spares memory the most short runs."""
        extents, combined = self.extents, self.combined
        sides = {r: n if self._whole and r in combined else 1 for r, n in extents.items()}
        points = max(points, math.prod(sides.values()) * SECTOR // 2)
        # Once all runs are long: what is combined, and then the order of memory.
        spare = list(reversed(self.structure.load_order()))
        spare.sort(key=lambda root: root not in combined)
        while True:
            gains = dict.fromkeys(spare, 0.0)
            for access in self.large:
                length, root = self._run(access, sides)
                if root is not None and length < _LONG_RUN:
                    partial = not access.loads and length < 2 * SECTOR
                    gains[root] += _bytes(access) / length * (_PARTIAL_STORE if partial else 1)
            volume = math.prod(sides.values())
            longer = {r: _longer(sides[r], extents[r]) for r in spare if sides[r] < extents[r]}
            fitting = (
                r for r, side in longer.items() if volume // sides[r] * side <= 1.25 * points
            )
            if (root := max(fitting, key=gains.__getitem__, default=None)) is None:
                return sides
            sides[root] = longer[root]

    def _blocks(self, sides: Sides, target: Target) -> int:
        counts = {root: math.ceil(self.extents[root] / side) for root, side in sides.items()}
        steps = math.prod(counts[root] for root in self.combined)
        wanted = target.sms * _BLOCKS_WANTED * steps // math.prod(counts.values())
        blocks = max(min(wanted, steps // _LEAST_STEPS), 1)
        return 1 if self.structure.scans else math.ceil(steps / math.ceil(steps / blocks))

    def candidates(self, target: Target) -> Iterator[Box]:
        for box in chain(self._stacked(), self._turning(target)):
            sides, tiles = dict(zip(self.extents, box.sides, strict=True)), self.abroad(box)
            held = sum(a.itemsize * math.prod(sides[r] for r in a.strides) for a in tiles)
            if len(tiles) <= _MOST_TILES and 2 * held <= target.tile_bytes:
                yield box

    def _stacked(self) -> Iterator[Box]:
        if not self.pieces or not self.large or math.prod(self.extents.values()) < _FEWEST_POINTS:
            return
        count = math.prod(self.extents[root] for root in self.pieces)
        order = self.structure.in_memory_order(self.structure.main(loads=False))
        for threads, each in _STACKS:
            sides, room = dict(self.extents), threads * each
            for root in (root for root in reversed(order) if root not in self.pieces):
                if sides[root] > room:  # whole vectors, where it can be
                    sides[root] = room - room % min(power_of_two_from(room + 1) // 2, _VECTOR)
                room //= sides[root]
            if each * count <= _MOST_POINTS:
                yield Box(tuple(sides.values()), threads, None, stacked=True)

    def _turning(self, target: Target) -> Iterator[Box]:
        if not self.are_promising:
            return
        homes, stages = self._homes(), len(self.structure.stages)
        for points, threads in _SHAPES:
            sides = self._sides(points)
            volume = math.prod(sides.values())
            threads = min(max(threads, power_of_two_from(volume / 40)), _MOST_THREADS)
            if volume > threads * min(_MOST_POINTS, _MOST_WORK / stages):
                continue
            if self.sorts and volume > threads * sides[self.combined[0]]:
                continue  # a thread sorts one line at most
            for home in homes:
                yield Box(tuple(sides.values()), threads, home, self._blocks(sides, target))
