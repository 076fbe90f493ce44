"""Runs a definition under its hand schedule."""

from __future__ import annotations

from dataclasses import replace

from fusermlir.frontend.nvfuser.watching import WatchedExecutor
from fusermlir.frontend.scheduling.tensors import Tensors
from fusermlir.passes.iter_domain.apply_hand_schedule import ApplyHandSchedule
from fusermlir.passes.tensor.lower_to_iter import LowerToIter
from fusermlir.pipeline import FuserPipeline, default_passes, passes_until
from fusermlir.settings import Pipeline, Settings

# Our other tensor passes replace and merge the tensors that a schedule refers to.
_HARMLESS = {"concretize-broadcasts", "remove-empty", "segment", "lower-to-iter"}
_REWRITES = {
    step.name for step in passes_until("iter") if step not in default_passes("iter")
} - _HARMLESS


class HandExecutor(WatchedExecutor):
    def __init__(self, tensors: Tensors, settings: Settings) -> None:
        self._schedule = ApplyHandSchedule(repr(tensors.plan()))
        super().__init__(tensors.named_module(), **vars(settings))

    def _adapted(self, settings: Settings) -> Settings:
        passes = settings.passes_for()
        if not any(isinstance(step, LowerToIter) for step in passes):
            whole = default_passes()
            passes = [s for p in passes for s in (whole if isinstance(p, FuserPipeline) else [p])]
        kept = (step for step in passes if step.name not in _REWRITES)
        steps = (self._schedule if isinstance(step, LowerToIter) else step for step in kept)
        return replace(settings, passes=Pipeline(tuple(steps)))
