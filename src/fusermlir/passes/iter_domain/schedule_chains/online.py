"""Makes a chain's softmax a running one: each step subtracts the maximum so far."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.iter_domain import Stage, name_of
from fusermlir.errors import ScheduleRefused
from fusermlir.passes.editing.ordering import put_in_order
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter


def exponent_of(softmax: fiter.ReduceOp) -> fiter.MapOp:
    """The `scores - max` that the second product's operand is made from."""
    for use in softmax.inputs[0].uses:
        op = use.operation
        if isinstance(op, fiter.MapOp) and op.function.data == "sub" and op.result.has_one_use():
            return op
    raise ScheduleRefused("a chain's softmax must weigh its values by exp(scores - max)")


def run_online(
    schedule: Schedule, softmax: fiter.ReduceOp, step: SSAValue, quad: SSAValue
) -> SSAValue:
    """Gives the factor by which each step scales down the sums so far.

    The scores past the last key must be -inf already.
    """
    exponent, scores = exponent_of(softmax), softmax.inputs[0]
    whole = list(softmax.axes)
    own = [axis for axis in softmax.combined if axis not in (step, quad)]
    of_lane = [axis for axis in softmax.axes if axis not in own]
    of_row = [axis for axis in of_lane if axis is not quad]

    def combined(
        kind: type[fiter.CombiningStage],
        combiner: str,
        state: list[SSAValue],
        axes: list[SSAValue],
        over: list[SSAValue],
        **more: bool,
    ) -> fiter.CombiningStage:
        names = tuple(map(name_of, over))
        return schedule.add(
            kind, state, axes, exponent, None, combiner=combiner, over=names, **more
        )

    (peak,) = combined(fiter.ReduceOp, "max", [scores], whole, own, padded=True).results
    (peak,) = combined(fiter.ReduceOp, "max", [peak], of_lane, [quad]).results
    (earlier,) = combined(fiter.ScanOp, "max", [peak], of_row, [step], exclusive=True).results
    emit = StageEmitter(schedule, exponent)
    running = named(emit("maximum", earlier, peak), "running_max")
    is_masked = emit("eq", running, emit.constant(-math.inf, running))
    shift = emit("where", is_masked, emit.constant(0, running), running)
    decay = named(emit("exp_flush", emit("sub", earlier, shift)), "decay")
    exponent.operands[1] = named(shift, "shift")

    powers = exponent.result.get_user_of_unique_use()
    assert isinstance(powers, Stage)
    (part,) = combined(fiter.ReduceOp, "sum", [powers.results[0]], whole, own, padded=True).results
    _, of_steps = combined(fiter.ReduceOp, "decaying", [decay, part], of_lane, [step]).results
    lanes = [axis for axis in of_lane if axis is not step]
    (total,) = combined(fiter.ReduceOp, "sum", [of_steps], lanes, [quad]).results
    (greatest,) = combined(fiter.ReduceOp, "max", [peak], of_row, [step]).results
    for old, new in zip(softmax.results, (greatest, total), strict=True):
        old.replace_all_uses_with(named(new, old.name_hint))
    put_in_order(schedule.kernel.block)
    return decay
