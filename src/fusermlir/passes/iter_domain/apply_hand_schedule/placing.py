"""Moves a kernel's stages to the loops that the schedule gives their tensors.

It places the handles' copies, and reductions, scans and stores. Any other stage is a part of the op
that reads it, such as a load or a cast, and each such reader gets a copy of its own.
"""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import GRID, Binding, Space
from fusermlir.dialects.iter_domain import Stage, name_of, roots_of
from fusermlir.dialects.target import Target
from fusermlir.dialects.types import buffer_of
from fusermlir.graphs import reachable
from fusermlir.index import Expr, var
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Step
from fusermlir.passes.iter_domain.apply_hand_schedule.grid_reductions import cut_at_grid
from fusermlir.passes.iter_domain.apply_hand_schedule.loops import Loop, LoopMaker, Placed, covers
from fusermlir.passes.iter_domain.apply_hand_schedule.lowering import LoweringByHandle
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, prune


def _axes(loops: Sequence[Loop]) -> list[SSAValue]:
    return [loop.axis for loop in loops]


def _along(loops: Sequence[Loop], roots: Sequence[SSAValue]) -> list[Loop]:
    return [loop for loop in loops if not set(roots).isdisjoint(roots_of(loop.axis))]


def _kept(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if not loop.reduced]


def _over(loops: Sequence[Loop]) -> tuple[str, ...]:
    return tuple(name_of(loop.axis) for loop in loops if loop.reduced)


class StagePlacer:
    def __init__(self, lowering: LoweringByHandle, schedule: Schedule, target: Target) -> None:
        self._schedule, ends = schedule, lowering.reductions_and_stores
        self._order = {stage: number for number, stage in enumerate(schedule.kernel.stages())}
        first = (own for _, own in ends.values())
        self._maker = maker = LoopMaker(schedule, [*first, *reversed(lowering.tensors)])
        self._planned = {
            stage: [Placed(step, maker.unbound(step, own)) for step in steps]
            for stage, (steps, own) in ends.items()
        }
        for copy, step in lowering.copies.items():
            loops = maker.unbound(step)
            # Else it is read at an index that its schedule does not describe, and is recomputed.
            if covers(_axes(_along(_kept(loops), copy.axes)), copy.axes):
                self._planned[copy] = [Placed(step, loops)]
            elif step.way:
                raise step.refusal(None, "it is read at an index that its loops do not describe")
        for step in (*lowering.copies.values(), *(s for steps, _ in ends.values() for s in steps)):
            _refuse_parts_of_a_product(step)
        nests = [loops for steps in self._planned.values() for _, loops in steps]
        maker.check_launch((loop for loops in nests for loop in loops), target)
        for loops in nests:
            loops[:] = map(maker.bound, loops)
        self._placed: dict[Stage, Placed] = {}
        self.layouts: dict[Stage, dict[SSAValue, SSAValue]] = {}

    def run(self) -> dict[Stage, Placed]:
        """Gives the stages that stand for handles."""
        across = [
            (stage, loop)
            for stage, steps in self._planned.items()
            for loop in steps[-1].loops
            if isinstance(stage, fiter.ReduceOp) and loop.reduced and loop.binding in GRID
        ]
        partials = cut_at_grid(self._schedule, across) if across else None
        for stage in self._schedule.kernel.stages():
            if isinstance(stage, fiter.ReduceOp) and stage in self._planned:
                self._reduction(stage, self._planned[stage])
            elif stage in self._planned:
                self._pointwise(stage, *self._planned[stage][0])
        if partials is not None:
            blocks = across[0][1].axis
            partials.store(var(name_of(blocks)), [blocks])
        for stage, (step, _) in self._placed.items():
            if step.layout and stage.space.data is not Space.REGISTER:
                axes = self.layouts[stage] = self._maker.layout(step)
                stage.set(layout=tuple(map(name_of, axes.values())))  # so that they are not pruned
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
            stage.set(space=step.space)
            self._placed[stage] = Placed(step, loops)
        else:
            _check_cover(step, kept, stage)
        if isinstance(stage, fiter.ScanOp):
            _check_scan(_along(kept, stage.combined), stage.combined)
        self._schedule.place(_axes(kept), [*self._own_parts(stage, step), stage])
        for loop in kept:
            if loop.binding is Binding.LANES and loop.axis in stage.loops[:-1]:
                raise loop.refusal("only the innermost loop can be vectorized")

    def _reduction(self, stage: fiter.ReduceOp, steps: list[Placed]) -> None:
        first, loops = steps[0]
        self._schedule.place(_axes(_along(loops, stage.axes)), self._own_parts(stage, first))
        state, combined, done = list(stage.inputs), set(stage.combined), list[Loop]()
        for step, loops in steps:
            _check_cover(step, [*done, *loops], stage)
            last = step.kind == "compute"
            for loop in loops:
                roots = set(roots_of(loop.axis))
                if (not roots <= combined) if loop.reduced else (last and roots & combined):
                    raise loop.refusal("it mixes axes that are reduced with others")
                if loop.reduced and not last and loop.binding in GRID:
                    raise loop.refusal("only the last step of a reduction can run across blocks")
            done += (loop for loop in loops if loop.reduced)
            if last:
                stage.operands = [*state, self._schedule.nest(_axes(loops))]
                stage.set(over=_over(loops))
                for result in stage.results:
                    result.name_hint = result.name_hint or f"{step.name}_state"
            else:
                state = self._partial(stage, state, Placed(step, loops))

    def _partial(self, whole: fiter.ReduceOp, state: list[SSAValue], own: Placed) -> list[SSAValue]:
        step, loops = own
        add, axes = self._schedule.add, _axes(loops)
        made: list[Stage] = []
        if step.kind == "partial":
            combiner, over = whole.combiner.data, _over(loops)
            made = [add(fiter.ReduceOp, state, axes, whole, combiner=combiner, over=over)]
            state, axes = [named(v, step.name) for v in made[0].results], list(kept_axes(made[0]))
        if not made or step.space != Space.REGISTER:
            made = [add(fiter.CopyOp, [v], axes, whole, space=step.space) for v in state]
            state = [named(copy.results[0], step.name) for copy in made]
        self._placed.update(dict.fromkeys(made, own))
        return state

    def _own_parts(self, reader: Stage, step: Step) -> list[Stage]:
        """Give `reader` its own copy of the unplanned stages that lead to it."""

        def unshared(stage: Stage) -> list[Stage]:
            stages = (p for p in stage.producers if not isinstance(p, fiter.CombiningStage))
            return [producer for producer in stages if producer not in self._planned]

        _, *parts = reachable([reader], unshared)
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
            stage.substitute(renamed)
        return own

    def _dissolve(self, copy: fiter.CopyOp) -> None:
        """Let the source of a handle's copy stand for the tensor, if nothing else reads it."""
        source, step = copy.source.owner, self._placed[copy].step
        if step.way:
            _make_asynchronous(source, copy, step, source in self._placed)
        if (
            isinstance(source, Stage)
            and source not in self._placed
            and (copy.space.data is Space.REGISTER or step.way)
            and kept_axes(source) == copy.axes
            and sum(1 for result in source.results for _ in result.uses) == 1
        ):
            copy.source.name_hint = copy.result.name_hint
            copy.result.replace_all_uses_with(copy.source)
            self._schedule.kernel.block.erase_op(copy)
            self._placed[source] = self._placed.pop(copy)
            if copy in self.layouts:
                self.layouts[source] = self.layouts.pop(copy)


