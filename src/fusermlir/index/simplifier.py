"""The simplifier: floor division and modulo under known ranges and divisibility.

While it works, a size `n` known to be a multiple of 8 is spelled `8*(n div 8)`, so that
divisibility is a matter of coefficients and the rules need no other notion of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

from fusermlir.index.condition import Condition, Relation, at_least
from fusermlir.index.expr import (
    ONE,
    ZERO,
    Atom,
    Expr,
    Monomial,
    call,
    const,
    from_terms,
    product,
    total,
    var,
)
from fusermlir.index.ranges import Ranges

_NARROW = 1 << 27  # a span of values that still fits 32 bits when a vector's width scales it


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, if it holds them all."""
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


@lru_cache(maxsize=1 << 10)
def divide_terms(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    """`q` and `r` with `x = q*d + r`, where `q*d` takes the terms that are multiples of `d`."""
    # Of a sum, any term of the highest degree can lead the long division.
    factors, scale = max(d.terms, key=lambda term: len(term[0])) if d.terms else ((), d.offset)
    quotient = from_terms(
        (rest, coefficient // scale)
        for monomial, coefficient in x.terms
        if coefficient % scale == 0 and (rest := _without(monomial, factors)) is not None
    )
    remainder = x - quotient * d
    if len(remainder.terms) >= len(x.terms):
        return ZERO, x
    return quotient, remainder


class Simplifier:
    def __init__(self, ranges: Ranges, nonnegative: Callable[[Expr], bool]) -> None:
        self._ranges, self._proves_nonnegative = ranges, nonnegative
        self._simplified: dict[Expr, Expr] = {}
        self._normal: dict[Expr, Expr] = {}
        self._respelled: dict[object, Expr] = {}
        self._atoms: dict[Atom, Expr | None] = {}
        self._divided: dict[tuple[Expr, Expr], tuple[Expr, Expr]] = {}

    def simplify(self, expr: Expr) -> Expr:
        if not expr.terms:
            return expr
        found = self._simplified.get(expr)
        if found is None:
            found = self._simplified[expr] = self._respell(self._normalize(expr))
        return found

    def divisor(self, expr: Expr) -> int:
        def of_sum(part: Expr) -> int:
            terms = (c * math.prod(map(of_atom, monomial)) for monomial, c in part.terms)
            return math.gcd(part.offset, *terms)

        def of_atom(atom: Atom) -> int:
            return math.gcd(*map(of_sum, atom.args)) if atom.is_call("mod", "min", "max") else 1

        return of_sum(self._normalize(expr))

    def condition(self, condition: Condition) -> Condition:
        """Drop the terms too small to matter: `8*o + lane < 4096` is `o < 512`."""
        expr = self._normalize(condition.expr)
        if condition.relation is Relation.GE:
            for factor in sorted({abs(c) for _, c in expr.terms} - {1}, reverse=True):
                coarse = self._coarsen(expr, const(factor))
                if coarse is not None:
                    expr = coarse
                    break
            atom = expr.terms[0][0][0] if len(expr.terms) == 1 else None
            if atom is not None and atom.is_call("div") and len(expr.terms[0][0]) == 1:
                x, d = atom.args
                tight = at_least(expr, 0).expr
                if d.constant is not None and d.offset > 0:
                    rising = tight.terms[0][1] > 0
                    expr = x + d * tight.offset if rising else d * (tight.offset + 1) - 1 - x
        return condition.with_expr(self._respell(expr))

    def _respell(self, expr: Expr) -> Expr:
        """Turn `8*(n div 8)` back into `n`."""
        if self._ranges.multiples.keys().isdisjoint(expr.variables):
            return expr
        found = self._respelled.get(expr)
        if found is None:
            found = total([*map(self._respell_term, expr.terms), expr.offset])
            self._respelled[expr] = found
        return found

    def _respell_term(self, term: tuple[Monomial, int]) -> Expr:
        if term not in self._respelled:
            factors, (monomial, coefficient) = [], term
            for atom in monomial:
                if self._is_exact_quotient(atom):
                    size, step = atom.args[0], atom.args[1].offset
                    shared = math.gcd(coefficient, step)
                    factors.append(size // (step // shared))
                    coefficient //= shared
                elif atom.args and atom.name != "sealed":
                    factors.append(call(atom.name, *map(self._respell, atom.args)))
                else:
                    factors.append(atom.expr)
            self._respelled[term] = product(factors) * coefficient
        return self._respelled[term]

    def _is_exact_quotient(self, atom: Atom) -> bool:
        if not atom.is_call("div") or (name := atom.args[0].name) is None:
            return False
        return atom.args[1].constant == self._ranges.multiples.get(name, 0) != 0

    def _normalize(self, expr: Expr) -> Expr:
        if not expr.terms:
            return expr
        found = self._normal.get(expr)
        if found is None:
            found = self._normal[expr] = self._recombine(expr.map_atoms(self._atom))
        return found

    def _atom(self, atom: Atom) -> Expr | None:
        if atom not in self._atoms:
            self._atoms[atom] = None
            simpler = self._simplify_atom(atom)
            self._atoms[atom] = None if simpler.atom is atom else simpler
        return self._atoms[atom]

    def _simplify_atom(self, atom: Atom) -> Expr:
        ranges = self._ranges
        low, high = ranges.atom_bounds(atom)
        if low == high:
            return const(int(low))
        if not atom.args:
            step = ranges.multiples.get(atom.name, 1)
            return var(atom.name) // step * step if step > 1 else var(atom.name)
        if self._is_exact_quotient(atom) or atom.name == "sealed":
            return atom.expr
        args = [self._normalize(arg) for arg in atom.args]
        if atom.is_call("div", "mod"):
            return self._divide(*args)[atom.name == "mod"]
        if atom.is_call("min", "max"):
            for small, large in (args, reversed(args)):
                if self._nonnegative(large - small):
                    return small if atom.name == "min" else large
        return call(atom.name, *args)

    def _nonnegative(self, expr: Expr) -> bool:
        return self._proves_nonnegative(self._respell(expr))

    def _divide(self, x: Expr, d: Expr) -> tuple[Expr, Expr]:
        """`x div d` and `x mod d`, of normalised operands."""
        key = (x, d)
        if key not in self._divided:
            self._divided[key] = (x // d, x % d)
            if x.terms or d.terms:
                self._divided[key] = self._apply_division_rules(x, d)
        return self._divided[key]

    def _apply_division_rules(self, x: Expr, d: Expr) -> tuple[Expr, Expr]:
        if d is ONE or not self._nonnegative(d - 1):
            return x // d, x % d
        whole, rest = divide_terms(x, d)
        if not d.terms:
            whole, rest = whole + rest.offset // d.offset, rest - rest.offset // d.offset * d.offset
        band = self._band(rest, d)
        if band is not None:
            return whole + band, rest - d * band
        for factor in self._factors(rest, d):
            # x = f*a + b with 0 <= b < f, and d = f*e: x div d = a div e.
            coarse = self._coarsen(rest, factor)
            if coarse is not None:
                count = self._exact(d, factor)
                assert count is not None
                quotient, remainder = self._divide(coarse, count)
                return whole + quotient, (remainder - coarse) * factor + rest
        return whole + self._quotient(rest, d), self._remainder(rest, d)

    def _band(self, x: Expr, d: Expr) -> int | None:
        """`x div d`, if that is the same number for every value of `x`."""
        if not d.terms:
            low, high = self._ranges.bounds(x)
            if not math.isinf(low) and not math.isinf(high):
                return int(low) // d.offset if low // d.offset == high // d.offset else None
        for band in (0, -1):
            if self._nonnegative(x - d * band) and self._nonnegative(d * (band + 1) - 1 - x):
                return band
        return None

    def _factors(self, x: Expr, d: Expr) -> list[Expr]:
        """Proper factors that `d` shares with a term of `x`, the largest first."""
        scale = math.gcd(d.offset, d.content)
        atoms = d.terms[0][0] if len(d.terms) == 1 and not d.offset else ()
        found: dict[tuple[Monomial, int], None] = {}
        for monomial, coefficient in x.terms:
            shared = tuple(a for a in dict.fromkeys(monomial) if a in atoms)
            if all(self._ranges.atom_bounds(atom)[0] >= 1 for atom in shared):
                found[shared, math.gcd(coefficient, scale)] = None
        ordered = sorted(found, key=lambda term: (-len(term[0]), -term[1]))
        return [f for term in ordered if (f := from_terms([term])) is not ONE and f is not d]

    def _coarsen(self, x: Expr, factor: Expr) -> Expr | None:
        """`x div factor`, if the terms that `factor` does not divide cannot change it."""
        coarse, fine = divide_terms(x, factor)
        band = self._band(fine, factor)
        return None if band is None or coarse is ZERO else coarse + band

    def _quotient(self, x: Expr, d: Expr) -> Expr:
        for monomial, coefficient in x.terms:
            atom = monomial[0]
            if coefficient != 1 or len(monomial) != 1 or not atom.is_call("div", "mod"):
                continue
            y, e = atom.args
            if self._is_exact_quotient(atom) or not self._nonnegative(e - 1):
                continue
            if atom.name == "div":  # (y div e + r) div d = (y + r*e) div (e*d)
                if x.atom is atom or not (x - atom.expr).terms:
                    return self._divide(y + (x - atom.expr) * e, e * d)[0]
            elif x.atom is atom and (count := self._exact(e, d)) is not None:
                return self._divide(self._divide(y, d)[0], count)[1]
        return x // d

    def _remainder(self, x: Expr, d: Expr) -> Expr:
        for monomial, coefficient in x.terms:
            atom = monomial[0]
            # Modulo d, y mod (k*d) is y.
            if len(monomial) == 1 and atom.is_call("mod"):
                y, e = atom.args
                if self._exact(e * coefficient, d) is not None:
                    return self._divide(self._recombine(x + (y - atom.expr) * coefficient), d)[1]
        if not d.terms and d.offset.bit_count() == 1 and any(abs(c) > d.offset for _, c in x.terms):
            # Equal misalignments come to look alike. Other remainders keep their quotient's
            # dividend, so that the two share a division and can be put together again.
            return self._divide(from_terms(((m, c % d.offset) for m, c in x.terms), x.offset), d)[1]
        return x % d

    @staticmethod
    def _exact(x: Expr, d: Expr) -> Expr | None:
        """`x / d`, if `d` divides it term by term."""
        quotient, remainder = divide_terms(x, d)
        if not remainder.terms and not d.terms and remainder.offset % d.offset == 0:
            return quotient + remainder // d
        return quotient if remainder is ZERO else None

    def _is_better(self, new: Expr, old: Expr) -> bool:
        """Shorter, and not by terms that need 64 bits only to cancel."""
        if _weight(new) >= _weight(old):
            return False
        (low, high), (old_low, old_high) = self._ranges.bounds(new), self._ranges.bounds(old)
        return high - low <= max(_NARROW, 2 * (old_high - old_low))

    def _recombine(self, expr: Expr) -> Expr:
        """Undo splits: `(x div d)*d + x mod d` is `x`, and `x - x mod d` is `(x div d)*d`."""
        if len(expr.terms) < 2 or not expr.has_calls:
            return expr
        for monomial, coefficient in expr.terms:
            for atom in monomial:
                if not atom.is_call("mod"):
                    continue
                x, d = atom.args
                if not self._nonnegative(d - 1):
                    continue
                scale = from_terms([(_without(monomial, (atom,)) or (), coefficient)])
                quotient = self._divide(x, d)[0]
                rest = expr - scale * atom.expr
                opened = rest + scale * (x - quotient * d)
                if self._is_better(opened, expr):
                    return self._recombine(opened)
                joined = self._join_digits(rest, scale, x, d)
                if joined is not None and self._is_better(joined, expr):
                    return self._recombine(joined)
        return self._recombine_quotients(expr)

    def _recombine_quotients(self, expr: Expr) -> Expr:
        """The same from the quotient's side, for a remainder that has lost the look of its `x`."""
        divisors = {atom.args[1] for atom in expr.atoms() if atom.is_call("mod")}
        for monomial, coefficient in expr.terms if divisors else ():
            for atom in monomial:
                if atom.is_call("div") and atom.args[1] in divisors:
                    x, d = atom.args
                    scale = from_terms([(_without(monomial, (atom,)) or (), coefficient)])
                    count = self._exact(scale, d) if self._nonnegative(d - 1) else None
                    if count is not None:
                        opened = expr - scale * atom.expr + count * (x - self._divide(x, d)[1])
                        if self._is_better(opened, expr):
                            return self._recombine(opened)
        return expr

    def _join_digits(self, rest: Expr, scale: Expr, x: Expr, d: Expr) -> Expr | None:
        """`rest + scale*(x mod d)`, where `rest` holds the next digit, `(x div d) mod e`."""
        for digit in rest.atoms():
            if digit.is_call("mod") and digit.variables & x.variables:
                e = digit.args[1]
                if self._nonnegative(e - 1):
                    upper = self._divide(self._divide(x, d)[0], e)[1]
                    if digit in upper.atoms():
                        return rest + scale * (self._divide(x, d * e)[1] - upper * d)
        return None


@lru_cache(maxsize=1 << 10)
def _weight(expr: Expr) -> int:
    """A cost that every recombination lowers, so that they end."""
    return sum(
        1 + sum(1 + sum(map(_weight, atom.args)) for atom in monomial if atom.args)
        for monomial, _ in expr.terms
    )
