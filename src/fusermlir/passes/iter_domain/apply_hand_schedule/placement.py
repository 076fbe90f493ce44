"""Moves a marked kernel's stages to the loops that the plan gives their tensors.

Marks, reductions, scans and stores are placed by the plan. Any other stage is a part of the op that
reads it, such as a load or a cast, and each such reader gets a copy of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import GRID, Binding, Space
from fusermlir.dialects.iter_domain import Stage, binding_of, name_of, roots_of
from fusermlir.dialects.target import Target
from fusermlir.index import Expr, var
from fusermlir.passes.iter_domain.apply_hand_schedule.axes import Axes, Loop, covers, refusal
from fusermlir.passes.iter_domain.apply_hand_schedule.grid_reductions import (
    GridReduction,
    cut_at_grid,
)
from fusermlir.passes.iter_domain.apply_hand_schedule.inlining import Placed
from fusermlir.passes.iter_domain.apply_hand_schedule.marks import MarkedLowering
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import Step
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, prune

Steps = list[tuple[Step, list[Loop]]]


def _axes(loops: Sequence[Loop]) -> list[SSAValue]:
    return [loop.axis for loop in loops]


def _along(loops: Sequence[Loop], roots: Sequence[SSAValue]) -> list[Loop]:
    return [loop for loop in loops if not set(roots).isdisjoint(roots_of(loop.axis))]


def _kept(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if not loop.reduced]


class Placement:
    def __init__(self, marked: MarkedLowering, schedule: Schedule, target: Target) -> None:
        self._schedule = schedule
        self._order = {stage: number for number, stage in enumerate(marked.kernel.stages())}
        sightings = [anchor.sighting for anchor in marked.anchors.values()]
        axes = Axes(schedule, [*sightings, *reversed(marked.sightings)], target)
        planned: dict[Stage, Steps] = {
            stage: [(step, axes.unbound(step, sighting)) for step in steps]
            for stage, (steps, sighting) in marked.anchors.items()
        }
        for mark, step in marked.marks.items():
            loops = axes.unbound(step)
            # Else it is read at an index that its schedule does not describe, and is recomputed.
            if covers(_axes(_along(_kept(loops), mark.axes)), mark.axes):
                planned[mark] = [(step, loops)]
        axes.check_launch(pair for steps in planned.values() for pair in steps)
        self._planned = {
            stage: [(step, axes.bound(step, loops)) for step, loops in steps]
            for stage, steps in planned.items()
        }
        self._placed: dict[Stage, Placed] = {}

    def run(self) -> dict[Stage, Placed]:
        """Gives the stages that stand for the user's tensors."""
        across = [
            GridReduction(stage, steps[-1][0], loop)
            for stage, steps in self._planned.items()
            for loop in steps[-1][1]
            if isinstance(stage, fiter.ReduceOp) and loop.reduced and binding_of(loop.axis) in GRID
        ]
        partials = cut_at_grid(self._schedule, across) if across else None
        for stage in self._schedule.kernel.stages():
            if isinstance(stage, fiter.ReduceOp) and stage in self._planned:
                self._reduction(stage, self._planned[stage])
            elif stage in self._planned:
                self._pointwise(stage, *self._planned[stage][0])
        if partials is not None:
            blocks = across[0].loop.axis
            partials.store(var(name_of(blocks)), [blocks])
        prune(self._schedule.kernel)
        for stage in list(self._placed):
            if stage.parent is None:
                del self._placed[stage]
            elif isinstance(stage, fiter.CopyOp):
                self._dissolve(stage)
        return self._placed

    def _pointwise(self, stage: Stage, step: Step, loops: list[Loop]) -> None:
        kept = _kept(loops)
        if isinstance(stage, fiter.CopyOp):
            stage.set(space=Space(step.space))
            self._placed[stage] = Placed(step, loops)
        else:
            _check_cover(step, kept, stage)
        if isinstance(stage, fiter.ScanOp):
            _check_scan(step, _along(kept, stage.combined), stage.combined)
        self._schedule.place(_axes(kept), [*self._own_parts(stage, step), stage])
        _check_lanes(step, kept, stage)

    def _reduction(self, stage: fiter.ReduceOp, steps: Steps) -> None:
        first, loops = steps[0]
        _check_cover(first, loops, stage)
        loops, combined = _along(loops, stage.axes), set(stage.combined)
        self._schedule.place(_axes(loops), self._own_parts(stage, first))
        state = list(stage.inputs)
        for step, loops in steps:
            for number, axis, reduced in loops:
                roots, last = set(roots_of(axis)), step.kind == "compute"
                if (reduced and not roots <= combined) or (
                    last and not reduced and roots & combined
                ):
                    raise refusal(step, number, "it mixes axes that are reduced with others")
                if reduced and not last and binding_of(axis) in GRID:
                    complaint = "only the last step of a reduction can run across blocks"
                    raise refusal(step, number, complaint)
            over = tuple(name_of(loop.axis) for loop in loops if loop.reduced)
            if step.kind == "compute":
                stage.operands = [*state, self._schedule.nest(_axes(loops))]
                stage.set(over=over)
                for result in stage.results:
                    result.name_hint = result.name_hint or f"{step.name}_state"
            else:
                state = self._partial(stage, state, step, loops, over)

    def _partial(
        self,
        whole: fiter.ReduceOp,
        state: list[SSAValue],
        step: Step,
        loops: list[Loop],
        over: tuple[str, ...],
    ) -> list[SSAValue]:
        add, axes = self._schedule.add, _axes(loops)
        made: list[Stage] = []
        if step.kind == "partial":
            made = [
                add(fiter.ReduceOp, state, axes, whole, combiner=whole.combiner.data, over=over)
            ]
            state, axes = [named(v, step.name) for v in made[0].results], list(kept_axes(made[0]))
        if not made or step.space != Space.REGISTER:
            made = [add(fiter.CopyOp, [v], axes, whole, space=Space(step.space)) for v in state]
            state = [named(copy.results[0], step.name) for copy in made]
        self._placed.update(dict.fromkeys(made, Placed(step, loops)))
        return state

    def _own_parts(self, reader: Stage, step: Step) -> list[Stage]:
        """Give `reader` its own copy of the unplanned stages that lead to it."""
        parts: set[Stage] = set()
        waiting = [reader]
        while waiting:
            for producer in (value.owner for value in waiting.pop().reads):
                shared = producer in self._planned or isinstance(producer, fiter.CombiningStage)
                if isinstance(producer, Stage) and not shared and producer not in parts:
                    parts.add(producer)
                    waiting.append(producer)
        copies: dict[SSAValue, SSAValue] = {}
        renamed: dict[str, Expr] = {}
        own = [part.clone(copies) for part in sorted(parts, key=self._order.__getitem__)]
        self._schedule.kernel.block.insert_ops_before(own, reader)
        reader.operands = [copies.get(operand, operand) for operand in reader.operands]
        for stage in own:
            (result,) = stage.results
            if isinstance(stage, fiter.LookupOp):
                name = self._schedule.names.fresh("pick")
                renamed[name_of(result)], result.name_hint = var(name), name
            elif result.name_hint is None:
                result.name_hint = f"{step.name}_part"
        for stage in (*own, reader) if renamed else ():
            stage.rewrite_expressions(lambda expr: expr.substitute(renamed))
        return own

    def _dissolve(self, mark: fiter.CopyOp) -> None:
        """Let the stage that a mark copies stand for the tensor, if nothing else reads it."""
        source = mark.source.owner
        if (
            isinstance(source, Stage)
            and source not in self._placed
            and mark.space.data is Space.REGISTER
            and kept_axes(source) == mark.axes
            and sum(1 for result in source.results for _ in result.uses) == 1
        ):
            mark.source.name_hint = mark.result.name_hint
            mark.result.replace_all_uses_with(mark.source)
            self._schedule.kernel.block.erase_op(mark)
            self._placed[source] = self._placed.pop(mark)


