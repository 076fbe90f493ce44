"""Where a masked value can be other than 0 or -inf, as conditions on a kernel's indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import NEVER
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.types import dtype_of
from fusermlir.index import Condition, Expr, Guard, at_least, conjoin, const, var
from fusermlir.scalars.dtypes import DType, Kind

# For 0 or -inf, a guard outside which a value is that.
Outside: TypeAlias = dict[float, Guard]

_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "cast": lambda index: index,
}
# The sign of `a - b`, and the least that it then is.
_ORDERS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
_HIDDEN = -math.inf


def parts_of(value: SSAValue) -> tuple[str, Sequence[SSAValue]]:
    op = value.owner
    return (op.function.data, op.inputs) if isinstance(op, fiter.MapOp) else ("", ())


def number_of(value: SSAValue) -> float | None:
    function, operands = parts_of(value)
    if function == "cast" and dtype_of(value).kind is Kind.FLOAT:
        return number if (number := number_of(operands[0])) in (0, _HIDDEN) else None
    return value.owner.value.data.real if isinstance(value.owner, fiter.ConstantOp) else None


def index_of(value: SSAValue) -> Expr | None:
    op, (function, operands) = value.owner, parts_of(value)
    if dtype_of(value) not in (DType.I32, DType.I64):
        return None
    if isinstance(op, fiter.IndexOp) and not op.lookups:
        return op.value.data
    if isinstance(op, fiter.ConstantOp):
        return const(int(op.value.data.real))
    known = [index for operand in operands if (index := index_of(operand)) is not None]
    whole = function in _ARITHMETIC and len(known) == len(operands)
    return _ARITHMETIC[function](*known) if whole else None


def as_guard(test: SSAValue, truth: bool = True) -> Guard:
    """What holds just where a comparison of indices is `truth`; nothing for any other value."""
    function, operands = parts_of(test)
    if function not in _ORDERS or (b := index_of(operands[1])) is None:
        return ()
    sign, least = _ORDERS[function]
    sign, least = (sign, least) if truth else (-sign, 1 - least)
    inner, sources = parts_of(operands[0])
    if inner == "abs" and sign < 0 and (a := index_of(sources[0])) is not None:
        return at_least(b - a, least), at_least(b + a, least)
    return () if (a := index_of(operands[0])) is None else (at_least((a - b) * sign, least),)


def _both(taken: Guard, own: Guard) -> Guard:
    return own if own == NEVER else conjoin(taken, own)


def _either(a: Guard, b: Guard) -> Guard:
    return b if a == NEVER else a if b == NEVER else tuple(c for c in a if c in b)


class Masks:
    """Whatever meets a masked value is taken to be finite.

    A bool that is no arithmetic on indices has a condition that only stands for it, among `tests`.
    """

    def __init__(self, stages: Sequence[fiter.Stage]) -> None:
        self._known: dict[SSAValue, Outside] = {}
        self.tests: dict[tuple[SSAValue, bool], Condition] = {}
        for stage in stages:
            if isinstance(stage, fiter.MapOp) and dtype_of(stage.result).kind is Kind.FLOAT:
                self._known[stage.result] = self._of_map(stage.function.data, stage.inputs)

    def __getitem__(self, value: SSAValue) -> Outside:
        number = number_of(value)
        return self._known.get(value, {}) if number is None else {number: NEVER}

    def needed_for(self, test: SSAValue, truth: bool) -> Guard:
        """What must hold wherever a bool is `truth`."""
        op, (function, operands), needed = test.owner, parts_of(test), self.needed_for
        of_bools = all(dtype_of(operand) is DType.BOOL for operand in operands)
        if isinstance(op, fiter.ConstantOp):
            return () if bool(op.value.data) == truth else NEVER
        if isinstance(op, fiter.TestOp) and not op.lookups and truth:
            return op.guard.data
        if function in ("logical_not", "bitwise_not", "cast") and of_bools:
            return needed(operands[0], truth == (function == "cast"))
        if function == "where":
            sides = zip((True, False), operands[1:], strict=True)
            return _either(*(_both(needed(operands[0], t), needed(x, truth)) for t, x in sides))
        if function.rpartition("_")[2] == ("and" if truth else "or") and of_bools:
            return conjoin(*(needed(each, truth) for each in operands))
        fresh = at_least(var(f"test.{len(self.tests)}"), 0)
        return as_guard(test, truth) or (self.tests.setdefault((test, truth), fresh),)

    def _of_map(self, function: str, operands: Sequence[SSAValue]) -> Outside:
        known = [self[operand] for operand in operands]
        if function == "where":
            sides = [
                (self.needed_for(operands[0], t), each)
                for t, each in zip((True, False), known[1:], strict=True)
            ]
            numbers = (n for n in (0, _HIDDEN) if any(n in each for _, each in sides))
            return {n: _either(*(_both(g, each.get(n, ())) for g, each in sides)) for n in numbers}
        if function in ("cast", "round_to_bf16", "round_to_f16"):
            is_bool = dtype_of(operands[0]) is DType.BOOL
            return {0: self.needed_for(operands[0], True)} if is_bool else known[0]
        if function in ("exp", "exp_approx", "exp_flush", "exp2", "exp2_flush", "sigmoid"):
            return {0: known[0].get(_HIDDEN, ())}
        if function in ("neg", "relu", "tanh", "tanh_approx"):
            return {0: known[0].get(0, ())}
        if function in ("mul", "div", "div_approx"):
            return self._scaled(operands, known[: 2 if function == "mul" else 1])
        if function == "fma":
            return self._added(self._scaled(operands[:2], known[:2]), known[2])
        if function == "sub":
            return self._added(known[0], {0: known[1].get(0, ())})
        return self._added(*known) if function == "add" else {}

    @staticmethod
    def _scaled(operands: Sequence[SSAValue], known: list[Outside]) -> Outside:
        keeps_sign = any(0 < (number_of(each) or 0) < math.inf for each in operands)
        numbers = (0, _HIDDEN) if keeps_sign else (0,)
        return {n: conjoin(*(each.get(n, ()) for each in known)) for n in numbers}

    @staticmethod
    def _added(a: Outside, b: Outside) -> Outside:
        hidden = conjoin(a.get(_HIDDEN, ()), b.get(_HIDDEN, ()))
        return {0: _either(a.get(0, ()), b.get(0, ())), _HIDDEN: hidden}
