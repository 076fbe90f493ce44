"""Turns a plan into Python that allocates and launches, and does nothing else.

The code has two stages. The outer one runs once for a set of sizes, and the inner one on each call:

    def function(sizes):
        size0 = sizes["n0"]
        shape1, strides2 = (size0, 64), (64, 1)
        launch3 = configure((size0, 1, 1), (64, 1, 1), 0)
        def run(inputs):
            stream = streams[current_stream()]
            slots, pointers = thread.table
            array0 = inputs[0]
            array1 = empty(shape1, strides2, float32)
            pack(slots, 0, address(array0), address(array1), size0)
            status = launch3(stream, pointers, 0)[0]
            if status: check(status, "launching scale")
            return [array1]
"""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from fusermlir.backend_nvptx import driver
from fusermlir.backend_nvptx.driver import Attributes, Device, Extents
from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError
from fusermlir.index import ONE, ZERO, product
from fusermlir.runtime.arrays.base import Allocator, Layout, Run
from fusermlir.runtime.arrays.host_memory import address_of
from fusermlir.runtime.launch import faults, library_calls
from fusermlir.runtime.launch.tensor_maps import MAP_BYTES, describer
from fusermlir.runtime.python_source import PythonSource, indented, tuple_text
from fusermlir.runtime.specialise.plan import Allocate, Call, Input, Launch, Plan
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.numpy_types import encode, storage

_SLOT = 16  # bytes for each of a kernel's arguments: the widest scalar
_MOST_ARGUMENTS = 32764 // 4


class Function(Protocol):
    """A kernel, loaded on a GPU or on the simulator."""

    def configure(
        self, grid: Extents, block: Extents, shared: int, attributes: Attributes, /
    ) -> driver.Launch: ...


Adapter: TypeAlias = Callable[[Sequence[Function]], Sequence[Function]]


class _Thread(threading.local):
    """The driver copies a kernel's arguments as it launches, so each thread needs one table.

    Slots are little-endian, which makes a 32-bit argument the low half of the value.
    """

    def __init__(self) -> None:
        slots = np.empty(_MOST_ARGUMENTS * _SLOT, np.uint8)
        self._pointers = address_of(slots) + np.arange(_MOST_ARGUMENTS, dtype=np.uint64) * _SLOT
        self.table = (slots.data, address_of(self._pointers))


_thread = _Thread()


def scalar_encoder(dtype: DType) -> Callable[[Any], bytes]:
    def encoded(value: Any) -> bytes:
        if dtype.kind <= Kind.INTEGER:
            return np.array(value, storage(dtype)).tobytes()
        return encode(value if dtype.kind is Kind.COMPLEX else float(value), dtype).tobytes()

    fast = {DType.F64: "<d", DType.I64: "<q", DType.I32: "<i", DType.BOOL: "<?"}
    return struct.Struct(fast[dtype]).pack if dtype in fast else encoded


def _skip(stream: object, pointers: int, extra: int) -> tuple[int]:
    return (0,)


def _configure(
    step: Launch,
    function: Function,
    device: Device,
    target: Target,
    grid: Extents,
    block: Extents,
    shared: int,
) -> driver.Launch:
    if min(*grid, *block) <= 0:
        return _skip
    for what, needed, limit in (
        *zip((f"blocks along {axis}" for axis in "xyz"), grid, device.largest_grid, strict=True),
        *zip((f"threads along {axis}" for axis in "xyz"), block, device.largest_block, strict=True),
        ("threads a block", math.prod(block), target.threads_per_block),
        ("bytes of shared memory", shared, target.shared_per_block),
    ):
        if needed > limit:
            raise FusionError(
                f"kernel {step.name} needs {needed} {what}, but {target.name} has {limit}"
            )
    attributes = Attributes(step.early and target.overlaps_launches, step.cooperative)
    return function.configure(grid, block, shared, attributes)


def _call(
    step: Call, allocator: Allocator, operands: Sequence[Any], layouts: Sequence[Layout]
) -> list[Any]:
    library, home = allocator.library, allocator.home
    given = [x if isinstance(x, Number) else allocator.publish(x) for x in operands]
    wanted = [(layout.shape, layout.dtype) for layout in layouts]
    options = dict(step.options)
    made = library_calls.call(library, home, step.function, options, given, wanted)
    return [allocator.adopt(m.value, layout) for m, layout in zip(made, layouts, strict=True)]


