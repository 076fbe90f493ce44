"""The command: many seeds, with our faults counted apart from torch's own."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch

from fusermlir.fuzz.command import PATIENCE, common_parser, save, timely_seeds, verify_each_pass
from fusermlir.fuzz.torch_programs.comparison import Trial, Verdict
from fusermlir.fuzz.torch_programs.generator import generate
from fusermlir.fuzz.torch_programs.program import Program
from fusermlir.fuzz.torch_programs.shrinker import shrink
from fusermlir.fuzz.workers import Lost, in_workers


class Outcome(NamedTuple):
    blame: Literal["nobody", "us", "torch", "eager"]  # the last has no kernel on this device
    aspect: str = ""
    message: str = ""
    script: str = ""


def main(arguments: Sequence[str] | None = None) -> int:
    description = "Compares random programs under torch.compile with eager, and shrinks failures."
    parser = common_parser("fusermlir.fuzz.torch_programs", description, "program")
    parser.add_argument("--products", action="store_true", help="draw and generate products")
    parser.add_argument("--attention", action="store_true", help="begin with attention")
    options = parser.parse_args(arguments)
    draws = {"products": options.products, "attention": options.attention}
    if options.show:
        programs = (generate(seed, **draws) for seed in timely_seeds(options))
        print("\n".join(program.script(options.device) for program in programs))
        return 0
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    task = partial(_try_in_worker, options.device, options.shrink_seconds, draws)
    patience = PATIENCE + options.shrink_seconds
    seeds: dict[str, dict[int, str]] = defaultdict(dict)  # with their aspects, by who is to blame
    for seed, outcome in in_workers(task, timely_seeds(options), options.jobs, patience):
        if isinstance(outcome, Lost):
            outcome = Outcome("us", "lost", f"{outcome.complaint}; --show prints the program")
        seeds[outcome.blame][seed] = outcome.aspect
        if outcome.blame == "us":
            print(f"seed {seed}: {outcome.message}", flush=True)
        if outcome.script:
            save(outcome.script, options.out / f"torch_seed_{seed}.py")
    print(
        f"{sum(map(len, seeds.values()))} programs on {options.device}:"
        f" {len(seeds['us'])} faults of ours, {len(seeds['torch'])} of torch's own,"
        f" {len(seeds['eager'])} that eager torch could not run"
    )
    for blame, whose in (("us", "ours"), ("torch", "torch's")):
        for aspect in sorted(set(seeds[blame].values())):
            found = sorted(seed for seed, other in seeds[blame].items() if other == aspect)
            print(f"{whose}, {aspect}: seeds {', '.join(map(str, found))}")
    return 1 if seeds["us"] else 0


def try_seed(seed: int, device: str, shrink_seconds: float, **draws: bool) -> Outcome:
    program = generate(seed, **draws)
    verdict = _verdict(program, device)
    if verdict is None or verdict.fault is None:
        return Outcome("eager" if verdict is None else "nobody")
    fault, deadline = verdict.fault, time.monotonic() + shrink_seconds
    if verdict.is_torchs:
        return Outcome("torch", *fault)

    def fails(candidate: Program) -> bool:
        nonlocal fault
        found = _verdict(candidate, device) if time.monotonic() < deadline else None
        if not found or not found.fault or found.is_torchs or found.fault.aspect != fault.aspect:
            return False
        fault = found.fault
        return True

    script = shrink(program, fails).script(device)
    return Outcome("us", *fault, f"# Seed {seed}: {fault.message}\n\n{script}")


def _verdict(program: Program, device: str) -> Verdict | None:
    """None if eager torch cannot run the program on this device."""
    try:
        settings = program.dynamic, program.as_if_large, program.products
        trial = Trial(program.function(), program.calls, device, *settings)
    except RuntimeError:
        return None
    return trial.verdict()


def _try_in_worker(
    device: str, shrink_seconds: float, draws: dict[str, bool], seed: int
) -> tuple[Outcome, bool]:
    verify_each_pass()
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # torch logs what it then raises
    outcome = try_seed(seed, device, shrink_seconds, **draws)
    try:
        if device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError as error:  # after an illegal access, every later launch fails
        lost = Outcome("us", "lost", f"{str(error).splitlines()[0]}; --show prints the program")
        return outcome if outcome.blame == "us" else lost, False
    return outcome, True
