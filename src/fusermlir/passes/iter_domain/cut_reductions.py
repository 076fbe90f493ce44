"""Cuts the kernels that no scheduler could keep on chip."""

from __future__ import annotations

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects.target import Target
from fusermlir.passes.iter_domain.scheduling.base import Scheduler, only_reduces
from fusermlir.passes.iter_domain.scheduling.cuts import cut_after_reductions
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


class CutReductions(Scheduler):
    """Cut a normalisation that does not fit on chip after its reductions; the rest reads again."""

    name = "cut-reductions"
    wants = staticmethod(only_reduces)

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        if structure.reuses(structure.directions[0]):
            cut_after_reductions(schedule, structure, structure.load_order())
