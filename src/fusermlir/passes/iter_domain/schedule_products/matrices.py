"""Sees an operand as matrices that tiles can be copied from, or has a kernel before pack it so."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.iter_domain.structure import Access, Roots, Structure
from fusermlir.analysis.products.sides import varies_along
from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.iter_domain import extent_of, name_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.tiles import MOST_AXES
from fusermlir.dialects.types import buffer_of, buffer_type, dtype_of
from fusermlir.index import ONE, Expr, Index, at_least, ceil_div, dense_strides, dot, equal, var
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, prune
from fusermlir.passes.remarks import remark


class Matrices(NamedTuple):
    """A `buffer` whose last two axes are a side and the summed axis, or if `turned` the reverse."""

    buffer: SSAValue
    batch: Index  # along its other axes
    turned: bool = False

    def tile(
        self,
        schedule: Schedule,
        axes: list[SSAValue],
        before: fiter.Stage,
        side: tuple[Expr, int],
        summed: tuple[Expr, int],
        stages: int,
    ) -> SSAValue:
        """A load of a whole tile, with this start and length along each of its axes."""
        corner, box = zip(*((summed, side) if self.turned else (side, summed)), strict=True)
        load = schedule.add(
            fiter.LoadOp,
            [self.buffer],
            axes,
            before,
            index=(*self.batch, *corner),
            box=box,
            turned=self.turned,
            stages=stages,
            space=Space.SHARED,
        )
        return named(load.result, f"{self.buffer.name_hint or 'operand'}_tile")


def access_of(operand: SSAValue, structure: Structure) -> Access | None:
    """If it is a load with neither guard nor lookup."""
    access = next((a for a in structure.accesses if a.stage is operand.owner), None)
    return None if access is None or access.stage.guard.data or access.stage.lookups else access


def _before(kernel: fiter.KernelOp, op: host.AllocOp | host.ViewOp, name: str | None) -> SSAValue:
    return named(op.put_before(kernel).result, name)


def _position(roots: Roots) -> Expr:
    return dot([var(name_of(r)) for r in roots], dense_strides([extent_of(r) for r in roots]))


def in_place(
    operand: SSAValue, batch: Roots, side: Roots, summed: Roots, structure: Structure, turns: bool
) -> Matrices | None:
    access, sizes = access_of(operand, structure), structure.sizes
    if access is None or not all(structure.runs_through(access, run) for run in (side, summed)):
        return None
    runs = [*((root,) for root in batch if root in access.strides), side, summed]
    if access.coefficient(summed[-1]) is not ONE and turns:
        runs[-2:] = summed, side
    found = [access.coefficient(run[-1]) for run in runs]
    strides = tuple(stride for stride in found if stride is not None)
    buffer = buffer_of(access.stage.buffer)
    if len(strides) < len(runs) or len(runs) > MOST_AXES or buffer.align < WIDEST_ACCESS:
        return None
    start = access.offset - dot(list(map(_position, runs)), strides)
    start, unit = sizes.facts.simplify(start), WIDEST_ACCESS // buffer.dtype.itemsize
    if strides[-1] is not ONE or not start.variables <= sizes.symbols:
        return None
    aligned = (equal(step % unit, 0) for step in (start, *strides[:-1]))
    if not all(map(sizes.holds, (*aligned, *(at_least(step, 1) for step in strides)))):
        return None
    kind = buffer_type(buffer.dtype, map(structure.extent, runs), strides=strides)
    view = host.ViewOp.make([access.stage.buffer], [kind], offset=start)
    matrices = _before(structure.kernel, view, access.stage.buffer.name_hint)
    return Matrices(matrices, tuple(map(_position, runs[:-2])), runs[-1] is side)


def packed(
    operand: SSAValue, batch: Roots, side: Roots, summed: Roots, structure: Structure
) -> Matrices:
    kernel, dtype = structure.kernel, dtype_of(operand)
    batch = tuple(root for root in batch if root in varies_along([operand]))
    runs, unit = [*[batch] * bool(batch), side, summed], WIDEST_ACCESS // dtype.itemsize
    shape = [structure.extent(run) for run in runs]
    wider = [*shape[:-1], structure.sizes.facts.simplify(ceil_div(shape[-1], unit) * unit)]
    memory = _before(kernel, host.AllocOp.make((), [buffer_type(dtype, wider)]), "packed")
    kind = buffer_type(dtype, shape, strides=dense_strides(wider))
    view = _before(kernel, host.ViewOp.make([memory], [kind]), "packed")

    copies: dict[SSAValue, SSAValue] = {}
    packing = kernel.clone(copies)
    packing.put_before(kernel)
    for store in [stage for stage in packing.stages() if isinstance(stage, fiter.StoreOp)]:
        Rewriter.erase_op(store)
    roots = dict.fromkeys([*structure.roots, *side])  # a scheduler may have added the side
    spanned = (copies[root] for root in roots if root in (*batch, *side, *summed))
    nest = Schedule(packing, structure.sizes).nest(spanned)
    index = tuple(map(_position, runs))
    store = fiter.StoreOp.make([copies[operand], view, nest], location=kernel.location, index=index)
    packing.block.add_op(store)
    prune(packing)
    kernel.set(cut="tiles cannot be copied from an operand as it lies, so it is packed first")
    remark(kernel, "an operand is packed first: its rows are not contiguous and aligned")
    return Matrices(view, index[:-2])
