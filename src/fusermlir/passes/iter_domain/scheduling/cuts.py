"""Cuts an unscheduled kernel in two, joined through a workspace in global memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.iter_domain import Stage, extent_of, name_of
from fusermlir.dialects.types import buffer_type, dtype_of
from fusermlir.index import Expr, Index, var
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, prune
from fusermlir.scalars.combiners import COMBINERS


def _divide(
    first: Schedule, later: Callable[[fiter.StoreOp], bool], cut: str
) -> tuple[Schedule, dict[SSAValue, SSAValue]]:
    """Move some stores to a copy of the kernel that runs after it. Also gives each value's copy."""
    kernel = first.kernel
    copies: dict[SSAValue, SSAValue] = {}
    second = kernel.clone(copies)
    second.set(cut=cut)
    assert kernel.parent is not None
    kernel.parent.insert_op_after(second, kernel)
    for original, copy in zip(kernel.stages(), second.stages(), strict=True):
        if isinstance(original, fiter.StoreOp):
            Rewriter.erase_op(original if later(original) else copy)
    return Schedule(second, first.sizes), copies


def _workspace(schedule: Schedule, like: SSAValue, shape: Sequence[Expr], name: str) -> SSAValue:
    kernel = schedule.kernel
    alloc = host.AllocOp.make((), [buffer_type(dtype_of(like), shape)], location=kernel.location)
    return named(alloc.put_before(kernel).result, name)


def _index(axes: Sequence[SSAValue]) -> Index:
    return tuple(var(name_of(axis)) for axis in axes)


def _store(
    schedule: Schedule, value: SSAValue, buffer: SSAValue, axes: Sequence[SSAValue], index: Index
) -> None:
    location = value.owner.location  # type: ignore[union-attr]
    operands = [value, buffer, schedule.nest(axes)]
    schedule.kernel.block.add_op(fiter.StoreOp.make(operands, location=location, index=index))


def _hand_over(
    first: Schedule, second: Schedule, value: SSAValue, copy: SSAValue, order: Roots
) -> None:
    """The second kernel reads `value` from a workspace, in place of computing its `copy`."""
    assert isinstance(value.owner, Stage) and isinstance(copy.owner, Stage)
    axes = [root for root in order if root in kept_axes(value.owner)]
    buffer = _workspace(first, value, [extent_of(a) for a in axes], value.name_hint or "statistic")
    _store(first, value, buffer, axes, _index(axes))
    load = second.add(fiter.LoadOp, [buffer], kept_axes(copy.owner), copy.owner, index=_index(axes))
    copy.replace_all_uses_with(load.result)


def _cut_off_first_reductions(schedule: Schedule, structure: Structure) -> None:
    """They stay alone, and all else moves to a kernel that reads their results."""
    lead, order = structure.reductions[0], structure.load_order()
    second, copies = _divide(schedule, lambda store: True, "its tiles are not kept on chip")
    for stage in structure.reductions:
        if (stage.axes, stage.over, structure.depth[stage]) == (lead.axes, lead.over, 0):
            for value in (
                result for result in stage.results if copies[result].first_use is not None
            ):
                _hand_over(schedule, second, value, copies[value], order)
    prune(schedule.kernel)
    prune(second.kernel)


def separate_directions(schedule: Schedule, structure: Structure) -> None:
    """Leave one direction in the kernel. If it can be, the other is one that is not used again."""
    moved = next((d for d in reversed(structure.directions) if not structure.reuses(d)), None)
    if moved is None or not structure.is_crosswise:
        return _cut_off_first_reductions(schedule, structure)
    order = structure.load_order()
    # A kernel that streams can turn what it writes, and one that holds its rows cannot.
    whole = (access for access in structure.accesses if len(access.strides) == len(order))
    turned = {access.stage for access in whole if access.innermost is not order[-1]}

    def later(store: fiter.StoreOp) -> bool:
        return store in turned or any(each.combined == moved for each in structure.behind[store])

    second, copies = _divide(schedule, later, "reductions in two directions do not fit one block")
    _load_what_is_stored(schedule, second, copies)
    prune(second.kernel)
    for reduction in reversed(structure.reductions):
        for value in reduction.results if reduction.combined != moved else ():
            if copies[value].first_use is not None:
                _hand_over(schedule, second, value, copies[value], order)
                prune(second.kernel)
    prune(schedule.kernel)


