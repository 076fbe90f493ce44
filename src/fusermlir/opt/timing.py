"""`--time-passes` and `--mlir-timing`: where the time went."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

Timings = Sequence[tuple[str, float]]


def pass_table(timings: Timings) -> str:
    total = sum(seconds for _, seconds in timings)
    return "\n".join(
        f"{seconds * 1000:9.2f} ms {seconds / (total or 1):5.0%}  {name}"
        for name, seconds in (*timings, ("total", total))
    )


def mlir_report(timings: Timings, total: float, *, longest_first: bool, as_json: bool) -> str:
    """In the form of MLIR's report, which scripts may read."""
    rest = total - sum(seconds for _, seconds in timings)
    if longest_first:
        sums: defaultdict[str, float] = defaultdict(float)
        for name, seconds in timings:
            sums[name] += seconds
        timings = sorted(sums.items(), key=lambda pair: -pair[1])
    rows = [(n, s, 100 * s / total) for n, s in (*timings, ("Rest", rest), ("Total", total))]
    if as_json:
        return json.dumps(
            [{"wall": {"duration": s, "percentage": p}, "name": n} for n, s, p in rows]
        )
    rule = f"==={'-' * 73}==="
    return "\n".join(
        [
            *(rule, "... Execution time report ...".center(len(rule)).rstrip(), rule),
            f"  Total Execution Time: {total:.4f} seconds\n",
            "  ----Wall Time----  ----Name----",
            *(f"{seconds:10.4f} ({share:5.1f}%)  {name}" for name, seconds, share in rows),
        ]
    )
