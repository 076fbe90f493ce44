"""Looks for a thread that makes a wrong access, which on a GPU could corrupt memory unnoticed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from fusermlir.analysis.loop.storage import first_byte
from fusermlir.dialects import gpu, host
from fusermlir.dialects.base import Op, describe
from fusermlir.dialects.effects import Access, effects_of
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.types import buffer_of
from fusermlir.errors import FusionError
from fusermlir.index import Guard, layout
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.scalars.numpy_types import Array

_POINTS = 4096
_AT_AN_END = 0.35  # the share of the points at each end of a range, where mistakes show

Values = dict[str, Any]  # of the index variables at each point; those that data decides are absent


def _name(buffer: SSAValue) -> str:
    return f"%{buffer.name_hint}" if buffer.name_hint else "its buffer"


def _reach(buffer: SSAValue, sizes: Mapping[str, int]) -> range:
    """The offsets from its lowest element to its highest."""
    shape, strides = ([n.evaluate(sizes) for n in part] for part in buffer_of(buffer)[1:3])
    return range(*layout.reach(shape, strides))


class _Trial:
    """Follows a sample of a kernel's threads, each at one step of every loop."""

    def __init__(self, kernel: gpu.KernelOp, sizes: Mapping[str, int]) -> None:
        self._kernel, self._chance = kernel, np.random.default_rng(0)
        self._sizes = {**sizes, **{name: v.evaluate(sizes) for name, v in kernel.arguments.data}}

    def run(self) -> None:
        values: Values = dict(self._sizes)
        running = np.ones(_POINTS, bool)
        for name, extent in self._kernel.hardware_ranges():
            values[name] = self._below(count := extent.evaluate(self._sizes))
            running &= count > 0
        self._follow(self._kernel.block, values, running)

    def _below(self, count: Any) -> Array:
        place = (self._chance.random(_POINTS) - _AT_AN_END) / (1 - 2 * _AT_AN_END)
        drawn: Array = np.clip((place * count).astype(np.int64), 0, np.maximum(count - 1, 0))
        return drawn

    def _follow(self, block: Block, outer: Values, running: Array) -> None:
        values = dict(outer)
        for op in block.ops:
            if not isinstance(op, Op) or not op.variables() <= values.keys():
                continue
            if isinstance(op, gpu.LetOp):
                values[op.variable.data] = op.value.data.evaluate(values)
            elif isinstance(op, gpu.ForOp):
                start, step, trips = (
                    e.evaluate(values) for e in (op.start.data, op.step.data, op.trips)
                )
                inner = {**values, op.variable.data: start + self._below(trips) * step}
                self._follow(op.block, inner, running & (trips > 0))
            elif isinstance(op, gpu.IfOp):
                taken = _where(op.guard.data, values, running)
                self._follow(op.then.block, values, taken)
                self._follow(op.otherwise.block, values, running & ~taken)
            for access in effects_of(op).accesses:
                self._check(op, access, values, _where(access.guard, values, running))

    def _check(self, op: Operation, access: Access, values: Values, running: Array) -> None:
        if access.index is None or not running.any():
            return
        buffer, name, width = buffer_of(access.buffer), _name(access.buffer), access.width
        offsets = np.broadcast_to(access.offset.evaluate(values), _POINTS)[running]
        reach, size = _reach(access.buffer, self._sizes), width * buffer.dtype.itemsize
        if (outside := offsets[(offsets < reach.start) | (offsets + width > reach.stop)]).size:
            holds = f"spans {reach.start} to {reach.stop - 1}" if reach else "is empty"
            at = outside[0] + (width - 1) * (outside[0] >= reach.start)
            raise _refusal(op, f"out of bounds: offset {at} of {name}, which {holds}")
        # Between registers, a copy may shift its source.
        shifts = isinstance(op, gpu.CopyOp) and op.loads and not (access.writes or access.in_memory)
        if (stray := offsets[offsets % width != 0]).size and not shifts:
            raise _refusal(op, f"misaligned: {width} elements at offset {stray[0]} of {name}")
        if width > 1 and access.space is Space.GLOBAL and size > buffer.align:
            raise _refusal(
                op, f"misaligned: {size} bytes of {name}, which is aligned to {buffer.align}"
            )
        if access.peer is not None:
            peers = np.broadcast_to(access.peer.evaluate(values), _POINTS)[running]
            blocks = self._kernel.extent(Binding.CLUSTER_X).evaluate(self._sizes)
            if (absent := peers[(peers < 0) | (peers >= blocks)]).size:
                raise _refusal(op, f"out of bounds: peer {absent[0]} of a cluster of {blocks}")


def _where(guard: Guard, values: Values, running: Array) -> Array:
    for condition in guard:
        running = running & condition.evaluate(values)
    return running


def _refusal(op: Operation, complaint: str) -> FusionError:
    return FusionError(describe(op, f"{op.name}: {complaint}"))


def _check_view(view: host.ViewOp, sizes: Mapping[str, int]) -> None:
    storage, new = host.storage_of(view.result), buffer_of(view.result)
    whole, part, old = _reach(storage, sizes), _reach(view.result, sizes), buffer_of(storage)
    if not part or new.space is Space.PARAM:
        return
    start, size = first_byte(view.result).evaluate(sizes), new.dtype.itemsize
    first, end = start + part.start * size, start + part.stop * size
    if first < whole.start * old.dtype.itemsize or end > whole.stop * old.dtype.itemsize:
        raise _refusal(view, f"out of bounds: it reaches beyond {_name(storage)}")
    accesses = (a for use in view.result.uses for a in effects_of(use.operation).accesses)
    widest = max((a.width * size for a in accesses if a.buffer is view.result), default=size)
    if widest > size and (widest > old.align or start % widest):
        raise _refusal(
            view, f"misaligned: it is accessed {widest} bytes at a time, from byte {start}"
        )


class CheckAccesses(ProgramPass):
    """Refuse an access that a sample of the threads shows to be out of range or misaligned.

    It tries the example sizes, and most of all the ends of each range. It changes nothing, and runs
    last on IR that enters the pipeline below the tensor level: from the top, the passes guard
    their own accesses.
    """

    name = "check-accesses"
    level = "gpu"

    def run(self, program: host.ProgramOp) -> None:
        sizes = program.example()
        for op in program.block.ops:
            if isinstance(op, host.ViewOp):
                _check_view(op, sizes)
        for kernel in kernels(program, gpu.KernelOp):
            _Trial(kernel, sizes).run()
