"""Values that a kernel would compute several times over, and what the whole then costs.

A stencil or a rotation asks for its input at several indices. Whether that is cheaper stored shows
only in the schedules, so each way is taken as far as those on a copy of the program.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from xdsl.ir import SSAValue

from fusermlir.analysis.cost import price, streamed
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
_COMPUTED = (tensor.MapOp, tensor.GatherOp, tensor.CatOp)


def _waste(
    group: Group, origins: Origins, sizes: Sizes, target: Target
) -> Iterator[tuple[float, SSAValue]]:
    """The time that each value's repeats may take beyond that of storing and loading it."""
    points = sizes.peek(product(group.roots.values()))
    for value, places in group.has.items():
        if len(places) < 2 or value in group.reads or not isinstance(value.owner, _COMPUTED):
            continue
        size, count, origin = origins.bytes_of(value), origins.count(value), origins[value]
        readers = (each for use in value.uses for each in use.operation.results)
        if (
            size < _WORTH_STORING
            or origin.sources == ()
            or all(
                len(group.has.get(reader, places)) >= len(places)
                and isinstance(reader.owner, _COMPUTED)
                for reader in readers
            )
        ):
            continue  # what is made of it point by point is repeated too, and saves more
        repeats = (len(places) * points - count) * origins.instructions(value)
        yield streamed(0, max(repeats, 0), target) - streamed(size, 0, target), value


def most_repeated(
    groups: Iterable[Group], origins: Origins, sizes: Sizes, target: Target
) -> list[SSAValue]:
    plain = (group for group in groups if not (group.products or group.chains))
    found = [
        pair for group in plain for pair in _waste(group, origins, sizes, target) if pair[0] > 0
    ]
    found.sort(key=lambda pair: -pair[0])
    return list(dict.fromkeys(value for _, value in found))[:_MOST_TRIED]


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


def price_of(segmented: ProgramOp) -> float:
    """Of its memory-bound kernels, in microseconds. It is left scheduled."""
    for step in (LowerToIter(), *MEMORY_BOUND):
        step.run(segmented)
    scheduled = (each for each in kernels(segmented, fiter.KernelOp) if each.scheduler is not None)
    return price(list(map(work_of, scheduled)), segmented.target.data)
