"""`tune=True`: the schedulers' best few candidates are timed on the GPU, and the fastest kept."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, Self, TypeVar

from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import driver
from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.runtime.cache.plans import Ranks
from fusermlir.runtime.launch.rehearsal import Stage
from fusermlir.runtime.specialise.plan import Plan

_RIVALS = 4  # of each scheduler's first choice
_NOISE = 1.01


class Candidate(Protocol):
    """What tuning needs of a `Compilation`."""

    target: Target

    @property
    def ranks(self) -> Ranks: ...
    @property
    def passes(self) -> list[ModulePass]: ...
    @property
    def plan(self) -> Plan: ...
    @property
    def cuda(self) -> tuple[str, ...]: ...
    def reranked(self, ranks: Ranks) -> Self: ...
    def rehearsal(self, stage: Stage) -> Callable[[], object]: ...


C = TypeVar("C", bound=Candidate)


def ranked(step: ModulePass, ranks: Ranks) -> ModulePass:
    rank = dict(ranks).get(step.name)
    return replace(step, rank=rank) if rank and isinstance(step, Chooser) else step


def rivals(first: C, scheduler: str, most: int) -> Iterator[C]:
    """What the scheduler's next candidates make of `first`, until they give no other code."""
    latest = first
    for rank in range(1, most + 1):
        rival = first.reranked((*first.ranks, (scheduler, rank)))
        if rival.plan == latest.plan and rival.cuda == latest.cuda:
            return
        yield (latest := rival)


def choosers(compilation: Candidate) -> list[str]:
    return [step.name for step in compilation.passes if isinstance(step, Chooser)]


def fastest(best: C) -> C:
    """One scheduler is settled after another. Without the target's GPU, the cost model decides."""
    device = driver.device(driver.current_index()) if driver.device_count() else None
    if device is None or device.target.name != best.target.name:
        return best
    with device.current(), suppress(FusionError):  # the GPU may have no memory to spare
        stage = Stage(device)
        least = stage.time(best.rehearsal(stage))
        for scheduler in choosers(best):
            for rival in rivals(best, scheduler, _RIVALS):
                if (time := stage.time(rival.rehearsal(stage))) * _NOISE < least:
                    best, least = rival, time
    return best
