"""Proves, access by access, how many lanes may move at once."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from fusermlir.analysis.iter_domain.geometry import Geometry, lanes_of
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import Expr, Facts, Guard, Relation, dense_strides, dot, equal, var
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.lower_to_loop.chunk_loads import may_overread

_CHUNK, _LANE = "wide.chunk", "wide.lane"


def _is_monotone(expr: Expr, facts: Facts) -> bool:
    """Whether `expr` only rises or only falls along the lane, so that its ends speak for all."""
    terms = expr.split_by({_LANE})[0].terms
    if len(terms) != 1 or len(terms[0][0]) != 1:
        return not terms
    atom = terms[0][0][0]
    if atom.is_call("div"):
        return facts.is_size(atom.args[1]) and _is_monotone(atom.args[0], facts)
    return not atom.args


@dataclass
class _SetWidth(RewritePattern):
    geometry: Geometry

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, fiter.AccessStage):
            width, ragged = self._widest(op)
            op.set(width=width, ragged=ragged)
            if isinstance(op, fiter.LoadOp):
                op.set(skewed=False)
                if width * dtype_of(op.result).itemsize <= 4:
                    self._try_skewed(op)
            rewriter.notify_op_modified(op)

    def _try_skewed(self, load: fiter.LoadOp) -> None:
        """Two wide loads and a shift beat eight narrow loads, but not four."""
        lanes, memory = lanes_of(load), self._memory(load)
        if lanes is None or memory is None or load.position.data == len(load.loops) or load.lookups:
            return
        (offset, width), name = memory, fiter.name_of(lanes)
        full = width * dtype_of(load.result).itemsize == WIDEST_ACCESS
        if full and width >= 8 and self.geometry.extent(lanes).constant == width:
            unit = name not in (offset - var(name)).variables
            if unit and may_overread(load, self.geometry):
                load.set(width=width, ragged=False, skewed=True)

    def _widest(self, stage: fiter.AccessStage) -> tuple[int, bool]:
        lanes, memory = lanes_of(stage), self._memory(stage)
        if lanes is None or memory is None or stage.position.data == len(stage.loops):
            return 1, False
        looked_up = (value.owner for value in getattr(stage, "lookups", ()))
        if any(isinstance(lookup, fiter.Stage) and lanes in lookup.axes for lookup in looked_up):
            return 1, False
        offset, most = memory
        count, guard = self.geometry.extent(lanes), self.geometry.frame(stage).guard(stage)
        while most > 1:
            if count.offset % most == 0:
                ragged = self._try(fiter.name_of(lanes), count // most, most, offset, guard)
                if ragged is not None:
                    return most, ragged
            most //= 2
        return 1, False

    def _try(self, lanes: str, chunks: Expr, width: int, offset: Expr, guard: Guard) -> bool | None:
        """Whether an access of this width is ragged; None if there can be none."""
        facts = self.geometry.facts.with_range(_LANE, width).with_range(_CHUNK, chunks)
        split = {lanes: var(_CHUNK) * width + var(_LANE)}
        start = facts.simplify(offset.substitute(split)) - var(_LANE)
        if _LANE in start.variables or not facts.prove(equal(start % width, 0)):
            return None
        conditions = facts.simplify_guard(c.substitute(split) for c in guard) or ()
        varying = [condition for condition in conditions if _LANE in condition.variables]
        if all(c.relation is Relation.GE and _is_monotone(c.expr, facts) for c in varying):
            return bool(varying)
        return None

    def _memory(self, stage: fiter.AccessStage) -> tuple[Expr, int] | None:
        """The offset that a stage touches in memory, and the most elements its alignment allows."""
        geometry = self.geometry
        if isinstance(stage, fiter.LoadOp | fiter.StoreOp):
            buffer = buffer_of(stage.buffer)
            scatters = isinstance(stage, fiter.StoreOp) and (stage.accumulate.data or stage.lookups)
            if scatters or stage.space.data is not Space.REGISTER or buffer.space is Space.PARAM:
                return None
            offset = geometry.frame(stage).resolve(dot(stage.index.data, buffer.strides), stage)
            return offset, min(buffer.align, WIDEST_ACCESS) // buffer.dtype.itemsize
        assert isinstance(stage, fiter.CopyOp)
        sides = [s for s in (stage, stage.source.owner) if isinstance(s, fiter.Stage)]
        held = [side for side in sides if side.space.data is not Space.REGISTER]
        if len(held) != 1:
            return None
        axes = geometry.buffer_axes(held[0])
        if held[0] is stage:
            frame = geometry.frame(stage)
            slot = tuple(frame.derive(axis, frame.values, stage) for axis in axes)
        else:
            slot = geometry.locate(stage, axes)
        strides = dense_strides([geometry.extent(axis) for axis in axes])
        return dot(slot, strides), WIDEST_ACCESS // dtype_of(stage.result).itemsize


@dataclass(frozen=True)
class AnalyzeVectorization(ProgramPass):
    """Set each access's `width`: the most lanes that have unit stride and an aligned start.

    Every path to a tensor is a load of its own, so one awkward read narrows no other. Where a guard
    may differ across the lanes the access is `ragged`.
    """

    name = "analyze-vectorization"
    level = "iter"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, fiter.KernelOp):
            pattern = _SetWidth(Geometry(kernel, program.facts()))
            PatternRewriteWalker(pattern, apply_recursively=False).rewrite_region(kernel.body)
