"""Schedules kernels with no reduction: pointwise work, broadcasts and data movement."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, takewhile

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Access, Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import Target
from fusermlir.index import var
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.vectors import Vectors, choose_vectors, in_periods

_LONGEST_BODY = 256  # stages times unroll, beyond which unrolling only costs compile time


_LONGEST_PERIODIC = 1024  # elements; a longer row loses little to its ragged ends


def _broadcast_along_lanes(structure: Structure, vectors: Vectors) -> list[Access]:
    """The light loads that differ from lane to lane, such as a bias."""
    return [a for a in structure.light_loads if vectors.run and vectors.run[-1] in a.strides]


def _vectors(structure: Structure) -> Vectors:
    main = structure.main(loads=False)
    order = structure.in_memory_order(main)
    vectors = choose_vectors(structure, main, order)
    # Flattened, short odd rows would load what they share again for each element.
    shared = _broadcast_along_lanes(structure, vectors)
    rows = [n for n, root in enumerate(order[:-1]) if any(root not in a.strides for a in shared)]
    if not rows:
        return vectors
    outer, run = order[: rows[-1] + 1], order[rows[-1] + 1 :]
    if not structure.runs_through(main, run):
        return vectors
    periodic = in_periods(structure, main, outer[-1], outer, run)
    if periodic is None or structure.sizes.at_least(structure.extent(run), _LONGEST_PERIODIC):
        return vectors
    return periodic


def _reuse(structure: Structure, vectors: Vectors) -> tuple[SSAValue, int] | None:
    """An outer root along which a thread that unrolls it loads less, and how far that pays."""
    sizes = structure.sizes
    if not vectors.outer or not (vectors.period > 1 or sizes.at_least(vectors.chunks, 8)):
        return None
    loads = [a for a in structure.accesses if a.loads and vectors.run[-1] in a.strides]
    stencil = len({load.stage.buffer for load in loads}) < len(loads)
    for root in reversed(vectors.outer):
        invariant = sum(load.itemsize for load in loads if root not in load.stage.axes)
        if (invariant or stencil) and sizes.at_least(fiter.extent_of(root), 16):
            costly = stencil or vectors.period > 1 or invariant > 2 * structure.loaded_bytes()
            return root, 64 if costly else 32
    return None


def _rereads_previous_kernel(structure: Structure, kernel: fiter.KernelOp) -> bool:
    """Whether the kernel is a normalisation's second pass, over data that L2 may still hold."""
    heavy = {access.stage.buffer for access in structure.heavy if access.loads}
    earlier = (use.operation.parent_op() for buffer in heavy for use in buffer.uses)
    return kernel.cut is not None and any(
        isinstance(other, fiter.KernelOp) and other.scheduler is not None for other in earlier
    )


def _side_by_side(structure: Structure, vectors: Vectors, target: Target) -> int:
    """How many outermost roots the first pass kept, and so went through all at the same time."""
    statistics = structure.light_loads
    kept = list(takewhile(lambda root: any(root in a.strides for a in statistics), vectors.outer))
    long = structure.extent(vectors.outer[len(kept) :]) * vectors.chunks
    few = kept and not structure.sizes.at_least(structure.extent(kept), 4 * target.sms)
    return len(kept) if few and structure.sizes.at_least(long, 1 << 13) else 0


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
class SchedulePointwise(Scheduler):
    """Threads take vectors in the order of the main output.

    Where a broadcast or a stencil allows reuse, a thread takes the same columns of several rows.
    Long rows of odd length are lined up with memory, and short ones flattened.
    """

    name = "schedule-pointwise"
    threads: int = 128
    unroll: int = 0

    def wants(self, kernel: fiter.KernelOp) -> bool:
        return not combined_axes(kernel, fiter.CombiningStage)

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        vectors = _vectors(structure)
        rereads = _rereads_previous_kernel(structure, schedule.kernel)
        # A second pass first waits for its statistics, which more loads a thread make up for.
        deep = rereads and bool(vectors.run) and not _broadcast_along_lanes(structure, vectors)
        reuse, in_flight = _reuse(structure, vectors) or (None, 128 if deep else 32)
        unroll = self._unroll(structure, vectors, target, in_flight)
        outer, item, chunks, lane = _rows(schedule, vectors, reuse, unroll)
        leading = _side_by_side(structure, vectors, target) if rereads else 0
        rest = schedule.merge([*chain(*outer[leading:]), chunks], "vector")
        rest, thread = schedule.peel(rest, self.threads, Binding.BLOCK_X, "thread")
        if item is None:
            rest, item = schedule.peel(rest, unroll, Binding.UNROLL, "k")
        rest = schedule.merge([rest, *chain(*outer[:leading])], "tile")
        if rest is not None and rereads:
            rest = schedule.reverse(rest)  # what the first pass read last is still in L2
        schedule.place([schedule.bind(rest, Binding.GRID_X, "block"), thread, item, lane])
        for access in structure.accesses:
            if access.loads:
                access.stage.set(limit=0)  # all loads are issued before the first is used
        shape = f"nothing is reduced: {unroll} x {vectors.lanes} elements to a thread"
        schedule.finish(
            "pointwise", shape + ", from several rows" * (reuse is not None and unroll > 1)
        )

    def _unroll(
        self, structure: Structure, vectors: Vectors, target: Target, in_flight: int
    ) -> int:
        """Enough vectors to load `in_flight` bytes, while the grid still fills the GPU."""
        loaded = max(structure.loaded_bytes(), 1) * vectors.lanes
        wanted = self.unroll or min(max(in_flight // loaded, 1), 16 // vectors.lanes * 2, 8)
        wanted = min(wanted, max(_LONGEST_BODY // len(structure.stages), 1))
        count = structure.extent(vectors.outer) * vectors.chunks // vectors.period
        full = wanted > 1 and structure.sizes.at_least(
            count, target.sms * target.threads_per_sm * wanted // 2
        )
        return wanted if full else 1
