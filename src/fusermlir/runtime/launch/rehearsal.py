"""Runs a plan's kernels on made-up data, only to see how long they take."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from fusermlir.backend_nvptx.driver import Device
from fusermlir.index import const
from fusermlir.runtime.arrays.base import LEGACY_STREAM, Layout
from fusermlir.runtime.arrays.numpy_arrays import NUMPY
from fusermlir.runtime.arrays.staging import Block, Staged, StagingAllocator
from fusermlir.runtime.launch.launcher import Function, make_launcher
from fusermlir.runtime.specialise.plan import Buffer, Input, Plan, Step
from fusermlir.scalars.dtypes import Kind

_RUNS = 9
_ORDINARY = 0x3C  # a float of such bytes is normal: dividing zeros takes a slow path
_FLUSHED = 4  # times L2. Filling it also gives the host the time to queue every launch.


class Stage:
    """Memory is filled once, and lent to one plan after another. The context must be current."""

    def __init__(self, device: Device) -> None:
        self.device, self._allocator = device, StagingAllocator(NUMPY, device)
        self._blocks: dict[tuple[int, int, int], Block] = {}

    def _block(self, number: int, size: int, byte: int = 0) -> Block:
        if (number, size, byte) not in self._blocks:
            block = self._blocks[number, size, byte] = Block(self.device, size)
            self.device.fill(block.address, byte, size)
        return self._blocks[number, size, byte]

    def _stand_in(self, number: int, buffer: Buffer, sizes: Mapping[str, int]) -> object:
        if buffer.by_value:
            return 1
        shape, strides = (
            tuple(int(expr.evaluate(sizes)) for expr in exprs)
            for exprs in (buffer.shape, buffer.strides)
        )
        layout = Layout(buffer.dtype, shape, strides)
        low, high = layout.span()
        block = self._block(number, high - low, _ORDINARY * (buffer.dtype.kind > Kind.INTEGER))
        return Staged(block, block.address - low, layout)

    def rehearsal(
        self, plan: Plan, functions: Sequence[Function], sizes: Mapping[str, int]
    ) -> Callable[[], object]:
        """Launches the kernels alone: no library is called, and no fault is reported."""
        owners = [number for number, buffer in enumerate(plan.buffers) if buffer.storage == number]
        unheard = const(self._block(-1, 8).address)
        launches = (
            step._replace(faults=(), arguments=(*step.arguments, unheard)) if step.faults else step
            for step in plan.launches
        )
        inputs: list[Step] = [Input(number, position) for position, number in enumerate(owners)]
        bare = plan._replace(steps=(*inputs, *launches), results=())
        run = make_launcher(bare, functions, self._allocator, self.device.target)(sizes)
        return partial(run, [self._stand_in(n, plan.buffers[n], sizes) for n in owners])

    def time(self, rehearsal: Callable[[], object]) -> float:
        """The median in milliseconds, with none of its data in L2."""
        device, size, times = self.device, _FLUSHED * self.device.target.l2, []
        for _ in range(_RUNS):
            device.fill(self._block(-2, size).address, 0, size)
            with device.timing(device.streams[LEGACY_STREAM]) as elapsed:
                rehearsal()
            times += elapsed
        return statistics.median(times)
