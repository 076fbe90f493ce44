"""Turns `fschedule.layout` into a stage's `layout`, once inlining has settled what it holds."""

from collections.abc import Mapping

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import Geometry
from fusermlir.dialects.iter_domain import Stage, extent_of, name_of, roots_of
from fusermlir.index import var
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Step
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


def lay_out(
    stage: Stage, step: Step, axes: Mapping[SSAValue, SSAValue], schedule: Schedule
) -> None:
    """`axes` gives the kernel's for the step's. One that is partly shared yields to its parts."""
    stage.set(layout=None)
    geometry = Geometry(schedule.kernel, schedule.sizes.facts)
    held = geometry.buffer_axes(stage)
    inside = geometry.determined_by(held)
    whole = [axis for axis in axes.values() if axis in inside]
    parts = [axis for axis in held if axis not in geometry.determined_by(whole)]
    layout: dict[SSAValue, SSAValue] = {}
    for axis in axes.values():
        kin = [part for part in parts if {*roots_of(part)} & {*roots_of(axis)}]
        layout |= {each: each for each in ([axis] if axis in whole else kin)}
    for key, moved in ((axes.get(key), axes.get(moved)) for key, moved in step.swizzles):
        if key is not None and moved is not None:
            if moved not in whole:
                raise step.refusal(None, "it shares a part of an axis that is swizzled")
            if (extent := extent_of(moved)).terms or extent.offset.bit_count() != 1:
                raise step.refusal(None, f"a swizzled extent must be a power of two, got {extent}")
            layout[moved] = schedule.swizzle(moved, var(name_of(key)))
    outer = [part for part in parts if part not in layout]
    stage.set(layout=tuple(map(name_of, (*outer, *layout.values()))))
