"""Turns `fschedule.inline` into the limits that `max-inline-position` keeps to."""

from collections.abc import Mapping

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.iter_domain import Stage, extent_of
from fusermlir.index import Facts
from fusermlir.passes.iter_domain.apply_hand_schedule.loops import Loop, Placed
from fusermlir.passes.iter_domain.max_inline_position import inline_most


def _wanted(placed: Placed) -> list[Loop]:
    """The loops that it is to share with its readers."""
    count = placed.step.inline or 0
    return [loop for loop in placed.loops if loop.number < count and not loop.binding.is_hardware]


def _limit(stage: Stage, placed: Placed) -> int:
    wanted = [loop.axis for loop in _wanted(placed)]
    return max((depth + 1 for depth, axis in enumerate(stage.loops) if axis in wanted), default=0)


def _is_stored(stage: Stage) -> bool:
    uses = (use for result in stage.results for use in result.uses)
    return any(isinstance(use.operation, fiter.StoreOp) for use in uses)


def inline(kernel: fiter.KernelOp, stages: Mapping[Stage, Placed], facts: Facts) -> None:
    """An output has no buffer for the user to size, so it is always inlined as far as is legal."""
    capped = {s: p for s, p in stages.items() if p.step.inline is not None and not _is_stored(s)}
    for stage, placed in capped.items():
        stage.set(limit=_limit(stage, placed) and None)
    inline_most(kernel, facts)  # first, since a stage without a limit may take on outer loops
    if any(stage.limit is None for stage in capped):
        for stage, placed in capped.items():
            stage.set(limit=_limit(stage, placed))
        inline_most(kernel, facts)
    for stage in stages:
        held = stage.loops[stage.position.data :]
        endless = any(facts.simplify(extent_of(axis)).terms for axis in held)
        if endless and _is_stored(stage) and not isinstance(stage, fiter.CombiningStage):
            stage.set(space=Space.GLOBAL)  # where its other readers expect an output to be
    nests = {stage.loops for stage in kernel.stages()}
    for stage, placed in capped.items():
        if placed.step.strict:
            _check_reached(stage, placed, nests)
    for stage, placed in stages.items():
        _check_registers(stage, placed, facts)


def _check_registers(stage: Stage, placed: Placed, facts: Facts) -> None:
    """The lowering would refuse this too, but it does not know the user's numbers for the axes."""
    held = stage.loops[stage.position.data :] if stage.space.data is Space.REGISTER else ()
    for loop in reversed(placed.loops):
        extent = facts.simplify(extent_of(loop.axis))
        if loop.axis in held and not loop.reduced and extent.terms:
            raise loop.refusal(
                f"registers cannot hold an axis whose extent, {extent}, varies: "
                "inline the tensor past it, bind it, or use shared memory"
            )


def _check_reached(stage: Stage, placed: Placed, nests: set[tuple[SSAValue, ...]]) -> None:
    for loop in _wanted(placed):
        axis = loop.axis
        if loop.reduced:
            complaint = "its readers cannot share a loop that it reduces"
        elif axis not in stage.loops[stage.position.data :]:
            continue
        elif any(set(n[: n.index(axis)]) - set(stage.loops) for n in nests if axis in n):
            return  # it does not vary along an outer loop, and is computed once ahead of that
        else:
            complaint = "its readers lack that loop there, or need all of it at once"
        raise loop.refusal(f"cannot inline: {complaint}; try best_effort=True")
