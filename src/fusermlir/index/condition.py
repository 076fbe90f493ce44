"""Comparisons of expressions. A guard is a conjunction of them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

from fusermlir.index.expr import Expr, ExprLike, const, maximum, minimum


class Relation(enum.Enum):
    GE = ">="
    EQ = "=="
    NE = "ne"  # MLIR's lexer has no `!=`

    __hash__ = object.__hash__  # an enum's own is written in Python


class Condition(NamedTuple):
    """`expr >= 0`, `expr == 0` or `expr != 0`. Build one with the functions below."""

    expr: Expr
    relation: Relation

    @property
    def variables(self) -> frozenset[str]:
        return self.expr.variables

    def with_expr(self, expr: Expr) -> Condition:
        """The same relation of another expression to zero."""
        return _normalized(expr, self.relation)

    def substitute(self, values: Mapping[str, Expr]) -> Condition:
        return self.with_expr(self.expr.substitute(values))

    def negated(self) -> Condition:
        if self.relation is Relation.GE:
            return at_least(-1, self.expr)
        return Condition(self.expr, Relation.NE if self.relation is Relation.EQ else Relation.EQ)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        value = self.expr.evaluate(values)
        if self.relation is Relation.GE:
            return value >= 0
        return value == 0 if self.relation is Relation.EQ else value != 0

    def sides(self) -> tuple[Expr, str, Expr]:
        """As people write it: left side, one of `<`, `<=`, `>=`, `==` and `ne`, right side."""
        added, rest = self.expr.partition(lambda _, coefficient: coefficient > 0)
        subtracted = rest.offset - rest
        if self.relation is not Relation.GE or not subtracted.terms:
            return added, self.relation.value, -rest
        if rest.offset == 0 and added.terms:
            return subtracted, "<=", added
        return subtracted, "<", added + rest.offset + 1

    def __repr__(self) -> str:
        return "{} {} {}".format(*self.sides())


Guard: TypeAlias = tuple[Condition, ...]


@lru_cache(maxsize=1 << 12)
def _normalized(expr: Expr, relation: Relation) -> Condition:
    if not (factor := expr.content):
        return Condition(expr, relation)
    if relation is not Relation.GE:
        if expr.offset % factor:
            return Condition(const(1), relation)
        if expr.terms[0][1] < 0:
            factor = -factor
    return Condition(expr.scaled_down(factor), relation)


def at_least(a: ExprLike, b: ExprLike) -> Condition:
    return _normalized(const(a) - b, Relation.GE)


def below(a: ExprLike, b: ExprLike) -> Condition:
    return _normalized(const(b) - a - 1, Relation.GE)


def equal(a: ExprLike, b: ExprLike) -> Condition:
    return _normalized(const(a) - b, Relation.EQ)


def differ(a: ExprLike, b: ExprLike) -> Condition:
    return _normalized(const(a) - b, Relation.NE)


COMPARISONS: dict[str, Callable[[Expr, Expr], Condition]] = {
    **{"eq": equal, "ne": differ, "ge": at_least, "lt": below},
    **{"le": lambda a, b: at_least(b, a), "gt": lambda a, b: below(b, a)},
}


def within(index: ExprLike, extent: ExprLike) -> Guard:
    return at_least(index, 0), below(index, extent)


def conjoin(*guards: Iterable[Condition]) -> Guard:
    """All the conditions in a fixed order, without those that a like one implies."""
    strongest: dict[object, Condition] = {}
    for guard in guards:
        for condition in guard:
            key = condition.expr.terms if condition.relation is Relation.GE else condition
            if key not in strongest or condition.expr.offset < strongest[key].expr.offset:
                strongest[key] = condition
    return tuple(sorted(strongest.values(), key=lambda c: (repr(c.expr), c.relation.value)))


def opposite(guard: Guard) -> Guard:
    """Holds where `guard` fails. A guard cannot say "or", but the least margin can be negative."""
    if len(guard) == 1:
        return (guard[0].negated(),)
    margins = [_margin(condition) for condition in guard]
    return (below(reduce(minimum, margins) if margins else 0, 0),)


def _margin(condition: Condition) -> Expr:
    """Negative just where `condition` fails."""
    expr, relation = condition
    if relation is Relation.GE:
        return expr
    return minimum(expr, -expr) if relation is Relation.EQ else maximum(expr, -expr) - 1
