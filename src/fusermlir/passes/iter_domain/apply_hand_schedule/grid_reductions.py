"""A reduction across blocks leaves partial results, which a second kernel merges."""

from collections.abc import Sequence

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.passes.iter_domain.apply_hand_schedule.loops import Loop
from fusermlir.passes.iter_domain.scheduling.cuts import PartialResults
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


def cut_at_grid(
    schedule: Schedule, across: Sequence[tuple[fiter.ReduceOp, Loop]]
) -> PartialResults:
    """`across` has the reduced loops that are bound to the grid. The second kernel is automatic."""
    structure, (_, first) = Structure(schedule.kernel, schedule.sizes), across[0]
    for stage, loop in across:
        if loop.axis is not first.axis:
            raise loop.refusal("a kernel reduces across blocks along only one axis")
        if structure.reuses(stage.combined) or structure.depth[stage]:
            raise loop.refusal(
                "blocks cannot wait for one another, so their result cannot be used again here"
            )
    sources = [source for axis in fiter.lineage(first.axis) for source in axis.op.operands]
    if len(set(sources)) < len(sources):  # some blocks may lie past the end, and leave no result
        raise first.refusal("to be reduced across blocks, it must not hold both halves of a split")
    if len(structure.reductions) != len(across) or len(structure.directions) > 1:
        raise first.refusal(
            "if one reduction of a kernel runs across blocks, all must, along the same axis"
        )
    count = schedule.extent(first.axis)
    return PartialResults(schedule, structure, structure.reductions, structure.roots, count)
