"""Proofs that an expression is not negative, also where its bounds are symbolic."""

from __future__ import annotations

import math
from collections.abc import Callable

from fusermlir.index.condition import Relation, at_least
from fusermlir.index.expr import ZERO, Atom, Expr, call, from_terms, product, total
from fusermlir.index.ranges import Ranges

_DEPTH = 3  # calls eliminated in one proof; schedules nest no deeper in practice
_WIDEST_PRODUCT = 6  # shifting a product of k atoms makes 2^k terms


class Prover:
    def __init__(self, ranges: Ranges, simplify: Callable[[Expr], Expr]) -> None:
        self._ranges, self._simplify = ranges, simplify
        self._proved: dict[Expr, bool] = {}
        self._extremes: dict[tuple[Expr, bool], Expr | None] = {}

    def nonnegative(self, expr: Expr, depth: int = _DEPTH) -> bool:
        low, high = self._ranges.bounds(expr)
        if low >= 0 or high < 0:
            return low >= 0
        if depth == _DEPTH and expr in self._proved:
            return self._proved[expr]
        for witness in self._ranges.witnesses:
            if (witness.value(expr) or 0) < 0:
                return False
        if depth < _DEPTH:
            return depth >= 0 and self._search(at_least(expr, 0).expr, depth)
        self._proved[expr] = False  # a proof may not rest on itself
        self._proved[expr] = self._search(at_least(expr, 0).expr, depth)
        return self._proved[expr]

    def _search(self, expr: Expr, depth: int) -> bool:
        ranges = self._ranges
        if ranges.bounds(expr)[0] >= 0:
            return True
        for known, relation in ranges.related(expr):
            if ranges.bounds(expr - known)[0] >= 0:
                return True
            if relation is Relation.EQ and ranges.bounds(expr + known)[0] >= 0:
                return True
        if not ranges.is_size(expr):
            lowest = self.extreme(expr, upper=False)
            if lowest is not None and self.nonnegative(lowest, depth):
                return True
        elif self._grows_from_lower_bounds(expr):
            return True
        return any(
            all(self.nonnegative(goal, depth - 1) for goal in goals)
            for goals in self._without_a_call(expr)
        )

    def _grows_from_lower_bounds(self, expr: Expr) -> bool:
        """Write each atom as its least value plus a rest: `m*n - n` has no negative term then."""
        widths = [len(monomial) for monomial, _ in expr.terms]
        if not widths or not 1 < max(widths) <= _WIDEST_PRODUCT:
            return False
        lows = {atom: self._ranges.atom_bounds(atom)[0] for atom in expr.atoms()}
        if any(math.isinf(low) for low in lows.values()):
            return False
        shifted = expr.map_atoms(lambda atom: atom.expr + int(lows[atom]))
        return shifted.offset >= 0 and all(coefficient > 0 for _, coefficient in shifted.terms)

    def _without_a_call(self, expr: Expr) -> list[list[Expr]]:
        """Alternative lists of goals, each of which implies `expr >= 0` and lacks one call."""
        for monomial, coefficient in expr.terms:
            atom = monomial[0]
            if len(monomial) != 1 or not atom.is_call("div", "mod", "min", "max"):
                continue
            rest = expr - atom.expr * coefficient
            x, d = atom.args
            if atom.is_call("min", "max"):
                goals = [rest + x * coefficient, rest + d * coefficient]
                either = (atom.name == "max") == (coefficient > 0)
                return [[goal] for goal in goals] if either else [goals]
            if self._ranges.bounds(d)[0] < 1:
                continue
            if atom.name == "mod":
                return [[rest if coefficient > 0 else rest + (d - 1) * coefficient]]
            # x - d < d*(x div d) <= x, and d*expr > -d is as good as expr >= 0.
            scaled = x - d + 1 if coefficient > 0 else x
            return [[rest * d + scaled * coefficient + d - 1]]
        return []

    def extreme(self, expr: Expr, upper: bool) -> Expr | None:
        if self._ranges.is_size(expr):
            return expr
        key = (expr, upper)
        if key not in self._extremes:
            self._extremes[key] = None
            self._extremes[key] = self._extreme_of_sum(expr, upper)
        return self._extremes[key]

    def _extreme_of_sum(self, expr: Expr, upper: bool) -> Expr | None:
        ranges = self._ranges
        # Terms with the same ranged atoms are bounded together: i*n - i is i*(n - 1).
        groups: dict[tuple[Atom, ...], list[tuple[tuple[Atom, ...], int]]] = {}
        for monomial, coefficient in expr.terms:
            ranged = tuple(atom for atom in monomial if not ranges.is_size(atom))
            sizes = tuple(atom for atom in monomial if ranges.is_size(atom))
            groups.setdefault(ranged, []).append((sizes, coefficient))
        parts = [from_terms(groups.pop((), []), expr.offset)]
        for ranged, terms in groups.items():
            scale = from_terms(terms)
            rising = self.nonnegative(scale)
            if not rising and not self.nonnegative(-scale):
                return None
            if len(ranged) > 1 and any(ranges.atom_bounds(atom)[0] < 0 for atom in ranged):
                return None
            ends = [self._extreme_of_atom(atom, upper == rising) for atom in ranged]
            if None in ends:
                return None
            if len(ranged) > 1 and upper != rising:
                continue  # a product of factors that are not negative is at least 0
            parts.append(scale * product(end for end in ends if end is not None))
        return self._simplify(total(parts))

    def _extreme_of_atom(self, atom: Atom, upper: bool) -> Expr | None:
        ranges = self._ranges
        if not atom.args and upper and ranges.extents[atom.name].terms:
            return self.extreme(ranges.extents[atom.name] - 1, upper)
        if atom.is_call("div", "mod") and ranges.is_size(d := atom.args[1]):
            if ranges.bounds(d)[0] >= 1 and atom.name == "mod" and d.terms:
                return d - 1 if upper else ZERO
            if ranges.bounds(d)[0] >= 1 and atom.name == "div":
                end = self.extreme(atom.args[0], upper)
                if end is not None:
                    return self._simplify(end // d)
        if atom.is_call("min", "max"):
            ends = [end for arg in atom.args if (end := self.extreme(arg, upper)) is not None]
            if len(ends) == 2:
                return call(atom.name, *ends)
            if ends and upper == (atom.name == "min"):
                return ends[0]
        limit = ranges.atom_bounds(atom)[upper]
        return None if math.isinf(limit) else ZERO + int(limit)
