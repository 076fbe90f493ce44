"""Issues an epilogue's loads as early as its registers allow. Too few warps run to hide a wait."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import Geometry
from fusermlir.analysis.iter_domain.inlining import Inlining
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.atoms import WORD
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.types import dtype_of
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

# For the sums and the loads. With more, the assembler stops overlapping the arithmetic.
_THREAD_REGISTERS = 160


def load_early(schedule: Schedule, part: SSAValue, held: int) -> None:
    """Before the sums begin, or else a part ahead. The product itself takes `held` registers."""
    kernel = schedule.kernel
    geometry = Geometry(kernel, schedule.sizes.facts)
    loads = [s for s in kernel.stages() if isinstance(s, fiter.LoadOp) and part in s.loops]
    depths = {load: load.loops.index(part) for load in loads}

    def registers(load: fiter.LoadOp) -> int:
        count = math.prod(geometry.extent(axis).offset for axis in load.loops[depths[load] + 1 :])
        return -(-count * dtype_of(load.result).itemsize // WORD)

    room, parts, ahead = (
        _THREAD_REGISTERS - held,
        geometry.extent(part).offset,
        [],
    )
    left = sum(map(registers, loads))  # for one part
    for load in sorted(loads, key=registers):
        frame, each = geometry.frame(load), registers(load)
        index, guard = tuple(frame.resolve(i, load) for i in load.index.data), frame.guard(load)
        varies = any(name_of(part) in e.variables for e in (*index, *(c.expr for c in guard)))
        load.set(limit=depths[load] + 1)
        if load.lookups:
            continue
        if not varies and left <= room:
            load.set(index=index, guard=guard, limit=depths[load])
            load.move_to(schedule.nest(axis for axis in load.axes if axis is not part))
        elif left * parts <= room:
            load.set(limit=depths[load])
            each *= parts
        elif left + each <= room:
            ahead.append(load)
            each *= 2
        room, left = room - each, left - registers(load)
    positions = Inlining(kernel).positions if ahead else {}
    for load in ahead:
        if positions[load] == depths[load] + 1:
            load.set(prefetch=name_of(part))
