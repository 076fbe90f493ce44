"""Reductions whose region joins an element to the output by an op that is associative."""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.tensor import ConstantOp, ViewOp
from fusermlir.dialects.types import dtype_of
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import DType, Number
from fusermlir.upstream.arithmetic import Widening, as_float, as_signed, as_unsigned, narrowed
from fusermlir.upstream.outputs import Output
from fusermlir.upstream.products import matrix_product
from fusermlir.upstream.scope import Scope, Value


def _rows(widen: Widening, **combiners: str) -> dict[str, tuple[str, Widening]]:
    return {f"arith.{name}": (combiner, widen) for name, combiner in combiners.items()}


_FOLDS = {
    **_rows(as_float, addf="sum", mulf="prod", maximumf="max", minimumf="min"),
    **_rows(as_float, maxnumf="max", minnumf="min"),
    **_rows(as_signed, addi="sum", muli="prod", maxsi="max", minsi="min"),
    **_rows(as_unsigned, maxui="max", minui="min"),
}
_ON_BITS = {"arith.andi": "arith.minui", "arith.ori": "arith.maxui", "arith.xori": "arith.addi"}
_SUMS = {"arith.subf": "arith.addf", "arith.subi": "arith.addi", "math.fma": "arith.addf"}
_SKIP_NAN = ("arith.maxnumf", "arith.minnumf")


class _Step(NamedTuple):
    """The output joined to `element` by the op `name`. Neither is set for the output itself."""

    name: str = ""
    element: Value | None = None
    factors: tuple[SSAValue, ...] = ()  # if the element is a product of floats


def folded(scope: Scope, output: Output, running: set[SSAValue]) -> SSAValue | None:
    """The output's result, unless its region has another form."""
    step = _step(scope, output.yielded, output, running)
    if step is None or step.element is None:
        return None if step is None else output.initial
    name, build, dtype = step.name, scope.build, dtype_of(output.initial)
    combiner, widen = _FOLDS[name]
    element, start = widen(build, step.element.tensor), constant_in(output.initial)
    identity = COMBINERS[combiner].identity(dtype_of(element))[0]
    if (
        name == "arith.addf"
        and step.factors
        and (made := matrix_product(scope, output, step.factors))
    ):
        merged = made
    elif name in _SKIP_NAN:
        is_number = build("bitwise_not", build("isnan", element))
        element = build("where", is_number, element, build.constant(identity, element))
        (merged,) = output.reduce(combiner, element)
        if start is None or start != start:  # NaN is the result only if all are NaN
            (some,) = output.reduce("max", build.cast(is_number, DType.I32))
            some = build("gt", some, build.constant(0, some))
            merged = build("where", some, merged, build.constant(math.nan, merged))
        merged = output.placed(merged)
    else:
        merged = output.placed(output.reduce(combiner, element)[0])
    if start == identity and (widen is as_float or dtype_of(element) is dtype):
        return narrowed(build, merged, dtype)
    initial = widen(build, output.initial)
    if widen is as_float:
        return build.cast(
            scope.apply(name, Value(initial), Value(widen(build, merged))).tensor, dtype
        )
    return narrowed(build, COMBINERS[combiner].merge(build, [initial], [merged])[0], dtype)


def constant_in(tensor: SSAValue) -> Number | None:
    while isinstance(tensor.owner, ViewOp):
        tensor = tensor.owner.source
    return tensor.owner.value.data if isinstance(tensor.owner, ConstantOp) else None


def _step(scope: Scope, value: SSAValue, output: Output, running: set[SSAValue]) -> _Step | None:
    op = value.owner
    if value is output.carried or not isinstance(op, Operation):
        return _Step() if value is output.carried else None
    places = [n for n, operand in enumerate(op.operands) if operand in running]
    inner = [_step(scope, op.operands[n], output, running) for n in places]
    steps = [each for each in inner if each is not None]
    if len(steps) < len(inner):
        return None
    if op.name == "arith.select":
        return _either(scope, scope[op.operands[0]], *steps) if places == [1, 2] else None
    name = _SUMS.get(op.name, op.name)
    name = _ON_BITS.get(name, name) if dtype_of(output.initial) is DType.BOOL else name
    place = 2 if op.name == "math.fma" else 0 if op.name in _SUMS else places[0]
    if name not in _FOLDS or places != [place] or steps[0].name not in ("", name):
        return None
    others = [operand for operand in op.operands if operand not in running]
    element, factors = scope[others[0]], []
    if op.name == "math.fma":
        element, factors = scope.apply("arith.mulf", element, scope[others[1]]), others
    elif op.name == "arith.subf":
        element = scope.apply("arith.negf", element)
    elif op.name == "arith.subi":
        element = scope.apply("arith.subi", Value(scope.build.constant(0, element.tensor)), element)
    elif isinstance(maker := others[0].owner, Operation) and maker.name == "arith.mulf":
        factors = list(maker.operands)
    if steps[0].element is not None:
        return _Step(name, scope.apply(name, steps[0].element, element))
    return _Step(name, element, tuple(scope[factor].tensor for factor in factors))


def _either(scope: Scope, condition: Value, *sides: _Step) -> _Step | None:
    """A side that leaves the output as it is joins it to the identity."""
    joining = [(side.name, side.element) for side in sides if side.element is not None]
    if len({name for name, _ in joining}) != 1:
        return None
    (name, like), build = joining[0], scope.build
    dtype = dtype_of(like.tensor)
    if name in _SKIP_NAN:
        identity: Number = math.nan
    elif dtype is DType.BOOL:
        identity = name in ("arith.muli", "arith.minui", "arith.maxsi")
    elif _FOLDS[name][1] is as_unsigned:
        identity = -1 if name == "arith.minui" else 0
    else:
        identity = COMBINERS[_FOLDS[name][0]].identity(dtype)[0]
    elements = (side.element or Value(build.full(identity, dtype)) for side in sides)
    return _Step(name, scope.apply("arith.select", condition, *elements))
