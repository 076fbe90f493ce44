"""Runs the host side of a program: buffers, library calls and launches, in order."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import gpu, host
from fusermlir.dialects.hardware import BLOCK, GRID, Binding, Space
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.errors import FusionError
from fusermlir.scalars import numpy_types
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.arguments import stored
from fusermlir.simulator.launch import launch
from fusermlir.simulator.library import Library, Shape, call
from fusermlir.simulator.report import SimulationError, cite
from fusermlir.simulator.statements import buffer_name
from fusermlir.simulator.storage import Layout, Storage, Window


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
    sizes = program.example() if sizes is None else sizes
    side = HostSide(program, arguments, sizes)
    for op in side.steps():
        if isinstance(op, gpu.KernelOp):
            side.launch(op)
            continue
        for buffer in op.results:
            side.provide(buffer)
        if isinstance(op, host.CallOp):
            with np.errstate(all="ignore"):
                results = call(library, op, list(map(side.operand, op.inputs)), sizes)
            for buffer, array in zip(op.outputs, results, strict=True):
                side.array(buffer)[...] = array
    return side.returned


class HostSide:
    """One call's buffers. Whoever runs the program gives them memory and starts the kernels."""

    def __init__(
        self, program: host.ProgramOp, arguments: Sequence[Any], sizes: Mapping[str, int]
    ) -> None:
        self._program = program
        self._arguments = arguments
        self._sizes = {name: int(value) for name, value in sizes.items()}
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

    def steps(self) -> Iterator[Operation]:
        """Each allocation, library call and launch, to be made before the next is drawn."""
        for op in self._program.block.ops:
            match op:
                case host.InputOp():
                    self._windows[op.result] = self._input(op)
                case host.ViewOp():
                    self._windows[op.result] = self._view(op)
                case host.AllocOp() | host.CallOp():
                    for buffer in op.operands:
                        self._contents(op, buffer)
                    yield op
                case gpu.KernelOp():
                    grid, block, _ = self.launch_shape(op)
                    if min(*grid, *block) > 0:
                        yield op
                    else:  # a launcher skips it, but a negative extent is a fault
                        self.launch(op)
                case host.ReturnOp():
                    self.returned = [self._contents(op, buffer) for buffer in op.buffers]
                case _:
                    raise SimulationError(f"the simulator runs fgpu, not {op.name}")

    def provide(self, buffer: SSAValue, data: Array | None = None) -> None:
        """Gives an allocation or a call's result these bytes, or else new ones."""
        layout, cell = self._layout(buffer), self._cell(buffer)
        if data is None:
            window = Window.allocate(layout, cell)
        else:
            window = Window(Storage(data, cell, written=False), 0, layout)
        if not window.fits():
            raise SimulationError(
                f"{buffer_name(buffer)} does not fit the memory that it was given"
            )
        if isinstance(buffer.owner, host.CallOp):
            window.storage.written = None
        self._windows[buffer] = window

    def array(self, buffer: SSAValue) -> Array:
        return self._windows[buffer].array()

    def operand(self, buffer: SSAValue) -> Any:
        """As a library call gets it."""
        array, by_value = self.array(buffer), buffer_of(buffer).space is Space.PARAM
        return numpy_types.decode(array, dtype_of(buffer)).item() if by_value else array

    def launch_shape(self, kernel: gpu.KernelOp) -> tuple[Shape, Shape, int]:
        """The grid in blocks, the block, and the bytes of shared memory."""
        x, y, z = map(kernel.extent, GRID)
        parts = (x * kernel.extent(Binding.CLUSTER_X), y, z), map(kernel.extent, BLOCK)
        grid, block = (tuple(int(n.evaluate(self._sizes)) for n in part) for part in parts)
        return grid, block, int(kernel.shared_bytes().evaluate(self._sizes))

    def launch(self, kernel: gpu.KernelOp) -> None:
        with np.errstate(all="ignore"):  # lanes that are turned off compute with garbage
            launch(kernel, self._windows, self._sizes)
        for storage in (self._windows[buffer].storage for buffer in kernel.captured()):
            if storage.written is not None and storage.written.all():
                storage.written = None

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
