"""Lowers a segment as `lower-to-iter` does, but gives each of the user's tensors a stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import OpResult, SSAValue

from fusermlir.analysis.tensor.index_walk import Request
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import tensor
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import shape_of
from fusermlir.index import Index
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import Chain, Plan, Step
from fusermlir.passes.tensor.lower_to_iter import SegmentLowering


class Sighting(NamedTuple):
    """A tensor of `shape`, whose axes have the plan's `roots`, is at `at` in the kernel."""

    roots: tuple[int, ...]
    at: Index
    shape: Index


class Anchor(NamedTuple):
    """What is known of a reduction, a scan or a store."""

    steps: tuple[Step, ...]
    sighting: Sighting


def _split_steps(chain: Chain) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """The steps up to the op itself, and those from it on."""
    own = next(n for n, step in enumerate(chain.steps) if step.kind in ("input", "compute"))
    return chain.steps[: own + 1], chain.steps[own + (chain.steps[own].kind == "input") :]


class MarkedLowering(SegmentLowering):
    """A mark is a `fiter.copy` that stands for one tensor at one index. A view has one too."""

    def __init__(self, segment: tensor.SegmentOp, program: ProgramOp, plan: Plan) -> None:
        super().__init__(segment, program)
        self._writes = [op for op in segment.block.ops if isinstance(op, tensor.WriteOp)]
        self._tensors = {v.name: (chain, v.roots) for chain in plan for v in chain.values}
        self._combining = {chain.combining.name: chain for chain in plan if chain.combining}
        self.marks: dict[fiter.Stage, Step] = {}
        self.anchors: dict[fiter.Stage, Anchor] = {}
        self.sightings: list[Sighting] = []  # producers first

    def run(self) -> None:
        super().run()
        stores = [stage for stage in self.kernel.stages() if isinstance(stage, fiter.StoreOp)]
        for write, store in zip(self._writes, stores, strict=True):
            if write.value.name_hint in self._tensors:
                chain, roots = self._tensors[write.value.name_hint]
                sighting = Sighting(roots, write.at.data, shape_of(write.value))
                self.anchors[store] = Anchor(chain.steps[-1:], sighting)

    def _compute(self, request: Request) -> SSAValue:
        result, value = super()._compute(request), request.value
        if value.name_hint not in self._tensors:
            return result
        assert isinstance(value, OpResult)
        chain, roots = self._tensors[value.name_hint]
        self.sightings.append(Sighting(roots, request.at, shape_of(value)))
        if isinstance(value.op, tensor.ReadOp) and chain.steps[0].kind != "input":
            return result  # an earlier kernel computed it
        for step in _split_steps(chain)[1]:
            unique = f"{step.name}{request.at}"
            mark = self._stage(fiter.CopyOp, [result], value.op.location, unique=unique)
            assert isinstance(mark, fiter.CopyOp)
            result, self.marks[mark] = named(mark.result, step.name), step
            if step.space != Space.REGISTER:  # each reader's own load, which may be wide
                result = self._stage(fiter.CopyOp, [result], value.op.location).results[0]
        return result

    def _combine(self, op: CombiningOp) -> Sequence[SSAValue]:
        results, chain = super()._combine(op), self._combining.get(op.results[0].name_hint or "")
        stage = results[0].owner
        if isinstance(stage, fiter.CombiningStage) and chain and chain.combining and op.at:
            sighting = Sighting(chain.combining.roots, op.at.data, op.domain)
            self.anchors.setdefault(stage, Anchor(_split_steps(chain)[0], sighting))
        return results
