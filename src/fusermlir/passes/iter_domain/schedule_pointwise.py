"""Schedules kernels with no reduction: pointwise work, broadcasts and data movement."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, takewhile

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.host import program_of
from fusermlir.dialects.iter_domain import extent_of, name_of
from fusermlir.dialects.target import LINE, Target
from fusermlir.index import var
from fusermlir.passes.iter_domain.scheduling.base import SMALL_BLOCK, combined_axes
from fusermlir.passes.iter_domain.scheduling.choosing import BoxChooser
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.vectors import Vectors, choose_vectors, in_periods

_LONGEST_BODY = 256  # stages times unroll, beyond which unrolling only costs compile time
_LONGEST_CODE = 4096  # stages times elements, for a candidate that reuses its loads
_MOST_UNROLL = 8
_MOST_ELEMENTS = 32  # of a thread
_LONGEST_PERIODIC = 1024  # elements; a longer row loses little to its ragged ends
_LONGEST_WHOLE = 32  # elements of the short rows that one thread takes whole
_FEWEST_CHUNKS = 8  # in a row, for a warp to take its columns from several rows
_FEWEST_ROWS = 16
# Bytes that a thread has on their way: for plain work; where it reuses much; in a second pass,
# which first waits for its statistics.
_IN_FLIGHT, _IN_FLIGHT_REUSING, _IN_FLIGHT_AGAIN = 32, 64, 128
_LONG_SLICE = 1 << 13  # vectors that share their statistics
_FEW_SLICES = 4  # for each multiprocessor
_ROOTS_TRIED = 2


@dataclass(frozen=True)
class Strip:
    """What a thread takes: `unroll` vectors of `lanes` elements."""

    threads: int
    unroll: int
    lanes: int
    # The vectors are of neighbouring rows along this root, counted outwards from 1. With 0 they
    # lie a block apart.
    along: int = 0
    # How vectors meet the end of a row: they stop there ("rows"), run on through all that the main
    # store does ("flat"), or through as many rows as they divide ("periods"), which with "whole"
    # one thread takes together. "auto" is "flat" for short, odd rows.
    runs: str = "auto"


_MERGES = {"auto": None, "rows": False, "flat": True, "periods": None, "whole": False}


def _broadcast_along_lanes(structure: Structure, vectors: Vectors) -> list[Access]:
    """The light loads that differ from lane to lane, such as a bias."""
    return [a for a in structure.light_loads if vectors.run and vectors.run[-1] in a.strides]


def _periodic(structure: Structure, vectors: Vectors, order: Roots, lanes: int) -> Vectors | None:
    """Flattened, short odd rows would load what they share again for each element."""
    main, shared = structure.main(loads=False), _broadcast_along_lanes(structure, vectors)
    rows = [n for n, root in enumerate(order[:-1]) if any(root not in a.strides for a in shared)]
    if not rows or not structure.runs_through(main, run := order[rows[-1] + 1 :]):
        return None
    periodic = in_periods(structure, main, order[rows[-1]], order[: rows[-1] + 1], run, lanes)
    long = periodic is None or structure.sizes.at_least(structure.extent(run), _LONGEST_PERIODIC)
    return None if long else periodic


def _vectors(structure: Structure, lanes: int, runs: str) -> Vectors | None:
    main = structure.main(loads=False)
    order = structure.in_memory_order(main)
    if runs == "whole":
        length = extent_of(order[-1]).constant if len(order) > 1 else None
        if length is None or math.lcm(length, lanes) > _LONGEST_WHOLE:
            return None
        rows = Vectors(order[:-1], order[-1:], lanes, extent_of(order[-1]) // lanes)
        odd = length % lanes
        return in_periods(structure, main, order[-2], *rows[:2], lanes) if odd else rows
    vectors = choose_vectors(structure, main, order, lanes=lanes, merges=_MERGES[runs])
    return _periodic(structure, vectors, order, lanes) if runs == "periods" else vectors


def _reuse(structure: Structure, vectors: Vectors) -> tuple[int, int] | None:
    """A root along which a thread that unrolls it loads less, and the bytes in flight that pay."""
    sizes = structure.sizes
    if not vectors.outer or not (
        vectors.period > 1 or sizes.at_least(vectors.chunks, _FEWEST_CHUNKS)
    ):
        return None
    loads = [a for a in structure.accesses if a.loads and vectors.run[-1] in a.strides]
    stencil = len({load.stage.buffer for load in loads}) < len(loads)
    for along, root in enumerate(reversed(vectors.outer), 1):
        invariant = sum(load.itemsize for load in loads if root not in load.stage.axes)
        if (invariant or stencil) and sizes.at_least(extent_of(root), _FEWEST_ROWS):
            costly = stencil or vectors.period > 1 or invariant > 2 * structure.loaded_bytes()
            return along, _IN_FLIGHT_REUSING if costly else _IN_FLIGHT
    return None


def _gathering(structure: Structure, vectors: Vectors) -> tuple[int, int] | None:
    """The same for a permutation of short pieces: the root along which they are read in a row."""
    main, piece = structure.main(loads=True), structure.extent(vectors.run)
    if not vectors.outer or structure.sizes.at_least(piece * main.itemsize, LINE):
        return None
    if not main.loads or main.strides.get(vectors.run[-1]) != 1 or vectors.period > 1:
        return None
    others = enumerate(reversed(vectors.outer[:-1]), 2)
    along = next((n for n, root in others if structure.continues(main, root, vectors.run)), None)
    return None if along is None else (along, _IN_FLIGHT_AGAIN)


def _unroll(structure: Structure, vectors: Vectors, target: Target, wanted: int) -> int:
    """As many vectors as are wanted, while the code is short and the grid still fills the GPU."""
    wanted = min(wanted, max(_LONGEST_BODY // len(structure.stages), 1))
    count = structure.extent(vectors.outer) * vectors.chunks // vectors.period
    enough = target.sms * target.threads_per_sm * wanted // 2
    return wanted if wanted > 1 and structure.sizes.at_least(count, enough) else 1


def _rereads_previous_kernel(structure: Structure) -> bool:
    """Whether the kernel is a normalisation's second pass, over data that L2 may still hold."""
    heavy = {access.stage.buffer for access in structure.heavy if access.loads}
    earlier = (use.operation.parent_op() for buffer in heavy for use in buffer.uses)
    return structure.kernel.cut is not None and any(
        isinstance(other, fiter.KernelOp) and other.scheduler is not None for other in earlier
    )


