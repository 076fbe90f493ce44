"""Runs one workload through one compiler, and records what happened."""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bench.checking import Run, as_list, check
from bench.fusions import define
from bench.timing import Stopwatch, extra_memory, wall_time
from bench.workloads import Workload

OURS = "fusermlir"
PEERS = ("eager", "inductor", "backend")  # the last is ours too, by way of torch.compile


@dataclass
class Measurement:
    time: float | None = None  # µs
    share: float | None = None  # of a copy's rate
    first_call: float | None = None  # s
    extra_bytes: int | None = None
    kernels: list[dict] = field(default_factory=list)
    error: str | None = None
    left_to_torch: list[str] = field(default_factory=list)  # ops, with the reasons


def measure(
    workload: Workload,
    inputs: Sequence[Tensor],
    compiler: str,
    stopwatch: Stopwatch,
    *,
    dynamic: bool = False,
    runs: int = 15,
) -> Measurement:
    """A failure is recorded, not raised, so that the other workloads still run."""
    found = Measurement()
    try:
        if compiler == OURS:
            definitions = []
            found.first_call = wall_time(
                lambda: definitions.append(define(workload, inputs, dynamic))
            )
            run = definitions[0].execute
        else:
            found.first_call, run = 0.0, _through_torch(workload, compiler, dynamic)
        found.first_call += wall_time(lambda: run(inputs))
        if compiler == OURS:
            found.kernels = [_describe(k) for k in definitions[0].compile(inputs).kernels]
        outputs = check(workload, inputs, run)
        floor = stopwatch.floor([*workload.read_of(inputs), *outputs])
        del outputs
        found.extra_bytes = extra_memory(lambda: run(inputs))
        found.time = stopwatch.time(lambda: run(inputs), runs)
        found.share = floor / found.time
    except Exception as error:
        found.error = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:200]
        if not isinstance(error, AssertionError) or not str(error):
            traceback.print_exc(limit=-4, file=sys.stderr)
    return found


def _through_torch(workload: Workload, compiler: str, dynamic: bool) -> Run:
    function = workload.function
    if compiler != "eager":
        torch.compiler.reset()
        function = torch.compile(
            function, backend=torch_backend(compiler), dynamic=dynamic, fullgraph=True
        )
    return lambda inputs: as_list(function(*inputs))


def torch_backend(compiler: str):
    """Ours as an object, so that a checkout that is not installed can be measured too."""
    if compiler == "inductor":
        return compiler
    import fusermlir.torch.compiler  # now, and not while a first call is timed

    return fusermlir.torch.backend


def _describe(kernel) -> dict:
    names = ("scheduler", "grid", "block", "registers", "spill_bytes")
    return {name: getattr(kernel, name) for name in names}


def kernel_summary(kernels: Sequence[dict]) -> str:
    """Registers a thread of each kernel, with the bytes spilled after a `!`."""
    return ",".join(
        f"{k['registers']}!{k['spill_bytes']}" if k["spill_bytes"] else str(k["registers"])
        for k in kernels
    )


def cell(value: float | None, spec: str, width: int) -> str:
    return ("-" if value is None else format(value, spec)).rjust(width)
