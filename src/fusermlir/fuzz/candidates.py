"""Schedules that win only for large tensors, or under tuning, for fusions of any size."""

from dataclasses import replace

from xdsl.passes import ModulePass

from fusermlir.passes.iter_domain.scheduling.choosing import BoxChooser, Chooser
from fusermlir.pipeline import default_passes

CHOICES = 12
_BEFORE_BOXES = ("schedule-tiles", "schedule-transpose", "schedule-odd-rows")


def with_candidate(choice: int) -> list[ModulePass]:
    """The pipeline, whose schedulers pass over their favourites. An odd `choice` prefers boxes."""
    rank, boxed = choice // 2 + 1, choice % 2

    def told(step: ModulePass) -> ModulePass:
        step = replace(step, rank=rank) if isinstance(step, Chooser) else step
        return replace(step, box=rank * boxed) if isinstance(step, BoxChooser) else step

    return [told(step) for step in default_passes() if not (boxed and step.name in _BEFORE_BOXES)]
