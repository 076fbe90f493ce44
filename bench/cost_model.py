"""Times the schedulers' candidates, and fits the cost model's `Speeds` to what they took.

`measure` needs a GPU and `.mlir` files of the tensor level, as `program.ir("tensor")` gives.
`fit` needs neither: it reads what `measure` wrote.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from fusermlir.analysis.cost import Work, price
from fusermlir.analysis.iter_domain.work import work_of
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import DEFAULT_TARGET, Speeds
from fusermlir.errors import FusionError
from fusermlir.passes.base import kernels
from fusermlir.passes.iter_domain.max_inline_position import MaxInlinePosition
from fusermlir.passes.runner import run_passes
from fusermlir.runtime import load
from fusermlir.runtime.specialise.layouts import only_program
from fusermlir.runtime.specialise.tuning import choosers, rivals

# The clock, a copy's rate, and what the segmenter and the products' tilings rest on too.
_FIXED = ("cycles_per_us", "dram_byte", "launch", "next_launch", "instruction", "logic")
_FOLDS = 4
_BLUR = 0.02  # prices this close are taken to be about as likely to win


def _launches(compilation) -> list[dict]:
    module, passes = compilation.source(), compilation.passes
    run_passes(module, passes[: passes.index(MaxInlinePosition())], verify=False)
    scheduled = kernels(only_program(module), fiter.KernelOp)
    return [dataclasses.asdict(work_of(kernel)) for kernel in scheduled]


def _candidates(path: Path, most: int) -> list[tuple[dict, object]]:
    first = load(path)._compilation
    found = [first, *(r for name in choosers(first) for r in rivals(first, name, most))]
    return [
        (
            {
                "program": path.stem,
                "ranks": each.ranks,
                "schedules": [step.reason for step in each.plan.launches],
                "registers": [(b.registers, b.spill_bytes) for b in each.binaries()],
                "launches": _launches(each),
            },
            each,
        )
        for each in found
    ]


def _work(paths, arguments, taken, gpu, deadline) -> None:
    from bench.timing import Stopwatch
    from fusermlir.backend_nvptx import driver
    from fusermlir.runtime.launch.rehearsal import Stage

    watch = None
    while time.time() < deadline:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(paths):
            return
        try:
            candidates, device = _candidates(paths[number], arguments.rivals), driver.device(0)
            with gpu, device.current(), arguments.figures.open("a") as figures:
                watch, stage = watch or Stopwatch(), Stage(device)
                for row, compilation in candidates:
                    row["time"] = watch.time(compilation.rehearsal(stage), runs=5)
                    print(json.dumps(row, default=float), file=figures)
        except FusionError as error:
            print(f"{paths[number]}: {error}", file=sys.stderr)


def measure(arguments: argparse.Namespace) -> None:
    fork = multiprocessing.get_context("fork")
    deadline = time.time() + arguments.seconds
    shared = (arguments.programs, arguments, fork.Value("i", 0), fork.Lock(), deadline)
    crew = [fork.Process(target=_work, args=shared) for _ in range(os.cpu_count())]
    for worker in crew:
        worker.start()
    for worker in crew:
        worker.join()


class Figures:
    """The candidates of each program, which is weighed as one however many they are."""

    def __init__(self, programs: list[list[dict]]) -> None:
        self.programs = programs
        self._works = [[[Work(**w) for w in row["launches"]] for row in rows] for rows in programs]

    def errors(self, speeds: Speeds) -> list[np.ndarray]:
        """The logarithm of each price over its time."""
        return [
            np.log([price(w, DEFAULT_TARGET, speeds) for w in works]) - np.log(_times(rows))
            for works, rows in zip(self._works, self.programs, strict=True)
        ]

    def loss(self, speeds: Speeds) -> float:
        """The errors, and more so the time that is lost by trusting the prices."""
        losses = []
        for rows, errors in zip(self.programs, self.errors(speeds), strict=True):
            times = np.log(_times(rows))
            chances = np.exp((min(times + errors) - times - errors) / _BLUR)
            lost = chances @ times / chances.sum() - times.min()
            losses.append(np.mean(abs(errors) + abs(errors - np.median(errors))) + 4 * lost)
        return float(np.mean(losses))

    def fitted(self, speeds: Speeds) -> Speeds:
        """By a search along one figure after another, in ever smaller steps."""
        least = self.loss(speeds)
        for factor in (2, 2, 1.4, 1.4, 1.2, 1.1, 1.05):
            for name, value in dataclasses.asdict(speeds).items():
                for other in () if name in _FIXED else (value * factor, value / factor):
                    tried = dataclasses.replace(speeds, **{name: float(f"{other:.3g}")})
                    if (loss := self.loss(tried)) < least:
                        speeds, least = tried, loss
        return speeds


def _times(rows: list[dict]) -> np.ndarray:
    return np.array([row["time"] for row in rows])


def _report(title: str, programs: list[list[dict]], errors: list[np.ndarray]) -> None:
    off = np.exp(abs(np.concatenate(errors))) - 1
    times = list(map(_times, programs))
    lost = [t[np.argmin(t * np.exp(e))] / t.min() - 1 for t, e in zip(times, errors, strict=True)]
    print(
        f"{title}: off by {np.median(off):.1%} in the median and {np.quantile(off, 0.9):.1%} at the"
        f" 90th percentile; the cheapest is {np.mean(lost):.1%} slower than the fastest on average"
    )


def fit(arguments: argparse.Namespace) -> None:
    grouped = defaultdict(list)
    for row in map(json.loads, arguments.figures.read_text().splitlines()):
        grouped[row["program"]].append(row)
    programs, speeds = [grouped[name] for name in sorted(grouped)], DEFAULT_TARGET.speeds
    print(f"{sum(map(len, programs))} candidates of {len(programs)} programs")
    _report("as it is", programs, Figures(programs).errors(speeds))
    if arguments.check:
        return
    unseen, errors = [], []
    for fold in range(_FOLDS):
        seen = Figures([rows for n, rows in enumerate(programs) if n % _FOLDS != fold])
        unseen += programs[fold::_FOLDS]
        errors += Figures(programs[fold::_FOLDS]).errors(seen.fitted(speeds))
    _report("fitted, on programs left out", unseen, errors)
    print(Figures(programs).fitted(speeds))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.cost_model", description=__doc__)
    commands = parser.add_subparsers(required=True)
    measuring, fitting = commands.add_parser("measure"), commands.add_parser("fit")
    for command, run in ((measuring, measure), (fitting, fit)):
        command.add_argument("figures", type=Path, help="a file with a line for each candidate")
        command.set_defaults(run=run)
    measuring.add_argument("programs", type=Path, nargs="+")
    measuring.add_argument("--rivals", type=int, default=6, help="of each scheduler's choice")
    measuring.add_argument("--seconds", type=float, default=3600, help="to start new programs for")
    fitting.add_argument("--check", action="store_true", help="only report the error")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