def _side_by_side(structure: Structure, vectors: Vectors) -> int:
    """How many outermost roots the first pass kept, and so went through all at the same time."""
    statistics, sms = structure.light_loads, program_of(structure.kernel).target.data.sms
    kept = list(takewhile(lambda root: any(root in a.strides for a in statistics), vectors.outer))
    long = structure.extent(vectors.outer[len(kept) :]) * vectors.chunks
    few = kept and not structure.sizes.at_least(structure.extent(kept), _FEW_SLICES * sms)
    return len(kept) if few and structure.sizes.at_least(long, _LONG_SLICE) else 0


def _rows(
    schedule: Schedule, vectors: Vectors, reuse: SSAValue | None, unroll: int
) -> tuple[list[list[SSAValue | None]], SSAValue | None, SSAValue | None, SSAValue | None]:
    """What is left of each outer root, the rows that a thread unrolls, the vectors, the lanes."""
    outer: dict[SSAValue, list[SSAValue | None]] = {root: [root] for root in vectors.outer}
    item = phase = None
    if vectors.period > 1:
        last = vectors.outer[-1]
        outer[last][0], phase = schedule.split(last, vectors.period, ("rest", "phase"))
    if reuse is not None and unroll > 1:
        if vectors.left is not None and name_of(reuse) in vectors.left.variables:
            # Rows that lie `lanes` apart are aligned alike, and so can share their columns.
            rows, turn = schedule.split(reuse, vectors.lanes, ("rest", "phase"))
            outer[reuse] = [rows, turn]
            moved = vectors.left.substitute({name_of(reuse): var(name_of(turn))})
            vectors = vectors._replace(left=moved)
        outer[reuse][0], item = schedule.peel(outer[reuse][0], unroll, Binding.UNROLL, "k")
    return list(outer.values()), item, *vectors.write(schedule, phase)


