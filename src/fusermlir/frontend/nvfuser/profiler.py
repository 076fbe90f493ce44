"""`PythonProfiler`: the times of a call, and of each of its kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from fusermlir.errors import FusionError


@dataclass(frozen=True)
class KernelProfile:
    name: str
    scheduler: str | None
    time_ms: float
    registers: int
    grid_str: str
    block_str: str


@dataclass(frozen=True)
class FusionProfile:
    kernel_profiles: list[KernelProfile]
    segments: int  # kernels and library calls
    host_time_ms: float  # of the launcher and its library calls, without the waits for kernels
    compile_time_ms: float
    input_bytes: int
    output_bytes: int

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)

    @property
    def effective_bandwidth_gbs(self) -> float:
        moved = self.input_bytes + self.output_bytes
        return moved / self.kernel_time_ms / 1e6 if self.kernel_time_ms else 0.0


class PythonProfiler:
    """Within its `with` block a definition's calls wait for each kernel, to time it."""

    def __init__(self, auto_scheduled: bool = False) -> None:
        self._latest: FusionProfile | None = None

    def __enter__(self) -> Self:
        listening.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        listening.remove(self)

    @property
    def profile(self) -> FusionProfile:
        """Of the latest call in the block."""
        if self._latest is None:
            raise FusionError("no fusion has been executed under this profiler")
        return self._latest


listening: list[PythonProfiler] = []
