"""Values that a kernel would compute several times over, and what the whole then costs.

A stencil or a rotation asks for its input at several indices. Whether that is cheaper stored shows
only in the schedules, so each way is taken as far as those on a copy of the program.
"""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import SSAValue

from fusermlir.analysis.cost import Work, streamed
from fusermlir.analysis.iter_domain.work import work_of
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import tensor
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.target import Target
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import shape_of
from fusermlir.index import product
from fusermlir.passes.base import kernels
from fusermlir.passes.iter_domain.schedulers import MEMORY_BOUND
from fusermlir.passes.tensor.lower_to_iter import LowerToIter
from fusermlir.passes.tensor.segment.anchors import Group
from fusermlir.passes.tensor.segment.origins import Origins

_WORTH_STORING = 4 << 20  # bytes
_MOST_TRIED = 2
_HARD_TO_TURN = 8  # indices; a tile for each would not fit, should their layout be another
_COMPUTED = (tensor.MapOp, tensor.GatherOp, tensor.CatOp)


def _fans_out(value: SSAValue, group: Group) -> bool:
    """Whether it is the last that is needed so often: what comes before it would save less."""
    count, readers = len(group.has[value]), (r for use in value.uses for r in use.operation.results)
    return any(
        len(group.has[reader]) < count or not isinstance(reader.owner, _COMPUTED)
        for reader in readers
        if reader in group.has
    )


def most_repeated(
    groups: Iterable[Group], origins: Origins, sizes: Sizes, target: Target
) -> list[SSAValue]:
    """By the time that their repeats may take beyond that of storing them."""
    losses: dict[SSAValue, float] = {}
    for group in (group for group in groups if not (group.products or group.chains)):
        points = sizes.peek(product(group.roots.values()))
        for value, places in group.has.items():
            if len(places) < 2 or value in group.reads or not isinstance(value.owner, _COMPUTED):
                continue
            size = origins.bytes_of(value)
            if size >= _WORTH_STORING and origins[value].sources != () and _fans_out(value, group):
                repeats = max(len(places) * points - origins.count(value), 0)
                work = repeats * origins.instructions(value)
                loss = streamed(0, work, target) - streamed(size, 0, target)
                if loss > 0 or len(places) >= _HARD_TO_TURN:
                    losses[value] = loss
    return sorted(losses, key=lambda value: -losses[value])[:_MOST_TRIED]


def store(value: SSAValue) -> None:
    """Its readers then take it from memory."""
    following = value.owner.next_op  # type: ignore[union-attr]
    build = Builder(following, value.owner.location)  # type: ignore[union-attr, arg-type]
    stored = build.make(tensor.CutOp, [value], shape_of(value))
    kept = tensor.OutputOp | tensor.UpdateOp
    value.replace_uses_with_if(
        stored,
        lambda use: use.operation is not stored.owner and not isinstance(use.operation, kept),
    )


def launches_of(segmented: ProgramOp) -> list[Work]:
    """Of its memory-bound kernels. It is left scheduled."""
    for step in (LowerToIter(), *MEMORY_BOUND):
        step.run(segmented)
    scheduled = (each for each in kernels(segmented, fiter.KernelOp) if each.scheduler is not None)
    return list(map(work_of, scheduled))