@dataclass(frozen=True)
class SchedulePointwise(BoxChooser[Strip]):
    """Threads take vectors in the order of the main output.

    Where a broadcast or a stencil allows reuse, a thread takes the same columns of several rows.
    Long rows of odd length are lined up with memory, and short ones flattened. The options set the
    fields of a `Strip`.
    """

    name = "schedule-pointwise"
    threads: int = SMALL_BLOCK
    unroll: int = 0
    lanes: int = 0
    along: int = 0
    runs: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect(self.runs in ("", *_MERGES), "runs", f"one of {', '.join(_MERGES)}")
        self.expect(not self.lanes & (self.lanes - 1), "lanes", "a power of two")

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return not combined_axes(kernel, fiter.CombiningStage)

    def doubts(self, structure: Structure, favourite: Strip | None) -> bool:
        assert favourite is not None
        vectors = _vectors(structure, favourite.lanes, favourite.runs)
        assert vectors is not None
        whole = vectors.lanes == favourite.lanes and vectors.period == 1
        # Where a vector's atomics are narrow, each touches all its sectors again.
        adds = any(isinstance(s, fiter.StoreOp) and s.accumulate.data for s in structure.stages)
        return adds or not (whole and structure.is_regular(vectors.run))

    def candidates(self, structure: Structure, target: Target) -> Iterator[Strip]:
        # Only sums have wide atomics. The others do best where a warp's are neighbours.
        narrow = any(isinstance(stage, fiter.StoreOp) and stage.by for stage in structure.stages)
        lanes = self.lanes or (1 if narrow else structure.lanes())
        runs, vectors = next(
            (runs, vectors)
            for runs in (self.runs or "periods", "auto")
            if (vectors := _vectors(structure, lanes, runs))
        )
        again = _rereads_previous_kernel(structure) and bool(vectors.run)
        deep = again and not _broadcast_along_lanes(structure, vectors)
        rows = _reuse(structure, vectors) or _gathering(structure, vectors)
        along, in_flight = rows or (0, _IN_FLIGHT_AGAIN if deep else _IN_FLIGHT)
        wanted = max(in_flight // (max(structure.loaded_bytes(), 1) * vectors.lanes), 1)
        wanted = self.unroll or min(wanted, _MOST_ELEMENTS // vectors.lanes, _MOST_UNROLL)
        unroll = _unroll(structure, vectors, target, wanted)
        yield Strip(self.threads, unroll, lanes, min(self.along, len(vectors.outer)) or along, runs)
        if not (self.unroll or self.lanes or self.along or self.runs):
            yield from self._others(structure, target, lanes)

    def _others(self, structure: Structure, target: Target, widest: int) -> Iterator[Strip]:
        seen = set()
        word = max(widest // 4, 1)  # four bytes
        narrower = [(max(widest // 2, 1), "whole")] * (not _vectors(structure, widest, "whole"))
        narrower += [(word, "rows"), (1, "rows")]
        for lanes, runs in [(widest, runs) for runs in _MERGES] + narrower:
            vectors = _vectors(structure, lanes, runs)
            if vectors is None or (key := (vectors, runs == "whole")) in seen:
                continue
            seen.add(key)
            if vectors.left is not None and lanes <= word:
                continue  # ragged ends cost more than such narrow vectors save
            strip = Strip(self.threads, 1, lanes, runs=runs)
            elements = min(_MOST_ELEMENTS, _LONGEST_CODE // len(structure.stages))
            most = min(max(elements // vectors.lanes, 1), _MOST_UNROLL)
            if runs == "whole":
                yield strip
                continue
            yield replace(strip, unroll=_unroll(structure, vectors, target, most // 2))
            for along, root in enumerate(vectors.outer[: -_ROOTS_TRIED - 1 : -1], 1):
                rows = structure.sizes.peek(extent_of(root))
                even = min(
                    range(most, most // 2, -1), key=lambda count: -rows % count / rows > 1 / 32
                )
                if rows > 1 and (vectors.period == 1 or along == 1):
                    yield replace(strip, unroll=min(even, rows), along=along)

    def write(self, schedule: Schedule, structure: Structure, configuration: Strip) -> None:
        unroll = configuration.unroll
        vectors = _vectors(structure, configuration.lanes, configuration.runs)
        assert vectors is not None
        reuse = vectors.outer[-configuration.along] if configuration.along else None
        rereads = _rereads_previous_kernel(structure)
        outer, item, chunks, lane = _rows(schedule, vectors, reuse, unroll)
        own = None
        if configuration.runs == "whole":
            chunks, own = None, schedule.bind(chunks, Binding.UNROLL, "chunk")
        leading = _side_by_side(structure, vectors) if rereads else 0
        rest = schedule.merge([*chain(*outer[leading:]), chunks], "vector")
        rest, thread = schedule.peel(rest, configuration.threads, Binding.BLOCK_X, "thread")
        if item is None:
            rest, item = schedule.peel(rest, unroll, Binding.UNROLL, "k")
        rest = schedule.merge([rest, *chain(*outer[:leading])], "tile")
        if rest is not None and rereads:
            rest = schedule.reverse(rest)  # what the first pass read last is still in L2
        schedule.place([schedule.bind(rest, Binding.GRID_X, "block"), thread, item, own, lane])
        schedule.issue_loads_first()
        shape = f"nothing is reduced: {unroll} x {vectors.lanes} elements to a thread"
        rows = ", from several rows" * (reuse is not None and unroll > 1)
        schedule.finish("pointwise", shape + rows + ", in whole rows" * (own is not None))
