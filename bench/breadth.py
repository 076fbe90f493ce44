"""Times work of many kinds through torch.compile, beside Inductor and eager, worst first."""

import argparse
import dataclasses
import importlib
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch

from bench.checking import check
from bench.contest import CONTENDERS, Contest, Row
from bench.measuring import OURS, cell
from bench.timing import empty_caches
from bench.workloads import Workload

_LISTED = ("kinds", "applied", "workloads", "sweep")
_GENERATED = ("fuzzed", "harvested")  # these have `names`, `named`, `source` and `summary`
_WORST = 15


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.breadth", description=__doc__)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("suite", choices=(*_LISTED, *_GENERATED))
    parser.add_argument("names", nargs="*", help="workloads, families or models; all by default")
    parser.add_argument("--peers", default="inductor,eager", help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=cores, help="that compile at once")
    parser.add_argument("--seconds", type=float, help="stop after this long, with what is timed")
    parser.add_argument("--rows", type=int, metavar="N", help="print only the worst N")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures as they come")
    generated = parser.add_argument_group(" and ".join(_GENERATED))
    generated.add_argument("--count", type=int, metavar="N", help="time a sample of this size")
    generated.add_argument("--seed", type=int, default=0, metavar="S", help="of the sample")
    generated.add_argument("--show", nargs="+", metavar="NAME", help="print source; time nothing")
    arguments = parser.parse_intermixed_args(words)
    if arguments.suite in _LISTED and (arguments.count or arguments.seed or arguments.show):
        parser.error(f"--count, --seed and --show are for {generated.title}")
    amounts = (arguments.count, arguments.workers, arguments.seconds, arguments.rows)
    if arguments.seed < 0 or any(amount is not None and amount <= 0 for amount in amounts):
        parser.error("--seed must not be negative, and other numbers must be positive")
    arguments.peers = [peer for peer in arguments.peers.split(",") if peer]
    if not set(arguments.peers) <= set(CONTENDERS[1:]):
        parser.error(f"the peers are {' and '.join(CONTENDERS[1:])}")
    return arguments


def _lost(row: Row) -> float:
    """Microseconds over the floor."""
    ours = row[OURS]
    return ours.time * (1 - ours.share) if ours.time and not ours.error else float("inf")


def print_rows(rows: dict[str, Row], most: int | None) -> None:
    names = list(next(iter(rows.values())))
    print(f"{'workload':34} share{''.join(f'{name:>11}' for name in names)}  extra MB")
    for workload, row in sorted(rows.items(), key=lambda item: -_lost(item[1]))[:most]:
        ours = row[OURS]
        times = "".join(cell(found.time, ".1f", 11) for found in row.values())
        extra = cell(ours.extra_bytes and ours.extra_bytes / 1e6, ".1f", 8)
        kernels = " ".join(f"{k['name'].rpartition('_')[2]}:{k['time']:.0f}" for k in ours.kernels)
        print(f"{workload[:34]:34}{cell(ours.share, '.0%', 6)}{times}{extra}  {kernels[:100]}")
        for name, found in row.items():
            if found.error:
                print(f"    {name} FAILED: {found.error}")
        if ours.left_to_torch:
            print(f"    left to torch: {', '.join(ours.left_to_torch)}"[:200])


def print_means(rows: dict[str, Row]) -> None:
    for name in next(iter(rows.values())):
        timed = [row for row in rows.values() if row[name].time and row[OURS].time]
        if not timed:
            continue
        share = statistics.geometric_mean(row[name].share for row in timed)
        ratios = [row[OURS].time / row[name].time for row in timed]
        behind = (
            f"{sum(r > bound for r in ratios)} by {bound - 1:.0%}" for bound in (1.03, 1.1, 2)
        )
        rivalry = f"; we are behind on {', '.join(behind)}" * (name != OURS)
        print(f"{name}: {share:.1%} of copy (geometric mean of {len(timed)}){rivalry}")


def print_families(rows: dict[str, Row], suite: Sequence[Workload]) -> None:
    shares = defaultdict(list)
    for workload in suite:
        if workload.name in rows and (share := rows[workload.name][OURS].share):
            shares[workload.family].append(share)
    for family, found in shares.items():
        print(f"  {family}: {statistics.geometric_mean(found):.1%} of copy ({len(found)})")


def print_losses_to_inductor(rows: dict[str, Row]) -> None:
    timed = ((name, row[OURS].time, row["inductor"].time) for name, row in rows.items())
    losses = [(ours - its, ours / its, name) for name, ours, its in timed if ours and its]
    for lost, ratio, name in sorted(losses, reverse=True)[:_WORST]:
        if ratio > 1.03:
            print(f"{name[:34]:34} {lost:9.1f} µs behind Inductor ({ratio:.2f} times its time)")


def _listed(suite: str, name: str) -> Workload:
    return next(w for w in importlib.import_module(f"bench.{suite}").WORKLOADS if w.name == name)


def _contest(arguments: argparse.Namespace) -> Contest:
    suite, wanted = importlib.import_module(f"bench.{arguments.suite}"), arguments.names
    if arguments.suite in _GENERATED:
        names, find = suite.names(wanted, arguments.count, arguments.seed), suite.named
    else:
        names = [w.name for w in suite.WORKLOADS if not wanted or {w.name, w.family} & set(wanted)]
        find = partial(_listed, arguments.suite)
    if not names:
        sys.exit(f"{arguments.suite} has no workload or family {', '.join(wanted)}")
    contenders = (OURS, *dict.fromkeys(arguments.peers))
    return Contest(names, find, getattr(suite, "check", check), contenders, arguments.kernels)


def _write(path: Path, machines: set[str], rows: dict[str, Row]) -> None:
    """Whole or not at all, since the run may be stopped at any moment."""
    draft = path.with_name(f"{path.name}.part")
    figures = {"machines": sorted(machines), "rows": rows}
    draft.write_text(json.dumps(figures, default=dataclasses.asdict))
    draft.replace(path)


def main(words: Sequence[str] | None = None) -> int:
    arguments = _arguments(words)
    suite = importlib.import_module(f"bench.{arguments.suite}")
    if arguments.show:
        for name in arguments.show:
            print(suite.source(name) or sys.exit(f"{arguments.suite} has no workload {name}"))
        return 0
    contest = _contest(arguments)
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU")
    rows, machines = dict[str, Row](), set[str]()  # each worker measures a copy's rate
    results = contest.results(arguments.workers, arguments.seconds)
    with suppress(TimeoutError), closing(results):
        for name, row, machine in results:
            rows[name] = row
            machines.update([machine] if machine else [])
            if arguments.json:
                _write(arguments.json, machines, rows)
    if not rows:
        sys.exit("nothing was timed")
    if arguments.json:
        _write(arguments.json, machines, rows)
    print(
        *sorted(machines), f"{len(rows)} of {len(contest.names)} workloads; times in µs", sep="\n"
    )
    print_rows(rows, arguments.rows)
    if "inductor" in contest.contenders:
        print_losses_to_inductor(rows)
    print_means(rows)
    if arguments.suite in _GENERATED:
        print(*suite.summary(rows), sep="\n")
    else:
        print_families(rows, suite.WORKLOADS)
    return int(any(row[OURS].error for row in rows.values()))


if __name__ == "__main__":
    with empty_caches():
        sys.exit(main())
