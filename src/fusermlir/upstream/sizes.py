"""Integer ops on values that the sizes alone decide, as index expressions. An i1 is 0 or 1."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusermlir.index import (
    ONE,
    ZERO,
    Condition,
    Expr,
    Facts,
    Relation,
    ceil_div,
    const,
    maximum,
    minimum,
)
from fusermlir.index.condition import COMPARISONS
from fusermlir.scalars.dtypes import DType, Kind

# These keep an index affine, so they alone are followed through the coordinates of loops.
LINEAR = frozenset({"arith.addi", "arith.subi", "arith.muli", "arith.index_cast"})

_Formula: TypeAlias = Callable[..., Expr]


def _rows(**formulas: _Formula) -> dict[str, _Formula]:
    return {f"arith.{name}": formula for name, formula in formulas.items()}


# `const` leaves an expression as it is.
# fmt: off
_ANY_SIGN = _rows(
    addi=operator.add, subi=operator.sub, muli=operator.mul, minsi=minimum, maxsi=maximum,
    index_cast=const, extsi=const, trunci=const,
) | {"math.absi": lambda a: maximum(a, -a)}
_NOT_NEGATIVE = _rows(
    minui=minimum, maxui=maximum, divui=operator.floordiv, divsi=operator.floordiv,
    ceildivui=ceil_div, remui=operator.mod, remsi=operator.mod, index_castui=const, extui=const,
)
_LOGIC = _rows(
    andi=minimum, ori=maximum, xori=lambda a, b: maximum(a - b, b - a),
    extui=const, extsi=operator.neg,
)
# fmt: on


def comparison(predicate: str, operands: Sequence[Expr], facts: Facts) -> Condition | None:
    if predicate[0] == "u" and not all(map(facts.nonnegative, operands)):
        return None
    return COMPARISONS[predicate[-2:]](*operands)


def truth(condition: Condition, facts: Facts) -> Expr:
    if (known := facts.decide(condition)) is not None:
        return ONE if known else ZERO
    if condition.relation is Relation.GE:
        return minimum(maximum(condition.expr + 1, 0), 1)
    differs = minimum(maximum(condition.expr, -condition.expr), 1)
    return differs if condition.relation is Relation.NE else 1 - differs


def size_of(
    name: str, operands: Sequence[Expr], dtypes: tuple[DType, DType], facts: Facts
) -> Expr | None:
    """`dtypes` are those of the last operand and of the result. `None` if it has no expression."""
    if name == "arith.select":
        return operands[2] + operands[0] * (operands[1] - operands[2])
    if dtypes[0] is DType.BOOL:
        return facts.simplify(_LOGIC[name](*operands)) if name in _LOGIC else None
    size = _integer(name, operands, facts) if dtypes[1].kind is Kind.INTEGER else None
    if size is None or (dtypes[1] is DType.I64 and size.terms):  # no size comes near 2^63
        return size
    half = 1 << 8 * dtypes[1].itemsize - 1
    return facts.simplify((size + half) % (2 * half) - half)


def _integer(name: str, operands: Sequence[Expr], facts: Facts) -> Expr | None:
    if name in _ANY_SIGN:
        size = _ANY_SIGN[name](*operands)
        return size if name in LINEAR else facts.simplify(size)
    a, b = operands[0], operands[-1]
    if name in ("arith.shli", "arith.shrsi") and b.constant in range(63):
        return a * const(1 << b.offset) if name == "arith.shli" else a // (1 << b.offset)
    if not facts.nonnegative(b) or (b is ZERO and ("div" in name or "rem" in name)):
        return None
    if name in _NOT_NEGATIVE and facts.nonnegative(a):
        return facts.simplify(_NOT_NEGATIVE[name](*operands))
    if name in ("arith.floordivsi", "arith.ceildivsi"):
        return a // b if name == "arith.floordivsi" else -(-a // b)
    if name in ("arith.divsi", "arith.remsi"):
        quotient = maximum(a, 0) // b - maximum(-a, 0) // b
        return quotient if name == "arith.divsi" else a - quotient * b
    return None
