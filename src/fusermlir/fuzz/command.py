"""What the commands of both fuzzers share."""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

PATIENCE = 120  # seconds for one seed, besides shrinking, before its worker counts as lost


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def common_parser(module: str, description: str, noun: str) -> argparse.ArgumentParser:
    """`noun` is what a seed stands for."""
    parser = argparse.ArgumentParser(
        f"python -m {module}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--seed", type=at_least(0), default=0, help=f"the first seed; each {noun} has its own")
    add("--count", type=at_least(1), default=100, help=f"{noun}s to try")
    add("--device", choices=("sim", "cuda"), default="sim", help="where kernels run")
    add("--jobs", type=at_least(1), default=1, help="worker processes")
    add("--seconds", type=float, default=float("inf"), help=f"start no {noun} after this long")
    add("--shrink-seconds", type=float, default=20, help="for each failure")
    add("--out", type=Path, default=Path("fuzz-failures"), help="where scripts are saved")
    add("--show", action="store_true", help=f"print the {noun}s as scripts, and run nothing")
    return parser


def timely_seeds(options: argparse.Namespace) -> Iterator[int]:
    deadline = time.monotonic() + options.seconds
    seeds = range(options.seed, options.seed + options.count)
    return itertools.takewhile(lambda _: time.monotonic() < deadline, seeds)


def verify_each_pass() -> None:
    """For the rest of this process, as invalid IR can give a right answer by luck."""
    os.environ["FUSERMLIR_VERIFY"] = "1"


def save(script: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script, encoding="utf-8")
    print(f"  saved as {path}", flush=True)


def run_command(main: Callable[[], int]) -> NoReturn:
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        status = 1
    sys.exit(status)
