"""The ways to tile a product, and how long each takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusermlir.analysis.cost import floor
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects.atoms import WARP_ROWS, MatrixAtom
from fusermlir.dialects.target import LINE, WARP, Target
from fusermlir.index import Expr

FEW_ROWS = 32  # up to here a product only streams its other operand
PIECE = 64  # columns that a warp finishes at a time, unless its epilogue needs more
LOCAL_EXTENTS = (PIECE, 2 * PIECE)  # of a row that one warp holds whole, as a head of attention
PADDING = 8  # elements after each row of a piece, which spread the rows over the banks
SIGNAL_BYTES = 256
_ENOUGH_STAGES, _MOST_STAGES = 4, 8
_LARGE = 8192  # run-time extents beyond this are all tiled alike
_STRADDLING = 1.7  # times the cost, of rows that start inside a cache line
RESERVED = 1024  # bytes of shared memory that the driver keeps for each block


class Extents(NamedTuple):
    """Products of one operand with `products` others. The figures after it are for each result."""

    batch: int
    rows: int
    columns: int
    depth: int
    products: int = 1
    moved: float = 2  # bytes that the epilogue reads and writes
    instructions: float = 1
    turned: int = 2  # bytes that it passes through shared memory
    piece: int = PIECE
    loaded: int = 0  # of the bytes moved
    merged: float = 0  # instructions for each of a thread's columns, to merge it across the warp

    @staticmethod
    def of(sizes: Sizes, *extents: Expr) -> Extents:
        batch, rows, columns, depth = (
            sizes.capped(n, _LARGE) if n.terms else n.offset for n in extents
        )
        return Extents(batch, rows, columns, depth)

    @property
    def results(self) -> int:
        return self.batch * self.rows * self.columns

    def operand_bytes(self, itemsize: int) -> int:
        return self.batch * (self.rows + self.products * self.columns) * self.depth * itemsize


@dataclass(frozen=True)
class Tiling:
    """A team of `warps` computes a tile of `rows` by `columns`, those of all its products together.

    Two `teams` take turns at the tensor cores, so that each hides the other's epilogue. The blocks
    of a `cluster` have neighbouring rows, and share the loads of their columns.
    """

    rows: int
    columns: int
    warps: int
    teams: int = 1
    cluster: int = 1
    across: int = 1  # of the warps, side by side
    stages: int = 0  # as many as fit

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE


_OF_WARPGROUPS = (
    Tiling(128, 256, 8),
    Tiling(128, 128, 4, teams=2),
    Tiling(128, 192, 8),
    Tiling(128, 128, 8),
    Tiling(64, 256, 4, teams=2),
    Tiling(64, 128, 4, teams=2),
    Tiling(128, 64, 4, teams=2),
    Tiling(64, 64, 4, teams=2),
)
_OF_WARPS = (
    Tiling(128, 128, 4, across=2),
    Tiling(128, 256, 8, across=4),
    Tiling(128, 128, 4),
    Tiling(128, 64, 4),
    Tiling(64, 128, 4, across=2),
    Tiling(64, 64, 4),
)
_WIDEST_OF_WARPS = Tiling(64, 256, 4)  # it spills, so it is only for what no other tiling holds


def blocks_at_once(tiling: Tiling, atom: MatrixAtom, target: Target) -> int:
    """On a multiprocessor. Without teams, only a second block hides a tile's start and end."""
    ring = max(tiling.stages, 3) * tiling.stage_bytes
    small = tiling.warps <= 4 and 2 * ring < target.shared_per_sm
    return 2 if small and not atom.reads_tiles else 1


def _stages_beside(
    tiling: Tiling, extents: Extents, atom: MatrixAtom, target: Target, parked: int
) -> int:
    room = target.shared_per_sm // blocks_at_once(tiling, atom, target) - RESERVED
    staging = tiling.warps * tiling.teams * WARP_ROWS * (extents.piece + PADDING) * extents.turned
    taken = staging + SIGNAL_BYTES + parked * tiling.teams * tiling.rows * tiling.columns
    return (min(room, target.shared_per_block) - taken) // tiling.stage_bytes


def parks_inputs(tiling: Tiling, extents: Extents, atom: MatrixAtom, target: Target) -> bool:
    """Whether shared memory has room for a whole tile of the epilogue's inputs."""
    left = _stages_beside(tiling, extents, atom, target, extents.loaded)
    return atom.reads_tiles and extents.loaded > 0 and left >= max(_ENOUGH_STAGES, tiling.stages)


