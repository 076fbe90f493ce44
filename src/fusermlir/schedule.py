"""Asking one automatic scheduler about a fusion, under the name that nvFuser's clients import."""

from fusermlir.frontend.nvfuser.schedule import (
    can_schedule,
    compute_heuristics,
    find_compatible_schedulers,
    schedule,
)

__all__ = ["can_schedule", "compute_heuristics", "find_compatible_schedulers", "schedule"]
