"""Times products and attention beside the libraries. The contenders take turns, after a rest."""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from bench import attention, contractions, fresh_contractions
from bench.checking import Run, as_list
from bench.contest import Turns
from bench.measuring import OURS, cell, torch_backend
from bench.timing import Stopwatch, empty_caches
from bench.workloads import Workload
from fusermlir.catalog import parse_passes
from fusermlir.fuzz.workers import Lost, in_workers

SUITES = {
    "tuned": [w for w in contractions.WORKLOADS if w.family != "attention"],
    "fresh": fresh_contractions.WORKLOADS,
    "attention": attention.WORKLOADS,
}
_PEERS = ("inductor", "eager", "flex", "cudnn")
_SPELLINGS = {
    "portable": "choose-atoms{portable=true},chain-contractions{portable=true}",
    "generate": "",
}
_PATIENCE = 200  # seconds for one workload, its waits for the GPU included


@dataclasses.dataclass
class Entry:
    time: float | None = None  # µs
    share: float | None = None  # of a copy's rate
    error: float | None = None  # the largest of the results', against float32, by norm
    repeats: bool = False  # whether a second run gave the same bits
    first_call: float | None = None  # s
    failure: str | None = None


def options_of(contender: str) -> dict:
    """Ours by default, or a setting's value, or passes that stand in for those of their names."""
    if contender in (OURS, "library"):
        return {} if contender == OURS else {"products": contender}
    spelled = _SPELLINGS.get(contender, contender)
    changed = {step.name: step for step in parse_passes(spelled)} if spelled else {}
    forced = dict.fromkeys(("products", "attention"), "generate")
    if not changed:  # chosen passes are each verified, which would count in the first call
        return forced
    return forced | {"passes": lambda steps: [changed.get(s.name, s) for s in steps]}


def _compiled(workload: Workload, contender: str) -> Run:
    function = workload.function
    if contender == "inductor":
        function = torch.compile(function, dynamic=False)
    elif contender in ("flex", "cudnn"):
        function = attention.by_library(function, contender)
    elif contender != "eager":
        backend, options = torch_backend(OURS), options_of(contender)
        function = torch.compile(function, backend=backend, dynamic=False, options=options)
    return partial(_with_gradients, function)


def _with_gradients(function: Callable, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The first input also serves as the result's gradient."""
    results, learned = as_list(function(*inputs)), [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(results, learned, inputs[0].detach()) if learned else ()
    return [x.detach() for x in (*results, *grads)]


@cache
def _stopwatch(copy_rate: float) -> Stopwatch:
    return Stopwatch(copy_rate)


def _exact(workload: Workload, inputs: list[Tensor]) -> list[Tensor]:
    wide = [x.float() if x.is_floating_point() and x.element_size() == 2 else x for x in inputs]
    return _with_gradients(workload.function, wide)


def _race(
    workload: Workload, contenders: Sequence[str], turns: Turns, copy_rate: float
) -> dict[str, Entry]:
    torch.compiler.reset()
    torch.manual_seed(1)
    inputs, row, runs = workload.inputs("cuda"), {who: Entry() for who in contenders}, {}
    for who, entry in row.items():
        try:
            start, run = time.perf_counter(), _compiled(workload, who)
            run(inputs)
            torch.cuda.synchronize()
            entry.first_call, runs[who] = time.perf_counter() - start, run
        except NotImplementedError:  # the library has no such call
            pass
        except Exception as error:
            traceback.print_exc(limit=-3, file=sys.stderr)
            entry.failure = f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
    with turns.take():
        watch, exact = _stopwatch(copy_rate), _exact(workload, inputs)
        for who, run in runs.items():
            results = run(inputs)
            pairs = zip(results, exact, strict=True)
            row[who].error = max(float((x - y).norm() / y.float().norm()) for x, y in _wide(pairs))
            row[who].repeats = all(map(torch.equal, results, run(inputs)))
            floor = watch.floor([*workload.read_of(inputs), *results])
        times = watch.in_turn([partial(run, inputs) for run in runs.values()])
        for who, taken in zip(runs, times, strict=True):
            row[who].time, row[who].share = taken, floor / taken
        del inputs, exact, results
        torch.cuda.empty_cache()
    return row


def _wide(pairs):
    return ((x.float(), y.float()) for x, y in pairs)


def in_worker(
    races: Sequence[tuple[str, Sequence[str]]], lock: str, copy_rate: float, number: int
) -> tuple:
    torch.set_num_threads(1)
    inductor_config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 64
    name, contenders = races[number]
    workload = next(w for suite in SUITES.values() for w in suite if w.name == name)
    try:
        return _race(workload, contenders, Turns(lock), copy_rate), True
    except Exception as error:  # after a kernel's fault, this process can launch no more
        return Lost(" ".join(str(error).split())[:200]), False


def run_races(races: Sequence[tuple[str, Sequence[str]]], workers: int, patience=_PATIENCE):
    """Each race's workload, and its entries or else what was lost; as they come."""
    copy_rate = Stopwatch().copy_rate  # now, as workers' first calls would slow the copy
    with tempfile.NamedTemporaryFile() as lock:
        task = partial(in_worker, races, lock.name, copy_rate)
        for number, row in in_workers(task, range(len(races)), workers, patience):
            yield races[number][0], row


def _print_row(name: str, row: dict[str, Entry]) -> None:
    ours, least = next(iter(row.values())), row.get("eager", Entry()).error
    times = "".join(cell(entry.time, ".1f", 10) for entry in row.values())
    error = cell(ours.error / least if ours.error and least else None, ".2f", 7)
    first = cell(ours.first_call, ".1f", 6)
    print(f"{name[:28]:28}{times}{cell(ours.share, '.0%', 7)}{error}{first}")
    for who, entry in row.items():
        if entry.failure or not (entry.repeats or who in _PEERS):
            print(f"    {who}: {entry.failure or 'the bits differ from run to run'}")


def _print_means(rows: dict[str, dict[str, Entry]], suite: Sequence[Workload]) -> None:
    for family in dict.fromkeys(w.family for w in suite):
        gains = []
        for row in (rows[w.name] for w in suite if w.family == family and w.name in rows):
            ours, peers = next(iter(row.values())).time, (row[p].time for p in _PEERS if p in row)
            gains += [best / ours] if ours and (best := min(filter(None, peers), default=0)) else []
        if gains:
            mean = statistics.geometric_mean(gains)
            print(f"{family}: {mean:.2f} times as fast as the best peer, {min(gains):.2f} at least")


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.products", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="workloads or families; all by default")
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=[OURS, "generate", "portable", *_PEERS],
        help="those of the default, library, or passes such as 'schedule-products{rank=1}'",
    )
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there")
    arguments = parser.parse_args(words)
    wanted = set(arguments.names)
    suite = [w for w in SUITES[arguments.suite] if not wanted or {w.name, w.family} & wanted]
    if not suite or not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU" if suite else f"no workload or family {wanted}")
    print(torch.cuda.get_device_name(), "; times in µs, error beside eager's, first call in s")
    print(
        f"{'':28}{''.join(f'{who[-9:]:>10}' for who in arguments.contenders)}  share  error first"
    )
    rows = {}
    for name, row in run_races([(w.name, arguments.contenders) for w in suite], arguments.workers):
        if isinstance(row, Lost):
            print(f"{name}: {row.complaint}")
            continue
        rows[name] = row
        _print_row(name, row)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, default=dataclasses.asdict))
    _print_means(rows, suite)
    return int(len(rows) < len(suite))


if __name__ == "__main__":
    with empty_caches():
        sys.exit(main())
