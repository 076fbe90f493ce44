"""Runs a definition under its hand schedule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.passes import ModulePass

from fusermlir.dialects.target import Target
from fusermlir.frontend.execution import WatchedExecutor
from fusermlir.frontend.scheduling.tensors import Tensors
from fusermlir.passes.iter_domain.apply_hand_schedule import ApplyHandSchedule
from fusermlir.passes.tensor.lower_to_iter import LowerToIter
from fusermlir.pipeline import default_passes, passes_until
from fusermlir.runtime import Program

# Our other tensor passes replace and merge the tensors that a schedule refers to.
_HARMLESS = {"concretize-broadcasts", "remove-empty", "segment", "lower-to-iter"}
_REWRITES = {
    step.name for step in passes_until("iter") if step not in default_passes("iter")
} - _HARMLESS


class HandExecutor(WatchedExecutor):
    def __init__(self, tensors: Tensors) -> None:
        self._schedule = ApplyHandSchedule(repr(tensors.plan()))
        super().__init__(tensors.named_module(), self._adapted(default_passes()))

    def _adapted(self, passes: Sequence[ModulePass]) -> list[ModulePass]:
        kept = (step for step in passes if step.name not in _REWRITES)
        return [self._schedule if isinstance(step, LowerToIter) else step for step in kept]

    def compile(
        self,
        inputs: Sequence[Any],
        *,
        target: str | Target | None = None,
        passes: Sequence[ModulePass] | None = None,
    ) -> Program:
        adapted = None if passes is None else self._adapted(passes)
        return super().compile(inputs, target=target, passes=adapted)
