"""Lowers a segment as `lower-to-iter` does, but gives each of the schedule's handles a stage."""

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
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Chain, Step
from fusermlir.passes.tensor.lower_to_iter import SegmentLowering


class IndexedTensor(NamedTuple):
    """A tensor of `shape`, whose axes have the schedule's `roots`, is at `at` in the kernel."""

    roots: Sequence[SSAValue]
    at: Index
    shape: Index


class LoweringByHandle(SegmentLowering):
    """A `fiter.copy` stands for each handle, a view's too, at each index that it is needed at."""

    def __init__(self, segment: tensor.SegmentOp, program: ProgramOp, chains: list[Chain]) -> None:
        super().__init__(segment, program)
        self._chains = {value: chain for chain in chains for value in chain.values}
        self._matches = {chain.match.tensor.data: chain for chain in chains}
        self.copies: dict[fiter.Stage, Step] = {}
        self.reductions_and_stores: dict[fiter.Stage, tuple[list[Step], IndexedTensor]] = {}
        self.tensors: list[IndexedTensor] = []  # producers first

    def run(self) -> None:
        super().run()
        writes = (op for op in self._segment.block.ops if isinstance(op, tensor.WriteOp))
        stores = (stage for stage in self.kernel.stages() if isinstance(stage, fiter.StoreOp))
        for write, store in zip(writes, stores, strict=True):
            if chain := self._chains.get(value := write.value):
                written = IndexedTensor(chain.values[value], write.at.data, shape_of(value))
                self.reductions_and_stores[store] = chain.steps[-1:], written

    def _compute(self, request: Request) -> SSAValue:
        result, value = super()._compute(request), request.value
        if (chain := self._chains.get(value)) is None:
            return result
        assert isinstance(value, OpResult)
        self.tensors.append(IndexedTensor(chain.values[value], request.at, shape_of(value)))
        is_input = chain.steps[chain.own].kind == "input"
        if isinstance(value.op, tensor.ReadOp) and not is_input:
            return result  # an earlier kernel computed it
        for step in chain.steps[chain.own + is_input :]:
            unique = f"{step.name}{request.at}"
            copy = self._stage(fiter.CopyOp, [result], value.op.location, unique=unique)
            assert isinstance(copy, fiter.CopyOp)
            result, self.copies[copy] = named(copy.result, step.name), step
            if step.space != Space.REGISTER:  # each reader's own load, which may be wide
                result = self._stage(fiter.CopyOp, [result], value.op.location).results[0]
        return result

    def _combine(self, op: CombiningOp) -> Sequence[SSAValue]:
        results, chain = super()._combine(op), self._matches.get(op.results[0].name_hint or "")
        if chain and len(chain.match.roots) != len(op.domain):
            complaint = f"it needs a root for each of the {len(op.domain)} axes of its input"
            raise chain.steps[chain.own].refusal(None, complaint)
        if isinstance(stage := results[0].owner, fiter.CombiningStage) and chain and op.at:
            combined = IndexedTensor(chain.match.roots, op.at.data, op.domain)
            self.reductions_and_stores.setdefault(stage, (chain.steps[: chain.own + 1], combined))
        return results
