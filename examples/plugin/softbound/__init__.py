"""Adds `limit * softsign(x / limit)` to fusermlir, from torch down to the schedule."""

from xdsl.passes import ModulePass
from xdsl.universe import Universe

from softbound.dialect import SOFTBOUND
from softbound.expansion import ExpandBounds
from softbound.scheduler import ScheduleGridStride

UNIVERSE = Universe(
    all_dialects={"softbound": lambda: SOFTBOUND},
    all_passes={
        ExpandBounds.name: lambda: ExpandBounds,
        ScheduleGridStride.name: lambda: ScheduleGridStride,
    },
)


def with_softbound(passes: list[ModulePass]) -> list[ModulePass]:
    """For `passes=`. The op is lowered first, and the scheduler has the first pick of kernels."""
    schedulers = [step.name for step in passes].index("lower-to-iter") + 1
    return [ExpandBounds(), *passes[:schedulers], ScheduleGridStride(), *passes[schedulers:]]
