"""Measures what the host pays: a call, a first call, and kernels compiled for changing sizes."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from bench import workloads as w
from bench.fusions import define
from bench.timing import empty_caches, wall_time
from bench.workloads import WORKLOADS, Workload

_PARTS = ("execute", "first_call", "kernels")


def _host_time(work: Callable[[], object]) -> float:
    """Median µs a call, in bursts too short to fill the launch queue."""
    bursts = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            work()
        bursts.append((time.perf_counter() - start) / 200 * 1e6)
    return statistics.median(bursts)


def execute() -> None:
    workload = Workload("swiglu", "small", w.swiglu, w.rows(16, 1024, 2))
    inputs = workload.inputs("cuda")
    for dynamic in (False, True):
        fd = define(workload, inputs, dynamic)
        fd.execute(inputs)
        spent = _host_time(lambda fd=fd: fd.execute(inputs))
        sizes = "dynamic" if dynamic else "static"
        print(f"execute, one kernel with two inputs, {sizes} sizes: {spent:.1f} µs")
    x, y = inputs
    print(f"eager x + y: {_host_time(lambda: x + y):.1f} µs")


def _first_calls() -> dict[str, float]:
    """Seconds from the start of each definition to its result, in this process."""
    times = {}
    for workload in WORKLOADS:
        inputs = workload.inputs("cuda")
        times[workload.name] = wall_time(lambda x=inputs, w=workload: define(w, x).execute(x))
    return times


def first_call() -> None:
    command = [sys.executable, "-m", "bench.host", "--child"]
    for cache in ("an empty cache", "the disk cache"):
        child = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
        )
        times = json.loads(child.stdout.splitlines()[-1])
        slowest, (first, *_) = max(times, key=times.get), times.values()
        print(
            f"first call from {cache}: median {statistics.median(times.values()) * 1e3:.1f} ms,"
            f" at worst {times[slowest] * 1e3:.0f} ms ({slowest});"
            f" the process's first, with its lazy imports, {first * 1e3:.0f} ms"
        )


def kernels() -> None:
    workload = Workload("layer_norm", "row norm", w.layer_norm, w.rows(2000, 1024, 1, 2))
    x, *affine = inputs = workload.inputs("cuda")
    fd = define(workload, inputs, dynamic=True)
    expected = w.layer_norm(*(t.float() for t in inputs))
    sources = set()
    for count in range(1, len(x) + 1):
        (result,) = fd.execute([x[:count], *affine])
        torch.testing.assert_close(result.float(), expected[:count], rtol=2**-7, atol=1e-4)
        sources.update(kernel.cuda for kernel in fd.compile([x[:count], *affine]).kernels)
    print(f"layer norm with 1 to {len(x)} rows: {len(sources)} distinct kernels")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.host", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(_PARTS)}; all by default")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in _PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(_PARTS)}")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    if arguments.child:
        print(json.dumps(_first_calls()))
        return
    with empty_caches():
        for part in arguments.parts or _PARTS:
            globals()[part]()


if __name__ == "__main__":
    main()