class _Writer:
    def __init__(self, plan: Plan, allocator: Allocator, target: Target) -> None:
        self._plan = plan
        self._target = target
        self._allocator = allocator
        self._source = PythonSource()
        self._body = ["stream = streams[current_stream()]", "slots, pointers = thread.table"]
        self._addressed: set[int] = set()
        self._returned = {plan.buffers[number].storage for number in plan.results}
        calls = (step for step in plan.steps if isinstance(step, Call))
        lent = {plan.buffers[number].storage for call in calls for number in call.operands}
        self._visible = self._returned | lent

    def write(self, functions: Sequence[Function]) -> Callable[[Mapping[str, int]], Run]:
        plan, allocator = self._plan, self._allocator
        remaining = iter(functions)
        for step, dead in zip(plan.steps, self._last_uses(), strict=True):
            if isinstance(step, Input):
                self._body.append(f"array{step.buffer:d} = inputs[{step.position:d}]")
            elif isinstance(step, Allocate):
                self._allocate(step.buffer)
            elif isinstance(step, Call):
                self._call(step)
            else:
                self._launch(step, next(remaining))
            self._body += [f"del array{number:d}" for number in dead]
        self._body.append(f"return [{', '.join(map(self._result, plan.results))}]")
        body = [
            "def run(inputs, entered=False):",
            "    if not (is_current() or entered):",
            "        with current():",
            "            return run(inputs, True)",
            *indented(self._body),
            "return run",
        ]
        factory: Callable[[Mapping[str, int]], Run] = self._source.define(
            "sizes",
            body,
            thread=_thread,
            check=driver.check,
            streams=allocator.device.streams,
            current_stream=allocator.stream,
            is_current=allocator.is_current,
            current=allocator.current,
            empty=allocator.empty,
            address=allocator.address,
            view=allocator.view,
            Layout=Layout,
        )
        return factory

    def _last_uses(self) -> list[list[int]]:
        """For each step, the workspaces that no later one needs."""
        last: dict[int, int] = {}
        for position, step in enumerate(self._plan.steps):
            if isinstance(step, Call | Launch):
                for number in step.operands:
                    if (owner := self._plan.buffers[number].storage) in last:
                        last[owner] = position
            if isinstance(step, Allocate | Call):
                made = step.results if isinstance(step, Call) else (step.buffer,)
                last |= dict.fromkeys(made, position)
        dead: list[list[int]] = [[] for _ in self._plan.steps]
        for number, position in last.items():
            if number not in self._returned:
                dead[position].append(number)
        return dead

    def _allocate(self, number: int) -> None:
        source = self._source
        dtype, shape, strides, *_ = self._plan.buffers[number]
        if number not in self._visible:  # bytes, as the caller's library may lack the dtype
            dtype, shape, strides = DType.U8, (product(shape) * dtype.itemsize,), (ONE,)
        self._body.append(
            f"array{number:d} = empty({source.precomputed(source.exprs(shape), 'shape')},"
            f" {source.precomputed(source.exprs(strides), 'strides')},"
            f" {source.constant(self._allocator.dtype(dtype), 'dtype')})"
        )

    def _layout(self, number: int) -> str:
        source = self._source
        dtype, shape, strides, *_ = self._plan.buffers[number]
        parts = (source.constant(dtype, "dtype"), source.exprs(shape), source.exprs(strides))
        return source.precomputed(f"Layout{tuple_text(parts)}", "layout")

    def _offset(self, number: int) -> str:
        return self._source.precomputed(
            self._source.expr(self._plan.buffers[number].offset), "offset"
        )

    def _handle(self, number: int) -> str:
        buffer = self._plan.buffers[number]
        if buffer.storage == number or buffer.by_value:
            return f"array{buffer.storage:d}"
        return f"view(array{buffer.storage:d}, {self._layout(number)}, {self._offset(number)})"

    def _result(self, number: int) -> str:
        if self._plan.buffers[number].by_value:
            raise FusionError("a scalar input cannot be returned as it is: copy it in a kernel")
        return self._handle(number)

    def _call(self, step: Call) -> None:
        function = self._source.constant(partial(_call, step, self._allocator), "call")
        results = tuple_text(f"array{number:d}" for number in step.results)
        operands = tuple_text(map(self._handle, step.operands))
        layouts = tuple_text(map(self._layout, step.results))
        self._body.append(f"{results} = {function}({operands}, {layouts})")

    def _operand(self, number: int) -> tuple[str, str]:
        """Its `struct` format and its value."""
        buffer = self._plan.buffers[number]
        owner = buffer.storage
        if buffer.by_value:
            encoder = scalar_encoder(self._plan.buffers[owner].dtype)
            value = f"{self._source.constant(encoder, 'encode')}(array{owner:d})"
            return f"{_SLOT}s", value if owner == number else f"{value}[{self._offset(number)}:]"
        if owner not in self._addressed:
            self._addressed.add(owner)
            self._body.append(f"address{owner:d} = address(array{owner:d})")
        shift = "" if buffer.offset is ZERO else f" + {self._offset(number)}"
        return "q8x", f"address{owner:d}{shift}"

    def _launch(self, step: Launch, function: Function) -> None:
        source, device = self._source, self._allocator.device
        slots = [self._operand(number) for number in step.operands]
        for expr in step.arguments:
            slots.append(("Q8x", source.precomputed(f"({source.expr(expr)}) % 2**64", "argument")))
        if step.faults and not device.is_simulated:  # which raises at once
            slots.append(("q8x", f"{faults.flag_for(step.faults, device):d}"))
        for number, rows in step.maps:  # they are one argument, so the last may overrun its slot
            make = source.constant(partial(describer, device, rows=rows), "describer")
            describe = source.precomputed(f"{make}({self._layout(number)})", "describe")
            slots.append((f"{MAP_BYTES}s", f"{describe}({self._operand(number)[1]})"))
        pack = struct.Struct("<" + "".join(code for code, _ in slots)).pack_into
        configure = source.constant(
            partial(_configure, step, function, device, self._target), "configure"
        )
        shape = (source.exprs(step.grid), source.exprs(step.block), source.expr(step.shared_bytes))
        launch = source.precomputed(configure + tuple_text(shape), "launch")
        self._body += [
            source.constant(pack, "pack") + tuple_text(["slots", "0", *(v for _, v in slots)]),
            f"status = {launch}(stream, pointers, 0)[0]",
            f"if status: check(status, {source.constant(f'launching {step.name}', 'doing')})",
        ]


def make_launcher(
    plan: Plan, functions: Sequence[Function], allocator: Allocator, target: Target
) -> Callable[[Mapping[str, int]], Run]:
    """Both this and the function it gives need the context to be current."""
    return _Writer(plan, allocator, target).write(functions)
