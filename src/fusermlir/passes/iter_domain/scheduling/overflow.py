"""Slabs that are a little too large for shared memory, whose last steps wait in L2 instead.

Those steps get a loop of their own, which loads again after the blocks have met. All else is
evicted first, so that L2 keeps them.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import CacheHint
from fusermlir.dialects.iter_domain import Stage, extent_of, name_of
from fusermlir.index import ZERO, const
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


class Overflow:
    """Made before the kernel is placed. Its `stages` are to run over `again`, and not `kept`."""

    def __init__(
        self, schedule: Schedule, structure: Structure, step: SSAValue, count: int
    ) -> None:
        self._schedule, self._structure = schedule, structure
        steps = step.owner.operands[0]  # type: ignore[union-attr]
        kept = extent_of(steps) - count
        self.kept = schedule.resize(steps, ZERO, kept, "kept")
        self.again = schedule.resize(steps, -kept, const(count), "again")
        self._twins: dict[SSAValue, SSAValue] = {}
        self.stages: list[Stage] = []
        reduced = set(structure.directions[0])
        for stage in schedule.kernel.stages():
            if not reduced.isdisjoint(stage.axes) and not isinstance(stage, fiter.ReduceOp):
                self.stages.append(stage.clone(self._twins))
                schedule.kernel.block.insert_op_after(self.stages[-1], stage)

    def operands(self, reduction: fiter.ReduceOp) -> Sequence[SSAValue]:
        """Those of a placed reduction, for the steps that overflow."""
        axes = (self.again if axis is self.kept else axis for axis in reduction.axes)
        inputs = (self._twins.get(value, value) for value in reduction.inputs)
        return [*inputs, self._schedule.nest(axes)]

    def spare_l2(self) -> None:
        """Once each pass has its own loads."""
        kernel, heavy = self._schedule.kernel, {a.stage.buffer for a in self._structure.heavy}
        for stage in kernel.stages():
            if not isinstance(stage, fiter.LoadOp | fiter.StoreOp) or stage.buffer not in heavy:
                continue
            overflows = isinstance(stage, fiter.LoadOp) and self.again in stage.axes
            if overflows:
                stage.set(prefetch=name_of(self.again), limit=stage.loops.index(self.again) + 1)
            if not (overflows and stage in self.stages):
                stage.set(hint=CacheHint.LAST_USE)
                if overflows:  # first in the second pass, before its stores displace anything
                    kernel.block.insert_op_before(kernel.block.detach_op(stage), kernel.stages()[0])
