"""The command: many seeds, in worker processes so that a crash or a lost GPU costs only one."""

import argparse
import itertools
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path

from fusermlir.fuzz.generator import DEFAULT_BUDGET
from fusermlir.fuzz.trial import Failure, Outcome, Settings, case_of, device_works, try_seed

_PATIENCE = 120  # seconds for one seed, besides shrinking, before its worker counts as lost
_BY_HAND = 600  # elements; a loop that a random schedule leaves unbound is serial


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    budget = min(options.elements, _BY_HAND) if options.hand else options.elements
    settings = Settings(
        options.device, budget, options.shrink_seconds, assemble=options.assemble, hand=options.hand
    )
    seeds = range(options.seed, options.seed + options.count)
    if options.show:
        print("\n".join(case_of(seed, settings).script(settings.device) for seed in seeds))
        return 0
    deadline = time.monotonic() + options.seconds
    timely = itertools.takewhile(lambda _: time.monotonic() < deadline, seeds)
    failures: dict[str, list[int]] = {}
    schedulers: Counter[str] = Counter()
    count = elements = undecided = refused = 0
    for seed, outcome in _outcomes(timely, settings, options.jobs):
        count += 1
        refused += outcome.refused
        elements += outcome.elements
        undecided += outcome.undecided
        schedulers.update(outcome.schedulers)
        if outcome.failure is not None:
            failures.setdefault(outcome.failure.kind, []).append(seed)
            print(f"seed {seed}: {outcome.failure.message}", flush=True)
        if outcome.script:
            options.out.mkdir(parents=True, exist_ok=True)
            path = options.out / f"seed_{seed}.py"
            path.write_text(outcome.script, encoding="utf-8")
            print(f"  saved as {path}", flush=True)
    print(f"{count} fusions on {settings.device}: {sum(map(len, failures.values()))} failed")
    if settings.hand:
        print(f"{refused} of their schedules were refused")
    print(f"{elements} elements compared, of which rounding left {undecided} undecided")
    print("kernels:", ", ".join(f"{n} {name}" for name, n in schedulers.most_common()) or "none")
    for kind, failed in failures.items():
        print(f"{kind}\n  seeds {', '.join(map(str, sorted(failed)))}")
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    def at_least(least: int) -> Callable[[str], int]:
        def integer(text: str) -> int:
            if int(text) < least:
                raise argparse.ArgumentTypeError(f"must be at least {least}")
            return int(text)

        return integer

    parser = argparse.ArgumentParser(
        "python -m fusermlir.fuzz",
        description="Compares random fusions with the tensor evaluator, and shrinks failures.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--seed", type=at_least(0), default=0, help="the first seed; each fusion has its own")
    add("--count", type=at_least(1), default=100, help="fusions to try")
    add("--device", choices=("sim", "cuda"), default="sim", help="where kernels run")
    add("--jobs", type=at_least(1), default=1, help="worker processes")
    add("--seconds", type=float, default=float("inf"), help="start no fusion after this long")
    add("--elements", type=at_least(256), default=DEFAULT_BUDGET, help="the size of large tensors")
    add("--shrink-seconds", type=float, default=Settings.shrink_seconds, help="for each failure")
    add("--assemble", action="store_true", help="put each kernel through NVRTC, also on sim")
    add("--hand", action="store_true", help="schedule small fusions by hand, at random")
    add("--out", type=Path, default=Path("fuzz-failures"), help="where scripts are saved")
    add("--show", action="store_true", help="print the fusions as scripts, and run nothing")
    return parser


def _serve(pipe: Connection, settings: Settings) -> None:
    while True:
        outcome = try_seed(pipe.recv(), settings)
        healthy = outcome.failure is None or device_works(settings.device)
        pipe.send((outcome, healthy))


class _Worker:
    def __init__(self, settings: Settings) -> None:
        # A forked child could not use CUDA.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._settings = settings
        self._process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, seed: int) -> None:
        self.seed = seed
        self.deadline = time.monotonic() + _PATIENCE + self._settings.shrink_seconds
        self.pipe.send(seed)

    def collect(self) -> tuple[Outcome, bool]:
        """The outcome, and whether the worker can go on."""
        complaint = f"no answer within {_PATIENCE} seconds"
        if self.pipe.poll():
            try:
                outcome, healthy = self.pipe.recv()
                return outcome, healthy
            except (EOFError, ConnectionError):
                complaint = "the process died"
        return Outcome(Failure(complaint, f"{complaint}; --show prints the fusion")), False

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _outcomes(seeds: Iterable[int], settings: Settings, jobs: int) -> Iterator[tuple[int, Outcome]]:
    remaining = iter(seeds)
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while True:
            for seed in itertools.islice(remaining, jobs - len(busy)):
                busy.append(idle.pop() if idle else _Worker(settings))
                busy[-1].begin(seed)
            if not busy:
                return
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in [w for w in busy if w.pipe in ready or time.monotonic() > w.deadline]:
                outcome, healthy = worker.collect()
                busy.remove(worker)
                if healthy:
                    idle.append(worker)
                else:
                    worker.stop()
                yield worker.seed, outcome
    finally:
        for worker in idle + busy:
            worker.stop()
