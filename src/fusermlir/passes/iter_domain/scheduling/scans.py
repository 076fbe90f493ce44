"""Divides a placed scan into one for each level of threads and loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.iter_domain import name_of
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter
from fusermlir.scalars.combiners import COMBINERS


def _levels(axes: Sequence[SSAValue]) -> list[list[SSAValue]]:
    """Each hardware axis, and the loops between them, which a thread goes through in one run."""
    runs = groupby(axes, lambda axis: fiter.binding_of(axis).is_hardware and axis)
    return [list(run) for _, run in runs]


def scan_by_levels(schedule: Schedule, scan: fiter.ScanOp) -> None:
    """Scan the innermost level, and merge in an exclusive scan of each outer one's totals."""
    combiner, emit = scan.combiner.data, StageEmitter(schedule, scan)
    state: Sequence[SSAValue] = scan.inputs
    axes, parts = list(scan.axes), list[Sequence[SSAValue]]()
    for level in reversed(_levels(scan.combined)):
        properties: dict[str, Any] = {"combiner": combiner, "over": tuple(map(name_of, level))}
        exclusive = bool(parts) or scan.exclusive.data or fiter.binding_of(level[0]).is_hardware
        parts += [state] * (exclusive and not parts and not scan.exclusive.data)
        parts.append(
            schedule.add(fiter.ScanOp, state, axes, scan, exclusive=exclusive, **properties).results
        )
        state = schedule.add(fiter.ReduceOp, state, axes, scan, **properties).results
        axes = [axis for axis in axes if axis not in level]
    # From the outside in, so that only the last merge is one for each element.
    result = reduce(partial(COMBINERS[combiner].merge, emit), reversed(parts or [state]))
    for old, new in zip(scan.results, result, strict=True):
        old.replace_all_uses_with(new)
