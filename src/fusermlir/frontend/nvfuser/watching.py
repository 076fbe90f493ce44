"""The runtime's executor, able to say which specialisation ran last, and to profile a call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

from fusermlir.errors import FusionError
from fusermlir.frontend.nvfuser import profiler
from fusermlir.index import product
from fusermlir.runtime import Executor, Program
from fusermlir.runtime.arrays.base import Allocator, Run
from fusermlir.runtime.launch.timing import Stopwatch
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.plan import Call, Input


class WatchedExecutor(Executor):
    """Remembers the code and not the inputs, which would keep their memory alive."""

    _last: tuple[Compilation, Mapping[str, int]] | None = None
    _compile_ms = 0.0  # since the last call, if that is to be profiled
    _NOT_COPIED = (*Executor._NOT_COPIED, "_last")

    def last_program(self) -> Program:
        if self._last is None:
            raise FusionError("the fusion has not been executed yet")
        return Program(*self._last)

    def _runner(self, arguments: Sequence[Any], allocator: Allocator) -> Run:
        if not profiler.listening:
            return super()._runner(arguments, allocator)
        start = perf_counter()
        run = super()._runner(arguments, allocator)
        self._compile_ms = (perf_counter() - start) * 1e3
        return run

    def _new_run(
        self, compilation: Compilation, sizes: Mapping[str, int], allocator: Allocator
    ) -> Run:
        run, choice = super()._new_run(compilation, sizes, allocator), (compilation, sizes)

        def watched(inputs: Sequence[Any]) -> list[Any]:
            self._last = choice
            return self._profiled(allocator, inputs) if profiler.listening else run(inputs)

        return watched

    def _profiled(self, allocator: Allocator, inputs: Sequence[Any]) -> list[Any]:
        program, watch = self.last_program(), Stopwatch(allocator.device)
        plan = program._compilation.plan
        run = program._compilation.timed_runner(allocator, program.sizes, watch)
        start = perf_counter()
        results = run(inputs)
        host_ms = (perf_counter() - start) * 1e3 - watch.waited_ms

        def size(numbers: Iterable[int]) -> int:
            arrays = (plan.buffers[n] for n in numbers if not plan.buffers[n].by_value)
            return sum(
                int(product(a.shape).evaluate(program.sizes)) * a.dtype.itemsize for a in arrays
            )

        kernels = [
            profiler.KernelProfile(
                k.name, k.scheduler, time_ms, k.registers, str(list(k.grid)), str(list(k.block))
            )
            for k, time_ms in zip(program.kernels, watch.kernel_ms, strict=True)
        ]
        profile = profiler.FusionProfile(
            kernels,
            segments=len(kernels) + sum(isinstance(step, Call) for step in plan.steps),
            host_time_ms=host_ms,
            compile_time_ms=self._compile_ms,
            input_bytes=size(step.buffer for step in plan.steps if isinstance(step, Input)),
            output_bytes=size(plan.results),
        )
        self._compile_ms = 0.0
        for listener in profiler.listening:
            listener._latest = profile
        return results
