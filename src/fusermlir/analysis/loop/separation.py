"""A symbolic proof that two accesses meet only within one thread, or not at all.

Equal addresses make one equation in the variables of both accesses. An address is a number in
mixed radix, so the equation falls into one for each digit: from `i*128 + tx = i'*128 + tx'` and
`tx, tx' < 128` follow `i = i'` and `tx = tx'`. The proof succeeds if a digit can never agree, or
if the digits tie every id to its primed twin.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping

from fusermlir.analysis.loop.memory_sites import Site
from fusermlir.index import ONE, ZERO, Atom, Expr, Facts, Relation, const, var
from fusermlir.index.expr import from_terms
from fusermlir.index.simplifier import divide_terms

_LONGEST_PERIOD = 8  # of `step mod k`: nobody rotates through more buffers


def proved_apart(
    a: Site, b: Site, facts: Facts, common: Collection[str], ids: Collection[str]
) -> bool:
    """Whether `a` and `b` share a byte only where they agree on `ids`.

    They agree on the `common` variables, and each has its own value of any other.
    """
    agrees = _solve(a, b, facts, common)
    return agrees is None or all(map(agrees, ids))


def proved_disjoint(a: Site, b: Site, facts: Facts, common: Collection[str]) -> bool:
    """Whether `a` and `b` share no byte while they agree on the `common` variables."""
    return _solve(a, b, facts, common) is None


def _solve(a: Site, b: Site, facts: Facts, common: Collection[str]) -> Callable[[str], bool] | None:
    """None if the accesses cannot meet; else a test of whether they agree on an id when they do."""
    ranges_of_a = [(n, e) for n, e in (*facts.extents.items(), *a.ranges) if n not in common]
    primes = {name: var(name + "'") for name, _ in ranges_of_a}
    shared_conditions = [c for c in a.guard if c.relation is Relation.EQ and c in b.guard]
    unit = math.gcd(
        a.size, b.size, a.start.content, a.start.offset, b.start.content, b.start.offset
    )
    gap = (a.start.substitute(primes) - b.start).scaled_down(unit)
    ranges = [(name + "'", extent.substitute(primes)) for name, extent in ranges_of_a]
    for name, size, sign in (("@a", a.size, 1), ("@b", b.size, -1)):
        if size > unit:
            gap += var(name) * sign
            ranges.append((name, const(size // unit)))
    both = facts.with_ranges((*ranges, *b.ranges))
    both = both.assume(*(condition.substitute(primes) for condition in a.guard), *b.guard)

    equations = [gap, *(c.expr.substitute(primes) - c.expr for c in shared_conditions)]
    if a.peer is not None or b.peer is not None:
        owner_a, owner_b = (var("cx") if site.peer is None else site.peer for site in (a, b))
        equations.append(owner_a.substitute(primes) - owner_b)
    tied: list[Expr] = []
    while equations:
        for digit in _digits(equations.pop(), both):
            if _never_zero(digit, both):
                return None
            agreed = _agreed(digit, primes)
            if agreed is not None and agreed not in tied:
                tied.append(agreed)
                equations += [x.substitute(primes) - x for x in _recombined(agreed, tied)]
    return lambda name: var(name) in tied or both.bounds(primes[name] - var(name)) == (0, 0)


def _digits(equation: Expr, facts: Facts) -> Iterator[Expr]:
    """Expressions that are all zero where `equation` is, itself first."""
    yield equation
    for stride in _strides(equation, facts):
        high, low = _split(equation, stride)
        # A constant is either a small digit or a borrow from the next.
        for borrow in (0, 1) if low.offset and not stride.terms else (0,):
            rest = low - stride * borrow
            if _smaller(rest, stride, facts):
                if rest is not ZERO:
                    yield from _digits(rest, facts) if low.terms != equation.terms else (rest,)
                yield from _digits(high + borrow, facts)
                return


def _smaller(expr: Expr, stride: Expr, facts: Facts) -> bool:
    """Whether `-stride < expr < stride`."""
    if not stride.terms:
        low, high = facts.bounds(expr)
        if -stride.offset < low and high < stride.offset:
            return True
        if not any(known.variables & expr.variables for known in facts.relations):
            return False  # a search would have nothing more to go on
    return facts.nonnegative(stride - 1 - expr) and facts.nonnegative(stride - 1 + expr)


def _strides(equation: Expr, facts: Facts) -> list[Expr]:
    """What the terms multiply their ranged atoms by, the smallest first."""
    found: dict[Expr, tuple[int, int]] = {}
    for monomial, coefficient in equation.terms:
        sizes = tuple(atom for atom in monomial if facts.is_size(atom))
        if len(sizes) < len(monomial):
            found[from_terms([(sizes, abs(coefficient))])] = (len(sizes), abs(coefficient))
    return sorted((stride for stride in found if stride is not ONE), key=found.__getitem__)


def _split(expr: Expr, stride: Expr) -> tuple[Expr, Expr]:
    high, low = divide_terms(expr, stride)
    carry = 0 if stride.terms else low.offset // stride.offset
    return high + carry, low - stride * carry


def _never_zero(expr: Expr, facts: Facts) -> bool:
    low, high = facts.bounds(expr)
    if low > 0 or high < 0:
        return True
    # Searching is slow, and in vain if the expression is zero where all loops start.
    displaced = expr.offset or any(_displaces(atoms, facts) for atoms, _ in expr.terms)
    if displaced and (facts.nonnegative(expr - 1) or facts.nonnegative(-expr - 1)):
        return True
    # `step mod 2 - (step - 1) mod 2` repeats, so one period shows all its values.
    period = 1
    for atom in expr.atoms():
        if not atom.is_call("mod") or atom.args[1].terms:
            return False
        if any(inner.args for inner in atom.args[0].atoms()):
            return False
        period = math.lcm(period, atom.args[1].offset)
    if len(expr.variables) != 1 or not 1 < period <= _LONGEST_PERIOD:
        return False
    (name,) = expr.variables
    return all(expr.evaluate({name: value}) for value in range(period))


def _displaces(factors: tuple[Atom, ...], facts: Facts) -> bool:
    """Whether a product may be other than zero where all loops start."""
    return all(facts.is_size(atom) or facts.atom_bounds(atom)[0] != 0 for atom in factors)


def _agreed(digit: Expr, primes: Mapping[str, Expr]) -> Expr | None:
    """`x`, if `digit` is a multiple of `x' - x`."""
    if len(digit.terms) != 2 or digit.offset:
        return None
    for monomial, coefficient in digit.terms:
        x = monomial[0].expr
        if (x - x.substitute(primes)) * coefficient is digit:
            return x
    return None


def _recombined(latest: Expr, tied: list[Expr]) -> list[Expr]:
    """`x`, once both `x div d` and `x mod d` are tied."""
    atom = latest.atom
    if atom is None or not atom.is_call("div", "mod") or atom.args[1].terms:
        return []
    x, d = atom.args
    return [x] if x // d in tied and x % d in tied else []
