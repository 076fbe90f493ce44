"""Reads a tensor that is computed from positions alone as an index expression.

That is how torch spells a roll, a reflection and a change of resolution.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.tensor.index_walk import Request, stretch
from fusermlir.dialects import tensor
from fusermlir.dialects.types import dtype_of
from fusermlir.index import Expr, Facts, Index, const, maximum, minimum
from fusermlir.scalars.dtypes import DType, Kind

_DEEPEST = 24  # ops
_FINEST = 1 << 6  # denominator
_EXACT = {DType.F32: 1 << 24, DType.F64: 1 << 53, DType.I32: (1 << 31) - 1, DType.I64: math.inf}


class _Unknown(Exception):
    pass


class _Ratio(NamedTuple):
    """The denominator is a power of two, so a float holds this exactly."""

    above: Expr
    below: int = 1


_ALIKE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "maximum": maximum,
    "minimum": minimum,
}


def index_value(value: SSAValue, at: Index, facts: Facts) -> Expr | None:
    """The element at `at` of an integer tensor, if that follows from `at` and the sizes."""
    try:
        return facts.simplify(_Reader(facts).read(Request(value, at), _DEEPEST).above)
    except _Unknown:
        return None


class _Reader:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[Request, _Ratio] = {}

    def read(self, request: Request, depth: int) -> _Ratio:
        if request not in self._known:
            limit = _EXACT.get(dtype_of(request.value))
            if not depth or limit is None:
                raise _Unknown
            found = self._known[request] = self._compute(request, depth - 1)
            if max(map(abs, self._facts.bounds(found.above))) > limit:
                raise _Unknown
        return self._known[request]

    def _compute(self, request: Request, depth: int) -> _Ratio:
        op = request.value.owner
        if isinstance(op, tensor.IndexOp):
            own = dict(zip(op.own_variables, request.at, strict=True))
            return _Ratio(op.value.data.substitute(own))
        if isinstance(op, tensor.ConstantOp) and math.isfinite(number := op.value.data.real):
            if (ratio := Fraction(number)).denominator <= _FINEST:
                return _Ratio(const(ratio.numerator), ratio.denominator)
        elif isinstance(op, tensor.ViewOp):
            return self.read(Request(op.source, op.source_index(request.at)), depth)
        elif isinstance(op, tensor.MapOp) and op.function.data == "where":
            test, *options = (stretch(request, operand) for operand in op.operands)
            return self.read(options[not self._decide(test, depth)], depth)
        elif isinstance(op, tensor.MapOp):
            operands = [self.read(stretch(request, operand), depth) for operand in op.operands]
            return self._apply(op.function.data, dtype_of(op.result), *operands)
        raise _Unknown

    def _decide(self, test: Request, depth: int) -> bool:
        """Only the test for a negative index, where the answer is always the same."""
        op = test.value.owner
        if isinstance(op, tensor.ViewOp):
            return self._decide(Request(op.source, op.source_index(test.at)), depth)
        if isinstance(op, tensor.MapOp) and op.function.data == "lt":
            a, b = (self.read(stretch(test, operand), depth) for operand in op.operands)
            excess = a.above * b.below - b.above * a.below
            if (never := self._facts.nonnegative(excess)) or self._facts.nonnegative(-excess - 1):
                return not never
        raise _Unknown

    def _apply(self, function: str, dtype: DType, a: _Ratio, *more: _Ratio) -> _Ratio:
        positive = self._facts.nonnegative
        if function == "floor" or (function == "cast" and dtype.kind is Kind.INTEGER):
            if function == "floor" or a.below == 1 or positive(a.above):
                return _Ratio(a.above // a.below)
        elif function == "cast":
            return a
        elif function in ("neg", "abs"):
            size = maximum(maximum(a.above, -a.above), 0)  # the last bound is for the prover
            return _Ratio(size if function == "abs" else -a.above, a.below)
        elif function == "clamp":
            return self._apply("minimum", dtype, self._apply("maximum", dtype, a, more[0]), more[1])
        elif function in _ALIKE:
            below = max(a.below, more[0].below)
            return _Ratio(
                _ALIKE[function](*(x.above * (below // x.below) for x in (a, *more))), below
            )
        elif function == "mul" and a.below * more[0].below <= _FINEST**2:
            return _Ratio(a.above * more[0].above, a.below * more[0].below)
        elif function in ("div", "mod", "fmod", "remainder") and dtype.kind is Kind.INTEGER:
            by = more[0].above
            if positive(by - 1) and (function == "remainder" or positive(a.above)):
                return _Ratio(a.above // by if function == "div" else a.above % by)
        raise _Unknown
