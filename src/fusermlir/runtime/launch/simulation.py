"""The simulator in a GPU's place, under the launcher that a GPU runs.

The launcher allocates, packs arguments and launches as it always does. The simulator follows it
through the IR, works in the memory that it allocated, and checks what it passes to each kernel.
"""

from __future__ import annotations

import copy
import ctypes
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusermlir.backend_nvptx.driver import Attributes, Extents, Launch
from fusermlir.dialects import gpu, host
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.tiles import tensor_maps
from fusermlir.dialects.types import buffer_of
from fusermlir.passes.base import kernels
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import Allocator, Argument, Layout, Run
from fusermlir.runtime.arrays.host_memory import address_of, array_at
from fusermlir.runtime.arrays.staging import Staged
from fusermlir.runtime.launch.launcher import Adapter, make_launcher
from fusermlir.runtime.launch.tensor_maps import MAP_BYTES
from fusermlir.runtime.specialise.plan import Plan
from fusermlir.scalars.dtypes import DType, Number
from fusermlir.simulator.host import HostSide
from fusermlir.simulator.report import SimulationError

_current = threading.local()  # its `call` is the one that this thread is making


def _described(handle: Any) -> Staged | Argument:
    return handle if isinstance(handle, Staged) else arrays.describe(handle)


class _Call:
    """Its arrays are raw addresses, so that it holds no memory that the launcher has let go of."""

    def __init__(self, program: host.ProgramOp, inputs: Sequence[Any], sizes: Mapping[str, int]):
        given = (x if isinstance(x, Number) else _described(x) for x in inputs)
        arguments = [
            x if isinstance(x, Number) else array_at(x.address, x.layout, None, x.writable)
            for x in given
        ]
        self._sizes = sizes
        self._host = HostSide(program, arguments, sizes)
        self._steps = self._host.steps()
        self._handles: dict[SSAValue, weakref.ref[Any]] = {}
        self._advance()

    def _advance(self) -> None:
        self.awaited: Operation | None = next(self._steps, None)
        self._unmade = [] if self.awaited is None else list(self.awaited.results)

    def made(self, handle: Any) -> None:
        """The launcher has allocated a buffer, or taken over a library call's result."""
        if not self._unmade:
            raise SimulationError("the launcher made a buffer that the IR does not have")
        buffer, memory = self._unmade.pop(0), _described(handle)
        size = memory.layout.span()[1]
        self._host.provide(buffer, array_at(memory.address, Layout(DType.U8, (size,), (1,)), None))
        self._handles[buffer] = weakref.ref(handle)
        if not self._unmade:
            self._advance()

    def launch(self, kernel: gpu.KernelOp, shape: tuple[Any, ...], pointers: int) -> None:
        def expect(what: str, passed: object, wanted: object) -> None:
            if passed != wanted:
                raise SimulationError(
                    f"the launcher gave kernel {kernel.title.data} {passed} for {what},"
                    f" but the IR says {wanted}"
                )

        expect("its turn", kernel is self.awaited, True)
        expect("its grid, block and shared memory", shape, self._host.launch_shape(kernel))
        buffers, arguments = kernel.captured(), kernel.arguments.data
        slots = (ctypes.c_size_t * (len(buffers) + len(arguments) + 1)).from_address(pointers)[:]
        for number, (buffer, slot) in enumerate(zip(buffers, slots, strict=False)):
            array = self._host.array(buffer)
            if buffer_of(buffer).space is Space.PARAM:
                array[...] = np.frombuffer(ctypes.string_at(slot, array.nbytes), array.dtype)[0]
            elif array.size:
                expect(f"address {number}", _integer_at(slot), address_of(array))
                handle = self._handles.get(host.storage_of(buffer))
                expect(
                    f"whether buffer {number} is freed", bool(handle and handle() is None), False
                )
        for (name, value), slot in zip(arguments, slots[len(buffers) : -1], strict=True):
            expect(name, _integer_at(slot), int(value.evaluate(self._sizes)) % 2**64)
        for number, (buffer, _) in enumerate(tensor_maps(kernel)):
            passed = _integer_at(slots[-1] + number * MAP_BYTES)
            expect(f"tensor map {number}", passed, address_of(self._host.array(buffer)))
        self._host.launch(kernel)
        self._advance()


def _integer_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


class _Function:
    """What a loaded kernel is to a launcher."""

    def __init__(self, kernel: gpu.KernelOp) -> None:
        self._kernel = kernel

    def configure(self, grid: Extents, block: Extents, shared: int, _: Attributes) -> Launch:
        def launch(stream: object, pointers: int, extra: int) -> tuple[int]:
            _current.call.launch(self._kernel, (grid, block, shared), pointers)
            return (0,)

        return launch


def _followed(make: Callable[..., Any], *arguments: Any) -> Any:
    _current.call.made(handle := make(*arguments))
    return handle


def simulated_launcher(
    plan: Plan, program: host.ProgramOp, allocator: Allocator, adapt: Adapter
) -> Callable[[Mapping[str, int]], Run]:
    followed: Any = copy.copy(allocator)
    followed.empty = partial(_followed, allocator.empty)
    followed.adopt = partial(_followed, allocator.adopt)
    functions = [_Function(kernel) for kernel in kernels(program, gpu.KernelOp)]
    launcher = make_launcher(plan, adapt(functions), followed, program.target.data)

    def for_sizes(sizes: Mapping[str, int]) -> Run:
        run = launcher(sizes)

        def simulated(inputs: Sequence[Any]) -> list[Any]:
            try:
                call = _current.call = _Call(program, inputs, sizes)
                results = run(inputs)
            finally:
                _current.call = None
            if call.awaited is not None:
                raise SimulationError(f"the launcher left out {call.awaited.name}")
            return results

        return simulated

    return for_sizes
