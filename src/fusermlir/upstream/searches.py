"""Reductions that compare each element with the best so far, and select: argmax and its kin.

The result is that of the loops in order. That decides which of equal elements wins, and what a NaN
does: it is passed over, or it ends the search, or the search begins again after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.tensor import coordinate
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.dialects.upstream.elementwise import predicate_of
from fusermlir.index import ONE, dense_strides, dot, product
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.upstream.arithmetic import as_float, as_signed, as_unsigned, narrowed
from fusermlir.upstream.folds import constant_in
from fusermlir.upstream.outputs import Output
from fusermlir.upstream.scope import Scope, Value

_NOWHERE = 2**63 - 1
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}
_NEGATED = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt"}
# For the first letter of a predicate, the ends of the ops that keep the extremum it looks for.
_KEEPERS = {"o": ("imumf", "numf"), "s": ("si",), "u": ("ui",)}


class _Test(NamedTuple):
    """`element predicate best` decides that the element is taken."""

    element: SSAValue
    predicate: str
    best: SSAValue


def searched(
    scope: Scope, output: Output, outputs: Sequence[Output], running: set[SSAValue]
) -> SSAValue | None:
    """The output's result, unless its region has another form."""
    if not (selection := _selection(output, running)):
        return None
    test, payload = selection
    leader = next((each for each in outputs if each.carried is test.best), None)
    if leader is None or leader.reduced != output.reduced or not _same_layout(leader, output):
        return None
    if not (on_nan := _meeting_nan(test, leader, running)):
        return None
    build = scope.build
    best, key, taken, keys = _winner(scope, test, leader, on_nan)
    if payload is test.element:
        found = best
    elif (loop := _loop_of(payload)) in output.reduced and _alone(loop, output):
        found = build("abs", key)
    else:
        value = scope[payload].tensor
        wide = DType.I32 if dtype_of(value) is DType.BOOL else dtype_of(value).widened
        if wide.kind is Kind.COMPLEX:
            return None
        hit = build("eq", keys, output.spread(key))
        lowest = build.full(wide.limits[0], wide)
        (found,) = output.reduce("max", build("where", hit, build.cast(value, wide), lowest))
    found = narrowed(build, output.placed(found), dtype_of(output.initial))
    return build("where", taken, found, output.initial)


def _same_layout(a: Output, b: Output) -> bool:
    return a.along == b.along and len(shape_of(a.initial)) == len(shape_of(b.initial))


def _selection(output: Output, running: set[SSAValue]) -> tuple[_Test, SSAValue] | None:
    """The test and the value, if the output takes that when the test holds and else stays."""
    select = output.yielded.owner
    if not isinstance(select, Operation) or select.name != "arith.select":
        return None
    condition, new, old = select.operands
    compare = condition.owner
    if not isinstance(compare, Operation) or compare.name not in ("arith.cmpi", "arith.cmpf"):
        return None
    (element, best), predicate = compare.operands, predicate_of(compare)
    kind, relation = predicate[0], predicate[1:]
    if relation not in _MIRRORED:
        return None
    if element in running:
        element, best, relation = best, element, _MIRRORED[relation]
    if new is output.carried:
        new, old, relation = old, new, _NEGATED[relation]
        kind = {"o": "u", "u": "o"}[kind] if compare.name == "arith.cmpf" else kind
    if old is not output.carried or new in running or element in running:
        return None
    return _Test(element, kind + relation, best), new


def _meeting_nan(test: _Test, leader: Output, running: set[SSAValue]) -> str | None:
    """What a NaN does, from how `leader` is updated. `None` if it does not keep the best."""
    is_float = dtype_of(leader.initial).kind is Kind.FLOAT
    kind, extremum = test.predicate[0], "max" if test.predicate[1] == "g" else "min"
    if (own := _selection(leader, running)) and own[1] is test.element:
        # Whether the best is replaced by its equal makes no difference to it.
        alike = own[0]._replace(predicate=own[0].predicate[:2]) == test._replace(
            predicate=test.predicate[:2]
        )
        return None if not alike else "restart" if is_float and kind == "u" else "skip"
    update = leader.yielded.owner
    keepers = [f"arith.{extremum}{end}" for end in _KEEPERS[kind]]
    if not isinstance(update, Operation) or update.name not in keepers:
        return None
    if set(update.operands) != {test.element, test.best}:
        return None
    if update.name.endswith("numf"):  # which would drop a NaN that it started from
        start = constant_in(leader.initial)
        return "skip" if start is not None and start == start else None
    return "stop" if is_float else "skip"


def _winner(
    scope: Scope, test: _Test, leader: Output, on_nan: str
) -> tuple[SSAValue, SSAValue, SSAValue, SSAValue]:
    """The best element and its key, whether it beats the initial value, and every point's key.

    A key is the number of the iteration, negated where the last of equals wins.
    """
    build, loops, predicate = scope.build, leader.loops, test.predicate
    element = scope[test.element].tensor
    is_float = dtype_of(element).kind is Kind.FLOAT
    widen = as_float if is_float else as_signed if predicate[0] == "s" else as_unsigned
    x = widen(build, element)
    extents = [loops[loop] for loop in leader.reduced]
    number = dot([coordinate(loop) for loop in leader.reduced], dense_strides(tuple(extents)))
    line = tuple(n if loop in leader.reduced else ONE for loop, n in enumerate(loops))
    position, nowhere = build.index(number, line), build.full(_NOWHERE, DType.I64)
    keys = position if predicate[2] == "t" else build("neg", position)
    is_greater = predicate[1] == "g"
    candidates, restarted = keys, None
    if is_float:
        is_nan = build("isnan", x)
        valid = build("bitwise_not", is_nan)
        if on_nan == "stop":
            (first,) = leader.reduce("min", build("where", is_nan, position, nowhere))
            valid = build("lt", position, leader.spread(first))
        elif on_nan == "restart":
            (last,) = leader.reduce(
                "max", build("where", is_nan, position, scope.integer(-1).tensor)
            )
            final = build("eq", position, scope.integer(product(extents) - 1).tensor)
            valid = build("bitwise_or", build("gt", position, leader.spread(last)), final)
            restarted = leader.placed(build("ge", last, scope.integer(0).tensor))
        worst = build.constant(dtype_of(x).limits[not is_greater], x)
        x, candidates = build("where", valid, x, worst), build("where", valid, keys, nowhere)
    best, key = leader.reduce("argmax" if is_greater else "argmin", x, candidates)
    rivals = Value(narrowed(build, leader.placed(best), dtype_of(element))), Value(leader.initial)
    name = "arith.cmpf" if is_float else "arith.cmpi"
    taken = scope.apply(name, *rivals, predicate=predicate).tensor
    if restarted is not None:
        taken = build("bitwise_or", taken, restarted)
    return best, key, build("bitwise_and", taken, leader.placed(build("ne", key, nowhere))), keys


def _loop_of(value: SSAValue) -> int | None:
    """The loop whose coordinate `value` is, cast or not."""
    op = value.owner
    if isinstance(op, Operation) and op.name == "arith.index_cast":
        op = op.operands[0].owner
    if isinstance(op, Operation) and op.name == "linalg.index":
        loop = op.properties["dim"]
        return loop.value.data if isinstance(loop, IntegerAttr) else None
    return None


def _alone(loop: int | None, output: Output) -> bool:
    return all(output.loops[other] is ONE for other in output.reduced if other != loop)
