"""Finds the loads of a thread that can share a few aligned chunks of memory.

The taps of a stencil, the coordinates of a point and every other element all lie at distances that
are known once the loops are unrolled. A *window* holds their chunks in registers, a row of them for
each step of the outermost loop, and the loads only pick from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import Geometry
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import storage_of
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ONE, ZERO, Expr, Guard, Index, dot, var

_LARGEST = 512  # bytes of a thread's registers


class Pick(NamedTuple):
    """Where a load finds its element, in terms of its own loops. It is zero where `guard` fails."""

    slot: Index
    guard: Guard


@dataclass(eq=False)
class Window:
    """Row `r` holds the `columns` elements from `start + r*pitch` on, as far as they exist."""

    buffer: SSAValue
    start: Expr
    pitch: Expr
    rows: int
    columns: int
    width: int  # of a chunk
    chunks: dict[int, range]  # the first column of each, and the rows that need it
    guard: Guard
    picks: dict[fiter.LoadOp, Pick]

    @property
    def count(self) -> int:
        return sum(map(len, self.chunks.values()))


class _Lattice(NamedTuple):
    """What the loads of one window agree on."""

    buffer: SSAValue
    loops: tuple[SSAValue, ...]
    base: Expr
    pitch: Expr
    width: int


class _Tap(NamedTuple):
    load: fiter.LoadOp
    rows: range
    row: Expr
    columns: frozenset[int]
    column: Expr

    def moved(self, down: int, pitch: int) -> _Tap:
        """The same elements, counted from `down` rows further up."""
        return _Tap(
            self.load,
            range(self.rows.start + down, self.rows.stop + down),
            self.row + down,
            frozenset(column - down * pitch for column in self.columns),
            self.column - down * pitch,
        )

    def adjoins(self, other: _Tap, width: int) -> bool:
        level = self.rows.start <= other.rows.stop and other.rows.start <= self.rows.stop
        gap = max(min(self.columns) - max(other.columns), min(other.columns) - max(self.columns))
        return level and gap <= width


def windows_of(
    loads: Iterable[fiter.LoadOp],
    geometry: Geometry,
    position: Callable[[fiter.LoadOp], int] = lambda load: load.position.data,
) -> Iterator[Window]:
    """Windows for those of `loads` that can have one."""
    taps: dict[_Lattice, list[_Tap]] = {}
    for load in loads:
        if found := _locate(load, load.loops[position(load) :], geometry):
            taps.setdefault(found[0], []).append(found[1])
    for lattice, members in taps.items():
        for cluster in _clusters(lattice, members):
            window = _window(lattice, cluster, geometry)
            if window.rows * window.columns * buffer_of(window.buffer).dtype.itemsize <= _LARGEST:
                yield window


def may_read_neighbours(load: fiter.LoadOp, geometry: Geometry) -> bool:
    """Whether what lies next to its elements in memory is an element too, and stays as it is."""
    storage = storage_of(load.buffer)
    return storage not in geometry.written and buffer_of(load.buffer).is_dense(geometry.facts)


def _locate(
    load: fiter.LoadOp, loops: tuple[SSAValue, ...], geometry: Geometry
) -> tuple[_Lattice, _Tap] | None:
    buffer, facts = buffer_of(load.buffer), geometry.facts
    plain = load.space.data is Space.REGISTER and load.layout is None and load.prefetch is None
    if not plain or load.lookups or buffer.space is not Space.GLOBAL:
        return None
    if not loops or not all(binding_of(axis).is_unrolled for axis in loops):
        return None
    extents = {name_of(axis): geometry.extent(axis).offset for axis in loops}
    offset = geometry.frame(load).resolve(dot(load.index.data, buffer.strides), load)
    picked, start = offset.split_by(set(extents))
    widest = min(buffer.align, WIDEST_ACCESS) // buffer.dtype.itemsize
    outer = name_of(loops[0])
    pitch = picked.split_by({outer})[0].substitute({outer: ONE})
    linear = picked.split_by({outer})[0] is pitch * var(outer) and facts.is_size(pitch)
    if not linear or (not pitch.terms and abs(pitch.offset) <= 2 * WIDEST_ACCESS):
        pitch = ZERO
    column = picked - pitch * var(outer) + start.offset
    if not column.variables <= extents.keys() or not may_read_neighbours(load, geometry):
        return None
    base = start - start.offset
    width = math.gcd(widest, *map(facts.divisor, (base, pitch, buffer.numel)))
    points = dict(zip(extents, np.indices(list(extents.values()), sparse=True), strict=True))
    columns = frozenset(np.ravel(column.evaluate(points)).tolist())
    rows, row = (range(1), ZERO) if pitch is ZERO else (range(extents[outer]), var(outer))
    return _Lattice(load.buffer, loops, base, pitch, width), _Tap(load, rows, row, columns, column)


def _clusters(lattice: _Lattice, taps: list[_Tap]) -> list[list[_Tap]]:
    if pitch := lattice.pitch.constant:
        origin = min(taps[0].columns) - pitch // 4
        taps = [tap.moved((min(tap.columns) - origin) // pitch, pitch) for tap in taps]
    clusters: list[list[_Tap]] = []
    for tap in sorted(taps, key=lambda tap: (tap.rows.start, min(tap.columns))):
        near = (c for c in clusters if any(tap.adjoins(other, lattice.width) for other in c))
        if (cluster := next(near, None)) is None:
            clusters.append(cluster := [])
        cluster.append(tap)
    return clusters


def _window(lattice: _Lattice, taps: list[_Tap], geometry: Geometry) -> Window:
    buffer, loops, base, pitch, width = lattice
    top = min(tap.rows.start for tap in taps)
    left = min(min(tap.columns) for tap in taps) // width * width
    chunks: dict[int, range] = {}
    for tap in taps:
        for chunk in sorted({(column - left) // width * width for column in tap.columns}):
            rows = range(tap.rows.start - top, tap.rows.stop - top)
            had = chunks.get(chunk, rows)
            chunks[chunk] = range(min(had.start, rows.start), max(had.stop, rows.stop))
    names = set(map(name_of, loops))
    guards = [geometry.frame(tap.load).guard(tap.load) for tap in taps]
    common = tuple(
        c for c in guards[0] if c.variables.isdisjoint(names) and all(c in g for g in guards)
    )
    picks = {}
    for tap in taps:
        frame = geometry.frame(tap.load)
        own = frame.simplified(frame.resolve_guard(tap.load.guard.data, tap.load))
        slot = (tap.row - top, tap.column - left)
        picks[tap.load] = Pick(slot, tuple(c for c in own if c not in common))
    size = max(rows.stop for rows in chunks.values()), max(chunks) + width
    return Window(buffer, base + pitch * top + left, pitch, *size, width, chunks, common, picks)
