"""Finds a maximum and the sum of exponentials below it in one pass over the data, not two."""

import math

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from fusermlir.analysis.tensor.matching import (
    arguments_of,
    constant_of,
    is_per_row,
    reduction_of,
    without_unit_views,
)
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import ReduceOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of
from fusermlir.passes.editing.rules import TensorPass, sweep


def _through_cast(value: SSAValue) -> SSAValue:
    return next(iter(arguments_of(without_unit_views(value), "cast")), value)


def _without_round_trip(peak: SSAValue, x: SSAValue) -> SSAValue:
    """The maximum of widened elements is not changed by a visit to their own narrow type."""
    narrow = _through_cast(peak)
    if dtype_of(narrow).is_narrow and dtype_of(narrow) is dtype_of(_through_cast(x)):
        return _through_cast(narrow)
    return peak


def _zeroed_if_infinite(shift: SSAValue) -> SSAValue | None:
    """The `peak` of `where(abs(peak) == inf, 0, peak)`, which is how logsumexp shifts."""
    match arguments_of(without_unit_views(shift), "where"):
        case (test, zero, peak) if constant_of(zero) == 0:
            tested = arguments_of(test, "isinf")
            if (sides := arguments_of(test, "eq")) and constant_of(sides[1]) == math.inf:
                tested = arguments_of(sides[0], "abs")
            return peak if tested == (peak,) else None
    return None


class _FuseMaxAndSum(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, ReduceOp) or op.combiner.data != "sum":
            return
        exponent = arguments_of(op.operands[0], "exp")
        difference = arguments_of(exponent[0], "sub") if exponent else ()
        if not difference or not is_per_row(difference[1], op):
            return
        x, shift = difference
        guarded = _zeroed_if_infinite(shift)
        maximum = reduction_of(_without_round_trip(guarded or shift, x), "max", x, op)
        if maximum is None:
            return
        early = Builder(maximum)
        peak, total = early.reduce("softmax", [x, early.constant(1, x)], op.axes.data)
        rewriter.replace(maximum, (), [peak])
        # The combiner gives 0 where the maximum is -inf, and NaN where it is inf.
        special, meaning = (-math.inf, math.nan) if guarded is None else (math.inf, math.inf)
        build = Builder(op)
        is_special = build("eq", peak, build.constant(special, x))
        rewriter.replace(op, (), [build("where", is_special, build.constant(meaning, x), total)])


class OnlineSoftmax(TensorPass):
    """Turn `max(x)` and `sum(exp(x - max(x)))` into one `softmax` reduction."""

    name = "online-softmax"

    def run_on(self, program: ProgramOp) -> None:
        sweep(program, _FuseMaxAndSum())
