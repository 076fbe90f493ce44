"""Times GPU work alone: L2 is cold, and every launch is queued before the clock starts."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_RUNS = 15
_ENOUGH = 50_000  # µs, after which three runs will do
_SPIN_CYCLES = 2_000_000  # about 1 ms
_REST = 0.2  # seconds


class Stopwatch:
    def __init__(self, copy_rate: float | None = None) -> None:
        self._flush = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda").view(torch.float32)
        self.copy_rate = copy_rate or self._time_a_copy()  # bytes a µs

    def _time_a_copy(self) -> float:
        source = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
        target = torch.empty_like(source)
        return 2 * source.numel() / self.time(lambda: target.copy_(source))

    def time(self, work: Callable[[], object], runs: int = _RUNS) -> float:
        """The median, in microseconds."""
        times = []
        for _ in range(runs):
            times.append(self._once(work))
            if len(times) >= 3 and sum(times) > _ENOUGH:
                break
        return statistics.median(times)

    def in_turn(self, works: Sequence[Callable[[], object]], runs: int = _RUNS) -> list[float]:
        """For tensor cores, which draw enough power to slow whatever is timed next."""
        time.sleep(_REST)
        rounds = [[self._once(work) for work in works] for _ in range(runs)]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    def _once(self, work: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._flush.sum()
        torch.cuda._sleep(_SPIN_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def floor(self, tensors: Iterable[Tensor]) -> float:
        """The time in which a copy moves as many bytes as these tensors hold."""
        return sum(map(stored_bytes, tensors)) / self.copy_rate

    def describe(self) -> str:
        device = torch.cuda.get_device_name()
        return f"{device}, torch {torch.__version__}, copy {self.copy_rate / 1e6:.2f} TB/s"


def stored_bytes(tensor: Tensor) -> int:
    """An expanded axis counts once."""
    extents = (n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(extents) * tensor.element_size()


def wall_time(work: Callable[[], object]) -> float:
    """In seconds, until the device is done."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def extra_memory(work: Callable[[], list[Tensor]]) -> int:
    """The most bytes that `work` holds beyond what it returns."""
    torch.cuda.reset_peak_memory_stats()
    outputs = work()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del outputs
    return extra


@contextmanager
def empty_caches() -> Iterator[None]:
    """Point every compiler's disk cache at a fresh folder, for this process and its children."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in ("FUSERMLIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name.lower())
        yield
