"""Issues an epilogue's loads as early as its registers allow. Too few warps run to hide a wait."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import Geometry
from fusermlir.analysis.iter_domain.inlining import Inlining
from fusermlir.analysis.iter_domain.vector_widths import VectorWidths
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.atoms import WORD
from fusermlir.dialects.hardware import BLOCK, Space
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import dtype_of
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

# Registers for the sums and the loads. While all sums are alive, more than the first figure make
# the assembler stop overlapping the arithmetic.
_BEFORE_THE_SUMS, _THREAD_REGISTERS = 160, 192


def park(schedule: Schedule, part: SSAValue, loads: list[fiter.LoadOp]) -> None:
    """Each thread copies its elements to shared memory before the sums begin, with no register.

    In registers, the assembler would start on a prefetched value at once, and so wait for it.
    """
    widths = VectorWidths(schedule.kernel, schedule.sizes.facts)
    for load in (each for each in loads if each.parent and part in each.loops):
        if widths.widest(load).lanes * dtype_of(load.result).itemsize == WIDEST_ACCESS:
            _park(schedule, load, load.loops.index(part))


def _park(schedule: Schedule, load: fiter.LoadOp, depth: int) -> None:
    warp, *lanes = (axis for each in BLOCK[::-1] for axis in load.axes if binding_of(axis) is each)
    layout = tuple(map(name_of, (warp, *load.loops[depth:-1], *lanes, load.loops[-1])))
    first = next(stage for stage in schedule.kernel.stages() if load.result in stage.operands)
    fetched = schedule.add(fiter.CopyOp, [load.result], load.axes, first)
    load.result.replace_uses_with_if(fetched.result, lambda use: use.operation is not fetched)
    load.set(space=Space.SHARED, layout=layout, limit=depth, asynchronous=True)


def load_early(schedule: Schedule, part: SSAValue, held: int) -> None:
    """Before the sums begin, or else a part ahead. The product itself takes `held` registers."""
    kernel = schedule.kernel
    geometry = Geometry(kernel, schedule.sizes.facts)
    loads = [s for s in kernel.stages() if isinstance(s, fiter.LoadOp) and part in s.loops]
    loads = [load for load in loads if load.space.data is Space.REGISTER]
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
        elif left * parts <= room - (_THREAD_REGISTERS - _BEFORE_THE_SUMS):
            load.set(limit=depths[load])
            each *= parts
        elif left + each <= room:
            ahead.append(load)
            each *= 2
        room, left = room - each, left - registers(load)
    positions = Inlining(kernel, schedule.sizes.facts).positions if ahead else {}
    for load in ahead:
        if positions[load] == depths[load] + 1:
            load.set(prefetch=name_of(part))
