"""A compiled fusion, to look at and to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import Binary, emit_program
from fusermlir.backend_nvptx.driver import Device, Extents
from fusermlir.dialects.text import print_module
from fusermlir.errors import FusionError
from fusermlir.index import Index
from fusermlir.passes.base import LEVELS, level_of
from fusermlir.passes.runner import run_passes
from fusermlir.runtime.arrays.numpy_arrays import stored_argument
from fusermlir.runtime.dispatch import Dispatcher
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.layouts import only_program
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.scalars.numpy_types import Array


class Kernel:
    """One launch. Its figures are for the sizes that the program was compiled with.

    NVRTC runs when any of its code, `registers` or `spill_bytes` is first read.
    """

    def __init__(self, compilation: Compilation, number: int, sizes: Mapping[str, int]) -> None:
        def extents(exprs: Index) -> Extents:
            x, y, z = (int(expr.evaluate(sizes)) for expr in exprs)
            return x, y, z

        self._compilation = compilation
        self._number = number
        launch = compilation.plan.launches[number]
        self.name = launch.name
        self.scheduler = launch.scheduler
        self.reason = launch.reason
        self.cut = launch.cut
        self.grid = extents(launch.grid)  # in blocks, also where there are clusters
        self.block = extents(launch.block)
        self.cluster = int(launch.cluster.evaluate(sizes))
        self.shared_bytes = int(launch.shared_bytes.evaluate(sizes))

    @property
    def _binary(self) -> Binary:
        return self._compilation.binaries()[self._number]

    @property
    def cuda(self) -> str:
        return self._compilation.cuda[self._number]

    @property
    def ptx(self) -> str:
        return self._binary.ptx

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @property
    def registers(self) -> int:
        return self._binary.registers

    @property
    def spill_bytes(self) -> int:
        return self._binary.spill_bytes

    def __repr__(self) -> str:
        return f"<Kernel {self.name} by {self.scheduler}, grid {self.grid}, block {self.block}>"


class Program(Dispatcher):
    """One specialisation of a fusion. `execute` refuses inputs that break what it assumes."""

    _weights: Sequence[Array] = ()  # the last inputs, if it passes those itself

    def __init__(self, compilation: Compilation, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self._compilation = compilation
        self.sizes = dict(sizes)
        self.target = compilation.target
        count = len(compilation.plan.launches)
        self.kernels = [Kernel(compilation, number, sizes) for number in range(count)]

    @property
    def source(self) -> ModuleOp:
        """A fresh copy of the specialised module, before any pass."""
        return self._compilation.source()

    @property
    def module(self) -> ModuleOp:
        """The IR after the last pass, with the launch bounds that NVRTC's results have settled."""
        return self._compilation.module

    @property
    def passes(self) -> list[ModulePass]:
        return self._compilation.passes

    @cached_property
    def cuda(self) -> str:
        return emit_program(only_program(self.module))

    def ir(self, level: str) -> str:
        """The text at "tensor", "iter", "loop" or "gpu". It compiles on to the same CUDA."""
        if not isinstance(level, str) or level not in LEVELS:
            raise FusionError(f"level must be one of {', '.join(LEVELS)}, got {level!r}")
        if level == "gpu":
            return print_module(self.module)
        from fusermlir.pipeline import passes_until

        module, order = self.source, list(LEVELS)
        start = level_of(only_program(module)) or level
        if order.index(level) < order.index(start):
            raise FusionError(
                f"this program was given at the {start} level, so it has no {level} IR"
            )
        run_passes(module, passes_until(level, self.passes), rebuild=self._compilation.source)
        return print_module(module)

    def report(self, path: str | PathLike[str]) -> None:
        """Write one HTML page: the graph, each kernel, and the IR after every pass."""
        from fusermlir.report import write_report

        write_report(path, self.source, self.passes, sizes=self.sizes)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the compiled code to a file, which `fusermlir.load` opens. It needs no GPU."""
        from fusermlir.runtime.saved.programs import save_program

        save_program(path, self._compilation, self._weights)

    def __str__(self) -> str:
        """A table of the kernels. NVRTC runs, to count their registers."""
        from fusermlir.report import summarize

        return summarize(only_program(self.module), lambda _, n: self.kernels[n], self.sizes)

    def execute_stored(self, inputs: Sequence[Any], *, device: Any = None) -> list[Any]:
        """As `execute`, for NumPy arrays that hold bfloat16 and 8-bit floats as their bits."""
        dtypes = {parameter.position: parameter.dtype for parameter in self._signature.parameters}
        arguments = [
            stored_argument(value, dtypes.get(position)) if isinstance(value, np.ndarray) else value
            for position, value in enumerate(inputs)
        ]
        return self.execute(arguments, device=device)

    @property
    def _signature(self) -> Signature:
        return self._compilation.signature

    @property
    def _updated(self) -> Sequence[int]:
        return self._compilation.plan.updated

    def _select(
        self, arguments: Sequence[Any], device: Device
    ) -> tuple[Compilation, Mapping[str, int]]:
        return self._compilation, self._compilation.sizes_of(arguments)
