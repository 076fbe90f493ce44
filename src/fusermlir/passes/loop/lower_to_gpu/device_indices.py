"""Index expressions as a GPU computes them best: narrow, unsigned, and with the host's help."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fusermlir.analysis.names import Names
from fusermlir.analysis.sizes import Sizes
from fusermlir.index import ONE, ZERO, Atom, Expr, Facts, below, call, maximum, product, total, var
from fusermlir.index.expr import Monomial, from_terms

_LIMIT = 2**31 - 1
_SMALL = 1 << 20


class Magnitudes:
    """Bounds every intermediate value of a kernel's index arithmetic, in terms of the sizes."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._seen: dict[tuple[Expr, Facts], Expr] = {}
        self._lets: dict[str, Expr] = {}

    def note(self, expr: Expr, facts: Facts, lets: dict[str, Expr]) -> None:
        self._lets = lets
        self._of_sum(expr, facts)

    def fit_32_bits(self) -> bool:
        sizes = self._sizes
        found = set(map(sizes.facts.simplify, dict.fromkeys(self._seen.values())))
        bounds = sorted(found, key=lambda bound: (-sizes.peek(bound), repr(bound)))
        # One short condition on the sizes, where that will do, reads better than one for each.
        names = sorted(frozenset[str]().union(*(bound.variables for bound in bounds)))
        free = [name for name in names if sizes.facts.bounds(var(name))[1] > _SMALL]
        if len(free) == 1 and all(sizes.peek(bound) < _LIMIT for bound in bounds):
            size = var(free[0])
            for limit in (1 << bits for bits in range(30, sizes.peek(size).bit_length() - 1, -1)):
                facts = sizes.facts.assume(below(size, limit))
                if all(facts.bounds(bound)[1] < _LIMIT for bound in bounds):
                    return sizes.holds(below(size, limit))
        return all(sizes.holds(below(bound, _LIMIT)) for bound in bounds)

    def _of_sum(self, expr: Expr, facts: Facts) -> Expr:
        if (expr, facts) not in self._seen:
            terms = (
                product(self._of_atom(a, facts) for a in atoms) * abs(c) for atoms, c in expr.terms
            )
            self._seen[expr, facts] = total(terms) + abs(expr.offset)
        return self._seen[expr, facts]

    def _of_atom(self, atom: Atom, facts: Facts) -> Expr:
        if atom.variables <= self._sizes.symbols:
            return atom.expr if facts.atom_bounds(atom)[0] >= 0 else maximum(atom.expr, -atom.expr)
        if not atom.args:
            return self._of_sum(facts.extents[atom.name].substitute(self._lets), facts)
        args = [self._of_sum(arg, facts) for arg in atom.args]
        low, high = facts.atom_bounds(atom)
        if not math.isinf(low) and not math.isinf(high):
            return ZERO + int(max(-low, high))
        if atom.is_call("div", "udiv"):
            # By the divisor itself: its bound is larger, as `n + 100` is for `n - 100`.
            divisor = atom.args[1]
            known = divisor.variables <= self._sizes.symbols
            return args[0] // maximum(divisor, ONE) + 1 if known else args[0]
        if atom.is_call("mod", "umod"):
            return args[1]
        if atom.is_call("min", "max"):
            return total(args)
        return call("pow2", args[0]) if atom.is_call("pow2") else total(args) * 2


class DeviceIndices:
    """Rewrites a kernel's expressions. What depends on sizes alone becomes an argument."""

    def __init__(self, symbols: frozenset[str], taken: Iterable[str], *, narrow: bool) -> None:
        self._symbols, self._narrow = symbols, narrow
        self._names = Names(taken)
        self._arguments: dict[Expr, Expr] = {}

    @property
    def arguments(self) -> tuple[tuple[str, Expr], ...]:
        return tuple((str(name), value) for value, name in self._arguments.items())

    def rewrite(self, expr: Expr, facts: Facts, lets: dict[str, Expr]) -> Expr:
        if expr.variables.isdisjoint(self._symbols) and not expr.has_calls:
            return expr
        scales: dict[Monomial, Expr] = {}
        for monomial, coefficient in expr.terms:
            varying = tuple(atom for atom in monomial if not atom.variables <= self._symbols)
            scale = from_terms(
                [(tuple(atom for atom in monomial if atom not in varying), coefficient)]
            )
            scales[varying] = scales.get(varying, ZERO) + scale
        return expr.offset + total(
            product(self._atom(atom, facts, lets) for atom in varying)
            * self._argument(scale, "stride" if varying else "count")
            for varying, scale in scales.items()
        )

    def _argument(self, value: Expr, stem: str) -> Expr:
        if not value.terms:
            return value
        factor = math.gcd(value.offset, value.content) * (1 if value.terms[0][1] > 0 else -1)
        value = value.scaled_down(factor)
        if value not in self._arguments:
            self._arguments[value] = var(value.name or self._names.fresh(stem))
        return self._arguments[value] * factor

    def _atom(self, atom: Atom, facts: Facts, lets: dict[str, Expr]) -> Expr:
        if not atom.args:
            return atom.expr
        args = [self.rewrite(arg, facts, lets) for arg in atom.args]
        if not atom.is_call("div", "mod"):
            return call(atom.name, *args)
        x, d = (arg.substitute(lets) for arg in atom.args)
        shifts = not d.terms and d.offset > 0 and not d.offset & (d.offset - 1)
        masks = shifts and atom.name == "mod"  # whatever the sign
        if masks or not facts.nonnegative(d - ONE):
            return call(atom.name, *args)
        if not facts.nonnegative(x):
            low, high = facts.bounds(x)
            if shifts or d.terms or max(high, 0) - low + d.offset >= _LIMIT:
                return call(atom.name, *args)
            lift = -(int(low) // d.offset)  # whole divisors, which bring `x` up to 0
            lifted = call(f"u{atom.name}", args[0] + d * lift, d)
            return lifted - lift if atom.name == "div" else lifted
        if not (self._narrow and d.terms and d.variables <= self._symbols):
            return call(f"u{atom.name}", *args)
        magic, shift = (self._argument(call(part, d), part) for part in ("magic", "shift"))
        quotient = call("mulshift", args[0], magic, shift)
        return quotient if atom.name == "div" else args[0] - quotient * args[1]
