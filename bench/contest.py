"""Runs many workloads through `torch.compile`: all compile at once, and are timed one by one."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from queue import Empty

import torch

from bench.checking import Run, as_list, check
from bench.measuring import OURS, Measurement, torch_backend
from bench.timing import Stopwatch, extra_memory, wall_time
from bench.workloads import Workload

Contender = Callable[[Callable], Callable]  # from a function to its compiled form
Row = dict[str, Measurement]


def compiled_by(compiler: str, **options: object) -> Contender:
    backend = torch_backend(compiler)
    return partial(torch.compile, backend=backend, dynamic=False, options=options or None)


def contenders() -> dict[str, Contender]:
    return {OURS: compiled_by(OURS), "inductor": compiled_by("inductor"), "eager": lambda f: f}


@contextmanager
def _recording_failure(found: Measurement):
    try:
        yield
    except Exception as error:
        found.error = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:200]
        if not isinstance(error, AssertionError) or not str(error):
            traceback.print_exc(limit=-4, file=sys.stderr)


def _prepare(workload: Workload, rivals: Mapping[str, Contender]) -> tuple[Row, dict[str, Run]]:
    row, runs = {name: Measurement() for name in rivals}, {}
    inputs = workload.inputs("cuda")
    for name, contender in rivals.items():
        with _recording_failure(row[name]):
            function = contender(workload.function)
            row[name].first_call = wall_time(partial(function, *inputs))
            runs[name] = lambda inputs, function=function: as_list(function(*inputs))
            if name not in ("inductor", "eager"):
                check(workload, inputs, runs[name])
    return row, runs


def _kernels(run: Callable[[], object]) -> list[dict]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_time(run)
    return [{"name": e.name, "time": e.device_time} for e in profile.events() if e.device_time]


def _time(workload: Workload, row: Row, runs: dict[str, Run], watch: Stopwatch, kernels: bool):
    inputs = workload.inputs("cuda")
    for name, run in runs.items():
        found, work = row[name], partial(run, inputs)
        with _recording_failure(found):
            floor = watch.floor([*(workload.reads(*inputs) if workload.reads else inputs), *work()])
            found.extra_bytes, found.time = extra_memory(work), watch.time(work)
            found.share = floor / found.time
            found.kernels = _kernels(work) if kernels and name != "eager" else []


def _work(workloads, rivals, kernels, taken, compiled, gpu, results) -> None:
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = (
        1 << 20
    )
    mine = []
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(workloads):
            break
        torch.manual_seed(1)
        mine.append((workloads[number], *_prepare(workloads[number], rivals)))
        torch.cuda.empty_cache()
    if kernels:
        _kernels(lambda: None)  # the profiler is slow to start
    compiled.wait()
    with gpu:
        watch = Stopwatch()
        for workload, row, runs in mine:
            _time(workload, row, runs, watch, kernels)
            results.put((workload.name, row, watch.describe()))
        torch.cuda.empty_cache()


def contest(
    workloads: Sequence[Workload],
    rivals: Mapping[str, Contender],
    *,
    workers: int,
    kernels: bool = False,
) -> tuple[dict[str, Row], str]:
    """Each workload's row, and the machine. This process must not have used CUDA: it forks.

    A kernel that faults ends its worker, whose workloads then have no row.
    """
    fork = multiprocessing.get_context("fork")
    count = min(workers, len(workloads))
    compiled, results = fork.Barrier(count), fork.Queue()
    shared = (workloads, rivals, kernels, fork.Value("i", 0), compiled, fork.Lock(), results)
    crew = [fork.Process(target=_work, args=shared) for _ in range(count)]
    for worker in crew:
        worker.start()
    rows, machine, stand_ins = {}, "", set()
    while any(worker.is_alive() for worker in crew) or not results.empty():
        try:
            name, row, machine = results.get(timeout=0.2)
            rows[name] = row
        except Empty:
            for dead in {worker for worker in crew if worker.exitcode and not rows} - stand_ins:
                stand_ins.add(dead)
                fork.Process(target=compiled.wait, daemon=True).start()
    return {w.name: rows[w.name] for w in workloads if w.name in rows}, machine
