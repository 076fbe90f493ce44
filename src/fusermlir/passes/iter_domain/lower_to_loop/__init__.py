"""The one lowering from stages to loops, for automatic and hand-written schedules alike.

It walks the stages in order with a stack of loops: open those that a stage lacks, emit it, and
close down to the deepest position of any stage that has readers still to come.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import Geometry, is_collective, refuse
from fusermlir.analysis.iter_domain.ownership import idle_axes, private_buffers
from fusermlir.analysis.iter_domain.value_ranges import value_ranges
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import loop, scalar
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import BLOCK, GRID, Binding, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import Stage, binding_of, name_of
from fusermlir.dialects.types import dtype_of
from fusermlir.index import Index, below, conjoin, var
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.lower_to_loop.accesses import AccessLowering
from fusermlir.passes.iter_domain.lower_to_loop.contractions import ContractionLowering
from fusermlir.passes.iter_domain.lower_to_loop.stage_values import StageValues
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import DType, Kind

_COLLECTIVES: dict[type[Stage], type[loop.Collective]] = {
    fiter.ReduceOp: loop.ReduceOp,
    fiter.ScanOp: loop.ScanOp,
    fiter.SortOp: loop.SortOp,
}


def _check_sort(stage: fiter.SortOp, geometry: Geometry) -> None:
    held = geometry.buffer_axes(stage)
    threads = [axis for axis in stage.combined if binding_of(axis) is Binding.BLOCK_X]
    extents = [geometry.extent(axis).constant for axis in stage.combined]
    if list(stage.combined) != threads + held or any(not n or n & (n - 1) for n in extents):
        raise refuse(stage, "a sort runs over block.x and then all its own loops, in powers of two")


def _starts_a_sum(stage: fiter.CombiningStage) -> bool:
    terms = stage.inputs[0]
    are_sums = isinstance(terms.owner, fiter.CombiningStage | fiter.ContractOp)
    return stage.combiner.data == "sum" and dtype_of(terms).kind is Kind.FLOAT and not are_sums


class _KernelLowering:
    def __init__(self, kernel: fiter.KernelOp, program: ProgramOp) -> None:
        self._source = kernel
        self._geometry = Geometry(kernel, program.facts())
        self._ranges = value_ranges(kernel)
        self.kernel = loop.KernelOp.make(
            private_buffers(kernel), location=kernel.location, **kernel.header()
        )
        self._values = StageValues(kernel, self._geometry, self.kernel.block, program)
        self._stack, self._build = self._values.stack, self._values.stack.build
        self._accesses = AccessLowering(self._values, kernel.stages())
        self._contractions = ContractionLowering(self._values)

    def run(self) -> None:
        stages = self._source.stages()
        unread = Counter(producer for stage in stages for producer in stage.producers)
        waiting: Counter[int] = Counter()  # the positions of stages with readers to come
        for op in self._source.block.ops:
            if isinstance(op, fiter.ConstantOp):
                made = self._build.add(scalar.ConstantOp, (), [op.result.type], value=op.value.data)
                self._values.define(op.result, made.result)
        for stage in stages:
            self._build.location = stage.location
            self._emit(stage)
            waiting[stage.position.data] += bool(unread[stage])
            for producer in stage.producers:
                unread[producer] -= 1
                waiting[producer.position.data] -= not unread[producer]
            self._stack.close_to(max((p for p, count in waiting.items() if count), default=0))
        self._stack.levels[0].flush()
        self._contractions.skip_steps()

    def _emit(self, stage: Stage) -> None:
        loops = stage.loops
        if self._stack.axes != loops[: self._stack.depth]:
            strange = next(a for d, a in enumerate(self._stack.axes) if loops[d : d + 1] != (a,))
            raise refuse(
                stage,
                f"it lies inside loop {strange and name_of(strange)}, which it does not have there",
            )
        if isinstance(stage, fiter.ContractOp):
            self._contractions.emit(stage)
            return
        if isinstance(stage, fiter.LoadOp) and stage.box is not None:
            return  # its reader decides where it lies
        if isinstance(stage, fiter.AccessStage):
            self._accesses.emit(stage)
            return
        self._values.open(stage, loops)
        if isinstance(stage, fiter.CombiningStage):
            self._combine(stage)
        else:
            self._values.write(stage, self._compute(stage))

    def _compute(self, stage: Stage) -> SSAValue:
        build, frame = self._build, self._geometry.frame(stage)
        if isinstance(stage, fiter.MapOp):
            operands = [self._values.read(operand, stage) for operand in stage.inputs]
            return build.apply(stage.function.data, operands, dtype_of(stage.result))
        self._values.bind_lookups(stage)
        if isinstance(stage, fiter.IndexOp):
            return build.index(frame.resolve(stage.value.data, stage), dtype_of(stage.result))
        if isinstance(stage, fiter.TestOp):
            return build.test(frame.simplified(frame.resolve_guard(stage.guard.data, stage)))
        assert isinstance(stage, fiter.LookupOp)
        given = self._values.read(stage.source, stage)
        if dtype_of(given) is not DType.I64:
            given = build.apply("cast", [given], DType.I64)
        low, high = self._ranges.get(stage.source, dtype_of(stage.source).limits)
        if low >= 0 and self._geometry.facts.prove(below(int(high), stage.extent.data)):
            return given
        extent, zero = build.index(stage.extent.data), build.constant(0, given)
        wrapped = build("where", build("lt", given, zero), build("add", given, extent), given)
        outside = build("bitwise_or", build("lt", wrapped, zero), build("ge", wrapped, extent))
        guard = conjoin(frame.guard(stage), self._values.overhang(stage))
        # A symbol's name is ours, and would tell the user nothing.
        size = "run-time extent" if stage.extent.data.terms else f"extent {stage.extent.data}"
        complaint = f"an index is out of range for an axis of {size}"
        build.add(loop.FaultOp, [named(outside, "outside")], complaint=complaint, guard=guard)
        return build("where", outside, zero, wrapped)

    def _combine(self, stage: fiter.CombiningStage) -> None:
        values, build = self._values, self._build
        if stage.space.data is not Space.REGISTER or stage.layout is not None:
            raise refuse(stage, "it accumulates in registers: put a fiter.copy after it")
        combiner, combined = COMBINERS[stage.combiner.data], stage.combined
        serial = [axis for axis in stage.loops if axis in combined]
        if isinstance(stage, fiter.SortOp):
            _check_sort(stage, self._geometry)
            serial = []  # the collective does it all
        state = [values.read(operand, stage) for operand in stage.inputs]
        is_padded = isinstance(stage, fiter.ReduceOp) and stage.padded.data
        guard = () if is_padded else self._geometry.frame(stage).validity_along(combined)
        guard = conjoin(guard, values.overhang(stage, combined))
        if isinstance(stage, fiter.ScanOp) and serial:
            first = stage.loops.index(serial[0])
            axes = [axis for axis in stage.loops[first:] if axis not in combined]
            values.check_room(stage, axes, Space.REGISTER)
            with self._stack.ahead_of(first):
                buffers = [values.allocate("carry", dtype_of(part), axes) for part in state]
                self._reset(stage, buffers, axes)
            slot = values.slot(stage, axes)
        else:
            buffers, slot = values.buffers(stage)
            if serial or guard:
                with self._stack.ahead_of(stage.position.data):
                    self._reset(stage, buffers, self._geometry.buffer_axes(stage))
        if serial:
            before = [build.load(buffer, slot) for buffer in buffers]
            state = list(combiner.merge(build, before, state))
        elif _starts_a_sum(stage):  # from +0, as a loop does
            state = [build("add", state[0], build.constant(0, state[0]))]
        for part, buffer in zip(state, buffers, strict=True):
            build.store(part, buffer, slot, guard)
        if is_collective(stage):
            kind = _COLLECTIVES[type(stage)]
            dimensions = tuple(b for b in map(binding_of, combined) if b.is_hardware)
            grid = [axis for axis in combined if binding_of(axis) in GRID]
            if grid and not self._source.cooperative.data:
                complaint = f"blocks cannot combine axis {name_of(grid[0])} within one kernel"
                raise refuse(stage, f"{complaint}, unless it is cooperative")
            properties = {"combiner": stage.combiner.data, "dimensions": dimensions}
            if len(grid) == len(dimensions) > 0:
                idle = map(binding_of, idle_axes(stage, self._source))
                properties["alike"] = tuple(dimension for dimension in idle if dimension in BLOCK)
            values.defer(stage, kind.make(buffers, location=stage.location, **properties))
        elif isinstance(stage, fiter.ScanOp) and serial:
            values.write(stage, *(before if stage.exclusive.data else state))

    def _reset(
        self, stage: fiter.CombiningStage, buffers: Sequence[SSAValue], axes: Sequence[SSAValue]
    ) -> None:
        identity = COMBINERS[stage.combiner.data].identity(dtype_of(buffers[0]))
        with self._stack.loops([self._values.loop_of(axis) for axis in axes]):
            slot: Index = tuple(var(name_of(axis)) for axis in axes)
            for value, buffer in zip(identity, buffers, strict=True):
                self._build.store(self._build.constant(value, buffer), buffer, slot)


class LowerToLoop(ProgramPass):
    """Turn each `fiter.kernel` into a `floop.kernel`: loops, guards, buffers and collectives.

    Every indivisible split is guarded unless a proof removes the guard. A schedule under which a
    thread would need another's registers is refused, with the stage and the axis.
    """

    name = "lower-to-loop"
    level = "iter"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, fiter.KernelOp):
            lowering = _KernelLowering(kernel, program)
            lowering.run()
            program.block.insert_op_before(lowering.kernel, kernel)
            program.block.erase_op(kernel)