def _check_cover(step: Step, loops: Sequence[Loop], stage: Stage) -> None:
    reached = list(stage.axes)
    while more := [
        r for a in _axes(_along(loops, reached)) for r in roots_of(a) if r not in reached
    ]:
        reached += more
    used = loops if isinstance(stage, fiter.ReduceOp) else _along(loops, reached)
    if not covers(_axes(used), reached):
        complaint = (
            "its loop axes do not meet each of its elements once: "
            "it was transformed like a tensor that is in another kernel, or is indexed otherwise"
        )
        raise refusal(step, None, complaint)


def _check_lanes(step: Step, loops: Sequence[Loop], stage: Stage) -> None:
    for number, axis, _ in loops:
        if binding_of(axis) is Binding.LANES and axis in stage.loops[:-1]:
            raise refusal(step, number, "only the innermost loop can be vectorized")


def _check_scan(step: Step, loops: Sequence[Loop], scanned: Sequence[SSAValue]) -> None:
    """Undo each split whose halves are neighbours. Only the scanned axis must be left."""
    left: list[SSAValue] = []
    for number, axis, _ in loops:
        if binding_of(axis).is_hardware:
            raise refusal(step, number, "a scan by hand runs in one thread, so it cannot be bound")
        left.append(axis)
        while isinstance(op := left[-1].owner, fiter.Transform) and left[-1] not in scanned:
            if tuple(left[-len(op.results) :]) != tuple(op.results) or not op.operands:
                break
            left[-len(op.results) :] = op.operands
    if [axis for axis in left if axis in scanned or set(roots_of(axis)) & set(scanned)] != list(
        scanned
    ):
        raise refusal(step, loops[0].number, "a scan must meet its elements in their order")
    for number, axis, _ in loops:
        if not set(roots_of(axis)) <= set(scanned):
            raise refusal(step, number, "it mixes the axis that is scanned with another")
