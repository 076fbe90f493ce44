"""The command: many seeds, and a summary of what they reached and what failed."""

import argparse
from collections import Counter
from collections.abc import Sequence
from functools import partial

from fusermlir.fuzz.command import (
    PATIENCE,
    at_least,
    common_parser,
    save,
    timely_seeds,
    verify_each_pass,
)
from fusermlir.fuzz.generator import DEFAULT_BUDGET
from fusermlir.fuzz.trial import Failure, Outcome, Settings, case_of, device_works, try_seed
from fusermlir.fuzz.workers import Lost, in_workers

_BY_HAND = 600  # elements; a loop that a random schedule leaves unbound is serial


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    budget = min(options.elements, _BY_HAND) if options.hand else options.elements
    settings = Settings(
        *(options.device, budget, options.shrink_seconds),
        assemble=options.assemble,
        hand=options.hand,
        products=options.products,
        attention=options.attention,
        candidates=options.candidates,
        compile_only=options.compile_only,
    )
    seeds = range(options.seed, options.seed + options.count)
    if options.show:
        print("\n".join(case_of(seed, settings).script(settings.device) for seed in seeds))
        return 0
    failures: dict[str, list[int]] = {}
    schedulers: Counter[str] = Counter()
    count = elements = undecided = refused = 0
    task, patience = partial(_try, settings), PATIENCE + settings.shrink_seconds
    for seed, outcome in in_workers(task, timely_seeds(options), options.jobs, patience):
        if isinstance(outcome, Lost):
            message = f"{outcome.complaint}; --show prints the fusion"
            outcome = Outcome(Failure(outcome.complaint, message))
        count += 1
        refused += outcome.refused
        elements += outcome.elements
        undecided += outcome.undecided
        schedulers.update(outcome.schedulers)
        if outcome.failure is not None:
            failures.setdefault(outcome.failure.kind, []).append(seed)
            print(f"seed {seed}: {outcome.failure.message}", flush=True)
        if outcome.script:
            save(outcome.script, options.out / f"seed_{seed}.py")
    print(f"{count} fusions on {settings.device}: {sum(map(len, failures.values()))} failed")
    if settings.hand:
        print(f"{refused} of their schedules were refused")
    print(f"{elements} elements compared, of which rounding left {undecided} undecided")
    print("kernels:", ", ".join(f"{n} {name}" for name, n in schedulers.most_common()) or "none")
    for kind, failed in failures.items():
        print(f"{kind}\n  seeds {', '.join(map(str, sorted(failed)))}")
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    description = "Compares random fusions with the tensor evaluator, and shrinks failures."
    parser = common_parser("fusermlir.fuzz", description, "fusion")
    add = parser.add_argument
    add("--elements", type=at_least(256), default=DEFAULT_BUDGET, help="the size of large tensors")
    add("--assemble", action="store_true", help="put each kernel through NVRTC, also on sim")
    add("--candidates", action="store_true", help="take other schedules than the favourites")
    add("--compile-only", action="store_true", help="run nothing, so that --elements can be large")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--hand", action="store_true", help="schedule small fusions by hand, at random")
    add("--products", action="store_true", help="begin with a matrix product, and generate it")
    add("--attention", action="store_true", help="begin with attention")
    return parser


def _try(settings: Settings, seed: int) -> tuple[Outcome, bool]:
    verify_each_pass()
    outcome = try_seed(seed, settings)
    return outcome, outcome.failure is None or device_works(settings.device)
