"""What was assumed of variables, and the numbers that an expression therefore lies between."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import chain, islice

from fusermlir.index import intervals
from fusermlir.index.condition import Condition, Relation
from fusermlir.index.expr import Atom, Expr
from fusermlir.index.intervals import EVERYTHING, Interval
from fusermlir.index.witnesses import Witness

_MOST_RELATED = 32  # relations tried in one proof; only a program of very many kernels has more
_MOST_COMPARED = 128  # relations times terms, so that a long sum costs a proof no more than a short


def _keys(expr: Expr) -> list[str]:
    return sorted(expr.variables)[:_MOST_RELATED]


class Ranges:
    """The part of `Facts` that needs no proof. The prover and the simplifier build on it."""

    def __init__(self, example: Mapping[str, int] | None = None) -> None:
        self._witnesses = [Witness(example or {})]
        self._unwitnessed: tuple[tuple[str, Expr], ...] = ()  # ranges that those have no value in
        self.extents: dict[str, Expr] = {}
        self.multiples: dict[str, int] = {}
        self.relations: dict[Condition, None] = {}
        self._related: dict[str, tuple[Condition, ...]] = {}  # the relations, by variable
        self._intervals: dict[Atom, Interval] = {}
        self._bounds: dict[Expr | Atom, Interval] = {}

    @property
    def witnesses(self) -> list[Witness]:
        """Found when first asked for, as intervals settle most questions."""
        if ranges := self._unwitnessed:
            self._witnesses = [each for point in self._witnesses for each in point.within(ranges)]
            self._unwitnessed = ()
        return self._witnesses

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
