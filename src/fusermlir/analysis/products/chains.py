"""The ways to tile a chain of products, as attention is, and into how many parts to cut it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusermlir.analysis.products.tilings import RESERVED, SIGNAL_BYTES
from fusermlir.dialects.atoms import WARP_ROWS, MatrixAtom
from fusermlir.dialects.target import LINE, Target

WIDEST_HEAD, FEWEST_KEYS = 256, 16
LONG_CHAIN = 256  # keys. A shorter one is mostly its start, which only several blocks can hide.
FEW_ROWS = 64  # that share their keys. Reading those then takes longer than multiplying.
_LINE_ELEMENTS = LINE // 2
_EASY_SUMS = 128  # registers, beside which the assembler still overlaps the arithmetic
_FEW_SUMS = 64  # registers, that leave room for three or four warpgroups
_MOST_STAGES = 4
_IDLE_SHARE = 0.35  # of an idle multiprocessor's share of memory, which the others cannot take up
_MERGE_BYTES, _PART_BYTES, _START_BYTES = 1_500_000, 400_000, 8_000
_START_STEPS = 2  # what a block's start and end cost


@dataclass(frozen=True)
class Stepping:
    """A block's `warps` have 16 rows each, and meet so many `keys` in a step.

    So many `blocks` share a multiprocessor.
    """

    warps: int
    keys: int
    stages: int
    blocks: int

    @property
    def rows(self) -> int:
        return self.warps * WARP_ROWS


class Links(NamedTuple):
    """The widths of a chain's tiles, and of its results."""

    rows: int
    keys: int
    resident: tuple[int, ...]  # one for each inner product
    streamed: tuple[int, ...]
    results: tuple[int, ...]
    loads: int = 0  # besides the tiles, in each step
    keeps_rows: bool = True  # else each step has other resident tiles too
    tiles: int = 1  # along the batch

    def sums(self, keys: int) -> int:
        """The registers that a thread has them in."""
        return (sum(self.results) + len(self.resident) * keys) // 2


def _row_bytes(widths: tuple[int, ...]) -> int:
    return sum(-(-width // _LINE_ELEMENTS) * LINE for width in widths)


def _shapes(links: Links, atom: MatrixAtom, target: Target) -> Iterator[tuple[int, int, int]]:
    """Warps, keys and blocks. The softmax of one warpgroup must hide behind another's atoms."""
    if not atom.reads_tiles:
        yield from ((4, 64, blocks) for blocks in (2, 1))
        return
    is_easy = links.keeps_rows and links.sums(128) <= _EASY_SUMS
    keys, is_tall = 128 if is_easy else 64, links.rows > atom.rows
    if (is_tall or not links.keeps_rows) and max(
        links.streamed
    ) <= _LINE_ELEMENTS:  # the atoms are short, so more must run
        if links.sums(64) > _FEW_SUMS:
            yield 4, 64, 2
        else:
            yield (8, 64, 2) if links.loads <= 1 else (4, 64, 3)
    if not is_tall and links.tiles > target.sms:  # so that a block starts while another streams
        yield from ((4, each, 2) for each in (keys, 64))
    if is_tall:
        yield 8, keys, 1
    yield from ((4, each, 1) for each in (keys, 64))
    yield from ((8, 64, 1), (8, 64, 2), (4, keys, 2), (4, 64, 2), (4, 64, 3))


def steppings(links: Links, atom: MatrixAtom, target: Target) -> Iterator[Stepping]:
    """Those that fit, the best first."""
    for warps, keys, blocks in _shapes(links, atom, target):
        room = min(target.shared_per_sm // blocks - RESERVED, target.shared_per_block)
        rows, step = (
            warps * WARP_ROWS * _row_bytes(links.resident),
            keys * _row_bytes(links.streamed),
        )
        room -= SIGNAL_BYTES
        fitting = (room - rows) // step if links.keeps_rows else room // (step + rows)
        # Without a producer warp it is other blocks that hide a wait, and they need room too.
        stages = min(fitting, _MOST_STAGES if atom.reads_tiles else 2)
        if stages >= (3 if blocks > 1 and keys > 64 else 2):
            yield Stepping(warps, keys, stages, blocks)


def best_parts(blocks: int, keys: int, target: Target) -> int:
    """Into how many parts to cut the keys of so many blocks, to keep all multiprocessors busy."""

    def steps(parts: int) -> float:
        each = -(-(keys // parts + keys % parts) // 128) + _START_STEPS
        return -(-blocks * parts // target.sms) * each + _START_STEPS * (parts > 1)

    return min(range(1, max(min(keys // LONG_CHAIN, target.sms), 1) + 1), key=steps)


def parts_to_stream(blocks: int, keys: int, width: int, target: Target) -> int:
    """As `best_parts`, for few rows, whose cost is the bytes that could be read meanwhile."""

    def cost(parts: int) -> float:
        idle = -blocks * parts % target.sms * _IDLE_SHARE
        merge = (_MERGE_BYTES + parts * _PART_BYTES) * (parts > 1)
        return (blocks * parts + idle) * (keys / parts * 4 * width + _START_BYTES) + merge

    return min(range(1, max(min(keys // LONG_CHAIN, target.sms), 1) + 1), key=cost)
