"""Runs many workloads through `torch.compile`: workers compile at once, and take turns to run."""

import fcntl
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from bench.checking import Run, as_list
from bench.measuring import OURS, Measurement, torch_backend
from bench.timing import Stopwatch, extra_memory, wall_time
from bench.workloads import Workload
from fusermlir.fuzz.workers import Lost, in_workers
from fusermlir.torch import reports

CONTENDERS = (OURS, "inductor", "eager")
Check = Callable[[Workload, Sequence[Tensor], Run], object]
Row = dict[str, Measurement]

_PATIENCE = 150  # seconds for one workload, its waits for the GPU included


class Result(NamedTuple):
    name: str
    row: Row
    machine: str | None


class Turns:
    """A lock on the GPU. It is a file's, so a worker that dies gives it up."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.waited = 0.0

    @contextmanager
    def take(self) -> Iterator[None]:
        with open(self._path) as file:
            start = time.perf_counter()
            fcntl.flock(file, fcntl.LOCK_EX)
            self.waited += time.perf_counter() - start
            yield


@dataclass(frozen=True)
class Contest:
    """It is sent to each worker, so `find` and `check` must pickle."""

    names: Sequence[str]
    find: Callable[[str], Workload]
    check: Check
    contenders: Sequence[str] = CONTENDERS
    kernels: bool = False  # whether to profile each kernel too
    device: str = "cuda"

    def results(self, workers: int, seconds: float | None = None) -> Iterator[Result]:
        """As they come. After `seconds`, the workloads that are under way are dropped."""
        with tempfile.NamedTemporaryFile() as lock, _alarm(seconds):
            task = partial(self._in_worker, lock.name)
            for number, found in in_workers(task, range(len(self.names)), workers, _PATIENCE):
                if isinstance(found, Lost):
                    row = {name: Measurement() for name in self.contenders}
                    row[OURS].error = f"its worker was lost: {found.complaint}"
                    found = Result(self.names[number], row, None)
                yield found

    def _in_worker(self, lock: str, number: int) -> tuple[Result, bool]:
        torch.set_num_threads(1)
        inductor_config.compile_threads = 1
        result = self.race(self.names[number], Turns(lock))
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # after a kernel's fault, this process can launch no more
            return result, False
        return result, True

    def race(self, name: str, turns: Turns) -> Result:
        workload, row = self.find(name), {who: Measurement() for who in self.contenders}
        torch.manual_seed(1)
        inputs, runs, machine = workload.inputs(self.device), dict[str, Run](), None
        for who, found in row.items():
            with _recording_failure(found):
                runs[who] = _compiled(workload, inputs, who, turns, found)
        if self.kernels:
            _start_profiler()
        with turns.take():
            with _recording_failure(row[OURS]):
                machine = _stopwatch().describe()
                if OURS in runs:
                    self.check(workload, inputs, runs[OURS])
            for who, run in runs.items():
                with _recording_failure(row[who]):
                    _time(workload, inputs, run, row[who])
                    if self.kernels and who != "eager":
                        row[who].kernels = _kernels(partial(run, inputs))
            del inputs
            with _recording_failure(row[OURS]):
                torch.cuda.empty_cache()  # or the workers together would fill the GPU
        return Result(name, row, machine)


@contextmanager
def _alarm(seconds: float | None) -> Iterator[None]:
    """Raises `TimeoutError`, wherever the main thread then is."""

    def ring(*_: object) -> None:
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@contextmanager
def _recording_failure(found: Measurement) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
        found.error = found.error or message
        if not isinstance(error, AssertionError) or not str(error):
            traceback.print_exc(limit=-4, file=sys.stderr)


def _compiled(
    workload: Workload, inputs: list[Tensor], who: str, turns: Turns, found: Measurement
) -> Run:
    function = workload.function
    if who != "eager":
        backend = _first_run_in_turn(torch._dynamo.lookup_backend(torch_backend(who)), turns)
        function = torch.compile(function, backend=backend, dynamic=False)
        reports(clear=True)
        waited = turns.waited
        found.first_call = wall_time(partial(function, *inputs)) - (turns.waited - waited)
        unfused = (x for report in reports() for x in report.unfused)
        found.left_to_torch = sorted({f"{x.op} ({x.reason})" for x in unfused})
    return lambda inputs: as_list(function(*inputs))


def _first_run_in_turn(backend: Callable, turns: Turns) -> Callable:
    """Inductor times its kernels' variants then, and would choose badly on a busy GPU."""

    def compile_graph(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable:
        run, has_run = backend(graph, examples), False

        def call(*arguments: Tensor) -> object:
            nonlocal has_run
            if has_run:
                return run(*arguments)
            has_run = True
            with turns.take():
                results = run(*arguments)
                torch.cuda.synchronize()
            return results

        return call

    return compile_graph


@cache
def _stopwatch() -> Stopwatch:
    return Stopwatch()


def _time(workload: Workload, inputs: list[Tensor], run: Run, found: Measurement) -> None:
    work, watch = partial(run, inputs), _stopwatch()
    floor = watch.floor([*workload.read_of(inputs), *work()])
    found.extra_bytes, found.time = extra_memory(work), watch.time(work)
    found.share = floor / found.time


@cache
def _start_profiler() -> None:
    """That takes seconds, which are not to be spent in turn."""
    _kernels(lambda: None)


def _kernels(work: Callable[[], object]) -> list[dict]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_time(work)
    on_gpu = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    kernels = (e for e in on_gpu if not e.is_user_annotation)
    return [{"name": e.name, "time": e.time_range.elapsed_us()} for e in kernels]
