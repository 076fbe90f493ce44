"""What a `floop` program means: all threads run each statement before any runs the next.

It shares nothing with the passes, and takes a kernel at any stage, with or without its barriers.
"""

import math

import numpy as np

from fusermlir.dialects import host, loop, scalar
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding, Shuffle, Space
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.scalars.numpy_types import storage

_ORDER = [*(d for d in HARDWARE_IDS if d not in BLOCK), *reversed(BLOCK)]
_NOBODY, _SEVERAL = -1, -2


class RaceError(AssertionError):
    pass


class _Memory:
    """Elements of four bytes, and who has read and written each since the last barrier."""

    def __init__(self, values, written):
        self.values = values
        self.written = np.full(len(values), written)
        self.reader = np.full(len(values), _NOBODY)
        self.writer = np.full(len(values), _NOBODY)


class _Launch:
    def __init__(self, kernel, sizes, memories, check_races):
        extents = {d: extent.evaluate(sizes) for d, extent in kernel.launch.data}
        self.declared = set(extents)
        for op in kernel.walk():
            if isinstance(op, loop.ForOp) and op.binding.data.is_hardware:
                wanted = op.extent.data.evaluate(sizes)
                extents[op.binding.data] = max(extents.get(op.binding.data, 1), wanted)
        self.shape = [extents.get(d, 1) for d in _ORDER]
        self.count = math.prod(self.shape)
        self.threads = np.arange(self.count)
        self.blocks = self.threads // math.prod(self.shape[-3:])
        self.ids = dict(zip(_ORDER, np.unravel_index(self.threads, self.shape), strict=True))
        self.memories, self.check_races, self.values = memories, check_races, {}
        names = {**sizes, **{HARDWARE_IDS[d]: self.ids[d] for d in self.declared}}
        everyone = np.ones(self.count, bool)
        self.run(kernel.block, names, everyone, everyone, self.declared)

    def spread(self, value):
        return np.broadcast_to(value, self.count)

    def holds(self, guard, names):
        result = np.ones(self.count, bool)
        for condition in guard:
            result &= condition.evaluate(names)
        return result

    def run(self, block, names, active, present, bound):
        """`present` threads pass here; the `active` ones are also inside all hardware loops."""
        names = dict(names)
        for op in block.ops:
            if isinstance(op, loop.ForOp):
                self.run_loop(op, names, active, present, bound)
            elif isinstance(op, loop.IfOp):
                taken = self.holds(op.guard.data, names)
                for region, mask in ((op.then, taken), (op.otherwise, ~taken)):
                    if (present & mask).any():
                        self.run(region.block, names, active & mask, present & mask, bound)
            elif isinstance(op, loop.LetOp):
                names[op.variable.data] = op.value.data.evaluate(names)
            elif isinstance(op, loop.BindOp):
                value = names[op.variable.data] = self.values[op.source].astype(np.int64)
                assert ((value >= 0) & (value < op.extent.data.evaluate(names)))[active].all()
            elif isinstance(op, loop.LoadOp | loop.StoreOp | loop.CopyOp):
                self.access(op, names, active, bound)
            elif isinstance(op, loop.AllocOp):
                self.allocate(op, names)
            elif isinstance(op, loop.BarrierOp):
                self.wait(present)
            elif isinstance(op, loop.ReduceOp):
                self.sum(op, active)
            else:
                value = self.spread(self.compute(op, names))
                self.values[op.result] = value.astype(storage(dtype_of(op.result)))

    def run_loop(self, op, names, active, present, bound):
        extent, binding = self.spread(op.extent.data.evaluate(names)), op.binding.data
        if binding.is_hardware:
            inner = {**names, op.variable.data: self.ids[binding]}
            inside = self.ids[binding] < extent
            self.run(op.block, inner, active & inside, present, bound | {binding})
            return
        for step in range(extent[present].max(initial=0)):
            inner, inside = {**names, op.variable.data: step}, step < extent
            self.run(op.block, inner, active & inside, present & inside, bound)

    def compute(self, op, names):
        if isinstance(op, scalar.ConstantOp | scalar.IndexOp):
            value = op.value.data
            return value.evaluate(names) if isinstance(op, scalar.IndexOp) else value
        if isinstance(op, scalar.TestOp):
            return self.holds(op.guard.data, names)
        operands = [self.values[operand] for operand in op.operands]
        if isinstance(op, loop.ShuffleOp):
            lane, other = self.threads % 32, op.lane.data.evaluate(names)
            lanes = {
                Shuffle.XOR: lane ^ other,
                Shuffle.UP: np.where(lane >= other, lane - other, lane),
                Shuffle.LANE: other,
            }
            return operands[0][self.threads - lane + lanes[op.mode.data]]
        name = op.function.data
        return operands[0] if name == "cast" else FUNCTIONS[name].evaluate(*operands)

    def allocate(self, op, names):
        buffer = buffer_of(op.result)
        size = buffer.numel.evaluate(names)
        if buffer.space is Space.REGISTER:
            memory = _Memory(np.zeros(self.count * size, storage(buffer.dtype)), False)
            self.memories[op.result] = (memory, self.threads * size, size)
            return
        pitch = 1 << 12
        key, start = (op, 0) if op.offset is None else (self, op.offset.data.evaluate(names) // 4)
        assert start + size <= pitch
        if key not in self.values:
            self.values[key] = _Memory(np.zeros((self.blocks[-1] + 1) * pitch, np.int32), False)
        self.memories[op.result] = (self.values[key], self.blocks * pitch + start, size)

    def wait(self, present):
        arrived = np.isin(self.blocks, self.blocks[present])
        assert (arrived == present).all(), "only some threads of a block reach a barrier"
        for memory, _, _ in self.memories.values():
            for who in (memory.reader, memory.writer):
                block = np.where(who >= 0, who // math.prod(self.shape[-3:]), _SEVERAL - who)
                who[np.isin(block, self.blocks[present])] = _NOBODY

    def sum(self, op, active):
        assert op.combiner.data == "sum" and op.dimensions.data == (Binding.BLOCK_X,)
        memory, _, size = self.memories[op.state[0]]
        parts = memory.values.reshape(-1, self.shape[-1], size)
        mask = active.reshape(-1, self.shape[-1], 1)
        parts[...] = np.where(mask, parts, 0).sum(1, keepdims=True)

    def access(self, op, names, active, bound):
        allowed = active & self.holds(op.guard.data, names)
        value = self.values[op.value][:, None] if isinstance(op, loop.StoreOp) else None
        for access in op.accesses():
            space, who = buffer_of(access.buffer).space, allowed
            if access.writes and space is not Space.REGISTER:
                for dimension in BLOCK if space is Space.SHARED else HARDWARE_IDS:
                    who = who if dimension in bound else who & (self.ids[dimension] == 0)
            elif access.writes and isinstance(op, loop.CopyOp):
                who = active
            memory, base, size = self.memories[access.buffer]
            offset = self.spread(access.offset.evaluate(names))[:, None] + np.arange(access.width)
            assert ((offset >= 0) & (offset < size))[who].all(), f"out of bounds: {op}"
            places = (self.spread(base)[:, None] + offset)[who]
            if self.check_races and space is not Space.REGISTER:
                self.note(op, memory, places, self.threads[who][:, None], access.writes)
            if access.writes:
                memory.values[places], memory.written[places] = value[who], True
                continue
            assert space is Space.REGISTER or memory.written[places].all(), f"unwritten: {op}"
            value = np.zeros((self.count, access.width), memory.values.dtype)
            value[who] = memory.values[places]
        if isinstance(op, loop.LoadOp):
            self.values[op.result] = value[:, 0]

    def note(self, op, memory, places, threads, writes):
        threads = np.broadcast_to(threads, places.shape)
        for who in (memory.writer, memory.reader) if writes else (memory.writer,):
            if ((who[places] != _NOBODY) & (who[places] != threads)).any():
                raise RaceError(f"another thread was here since the last barrier: {op}")
        who = memory.writer if writes else memory.reader
        crowded = (who[places] != _NOBODY) & (who[places] != threads)
        who[places] = threads
        crowded |= who[places] != threads
        who[places[crowded]] = _SEVERAL - self.blocks[threads[crowded]]


def run_in_lock_step(program, inputs, *, check_races=False):
    """What `program` returns, at its example sizes. Its buffers are dense."""
    sizes, memories = program.example(), {}
    for op in program.block.ops:
        if isinstance(op, host.InputOp | host.AllocOp):
            buffer, given = buffer_of(op.result), isinstance(op, host.InputOp)
            size = buffer.numel.evaluate(sizes)
            values = inputs[op.position.data] if given else np.zeros(size, storage(buffer.dtype))
            memories[op.result] = (_Memory(values.flatten(), given), 0, size)
        elif isinstance(op, loop.KernelOp):
            _Launch(op, sizes, memories, check_races)
    return [memories[buffer][0].values for buffer in program.block.last_op.operands]
