"""Gives a contraction's tiles their place in shared memory, and copies them there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import refuse
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import loop, tiles
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_type, dtype_of
from fusermlir.index import ZERO, Expr, Index, const, var
from fusermlir.passes.iter_domain.lower_to_loop.stage_values import StageValues

_TURNED_ROWS = 64


class Ring(NamedTuple):
    """The tiles of one side. Each 128 bytes of their `depth` are a layer of all of them."""

    buffer: SSAValue
    slot: Expr
    turned: bool
    length: int  # the rows or columns of each operand, with their padding
    depth: int
    layer: int  # elements

    def start(self, first: Expr, depth: Expr) -> Index:
        """Where a warpgroup's atom finds its operand."""
        width = tiles.row_length(dtype_of(self.buffer))
        inside = (first + depth % width) * width if self.turned else first * width + depth % width
        return self.slot, depth // width * self.layer + inside

    def matrix_row(self, first: Expr, piece: Expr, row: Expr) -> Index:
        """Of 8 rows or columns from `first` on, by a `piece` of the summed axis."""
        dtype = dtype_of(self.buffer)
        layer, piece = piece // tiles.PIECES * self.layer, piece % tiles.PIECES
        if self.turned:
            line = first // _TURNED_ROWS * _TURNED_ROWS + piece * (WIDEST_ACCESS // dtype.itemsize)
            first, piece = line, first % _TURNED_ROWS // 8
        inside = first * tiles.row_length(dtype) + tiles.swizzled(row, piece, dtype)
        return self.slot, layer + inside


class _Copy(NamedTuple):
    source: SSAValue
    origin: Index
    place: int
    rows: int


class Rings:
    def __init__(self, values: StageValues) -> None:
        self._geometry, self._stack = values.geometry, values.stack
        self._taken = 0  # bytes of shared memory
        self._filled: dict[tuple[object, ...], SSAValue] = {}

    def of(self, operands: Sequence[SSAValue], reader: fiter.Stage) -> Ring:
        """Tiles that lie as others do share their ring, whichever way they are read."""
        loads = [v.owner for v in operands if isinstance(v.owner, fiter.LoadOp) and v.owner.box]
        shapes = {(load.box, load.turned, load.stages, load.loops) for load in loads}
        if len(loads) < len(operands) or len(shapes) != 1 or (box := loads[0].box) is None:
            raise refuse(reader, "each side's operands must be loads of one box")
        first, width = loads[0], tiles.row_length(dtype_of(operands[0]))
        turned, stages = first.turned.data, first.stages.data
        length, depth = box.data[:: -1 if turned else 1]
        if length % 8 or depth % (width if turned else width // 4):
            raise refuse(first, f"a tile is 8n long and {width // 4}n deep, or turned, {width}n")
        length += -length % _TURNED_ROWS * turned
        layer, copies = len(loads) * length * width, []
        for deep in range(0, depth, width):
            for number, load in enumerate(loads):
                *batch, row, column = self._origin(load)
                place = deep // width * layer + number * length * width
                if not turned:
                    copies.append(_Copy(load.buffer, (*batch, row, column + deep), place, length))
                for along in range(0, length * turned, _TURNED_ROWS):
                    origin = (*batch, row + deep, column + along)
                    copies.append(_Copy(load.buffer, origin, place + along * width, _TURNED_ROWS))
        step = var(name_of(first.loops[-1])) if first.loops else ZERO
        slot, key = self._geometry.facts.simplify(step % stages), (first.loops, stages, *copies)
        if key not in self._filled:
            self._filled[key] = self._fill(first, copies, slot, -(-depth // width) * layer)
        return Ring(self._filled[key], slot, turned, length, depth, layer)

    def _origin(self, load: fiter.LoadOp) -> Index:
        return tuple(self._geometry.frame(load).resolve(i, load) for i in load.index.data)

    def _fill(self, load: fiter.LoadOp, copies: list[_Copy], slot: Expr, size: int) -> SSAValue:
        build, dtype = self._stack.build, dtype_of(load.result)
        kind = buffer_type(dtype, (const(load.stages.data), const(size)), Space.SHARED)
        with self._stack.ahead_of(0):
            alloc = build.add(loop.AllocOp, (), [kind], offset=const(self._taken))
        self._taken += kind.data.numel.offset * dtype.itemsize
        ring, guard = (
            named(alloc.result, load.result.name_hint),
            self._geometry.frame(load).bare_validity,
        )
        with self._stack.ahead_of(len(load.loops)):
            for source, origin, place, rows in copies:
                where = {"origin": origin, "place": (slot, const(place)), "guard": guard}
                build.add(tiles.TileCopyOp, [source, ring], None, rows=rows, **where)
        return ring
