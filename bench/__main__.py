"""Times the speed suite on the GPU beside a device copy and the peers, and checks every result."""

import argparse
import dataclasses
import json
import statistics
import sys
from pathlib import Path

import torch

from bench.measuring import OURS, PEERS, Measurement, cell, kernel_summary, measure
from bench.reference_times import best_time
from bench.timing import Stopwatch, empty_caches
from bench.workloads import WORKLOADS, Workload

Row = dict[str, Measurement]

_LEGEND = """\
Times in µs. share: of a copy's rate. /best: over the best peer's reference time (H100).
first: first call, in s. extra: MB beyond inputs and outputs. registers: a kernel, !bytes spilled.\
"""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or families; all by default")
    parser.add_argument("--peers", default=",".join(PEERS), help="default: %(default)s")
    parser.add_argument("--dynamic", action="store_true", help="declare every size -1")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    arguments = parser.parse_args()
    arguments.peers = [peer for peer in arguments.peers.split(",") if peer]
    known = dict.fromkeys([w.family for w in WORKLOADS] + [w.name for w in WORKLOADS])
    for given, choices in ((arguments.names, known), (arguments.peers, PEERS)):
        for name in given:
            if name not in choices:
                parser.error(f"unknown name {name!r}; choose from {', '.join(choices)}")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    return arguments


def _over_best(name: str, ours: Measurement) -> float | None:
    best = best_time(name)
    return ours.time / best if ours.time and best else None


def _print_row(name: str, row: Row) -> None:
    ours = row[OURS]
    extra = None if ours.extra_bytes is None else ours.extra_bytes / 1e6
    line = f"{name:26}{cell(ours.time, '.1f', 8)}{cell(ours.share, '.0%', 6)}"
    line += cell(_over_best(name, ours), ".2f", 6)
    line += "".join(cell(row[peer].time, ".1f", 9) for peer in row if peer != OURS)
    line += f"{cell(ours.first_call, '.2f', 6)}{cell(extra, '.1f', 7)}{len(ours.kernels):8}"
    print(f"{line}  {kernel_summary(ours.kernels)}", flush=True)
    for compiler, found in row.items():
        if found.error:
            print(f"    {compiler} FAILED: {found.error}", flush=True)


def _print_means(workloads: list[Workload], rows: dict[str, Row], compilers: list[str]) -> None:
    large = [w.name for w in workloads if w.family not in ("small", "extra")]
    for compiler in compilers:
        done = [rows[name][compiler] for name in large if rows[name][compiler].time]
        if done:
            share = statistics.geometric_mean(found.share for found in done)
            first = statistics.median(found.first_call for found in done)
            print(
                f"{compiler}: {share:.1%} of copy (geometric mean of {len(done)} of {len(large)}"
                f" large workloads), median first call {first:.2f} s"
            )
    ratios = [ratio for name in large if (ratio := _over_best(name, rows[name][OURS]))]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"{OURS} over the best reference time: {mean:.3f}, at worst {max(ratios):.2f}")


def main() -> int:
    arguments = _arguments()
    names, compilers = arguments.names, [OURS, *arguments.peers]
    workloads = [w for w in WORKLOADS if not names or w.name in names or w.family in names]
    stopwatch = Stopwatch()
    peers = "".join(f"{peer:>9}" for peer in arguments.peers)
    print(f"{stopwatch.describe()}\n{_LEGEND}")
    print(f"{'workload':26}    time share /best{peers} first  extra kernels  registers")
    rows: dict[str, Row] = {}
    for workload in workloads:
        torch.manual_seed(1)
        inputs = workload.inputs("cuda")
        rows[workload.name] = {
            compiler: measure(workload, inputs, compiler, stopwatch, dynamic=arguments.dynamic)
            for compiler in compilers
        }
        _print_row(workload.name, rows[workload.name])
        if arguments.json:  # after each row: a kernel that faults ends the process
            figures = {"machine": stopwatch.describe(), "dynamic": arguments.dynamic, "rows": rows}
            arguments.json.write_text(json.dumps(figures, indent=1, default=dataclasses.asdict))
    _print_means(workloads, rows, compilers)
    return int(any(found.error for row in rows.values() for found in row.values()))


if __name__ == "__main__":
    with empty_caches():
        sys.exit(main())
