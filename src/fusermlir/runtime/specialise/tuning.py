"""`tune=True`: the schedulers' best few candidates are timed on the GPU, and the fastest kept."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import driver
from fusermlir.errors import FusionError
from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.runtime.cache.plans import Ranks
from fusermlir.runtime.launch.rehearsal import Stage

if TYPE_CHECKING:
    from fusermlir.runtime.specialise.compilation import Compilation

_RIVALS = 4  # of each scheduler's first choice
_NOISE = 1.01


def ranked(step: ModulePass, ranks: Ranks) -> ModulePass:
    rank = dict(ranks).get(step.name)
    return replace(step, rank=rank) if rank and isinstance(step, Chooser) else step


def rivals(first: Compilation, scheduler: str, most: int) -> Iterator[Compilation]:
    """What the scheduler's next candidates make of `first`, until they give no other code."""
    latest = first
    for rank in range(1, most + 1):
        rival = first.reranked((*first.ranks, (scheduler, rank)))
        if rival.plan == latest.plan and rival.cuda == latest.cuda:
            return
        yield (latest := rival)


def choosers(compilation: Compilation) -> list[str]:
    return [step.name for step in compilation.passes if isinstance(step, Chooser)]


def fastest(best: Compilation) -> Compilation:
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
