"""Compiles a kernel's body to closures, each of which runs one op for the lanes of a mask."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from fusermlir.dialects import gpu, scalar, tiles
from fusermlir.dialects.effects import Access
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.arguments import literal
from fusermlir.simulator.indices import Indices, outside, span
from fusermlir.simulator.memories import Addressed, Registers, Shared, SharedBytes, Site, rounded
from fusermlir.simulator.report import SimulationError, Violation, cite
from fusermlir.simulator.roles import Roles
from fusermlir.simulator.storage import Layout
from fusermlir.simulator.threads import Mask, Threads, both, first_lane, inverse, settled
from fusermlir.simulator.tiles import TileCompiler

Step: TypeAlias = Callable[[Mask], None]


def buffer_name(buffer: SSAValue) -> str:
    space = buffer_of(buffer).space
    return f"{space} %{buffer.name_hint}" if buffer.name_hint else f"a {space} buffer"


class Compiler:
    """`memories` has the host's buffers. `sizes` has the kernel's arguments."""

    def __init__(
        self,
        threads: Threads,
        indices: Indices,
        memories: Mapping[SSAValue, Addressed],
        shared: SharedBytes,
        sizes: Mapping[str, int],
        roles: Roles,
    ) -> None:
        self._roles = roles
        self._threads = threads
        self._indices = indices
        self._memories: dict[SSAValue, Addressed | Registers] = dict(memories)
        self._shared = shared
        self.tiles = TileCompiler(threads, indices, self._memories, shared, roles)
        self._sizes = sizes
        self._slots: dict[SSAValue, int] = {}
        self._values: list[Any] = []
        self.faults: list[gpu.FaultOp] = []  # as they are met
        self.under_way: list[tuple[Mask, Step]] = []  # copies, and what finishes each

    def block(self, block: Block) -> Step:
        steps = [(op, step) for op in block.ops if (step := self._statement(op)) is not None]

        def run(mask: Mask) -> None:
            try:
                for op, step in steps:  # noqa: B007
                    step(mask)
            except Violation as violation:
                if violation.op is None:
                    violation.op = op
                raise

        return run

    def _define(self, value: SSAValue, constant: Array | None = None) -> int:
        self._slots[value] = len(self._values)
        self._values.append(constant)
        return self._slots[value]

    def _statement(self, op: Operation) -> Step | None:
        match op:
            case scalar.ApplyOp():
                return self._apply(op)
            case gpu.LoadOp():
                return self._load(op)
            case gpu.StoreOp():
                return self._store(op)
            case scalar.ConstantOp():
                self._define(op.result, literal(op.value.data, dtype_of(op.result)).reshape(1))
                return None
            case gpu.ForOp():
                return self._for(op)
            case gpu.LetOp():
                compute = self._indices.wrapping(op.value.data)
                variable = self._indices.declare(op.variable.data)
                return lambda mask: variable.bind(*compute())
            case gpu.IfOp():
                return self._if(op)
            case gpu.AllocOp():
                return self._alloc(op)
            case gpu.CopyOp():
                return self._copy(op)
            case gpu.AsyncCopyOp():
                return self._async_copy(op)
            case gpu.AsyncWaitOp():
                return self._async_wait
            case gpu.YieldOp():
                return self._yield(op)
            case scalar.IndexOp():
                return self._as_value(op.result, self._indices.value(op.value.data))
            case scalar.TestOp():
                return self._as_value(op.result, self._indices.guard(op.guard.data))
            case gpu.BindOp():
                return self._bind(op)
            case gpu.ShuffleOp():
                return self._shuffle(op)
            case gpu.FaultOp():
                return self._fault(op)
            case gpu.BarrierOp():
                return lambda mask: self._roles.barrier(op.scope.data, mask)
            case gpu.ClusterArriveOp():
                return self._threads.arrive
            case gpu.ClusterWaitOp():
                return self._threads.wait
            case gpu.AwaitPreviousOp():
                return None  # kernels run one after another here
        if isinstance(op, tiles.OPS):
            return self.tiles.statement(op)
        raise SimulationError(f"the simulator runs fgpu, not {cite(op)}")

    def _apply(self, op: scalar.ApplyOp) -> Step:
        values, operands = self._values, [self._slots[value] for value in op.operands]
        result = self._define(op.result)
        if op.function.data == "cast":
            source, target = dtype_of(op.operands[0]), dtype_of(op.result)

            def cast(mask: Mask) -> None:
                values[result] = numpy_types.convert(values[operands[0]], source, target)

            return cast
        function = FUNCTIONS[op.function.data].evaluate

        def apply(mask: Mask) -> None:
            values[result] = function(*[values[operand] for operand in operands])

        return apply

    def _as_value(self, value: SSAValue, compute: Callable[[Mask], Any]) -> Step:
        values, result = self._values, self._define(value)
        dtype = numpy_types.storage(dtype_of(value))

        def run(mask: Mask) -> None:
            values[result] = np.array(compute(mask), ndmin=1).astype(dtype, copy=False)

        return run

    def _for(self, op: gpu.ForOp) -> Step:
        end, start, step = (
            self._indices.value(part.data) for part in (op.extent, op.start, op.step)
        )
        variable = self._indices.declare(op.variable.data)
        body, counts = self.block(op.block), op.counts

        def run(mask: Mask) -> None:
            trips, first, stride = end(mask), start(mask), step(mask)
            if not counts:
                if (wrong := both(mask, settled((first < 0) | (stride < 1)))) is not False:
                    complaint = "a loop starts below 0, or its step is not positive"
                    raise Violation(complaint, first_lane(wrong))
                trips = -((first - trips) // np.maximum(stride, 1))
            if isinstance(trips, np.ndarray) and mask is not True:
                fewest, most = span(trips[mask])
            else:
                fewest, most = span(trips)
            for trip in range(most):
                variable.bind(first + trip * stride)
                body(mask if trip < fewest else both(mask, settled(trip < trips)))

        return run

    def _yield(self, op: gpu.YieldOp) -> Step:
        branch = op.parent_op()
        assert isinstance(branch, gpu.IfOp)
        pairs = [
            (self._slots[r], self._slots[v])
            for r, v in zip(branch.results, op.operands, strict=True)
        ]
        values, first = self._values, op.parent_region() is branch.then

        def run(mask: Mask) -> None:
            for result, given in pairs:
                kept = None if first or mask is True else values[result]
                values[result] = (
                    values[given] if kept is None else np.where(mask, values[given], kept)
                )

        return run

    def _if(self, op: gpu.IfOp) -> Step:
        guard = self._indices.guard(op.guard.data)
        results = [self._define(result) for result in op.results]
        then = self.block(op.then.block)
        otherwise = self.block(op.otherwise.block) if op.otherwise.block.first_op else None

        def run(mask: Mask) -> None:
            taken = guard(mask)
            for result in results:
                self._values[result] = None
            if taken is not False:
                then(taken)
            if otherwise is not None and (others := both(mask, inverse(taken))) is not False:
                otherwise(others)

        return run

    def _bind(self, op: gpu.BindOp) -> Step:
        values, source = self._values, self._slots[op.source]
        extent = self._indices.value(op.extent.data)
        variable = self._indices.declare(op.variable.data)
        complaint = f"out of bounds: {op.variable.data} is not from 0 up to {op.extent.data}"

        def run(mask: Mask) -> None:
            row = values[source].astype(np.int64)
            index = int(row[0]) if row.size == 1 else row
            room = extent(mask) - 1 - index
            variable.bind(index, outside(np.minimum(index, room), 0, 2**63, complaint))

        return run

    def _shuffle(self, op: gpu.ShuffleOp) -> Step:
        values, source, result = self._values, self._slots[op.source], self._define(op.result)
        lane, mode = self._indices.value(op.lane.data), op.mode.data

        def run(mask: Mask) -> None:
            values[result] = self._threads.shuffle(values[source], mode, lane(mask), mask)

        return run

    def _fault(self, op: gpu.FaultOp) -> Step:
        guard, failed = self._indices.guard(op.guard.data), self._slots[op.failed]

        def run(mask: Mask) -> None:
            if not self.faults and both(guard(mask), settled(self._values[failed])) is not False:
                self.faults.append(op)

        return run

    def _alloc(self, op: gpu.AllocOp) -> Step:
        name, layout = buffer_name(op.result), Layout.of(buffer_of(op.result), self._sizes)
        if buffer_of(op.result).space is Space.REGISTER:
            registers = self._memories[op.result] = Registers(name, layout)
            return registers.allocate
        assert op.offset is not None
        start = int(op.offset.data.evaluate(self._sizes))
        shared = self._memories[op.result] = Shared(name, layout, self._threads, self._shared)
        return lambda mask: shared.allocate(start)

    def _reader(
        self, op: gpu.LoadOp | gpu.CopyOp | gpu.AsyncCopyOp
    ) -> Callable[[Mask], Sequence[Array]]:
        """Reads where the guard holds, and gives zeros on the mask's other lanes."""
        access = op.accesses()[0]
        memory, site = self._memories[access.buffer], Site(op, access.width)
        offset = self._indices.value(access.offset)
        shifts = isinstance(op, gpu.CopyOp) and op.loads
        fetch = memory.shifted if shifts and isinstance(memory, Registers) else memory.read
        if not op.guard.data:
            return lambda mask: fetch(site, offset(mask), mask)
        guard = self._indices.guard(op.guard.data)
        zero = np.zeros(1, numpy_types.storage(memory.dtype.widened))

        def read(mask: Mask) -> Sequence[Array]:
            if (guarded := guard(mask)) is False:
                return [zero] * site.width
            rows = fetch(site, offset(guarded), guarded)
            if guarded is mask or isinstance(memory, Addressed):
                return rows
            return [np.where(guarded, row, zero) for row in rows]

        return read

    def _writer(
        self, op: Operation, access: Access, source: DType
    ) -> Callable[[Mask, Sequence[Array]], None]:
        site = Site(op, access.width, access.effect)
        memory, offset = self._memories[access.buffer], self._indices.value(access.offset)
        if isinstance(memory, Registers):
            dtype = memory.dtype
            return lambda mask, rows: memory.write(
                site, offset(mask), mask, rounded(rows, source, dtype)
            )
        peer = None if access.peer is None else self._indices.value(access.peer)
        return lambda mask, rows: memory.write(
            site, offset(mask), mask, rows, None if peer is None else peer(mask)
        )

    def _load(self, op: gpu.LoadOp) -> Step:
        values, read, result = self._values, self._reader(op), self._define(op.result)

        def run(mask: Mask) -> None:
            values[result] = read(mask)[0]

        return run

    def _store(self, op: gpu.StoreOp) -> Step:
        write = self._writer(op, op.accesses()[0], dtype_of(op.value))
        values, source = self._values, self._slots[op.value]
        guard = self._indices.guard(op.guard.data)

        def run(mask: Mask) -> None:
            if (guarded := guard(mask)) is not False:
                write(guarded, (values[source],))

        return run

    def _copy(self, op: gpu.CopyOp) -> Step:
        read, write = self._reader(op), self._writer(op, op.accesses()[1], dtype_of(op.source))
        if op.loads:
            return lambda mask: write(mask, read(mask))
        guard = self._indices.guard(op.guard.data)

        def run(mask: Mask) -> None:
            if (guarded := guard(mask)) is not False:
                write(guarded, read(guarded))

        return run

    def _async_copy(self, op: gpu.AsyncCopyOp) -> Step:
        read, guard, target = self._reader(op), self._indices.guard(op.guard.data), op.accesses()[1]
        memory, offset = self._memories[target.buffer], self._indices.value(target.offset)
        site = Site(op, target.width, target.effect)

        def run(mask: Mask) -> None:
            if (guarded := guard(mask)) is not False:
                at, rows = offset(guarded), read(guarded)
                memory.write(site._replace(finished=False), at, guarded, rows)
                self.under_way.append((guarded, lambda done: memory.write(site, at, done, rows)))

        return run

    def _async_wait(self, mask: Mask) -> None:
        copies, self.under_way = self.under_way, []
        for started, finish in copies:
            if (done := both(started, mask)) is not False:
                finish(done)
            if (left := both(started, inverse(mask))) is not False:
                self.under_way.append((left, finish))
