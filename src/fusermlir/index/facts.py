"""What is known about variables, and what follows from it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import chain, islice

from fusermlir.index import intervals
from fusermlir.index.condition import Condition, Guard, Relation, conjoin
from fusermlir.index.expr import ZERO, Atom, Expr, ExprLike, const
from fusermlir.index.intervals import EVERYTHING, Interval
from fusermlir.index.prover import Prover
from fusermlir.index.simplifier import Simplifier
from fusermlir.index.witnesses import Witness

_MOST_RELATED = 32  # relations tried in one proof; only a program of very many kernels has more
_MOST_COMPARED = 128  # relations times terms, so that a long sum costs a proof no more than a short


def _keys(expr: Expr) -> list[str]:
    return sorted(expr.variables)[:_MOST_RELATED]


class Facts:
    """An immutable set of facts, with the proofs made from it memoised.

    A *ranged* variable counts from 0 up to an extent, as a loop's does. Any other is a *size*, of
    which only what was assumed is known. Every answer is sound and none is complete: `prove`
    returning False means only that no proof was found. An `example` of the sizes changes no
    answer, but lets hopeless proofs be given up at once.
    """

    def __init__(self, example: Mapping[str, int] | None = None) -> None:
        self.witnesses = [Witness(example or {})]
        self.extents: dict[str, Expr] = {}
        self.multiples: dict[str, int] = {}
        self.relations: dict[Condition, None] = {}
        self._related: dict[str, tuple[Condition, ...]] = {}  # the relations, by variable
        self._intervals: dict[Atom, Interval] = {}
        self._children: dict[object, Facts] = {}
        self._bounds: dict[Expr | Atom, Interval] = {}
        self._prover = Prover(self)
        self._simplifier = Simplifier(self)

    def _copy(self) -> Facts:
        """It shares what is known, so replace a table before changing it. Proofs start afresh."""
        child = Facts()
        child.extents, child.multiples = self.extents, self.multiples
        child.relations, child._related = self.relations, self._related
        child._intervals, child.witnesses = self._intervals, self.witnesses
        return child

    def afresh(self) -> Facts:
        """The same facts with no proof remembered, so that no answer depends on earlier ones."""
        return self._copy()

    def with_range(self, name: str, extent: ExprLike) -> Facts:
        """These facts and `0 <= name < extent`."""
        return self.with_ranges([(name, const(extent))])

    def with_ranges(self, ranges: Iterable[tuple[str, Expr]]) -> Facts:
        key = tuple(ranges)
        if key not in self._children:
            child = self._children[key] = self._copy()
            child.extents = self.extents | dict(key)
            child.witnesses = [w for point in self.witnesses for w in point.within(key)]
        return self._children[key]

    def assume(self, *conditions: Condition) -> Facts:
        """These facts and `conditions`."""
        if not conditions:
            return self
        if conditions not in self._children:
            child = self._children[conditions] = self._copy()
            child.multiples, child._intervals = dict(self.multiples), dict(self._intervals)
            child.relations, child._related = dict(self.relations), dict(self._related)
            for condition in conditions:
                child._learn(condition)
            child.witnesses = [w for w in self.witnesses if all(map(w.satisfies, conditions))]
        return self._children[conditions]

    def _learn(self, condition: Condition) -> None:
        expr, relation = condition
        atom = expr.atom
        if relation is Relation.EQ and atom is not None and atom.is_call("mod"):
            name, factor = atom.args[0].name, atom.args[1].constant
            if name is not None and factor is not None and factor > 0:
                self.multiples[name] = math.lcm(factor, self.multiples.get(name, 1))
                return
        if relation is Relation.NE or len(expr.terms) != 1 or len(expr.terms[0][0]) != 1:
            self.relations[condition] = None
            for name in _keys(expr) if relation is not Relation.NE else ():
                self._related[name] = (*self._related.get(name, ()), condition)[:_MOST_RELATED]
            return
        (atom,), sign = expr.terms[0]
        limit = -expr.offset // sign
        low, high = self._intervals.get(atom, EVERYTHING)
        exact = relation is Relation.EQ
        self._intervals[atom] = (
            max(low, limit) if exact or sign > 0 else low,
            min(high, limit) if exact or sign < 0 else high,
        )

    def related(self, expr: Expr) -> Iterable[Condition]:
        """The equations and inequalities among the relations that share a variable with `expr`."""
        found = (self._related.get(name, ()) for name in _keys(expr))
        most = min(_MOST_RELATED, _MOST_COMPARED // max(len(expr.terms), 1))
        return islice(dict.fromkeys(chain.from_iterable(found)), most)

    def bounds(self, expr: Expr) -> Interval:
        """Numbers that `expr` lies between, inclusive."""
        if not expr.terms:
            return expr.offset, expr.offset
        found = self._bounds.get(expr)
        if found is None:
            low: float = expr.offset
            high: float = expr.offset
            for monomial, coefficient in expr.terms:
                term = self.atom_bounds(monomial[0])
                for atom in monomial[1:]:
                    term = intervals.multiply(term, self.atom_bounds(atom))
                low += coefficient * term[coefficient < 0]
                high += coefficient * term[coefficient > 0]
            found = self._bounds[expr] = (low, high)
        return found

    def atom_bounds(self, atom: Atom) -> Interval:
        found = self._bounds.get(atom)
        if found is None:
            low, high = self._intervals.get(atom, EVERYTHING)
            if atom.is_call("sealed"):
                derived: Interval = (0, math.inf)
            elif atom.args:
                derived = intervals.of_call(atom.name, [self.bounds(arg) for arg in atom.args])
            elif atom.name in self.extents:
                derived = (0, max(self.bounds(self.extents[atom.name])[1] - 1, 0))
            else:
                derived = EVERYTHING
            low, high = max(low, derived[0]), min(high, derived[1])
            if not atom.args and (step := self.multiples.get(atom.name, 1)) > 1:
                low = low if math.isinf(low) else low + -low % step
                high = high if math.isinf(high) else high - high % step
            found = self._bounds[atom] = (low, high)
        return found

    def is_size(self, expr: Expr | Atom) -> bool:
        """Whether `expr` mentions no ranged variable."""
        return self.extents.keys().isdisjoint(expr.variables)

    def divisor(self, expr: Expr) -> int:
        """A number that always divides `expr`, the largest found; 0 if `expr` is 0."""
        return self._simplifier.divisor(expr)

    def simplify(self, expr: Expr) -> Expr:
        return self._simplifier.simplify(expr)

    def extreme(self, expr: Expr, *, upper: bool) -> Expr | None:
        """An upper or lower bound of `expr` that mentions only sizes."""
        return self._prover.extreme(expr, upper)

    def nonnegative(self, expr: Expr) -> bool:
        return self._prover.nonnegative(expr)

    def same(self, a: Expr, b: Expr) -> bool:
        return a is b or self.simplify(a - b) is ZERO

    def decide(self, condition: Condition) -> bool | None:
        """True or False if `condition` is proved or refuted, else None."""
        if condition in self.relations:
            return True
        if condition.negated() in self.relations:
            return False
        expr = self.simplify(condition.expr)
        if condition.relation is Relation.GE:
            return (
                True if self.nonnegative(expr) else False if self.nonnegative(-expr - 1) else None
            )
        if expr is ZERO or (self.nonnegative(expr) and self.nonnegative(-expr)):
            return condition.relation is Relation.EQ
        if self.nonnegative(expr - 1) or self.nonnegative(-expr - 1):
            return condition.relation is Relation.NE
        return None

    def prove(self, *conditions: Condition) -> bool:
        return all(self.decide(condition) for condition in conditions)

    def simplify_guard(self, guard: Iterable[Condition]) -> Guard | None:
        """The conditions that are not proved, simplified; None if one can never hold."""
        left = []
        for condition in guard:
            verdict = self.decide(condition)
            if verdict is False:
                return None
            if verdict is None:
                left.append(self._simplifier.condition(condition))
        return conjoin(left)