def stages_of(tiling: Tiling, extents: Extents, atom: MatrixAtom, target: Target) -> int:
    parked = extents.loaded * parks_inputs(tiling, extents, atom, target)
    most = tiling.stages or (_MOST_STAGES if atom.reads_tiles else _ENOUGH_STAGES)
    return min(_stages_beside(tiling, extents, atom, target, parked), most)


def tilings(extents: Extents, atom: MatrixAtom, target: Target) -> Iterator[Tiling]:
    of_warps = _OF_WARPS if extents.products * extents.piece <= 2 * PIECE else [_WIDEST_OF_WARPS]
    for tiling in _OF_WARPGROUPS if atom.reads_tiles else of_warps:
        whole_pieces = not tiling.columns % (extents.products * extents.piece * tiling.across)
        if whole_pieces and stages_of(tiling, extents, atom, target) >= 2:
            yield tiling
            if atom.reads_tiles and target.cluster > 1 and extents.rows > tiling.rows:
                yield Tiling(**vars(tiling) | {"cluster": 2})


def tile_count(tiling: Tiling, extents: Extents) -> int:
    """Of clusters."""
    down = -(-extents.rows // (tiling.rows * tiling.cluster))
    return extents.batch * down * -(-extents.columns * extents.products // tiling.columns)


def _overlapped(power: float, *times: float) -> float:
    return float(sum(time**power for time in times) ** (1 / power))


def price(tiling: Tiling, extents: Extents, atom: MatrixAtom, target: Target) -> float:
    """In microseconds."""
    speeds, itemsize, count = target.speeds, atom.a.itemsize, tile_count(tiling, extents)
    at_once, places = blocks_at_once(tiling, atom, target), target.sms // tiling.cluster
    # Each atom reads its rows from shared memory again, so a narrow one is slower.
    margin = speeds.tile_margin if atom.reads_tiles else speeds.tile_margin_of_warps
    area = tiling.rows * (tiling.columns + margin)
    loaded = tiling.rows + tiling.columns / tiling.cluster**speeds.tile_sharing
    row = extents.depth * itemsize
    loaded *= _STRADDLING if row % LINE and row > 4 * LINE else 1
    step = _overlapped(
        speeds.tile_overlap,
        area * LINE / target.products_a_cycle(atom.reads_tiles) * (1 + atom.is_widened(target)),
        loaded * LINE * speeds.tile_byte * min(count / places, 1),
        speeds.tile_round_trip / (stages_of(tiling, extents, atom, target) - 1) / at_once,
    )
    summing = -(-row // LINE) * step
    own_rows = tiling.rows * tiling.across / tiling.warps / 8  # of a thread
    each = (extents.instructions + extents.merged / own_rows) * speeds.epilogue_instruction / WARP
    each += extents.moved * speeds.epilogue_byte
    finishing = speeds.epilogue_start + tiling.rows * tiling.columns / extents.products * each
    turns = -(-count // places)
    if tiling.teams * at_once == 1:
        cycles = turns * (summing + finishing)
        cycles += (turns - 1) * speeds.tile_start * (not atom.reads_tiles)  # its blocks do not stay
    else:  # half the warps take longer over an epilogue
        finishing *= speeds.lone_team
        cycles = summing + finishing + (turns - 1) * max(summing, (summing + finishing) / 2)
    cycles += speeds.tile_start + speeds.tile_peers * (tiling.cluster > 1)
    memory = floor(extents.operand_bytes(itemsize) + extents.results * extents.moved, target)
    return _overlapped(speeds.tile_memory, cycles / speeds.cycles_per_us, memory)


def least_price(extents: Extents, atom: MatrixAtom, target: Target) -> float:
    prices = (price(each, extents, atom, target) for each in tilings(extents, atom, target))
    return min(prices, default=float("inf"))


def best_split(
    extents: Extents, multiple: int, atom: MatrixAtom, target: Target
) -> tuple[float, int]:
    """A price, and into how many parts to cut a summed axis that is a `multiple` of so much."""
    offers = [(least_price(extents, atom, target), 1)]
    for parts in range(2, target.sms + 1):
        long_enough = extents.depth // parts * atom.a.itemsize >= 4 * LINE
        if long_enough and not multiple * atom.a.itemsize % (16 * parts):
            cut = Extents(extents.batch * parts, *extents[1:3], extents.depth // parts, moved=4)
            merging = floor(extents.results * (4 * parts + extents.moved), target)
            offers.append((least_price(cut._replace(turned=4), atom, target) + merging, parts))
    return min(offers)
