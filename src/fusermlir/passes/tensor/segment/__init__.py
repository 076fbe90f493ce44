"""Cuts a fusion into kernels and library calls, and gives every tensor between them a buffer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import cast

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.cost import Work, floor, price
from fusermlir.dialects import host
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.remarks import listening, remark
from fusermlir.passes.tensor.segment.repeats import launches_of, store
from fusermlir.passes.tensor.segment.segmenter import Segmenter, prepare

_MOST_STORED = 3  # values, of those that a kernel would repeat


def _tried(
    program: host.ProgramOp, assembled: set[SSAValue], stored: SSAValue | None
) -> list[Work]:
    """With one more value stored. What the trial assumes of the sizes is lost with it."""
    copies: dict[SSAValue, SSAValue] = {}
    trial = program.clone(copies)
    if stored is not None:
        store(copies[stored])
    with listening(lambda op, text: None):
        Segmenter(trial, {copies[value] for value in assembled}).finish()
        found = launches_of(trial)
    trial.drop_all_references()
    return found


@dataclass(frozen=True)
class Segment(ProgramPass):
    """Cut the fusion into `ftensor.segment`s and library calls, by the bytes that sharing saves.

    Reductions and writes are grouped; what lies between them is recomputed, unless the cost model
    finds it cheaper passed on. A value that one kernel needs at several indices is stored if that
    is cheaper by the factor `gain`. Outputs get their layouts, and mere views launch nothing.
    """

    name = "segment"
    level = "tensor"
    gain: float = field(default=1.1, kw_only=True)

    def run(self, program: host.ProgramOp) -> None:
        if isinstance(program.block.last_op, host.ReturnOp):
            return
        assembled, target = prepare(program), program.target.data
        segmenter, launches = Segmenter(program, assembled), None
        for _ in range(_MOST_STORED):
            if not (repeated := segmenter.repeated()):
                break
            launches = launches or _tried(program, assembled, None)
            before, moved = price(launches, target), sum(work.dram for work in launches)
            tried = {
                value: _tried(program, assembled, value)
                for value, size in repeated.items()
                if floor(moved + size, target) * self.gain < before
            }
            best = min(tried, key=lambda value: price(tried[value], target), default=None)
            if best is None or (after := price(tried[best], target)) * self.gain >= before:
                break
            remark(
                cast("Operation", best.owner), f"stored: {after:.1f} µs, against {before:.1f} µs"
            )
            store(best)
            segmenter, launches = Segmenter(program, assembled), tried[best]
        segmenter.finish()
