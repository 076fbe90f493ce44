"""Schedules kernels with no reduction: pointwise work, broadcasts and data movement."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.target import Target
from fusermlir.index import var
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, combined_axes
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.structure import Structure
from fusermlir.passes.iter_domain.scheduling.vectors import Vectors, choose_vectors

_LONGEST_BODY = 256  # stages times unroll, beyond which unrolling only costs compile time


def _root_with_reuse(structure: Structure, vectors: Vectors) -> SSAValue | None:
    """An outer root along which a thread that unrolls it can load less."""
    sizes = structure.sizes
    if not vectors.outer or not sizes.at_least(vectors.chunks, 8):
        return None
    loads = [
        access
        for access in structure.accesses
        if access.loads and vectors.run[-1] in access.strides
    ]
    stencil = len({load.stage.buffer for load in loads}) < len(loads)
    for root in reversed(vectors.outer):
        invariant = any(root not in load.stage.axes for load in loads)
        if (invariant or stencil) and sizes.at_least(fiter.extent_of(root), 16):
            return root
    return None


def _rereads_previous_kernel(structure: Structure, kernel: fiter.KernelOp) -> bool:
    """Whether the kernel is the second pass of a normalisation, over data that L2 may still hold."""
    heavy = {access.stage.buffer for access in structure.heavy if access.loads}
    earlier = (use.operation.parent_op() for buffer in heavy for use in buffer.uses)
    return kernel.cut is not None and any(
        isinstance(other, fiter.KernelOp) and other.scheduler is not None for other in earlier
    )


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
        main = structure.main(loads=False)
        vectors = choose_vectors(structure, main, structure.in_memory_order(main))
        reuse = _root_with_reuse(structure, vectors)
        unroll = self._unroll(structure, vectors, target, reuse is not None)
        outer: list[SSAValue | None] = list(vectors.outer)
        item = None
        if reuse is not None and unroll > 1:
            rows, phase = reuse, None
            if vectors.left is not None and name_of(reuse) in vectors.left.variables:
                # Rows that lie `lanes` apart are aligned alike, and so can share their columns.
                rows, phase = schedule.split(reuse, vectors.lanes, ("rest", "phase"))
                moved = vectors.left.substitute({name_of(reuse): var(name_of(phase))})
                vectors = vectors._replace(left=moved)
            rest, item = schedule.peel(rows, unroll, Binding.UNROLL, "k")
            position = outer.index(reuse)
            outer[position : position + 1] = [rest, phase]
        chunks, lane = vectors.write(schedule)
        rest, thread = schedule.peel(
            schedule.merge([*outer, chunks], "vector"), self.threads, Binding.BLOCK_X, "thread"
        )
        if item is None:
            rest, item = schedule.peel(rest, unroll, Binding.UNROLL, "k")
        if rest is not None and _rereads_previous_kernel(structure, schedule.kernel):
            rest = schedule.reverse(rest)
        schedule.place([schedule.bind(rest, Binding.GRID_X, "block"), thread, item, lane])
        for access in structure.accesses:
            if access.loads:
                access.stage.set(limit=0)  # all loads are issued before the first is used
        shape = f"{unroll} x {vectors.lanes} elements to a thread"
        schedule.finish(
            "pointwise", shape + ", from several rows" * (reuse is not None and unroll > 1)
        )

    def _unroll(self, structure: Structure, vectors: Vectors, target: Target, reuse: bool) -> int:
        loaded = max(structure.loaded_bytes(), 1) * vectors.lanes
        wanted = self.unroll or min(
            max((64 if reuse else 32) // loaded, 1), 16 // vectors.lanes * 2, 8
        )
        wanted = min(wanted, max(_LONGEST_BODY // len(structure.stages), 1))
        count = structure.extent(vectors.outer) * vectors.chunks
        full = wanted > 1 and structure.sizes.at_least(
            count, target.sms * target.threads_per_sm * wanted // 2
        )
        return wanted if full else 1