def _refuse_parts_of_a_product(step: Step) -> None:
    if step.mma:
        complaint = (
            "mma is for a matmul, a linear or a sum over a broadcast product of 16-bit floats, "
            "and for what is in its kernel; bind the product, or give parallelize_like only those"
        )
        raise step.refusal(step.mma[0], complaint)
    if step.tma or step.way in ("tma", "load_matrix"):
        way = "tma" if step.tma else step.way
        complaint = f"{way} serves only an operand of a product that is bound to mma; use cp_async"
        raise step.refusal(None, complaint)
    if step.stages:
        raise step.refusal(None, "only the operands of a product that is bound to mma have stages")


def _make_asynchronous(source: object, copy: fiter.CopyOp, step: Step, is_placed: bool) -> None:
    if (
        not isinstance(source, fiter.LoadOp)
        or is_placed
        or buffer_of(source.buffer).space is not Space.GLOBAL
    ):
        complaint = "cp_async copies from global memory: give it the first cache of an input"
        raise step.refusal(None, complaint)
    if source.guard.data or source.axes != copy.axes:
        complaint = "cp_async cannot fill in for a pad or a cat: use LoadStoreOpType.set"
        raise step.refusal(None, complaint)
    source.set(asynchronous=True, space=Space.SHARED, layout=copy.layout and copy.layout.data)


def _check_cover(step: Step, loops: Sequence[Loop], stage: Stage) -> None:
    reached = list(stage.axes)
    while more := [
        r for a in _axes(_along(loops, reached)) for r in roots_of(a) if r not in reached
    ]:
        reached += more
    used = loops if isinstance(stage, fiter.ReduceOp) else _along(loops, reached)
    if not covers(_axes(used), reached):
        raise step.not_covered(
            ": it was transformed like a tensor that is in another kernel, or is indexed otherwise"
        )


def _check_scan(loops: Sequence[Loop], scanned: Sequence[SSAValue]) -> None:
    """Undo each split whose halves are neighbours. Only the scanned axis must be left."""
    left: list[SSAValue] = []
    for loop in loops:
        if loop.binding.is_hardware:
            raise loop.refusal("a scan by hand runs in one thread, so it cannot be bound")
        left.append(loop.axis)
        while isinstance(op := left[-1].owner, fiter.Transform) and left[-1] not in scanned:
            if tuple(left[-len(op.results) :]) != tuple(op.results) or not op.operands:
                break
            left[-len(op.results) :] = op.operands
    if [axis for axis in left if set(roots_of(axis)) & set(scanned)] != list(scanned):
        raise loops[0].refusal("a scan must meet its elements in their order")
    for loop in loops:
        if not set(roots_of(loop.axis)) <= set(scanned):
            raise loop.refusal("it mixes the axis that is scanned with another")
