"""Times each kernel of a call, by standing between the launcher and the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

from fusermlir.backend_nvptx.driver import Device, Launch
from fusermlir.runtime.launch.launcher import Function


class Stopwatch:
    """A kernel with an empty grid is not launched, and its time stays 0."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.kernel_ms: list[float] = []
        self.waited_ms = 0.0  # by the host, for all of them

    def around(self, functions: Sequence[Function]) -> list[Function]:
        self.kernel_ms = [0.0] * len(functions)
        return [_Timed(function, self, number) for number, function in enumerate(functions)]


class _Timed:
    def __init__(self, function: Function, watch: Stopwatch, number: int) -> None:
        self._function, self._watch, self._number = function, watch, number

    def configure(self, *shape: Any) -> Launch:
        return partial(self._launch, self._function.configure(*shape))

    def _launch(self, launch: Launch, stream: Any, pointers: int, extra: int) -> tuple[int]:
        watch, start = self._watch, perf_counter()
        with watch.device.timing(stream) as elapsed:
            status = launch(stream, pointers, extra)
        watch.kernel_ms[self._number] = elapsed[0]
        watch.waited_ms += (perf_counter() - start) * 1e3
        return status
