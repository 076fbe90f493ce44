"""Turn the loops that are bound to hardware into a launch shape, ids and guards.

The launch takes the largest extent of each dimension. All its threads then run all the code, so
that barriers, shuffles and collectives find them together, and guards keep the threads beyond a
smaller loop from having any effect.
"""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.loop.carried import carried_out
from fusermlir.analysis.loop.consumers import only_needed_where
from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.storage import storage_key, written_storages
from fusermlir.analysis.names import Names, names_in_use
from fusermlir.dialects.base import Op, describe
from fusermlir.dialects.effects import Access, Effects, effects_of
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, Space
from fusermlir.dialects.host import program_of
from fusermlir.dialects.loop import BindOp, Collective, ForOp, KernelOp, LetOp
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import ApplyOp, ConstantOp
from fusermlir.dialects.types import buffer_of, dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import Condition, Expr, Facts, Guard, conjoin, var
from fusermlir.passes.base import LoopPass
from fusermlir.passes.editing.predication import inline_before, restrict, restrict_registers
from fusermlir.scalars.combiners import COMBINERS

# For each dimension that a statement is bound to, which of its indices run the statement.
Masks = Mapping[Binding, Guard]


class _Masker:
    def __init__(self, kernel: KernelOp, shape: LaunchShape) -> None:
        self._kernel = kernel
        self._shape = shape
        self._ids = {name for name, _ in shape.ranges}
        self._per_thread = set(self._ids)  # variables that may be out of range in a masked thread
        self._register_work: list[tuple[Operation, Access, Guard]] = []
        # The loads outside some hardware loops, each with the test for index 0 of those.
        self._unbound_loads: dict[Operation, Guard] = {}
        # For each register buffer, the conditions under which all its reads are.
        self._observed: dict[SSAValue, set[Condition]] = {}

    def run(self) -> None:
        shape = self._shape
        masks = {d: shape.inside(d, extent) for d, extent in shape.declared.items()}
        self._mask_block(self._kernel.block, {}, masks)
        for op, access, guard in self._register_work:
            restrict_registers(op, self._matters(access, guard))
        self._leave_updates_to_their_writers()
        self._kernel.set(launch=tuple(shape.extents.items()))

    def _mask_block(self, block: Block, renaming: Mapping[str, Expr], masks: Masks) -> None:
        names = dict(renaming)
        guard = tuple(condition for mask in masks.values() for condition in mask)
        for op in list(block.ops):
            if isinstance(op, ApplyOp | ConstantOp):
                continue
            if names and isinstance(op, Op):
                op.rewrite_expressions(lambda expr: expr.substitute(names))
            if isinstance(op, ForOp):
                self._mask_loop(op, names, masks)
            elif isinstance(op, Collective):
                self._mask_collective(op, guard, masks)
            elif (effects := effects_of(op)).accesses or effects.unknown:
                self._mask_access(op, effects, guard, masks)
            else:
                restrict(op, guard)
                if isinstance(op, LetOp | BindOp):
                    names.update(self._avoid_ids(op))
                    self._per_thread.add(op.variable.data)
                for region in op.regions:
                    self._mask_block(region.block, names, masks)

    def _mask_loop(self, loop: ForOp, names: Mapping[str, Expr], masks: Masks) -> None:
        dimension, name = loop.binding.data, loop.variable.data
        if not dimension.is_hardware:
            names = {**names, **self._avoid_ids(loop)}
            if loop.variables() & self._per_thread:
                self._per_thread.add(loop.variable.data)
            self._mask_block(loop.block, names, masks)
            return
        if name != HARDWARE_IDS[dimension]:
            names = {**names, name: var(HARDWARE_IDS[dimension])}
        mask = (*masks.get(dimension, ()), *self._shape.inside(dimension, loop.extent.data))
        self._mask_block(loop.block, names, {**masks, dimension: mask})
        inline_before(loop.block, loop)
        Rewriter.erase_op(loop)

    def _avoid_ids(self, binder: ForOp | LetOp | BindOp) -> dict[str, Expr]:
        name = binder.variable.data
        if name not in self._ids:
            return {}
        binder.set(variable=Names(names_in_use(binder)).fresh(name))
        return {name: var(binder.variable.data)}

    def _mask_access(self, op: Operation, effects: Effects, guard: Guard, masks: Masks) -> None:
        memory = [access for access in effects.accesses if access.space is not Space.REGISTER]
        if memory or effects.unknown:
            restrict(op, conjoin(guard, *(self._shape.writers(a, masks) for a in memory)))
        if len(masks) < len(self._shape.extents) and memory and not any(a.writes for a in memory):
            self._unbound_loads[op] = self._shape.first_of_the_others(masks)
        for access in effects.accesses:
            if access.space is Space.REGISTER:
                if not access.writes:
                    self._observe(access.buffer, guard)
                if guard:
                    self._register_work.append((op, access, guard))

    def _leave_updates_to_their_writers(self) -> None:
        """Outside a hardware loop only index 0 stores, so no other reads what it is updating."""
        written = written_storages(self._kernel) if self._unbound_loads else set()
        for op, first in self._unbound_loads.items():
            accesses = effects_of(op).accesses
            if any(storage_key(access.buffer) in written for access in accesses):
                loaded = [*op.results, *(access.buffer for access in accesses if access.writes)]
                restrict(op, tuple(only_needed_where(first, loaded)))

    def _observe(self, registers: SSAValue, guard: Guard) -> None:
        self._observed.setdefault(registers, set(guard)).intersection_update(guard)

    def _matters(self, access: Access, guard: Guard) -> Guard:
        """The conditions that register work needs: none, if masked threads never look at it."""
        if access.index is None or any(i.variables & self._per_thread for i in access.index):
            return guard
        unobserved = self._observed.get(access.buffer, guard)
        return tuple(condition for condition in guard if condition not in unobserved)

    def _mask_collective(self, op: Collective, guard: Guard, masks: Masks) -> None:
        for part in op.state:
            self._observe(part, guard)
        beyond = [c.negated() for d in op.dimensions.data for c in masks.get(d, ())]
        if not beyond:
            return
        build = Builder(op)
        identity = COMBINERS[op.combiner.data].identity(dtype_of(op.state[0]))
        element = Names(names_in_use(op)).fresh("element")
        for part, value in zip(op.state, identity, strict=True):
            neutral, count = build.constant(value, part), buffer_of(part).numel
            fill = build.add(ForOp, variable=element, extent=count, binding=Binding.UNROLL)
            inner, flat = Builder(fill.block, op.location), len(shape_of(part)) != 1
            for condition in beyond:
                inner.store(neutral, part, (var(element),), (condition,), flat=flat)


def _refuse_carried_values(kernel: KernelOp, shape: LaunchShape) -> None:
    if (carried := carried_out(kernel, shape)) is not None:
        name, loop = carried.buffer.name_hint, carried.loop
        complaint = (
            f"each index of loop {loop.variable.data} on {loop.binding.data} has its own "
            f"{'%' + name if name else 'copy of a buffer'}, so a store outside that loop would "
            "see only the first: merge them with floop.reduce, or accumulate in memory"
        )
        raise FusionError(describe(carried.store, complaint))


class MaskThreadExtents(LoopPass):
    """Replace hardware loops by a launch of their largest extents, and guard the smaller ones.

    Outside a hardware loop only index 0 stores, and only it loads what no other index needs.
    """

    name = "mask-thread-extents"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        shape = LaunchShape(kernel, facts)
        if not shape.has_loops:
            return
        for name, _ in shape.ranges:
            if name in program_of(kernel).example():
                complaint = f"the size {name} has the name of a hardware id: rename it"
                raise FusionError(describe(kernel, complaint))
        _refuse_carried_values(kernel, shape)
        _Masker(kernel, shape).run()