def _worth_loading(store: fiter.StoreOp) -> bool:
    """Whether it stores all of a value, in fewer bytes than computing that again would load."""
    producer = store.value.owner
    partial = store.guard.data or store.lookups or store.accumulate.data
    if partial or not isinstance(producer, fiter.MapOp) or producer.axes != store.axes:
        return False
    if not isinstance(store.buffer.owner, host.AllocOp):
        return False
    behind: set[object] = {producer}
    for stage in reversed(list(producer.parent.ops if producer.parent else ())):
        if stage in behind and isinstance(stage, Stage) and stage.axes == store.axes:
            behind.update(value.owner for value in stage.reads)
    loads = {s.buffer for s in behind if isinstance(s, fiter.LoadOp) and s.axes == store.axes}
    return sum(dtype_of(buffer).itemsize for buffer in loads) > dtype_of(store.value).itemsize


def _load_what_is_stored(
    first: Schedule,
    second: Schedule,
    copies: dict[SSAValue, SSAValue],
    but: Collection[SSAValue] = (),
) -> None:
    """The second kernel reads the first's results, where that is less than what they come from."""
    for store in first.kernel.stages():
        if isinstance(store, fiter.StoreOp) and store.value not in but and _worth_loading(store):
            copy = copies[store.value]
            assert isinstance(copy.owner, Stage)
            load = second.add(
                fiter.LoadOp, [store.buffer], copy.owner.axes, copy.owner, index=store.index.data
            )
            copy.replace_all_uses_with(load.result)


def cut_after_reductions(schedule: Schedule, structure: Structure, order: Roots) -> None:
    """The first reductions and their epilogue stay. What needs them reads its inputs again."""
    reduced = set(structure.directions[0])

    def stays(stage: Stage) -> bool:
        epilogue = structure.depth[stage] == 1 and reduced.isdisjoint(stage.axes)
        return structure.depth[stage] == 0 or (epilogue and not isinstance(stage, fiter.LookupOp))

    staying: dict[Stage, bool] = {}
    for stage in structure.stages:
        ready = all(staying[p] or not structure.behind[p] for p in stage.producers)
        staying[stage] = stays(stage) and ready
    passed = dict.fromkeys(
        value
        for stage in structure.stages
        if not staying[stage]
        for value in stage.reads
        if isinstance(value.owner, Stage) and staying[value.owner]
        if isinstance(value.owner, fiter.ReduceOp) or structure.behind[value.owner]
    )
    second, copies = _divide(
        schedule, lambda store: not staying[store], "what is reduced does not fit on chip"
    )
    for value in passed:
        _hand_over(schedule, second, value, copies[value], order)
    _load_what_is_stored(schedule, second, copies, passed)
    prune(schedule.kernel)
    prune(second.kernel)


class PartialResults:
    """Leaves reductions in `count` parts. A second kernel merges those in a fixed order."""

    def __init__(
        self,
        schedule: Schedule,
        structure: Structure,
        reductions: Sequence[fiter.ReduceOp],
        order: Roots,
        count: Expr,
    ) -> None:
        self._schedule = schedule
        self._kept = [root for root in order if root in kept_axes(reductions[0])]
        # The second kernel then reads along memory in the same direction as the first.
        self._slot = 0 if order[-1] in self._kept else len(self._kept)
        second, copies = _divide(
            schedule,
            lambda store: not structure.behind[store].isdisjoint(reductions),
            f"it merges {count} partial results",
        )
        part = second.root(count, "part")
        axes = [copies[root] for root in self._kept]
        axes.insert(self._slot, part)
        self._buffers: dict[SSAValue, SSAValue] = {}
        for reduction in reductions:
            finish = copies[reduction.results[0]].owner
            assert isinstance(finish, fiter.ReduceOp)
            loads = []
            for result, role in zip(
                reduction.results, COMBINERS[finish.combiner.data].state, strict=True
            ):
                buffer = self._buffers[result] = _workspace(
                    schedule, result, list(map(extent_of, axes)), f"partial_{role}"
                )
                loads.append(
                    second.add(fiter.LoadOp, [buffer], axes, finish, index=_index(axes)).result
                )
            finish.operands = [*loads, second.nest(axes)]
            finish.set(over=(name_of(part),))
        prune(second.kernel)

    def store(self, part: Expr, unreduced: Sequence[SSAValue | None]) -> None:
        """Once the kernel is placed: stop reducing over some axes, and store at index `part`."""
        index = list(_index(self._kept))
        index.insert(self._slot, part)
        for result, buffer in self._buffers.items():
            stage = result.owner
            assert isinstance(stage, fiter.ReduceOp)
            stage.set(over=tuple(name_of(axis) for axis in stage.combined if axis not in unreduced))
            _store(self._schedule, result, buffer, kept_axes(stage), tuple(index))
