"""Times work of many kinds through torch.compile, beside Inductor and eager, worst first."""

import argparse
import dataclasses
import importlib
import json
import os
import statistics
import sys
from pathlib import Path

from bench.contest import Row, contenders, contest
from bench.measuring import OURS, cell
from bench.timing import empty_caches

_LISTED = ("kinds", "workloads")
_GENERATED = ("fuzzed",)  # these have `workloads`, `source` and `summary`
_WORST = 15


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.breadth", description=__doc__)
    parser.add_argument("suite", choices=(*_LISTED, *_GENERATED))
    parser.add_argument("names", nargs="*", help="workloads or families; all by default")
    parser.add_argument("--peers", default="inductor,eager", help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="that compile at once")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    generated = parser.add_argument_group(" and ".join(_GENERATED))
    generated.add_argument("--count", type=int, metavar="N", help="time a sample of this size")
    generated.add_argument("--seed", type=int, default=0, metavar="S", help="of the sample")
    generated.add_argument("--show", nargs="+", metavar="NAME", help="print source; time nothing")
    arguments = parser.parse_intermixed_args()
    if arguments.suite in _LISTED and (arguments.count or arguments.seed or arguments.show):
        parser.error(f"--count, --seed and --show are for {generated.title}")
    if arguments.seed < 0 or (arguments.count is not None and arguments.count < 1):
        parser.error("--count must be positive, and --seed must not be negative")
    return arguments


def _lost(row: Row) -> float:
    """Microseconds over the floor."""
    ours = row[OURS]
    return ours.time * (1 - ours.share) if ours.time else float("inf")


def print_rows(rows: dict[str, Row]) -> None:
    names = list(next(iter(rows.values())))
    print(f"{'workload':34} share{''.join(f'{name:>11}' for name in names)}  extra MB")
    for workload, row in sorted(rows.items(), key=lambda item: -_lost(item[1])):
        ours = row[OURS]
        times = "".join(cell(found.time, ".1f", 11) for found in row.values())
        extra = cell(ours.extra_bytes and ours.extra_bytes / 1e6, ".1f", 8)
        kernels = " ".join(f"{k['name'].rpartition('_')[2]}:{k['time']:.0f}" for k in ours.kernels)
        print(f"{workload[:34]:34}{cell(ours.share, '.0%', 6)}{times}{extra}  {kernels[:100]}")
        for name, found in row.items():
            if found.error:
                print(f"    {name} FAILED: {found.error}")
    for name in names:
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


def print_losses_to_inductor(rows: dict[str, Row]) -> None:
    timed = ((name, row[OURS].time, row["inductor"].time) for name, row in rows.items())
    losses = [(ours - its, ours / its, name) for name, ours, its in timed if ours and its]
    for lost, ratio, name in sorted(losses, reverse=True)[:_WORST]:
        if ratio > 1.03:
            print(f"{name[:34]:34} {lost:9.1f} µs behind Inductor ({ratio:.2f} times its time)")


def main() -> int:
    arguments = _arguments()
    suite, names = importlib.import_module(f"bench.{arguments.suite}"), arguments.names
    if arguments.show:
        for name in arguments.show:
            print(suite.source(name) or sys.exit(f"{arguments.suite} has no workload {name}"))
        return 0
    generated = arguments.suite in _GENERATED
    pool = suite.workloads(names, arguments.count, arguments.seed) if generated else suite.WORKLOADS
    chosen = [w for w in pool if not names or {w.name, w.family} & set(names)]
    if not chosen:
        sys.exit(f"{arguments.suite} has no workload or family {', '.join(arguments.names)}")
    wanted = (OURS, *arguments.peers.split(","))
    rivals = {name: contender for name, contender in contenders().items() if name in wanted}
    rows, machine = contest(chosen, rivals, workers=arguments.workers, kernels=arguments.kernels)
    if not rows:
        sys.exit("nothing was timed: this needs a CUDA GPU")
    print(f"{machine}; times in µs")
    print_rows(rows)
    if "inductor" in rivals:
        print_losses_to_inductor(rows)
    if generated:
        print(*suite.summary(rows), sep="\n")
    if missing := [w.name for w in chosen if w.name not in rows]:
        print(f"lost with their worker: {', '.join(missing)}")
    if arguments.json:
        figures = {"machine": machine, "rows": rows}
        arguments.json.write_text(json.dumps(figures, indent=1, default=dataclasses.asdict))
    return int(bool(missing) or any(row[OURS].error for row in rows.values()))


if __name__ == "__main__":
    with empty_caches():
        sys.exit(main())
