"""Runs the host side of a program: buffers, library calls and launches, in order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import gpu, host
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.errors import FusionError
from fusermlir.scalars import numpy_types
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.arguments import stored
from fusermlir.simulator.launch import launch
from fusermlir.simulator.library import Library, call
from fusermlir.simulator.report import SimulationError, cite
from fusermlir.simulator.statements import buffer_name
from fusermlir.simulator.storage import Layout, Window


def simulate(
    program: host.ProgramOp,
    arguments: Sequence[Any],
    sizes: Mapping[str, int] | None = None,
    library: Library | None = None,
) -> list[Array]:
    """What an `fgpu` program returns. It updates inputs in place, and checks all that it does.

    Arrays come and go in their storage dtypes, and inputs have the strides that their types say.
    `sizes` defaults to the program's example.
    """
    machine = _Host(program, arguments, program.example() if sizes is None else sizes, library)
    # Lanes that are turned off compute with garbage.
    with np.errstate(all="ignore"):
        for op in program.block.ops:
            machine.run(op)
    return machine.returned


class _Host:
    def __init__(
        self,
        program: host.ProgramOp,
        arguments: Sequence[Any],
        sizes: Mapping[str, int],
        library: Library | None,
    ) -> None:
        self._arguments = arguments
        self._sizes = {name: int(value) for name, value in sizes.items()}
        self._library = library
        self._windows: dict[SSAValue, Window] = {}
        self._cells: dict[SSAValue, int] = {}
        for op in program.block.ops:
            if isinstance(op, host.ViewOp):
                whole, size = host.storage_of(op.result), dtype_of(op.result).itemsize
                self._cells[whole] = min(self._cell(whole), size)
        self.returned: list[Array] = []

    def _cell(self, buffer: SSAValue) -> int:
        """The bytes of the smallest element that any view of `buffer` has."""
        return self._cells.get(buffer, dtype_of(buffer).itemsize)

    def _layout(self, buffer: SSAValue) -> Layout:
        return Layout.of(buffer_of(buffer), self._sizes)

    def run(self, op: Operation) -> None:
        windows = self._windows
        match op:
            case host.InputOp():
                windows[op.result] = self._input(op)
            case host.AllocOp():
                windows[op.result] = Window.allocate(self._layout(op.result), self._cell(op.result))
            case host.ViewOp():
                windows[op.result] = self._view(op)
            case host.CallOp():
                self._call(op)
            case gpu.KernelOp():
                launch(op, windows, self._sizes)
                for storage in (windows[buffer].storage for buffer in op.captured()):
                    if storage.written is not None and storage.written.all():
                        storage.written = None
            case host.ReturnOp():
                self.returned = [self._contents(op, buffer) for buffer in op.buffers]
            case _:
                raise SimulationError(f"the simulator runs fgpu, not {op.name}")

    def _input(self, op: host.InputOp) -> Window:
        layout, position = self._layout(op.result), op.position.data
        array = stored(self._arguments, position, layout.dtype, layout.shape)
        expected = [stride * array.itemsize for stride in layout.strides]
        axes = zip(array.shape, array.strides, expected, strict=True)
        if array.size and any(n > 1 and have != need for n, have, need in axes):
            raise FusionError(
                f"input {position} needs strides of {expected} bytes, got {list(array.strides)}"
            )
        return Window.over(array, layout, self._cell(op.result))

    def _view(self, op: host.ViewOp) -> Window:
        source, layout = self._windows[op.source], self._layout(op.result)
        shift = int(op.offset.data.evaluate(self._sizes)) * layout.dtype.itemsize
        start = source.start + shift
        # Whatever the view's type claims, it is aligned no better than its place in the storage.
        whole = self._windows[host.storage_of(op.result)]
        distance = start - whole.start
        align = min(layout.align, whole.layout.align, distance & -distance or layout.align)
        window = Window(source.storage, start, layout._replace(align=align))
        if not window.fits():
            raise SimulationError(f"out of bounds: the view leaves its storage\n  in {cite(op)}")
        return window

    def _contents(self, op: Operation, buffer: SSAValue) -> Array:
        window = self._windows[buffer]
        if (element := window.first_unwritten()) is not None:
            raise SimulationError(
                f"element {element} of {buffer_name(buffer)} was never written\n  in {cite(op)}"
            )
        return window.array()

    def _call(self, op: host.CallOp) -> None:
        operands: list[Any] = []
        for buffer in op.inputs:
            array = self._contents(op, buffer)
            by_value = buffer_of(buffer).space is Space.PARAM
            operands.append(
                numpy_types.decode(array, dtype_of(buffer)).item() if by_value else array
            )
        results = call(self._library, op, operands, self._sizes)
        for buffer, array in zip(op.outputs, results, strict=True):
            window = self._windows[buffer] = Window.allocate(
                self._layout(buffer), self._cell(buffer)
            )
            window.array()[...] = array
            window.storage.written = None
