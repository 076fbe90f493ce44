"""Splits a product's rows and columns into tiles, warps and the lanes that an atom has."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from fusermlir.analysis.products.sides import Sides
from fusermlir.analysis.products.tilings import PADDING, Tiling
from fusermlir.dialects.atoms import WARP_ROWS
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import WARP
from fusermlir.index import ZERO, Expr, const, minimum, var
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

_BAND = 2048  # rows or columns whose tiles run together, so that L2 keeps their operands

# Makes the axes that count tiles, down and across, into bound ones and perhaps a loop of turns.
Dealer = Callable[[SSAValue, SSAValue], tuple[list[SSAValue], SSAValue | None]]


def at(axis: SSAValue | None) -> Expr:
    return ZERO if axis is None else var(name_of(axis))


def fragments(
    schedule: Schedule, columns: SSAValue, group: SSAValue, half: SSAValue
) -> list[SSAValue]:
    """The leaves of an atom's sums, given the two bound parts of its 16 rows."""
    split, bind = schedule.split, schedule.bind
    atoms, eight = split(columns, 8, ("eights", "eight"))
    quads, pairs = split(eight, 2, ("quads", "pairs"))
    quad, atom = bind(quads, Binding.BLOCK_X, "quad"), bind(atoms, Binding.UNROLL, "atom")
    return [group, quad, atom, half, bind(pairs, Binding.LANES, "pair")]


class TileAxes:
    """A warp finishes its sums in *parts*: a *slab* of 16 rows by a *piece* of the columns.

    `outer` are the leaves down to a tile. `fragments` are those in a part, as the atom has them.
    """

    def __init__(
        self,
        schedule: Schedule,
        sides: Sides,
        tiling: Tiling,
        columns: int,
        piece: int,
        blocks: int | Dealer | None,
    ) -> None:
        """A tile has `columns` of each product. So many `blocks` stay, and take tiles in turn."""
        self._schedule, self._piece = schedule, piece
        split, down = schedule.split, tiling.warps // tiling.across
        rows = schedule.join(sides.rows, "rows")
        row_tile, inside = split(rows, tiling.rows * tiling.cluster, ("row_tile", "cluster_row"))
        rank, in_rows = split(inside, tiling.rows, ("peer", "tile_row"))
        self.slab, rest = split(in_rows, WARP_ROWS * down, ("slab", "slab_row"))
        warp_row, self._row = split(rest, WARP_ROWS, ("warp_row", "part_row"))
        pieces, self.column = split(
            schedule.join(sides.columns, "columns"), piece, ("pieces", "column")
        )
        column_tile, in_pieces = split(pieces, columns // piece, ("column_tile", "tile_piece"))
        warp_column, self.piece = split(
            in_pieces, tiling.across, ("warp_column", "piece"), outer=True
        )

        turn = team = None
        if callable(blocks):
            grid, turn = blocks(row_tile, column_tile)
        else:
            tile = self._in_bands(
                sides, (row_tile, tiling.rows * tiling.cluster), (column_tile, columns)
            )
            if blocks is not None:
                staying = schedule.sizes.facts.simplify(minimum(schedule.extent(tile), blocks))
                turn, tile = split(tile, staying, ("turns", "place"))
                if tiling.teams > 1:
                    turn, team = split(turn, tiling.teams, ("turns", "team"))
        self.warp = schedule.bind(
            schedule.join([team, warp_row, warp_column], "warps"), Binding.BLOCK_Z, "warp"
        )
        self.turn = schedule.bind(turn, Binding.SERIAL, "turn")
        clustered = schedule.bind(rank, Binding.CLUSTER_X, "rank") if tiling.cluster > 1 else rank
        if not callable(blocks):
            grid = [schedule.bind(tile, Binding.GRID_X, "block")]
        self.outer = [axis for axis in (*grid, self.warp, self.turn, clustered) if axis is not None]
        self.part = schedule.bind(
            schedule.join([self.slab, self.piece], "parts"), Binding.UNROLL, "part"
        )

        half, group = split(self._row, 8, ("halves", "groups"))
        group = schedule.bind(group, Binding.BLOCK_Y, "group")
        half = schedule.bind(half, Binding.UNROLL, "half")
        self.fragments = fragments(schedule, self.column, group, half)
        self.first_row = at(row_tile) * tiling.rows * tiling.cluster + at(rank) * tiling.rows
        self.first_column = at(column_tile) * columns
        self.within = at(in_rows), at(in_pieces) * piece + at(self.column)
        # What tells apart the warps that hold pieces of one column, and of one row.
        self.along_rows = [row_tile, rank, warp_row]
        self.along_columns = [column_tile, warp_column]

    def _in_bands(self, sides: Sides, *tiles: tuple[SSAValue, int]) -> SSAValue:
        """All tiles as one axis, which crosses a band before it moves along it."""
        schedule, offers = self._schedule, []
        for (axis, size), (other, _) in (tiles, tiles[::-1]):
            count = schedule.extent(axis).constant or 1
            width = max(n for n in range(1, _BAND // size + 1) if not count % n)
            offers.append((width * size, width, axis, other))
        _, width, axis, other = max(offers, key=lambda offer: offer[0])
        band, inside = schedule.split(axis, width, ("band", "in_band"))
        return schedule.join([*sides.batch, band, other, inside], "tiles")

    def staging(self) -> tuple[str, ...]:
        """The layout of a warp's part in shared memory."""
        padded = self._schedule.resize(self.column, ZERO, const(self._piece + PADDING), "padded")
        return tuple(map(name_of, (self.warp, self._row, padded)))

    def along_memory(self, lanes: int, threads: int) -> list[SSAValue]:
        """Leaves in a part, with so many `threads` to a row. Four are just `block.x`."""
        schedule, split = self._schedule, self._schedule.split
        vectors, lane = split(self.column, lanes, ("vectors", "lanes"))
        run, across = split(vectors, threads, ("runs", "across"))
        sweep, down = split(self._row, WARP // threads, ("sweeps", "down"))
        if threads > 4:
            more, across = split(across, 4, ("more", "across"))
            down = schedule.join([down, more], "down")
        return [
            schedule.bind(down, Binding.BLOCK_Y, "line"),
            schedule.bind(across, Binding.BLOCK_X, "thread"),
            schedule.bind(sweep, Binding.UNROLL, "sweep"),
            schedule.bind(run, Binding.UNROLL, "run"),
            schedule.bind(lane, Binding.LANES, "lane"),
        ]

    def down_rows(self, lanes: int) -> list[SSAValue]:
        """Leaves in a part whose memory runs down its rows."""
        schedule, split = self._schedule, self._schedule.split
        vectors, lane = split(self._row, lanes, ("vectors", "lanes"))
        sweep, columns = split(self.column, WARP * lanes // WARP_ROWS, ("sweeps", "columns"))
        down, across = split(schedule.join([columns, vectors], "threads"), 4, ("down", "across"))
        return [
            schedule.bind(down, Binding.BLOCK_Y, "line"),
            schedule.bind(across, Binding.BLOCK_X, "thread"),
            schedule.bind(sweep, Binding.UNROLL, "sweep"),
            schedule.bind(lane, Binding.LANES, "lane"),
        ]
