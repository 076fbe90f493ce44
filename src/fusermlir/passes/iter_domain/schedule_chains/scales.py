"""Folds the scale of a chain's scores into their exponentials, which saves two instructions."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.masks import number_of, parts_of
from fusermlir.dialects import iter_domain as fiter
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter

_SCALES = 2.0**-60, 2.0**60  # whose products and reciprocals stay normal


def _unscaled(scores: SSAValue, emit: StageEmitter) -> tuple[SSAValue, float] | None:
    """Masked scores before a positive factor, and that factor.

    Not where a bias is added: beside the least float, the shift's rounding would be all there is.
    """
    function, operands = parts_of(scores)
    numbers = list(map(number_of, operands))
    if isinstance(scores.owner, fiter.ContractOp) or function in ("tanh", "tanh_approx"):
        return scores, 1.0
    fills = [number in (0, -math.inf) for number in numbers]  # which no scale changes
    if function in ("select", "where") and fills[1:].count(True) == 1:
        own = 2 if fills[1] else 1
        if found := _unscaled(operands[own], emit):
            changed = [found[0] if n == own else x for n, x in enumerate(operands)]
            return scores if found[0] is operands[own] else emit(function, *changed), found[1]
    if function in ("mul", "div", "div_approx"):
        own = int(function == "mul" and numbers[0] is not None)
        factor = numbers[1 - own] or 0
        if _SCALES[0] < factor < _SCALES[1] and (found := _unscaled(operands[own], emit)):
            return found[0], found[1] * (factor if function == "mul" else 1 / factor)
    return None


def fold_scales(schedule: Schedule) -> None:
    """`exp(scores * scale - shift)` becomes a power of two of one multiply-add."""
    for stage in schedule.kernel.stages():
        function, operands = parts_of(stage.results[0]) if stage.results else ("", ())
        if function != "exp_flush" or parts_of(operands[0])[0] != "sub":
            continue
        scores, shift = parts_of(operands[0])[1]
        peaks = [use.operation for use in scores.uses if _is_maximum(use.operation)]
        emit = StageEmitter(schedule, peaks[0] if peaks else stage)
        if (found := _unscaled(scores, emit)) is None:
            continue
        raw, scale = found
        for peak in peaks:
            _scale_afterwards(schedule, peak, raw, scale)
        emit = StageEmitter(schedule, stage)
        offset = emit("mul", shift, emit.constant(-math.log2(math.e), shift))
        stage.operands[0] = emit("fma", raw, emit.constant(scale * math.log2(math.e), raw), offset)
        stage.set(function="exp2_flush")


def _is_maximum(op: object) -> bool:
    return isinstance(op, fiter.ReduceOp) and op.combiner.data == "max"


def _scale_afterwards(
    schedule: Schedule, peak: fiter.ReduceOp, raw: SSAValue, scale: float
) -> None:
    peak.operands[0], (result,) = raw, peak.results
    for use in list(result.uses):
        assert isinstance(use.operation, fiter.Stage)
        emit = StageEmitter(schedule, use.operation)
        use.operation.operands[use.index] = emit("mul", result, emit.constant(scale, result))
