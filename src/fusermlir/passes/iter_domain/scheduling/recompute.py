"""Recomputes values after a reduction, so that less has to be kept across it."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Roots, Structure, depths
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.iter_domain import Stage, name_of
from fusermlir.dialects.types import dtype_of
from fusermlir.index import var
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import through_tile

_CHEAP = frozenset({"cast", "add", "sub", "mul", "fma", "neg", "where", "maximum", "minimum"})
_LONGEST_CHAIN = 4


def _passes(
    stages: list[Stage], direction: Roots, keep: Callable[[Stage], bool]
) -> list[list[Stage]]:
    """For each pass over the reduced roots, the stages along them that it computes, in order."""

    def runs_along(stage: Stage) -> bool:
        return not set(direction).isdisjoint(stage.axes)

    sinks = [s for s in stages if isinstance(s, fiter.ReduceOp | fiter.StoreOp) and runs_along(s)]
    depth_of = depths(stages)
    passes: list[list[Stage]] = []
    earlier: set[Stage] = set()
    for depth in sorted({depth_of[sink] for sink in sinks}):
        needed: set[Stage] = {sink for sink in sinks if depth_of[sink] == depth}
        for stage in reversed(stages):
            for producer in stage.producers if stage in needed else ():
                follows = runs_along(producer) and not isinstance(producer, fiter.ReduceOp)
                if follows and (producer not in earlier or not keep(producer)):
                    needed.add(producer)
        passes.append([stage for stage in stages if stage in needed])
        earlier |= needed
    return passes


def _kept_bytes(passes: list[list[Stage]]) -> int:
    """For each point, the bytes of the values that one pass makes and a later one reads."""
    made = {stage for stages in passes for stage in stages if not isinstance(stage, fiter.ReduceOp)}
    kept = {
        v
        for stages in passes
        for s in stages
        for v in s.reads
        if v.owner in made and v.owner not in stages
    }
    return sum(dtype_of(value).itemsize for value in kept)


def recompute(schedule: Schedule, passes: list[list[Stage]]) -> None:
    """Give each pass its own copy of the stages that an earlier one has too."""
    taken: set[Stage] = set()
    for stages in passes:
        copies: dict[SSAValue, SSAValue] = {}
        renamed = {}
        for stage in stages:
            own = stage
            if stage in taken:
                own = stage.clone(copies)
                schedule.kernel.block.insert_op_after(own, stage)
                if isinstance(own, fiter.LookupOp):
                    own.result.name_hint = schedule.names.fresh("pick")
                    renamed[name_of(stage.results[0])] = var(name_of(own.result))
            else:
                own.operands = [copies.get(operand, operand) for operand in own.operands]
            own.substitute(renamed)
        taken.update(stages)


def reload_for_each_pass(schedule: Schedule, direction: Roots) -> None:
    """Keep nothing: for loops too long for registers."""
    recompute(schedule, _passes(schedule.kernel.stages(), direction, lambda stage: False))


def keep_the_narrowest(schedule: Schedule, direction: Roots) -> None:
    """Keep loads and narrow values, not what a few cheap ops make of them, if that is less."""
    stages = schedule.kernel.stages()
    chain: dict[object, int] = {}
    for stage in stages:
        cheap = isinstance(stage, fiter.MapOp) and stage.function.data in _CHEAP
        if cheap and not dtype_of(stage.results[0]).is_narrow:
            chain[stage] = 1 + max(chain.get(value.owner, 0) for value in stage.reads)
    again = _passes(stages, direction, lambda stage: not 0 < chain.get(stage, 0) <= _LONGEST_CHAIN)
    if _kept_bytes(again) < _kept_bytes(_passes(stages, direction, lambda stage: True)):
        recompute(schedule, again)


def keep_in_shared(
    schedule: Schedule, structure: Structure, direction: Roots, places: Roots
) -> None:
    """Each thread puts by its heavy loads, at its `places`. The first pass has them at hand.

    If the first of those is a serial loop, each of its steps loads for the next.
    """
    taken_back: dict[Stage, fiter.LoadOp] = {}
    for load in (access.stage for access in structure.heavy):
        if isinstance(load, fiter.LoadOp) and set(places) <= set(load.axes):
            if fiter.binding_of(places[0]) is Binding.SERIAL and not load.lookups:
                load.set(prefetch=name_of(places[0]))
            *_, tile = through_tile(schedule, load, tuple(map(name_of, places)))
            tile.set(limit=min(map(tile.loops.index, set(places) & set(tile.loops)), default=0))
            assert isinstance(tile.next_op, Stage)
            taken_back[tile.next_op] = load
    passes = _passes(schedule.kernel.stages(), direction, lambda s: s.space.data is Space.SHARED)
    recompute(schedule, passes)
    for copy, load in taken_back.items():
        copy.results[0].replace_all_uses_with(load.result)
