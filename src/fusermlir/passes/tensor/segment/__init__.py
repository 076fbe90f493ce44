"""Cuts a fusion into kernels and library calls, and gives every tensor between them a buffer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import cast

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.cost import Work, floor, price
from fusermlir.analysis.sizes import Sizes as Sizes
from fusermlir.analysis.tensor.layouts import Layouts as Layouts
from fusermlir.analysis.tensor.layouts import as_view as as_view
from fusermlir.analysis.tensor.matching import scatters_in_place as scatters_in_place
from fusermlir.dialects import host
from fusermlir.dialects import tensor as tensor
from fusermlir.dialects.base import describe as describe
from fusermlir.dialects.base import named as named
from fusermlir.dialects.hardware import Space as Space
from fusermlir.dialects.schedule import required_matches as required_matches
from fusermlir.dialects.tensor.builder import Builder as Builder
from fusermlir.dialects.tensor.compute import CombiningOp as CombiningOp
from fusermlir.dialects.types import buffer_of as buffer_of
from fusermlir.dialects.types import buffer_type as buffer_type
from fusermlir.dialects.types import shape_of as shape_of
from fusermlir.dialects.types import tensor_of as tensor_of
from fusermlir.errors import FusionError as FusionError
from fusermlir.index import ONE as ONE
from fusermlir.index import ZERO as ZERO
from fusermlir.index import Index as Index
from fusermlir.index import dense_strides as dense_strides
from fusermlir.index import equal as equal
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.remarks import listening, remark
from fusermlir.passes.tensor.segment.anchors import Anchor as Anchor
from fusermlir.passes.tensor.segment.anchors import Group as Group
from fusermlir.passes.tensor.segment.groups import Grouper as Grouper
from fusermlir.passes.tensor.segment.heavy_cats import HeavyCats as HeavyCats
from fusermlir.passes.tensor.segment.host_plan import HostPlan as HostPlan
from fusermlir.passes.tensor.segment.long_cats import bundle_pieces as bundle_pieces
from fusermlir.passes.tensor.segment.long_cats import shortened as shortened
from fusermlir.passes.tensor.segment.narrow_cats import stack_narrow_pieces as stack_narrow_pieces
from fusermlir.passes.tensor.segment.origins import SMALL_BYTES as SMALL_BYTES
from fusermlir.passes.tensor.segment.origins import Origins as Origins
from fusermlir.passes.tensor.segment.repeats import launches_of, store
from fusermlir.passes.tensor.segment.repeats import most_repeated as most_repeated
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
