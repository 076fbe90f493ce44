"""Interned integer expressions.

An expression is a constant plus a sum of terms, and a term is a coefficient times a product of
atoms. An atom is a variable or a function call. Construction applies only the identities that hold
for all integers; the rest need `Facts`. Terms are ordered by their text, never by a hash, so the
same expression prints the same in every process.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from fusermlir.forking import Lock
from fusermlir.index.functions import FUNCTIONS

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
ExprLike: TypeAlias = "Expr | int"
Index: TypeAlias = "tuple[Expr, ...]"

_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()
_exprs: WeakValueDictionary[object, Expr] = WeakValueDictionary()
_interning = Lock()
# Most expressions are built again and again, and would be collected in between.
_remembered = lru_cache(maxsize=1 << 12)
_text_of, _variables_of, _args_of = map(attrgetter, ("text", "variables", "args"))


class Atom:
    """A variable (no `args`) or a call of one of `FUNCTIONS`."""

    __slots__ = ("__weakref__", "args", "name", "text", "variables")

    def __init__(self, name: str, args: tuple[Expr, ...]) -> None:
        self.name = name
        self.args = args
        self.variables: frozenset[str] = (
            frozenset().union(*(arg.variables for arg in args)) if args else frozenset((name,))
        )
        self.text = name if not args else _call_text(name, args)

    def is_call(self, *names: str) -> bool:
        return bool(self.args) and self.name in names

    @property
    def expr(self) -> Expr:
        return _intern((((self,), 1),), 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _atom, (self.name, self.args)

    def __repr__(self) -> str:
        return self.text


class Expr:
    """A polynomial over atoms. `//` and `%` round towards minus infinity, as Python's do."""

    __slots__ = ("__weakref__", "_text", "has_calls", "offset", "terms", "variables")

    def __init__(self, terms: Terms, offset: int) -> None:
        self.terms = terms
        self.offset = offset
        atoms = [atom for monomial, _ in terms for atom in monomial]
        self.variables: frozenset[str] = frozenset().union(*map(_variables_of, atoms))
        self.has_calls = any(map(_args_of, atoms))
        self._text: str | None = None

    @property
    def constant(self) -> int | None:
        """The value, if this expression is a number."""
        return None if self.terms else self.offset

    @property
    def atom(self) -> Atom | None:
        """The atom, if this expression is nothing else."""
        if self.offset == 0 and len(self.terms) == 1:
            monomial, coefficient = self.terms[0]
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def name(self) -> str | None:
        """The variable's name, if this expression is a variable."""
        atom = self.atom
        return atom.name if atom is not None and not atom.args else None

    @property
    def content(self) -> int:
        """The greatest common divisor of the terms' coefficients; 0 for a number."""
        return math.gcd(*[coefficient for _, coefficient in self.terms])

    def scaled_down(self, factor: int) -> Expr:
        """Divided by a `factor` of its `content`. The constant is rounded down."""
        return _intern(tuple([(m, c // factor) for m, c in self.terms]), self.offset // factor)

    def atoms(self) -> list[Atom]:
        """The distinct atoms of the terms, without those inside calls."""
        return list(dict.fromkeys([atom for monomial, _ in self.terms for atom in monomial]))

    def partition(self, keep: Callable[[Monomial, int], bool]) -> tuple[Expr, Expr]:
        """The terms that `keep` accepts, and the other terms plus the constant."""
        kept: list[tuple[Monomial, int]] = []
        others: list[tuple[Monomial, int]] = []
        for term in self.terms:
            (kept if keep(*term) else others).append(term)
        return _intern(tuple(kept), 0), _intern(tuple(others), self.offset)

    def split_by(self, names: frozenset[str] | set[str]) -> tuple[Expr, Expr]:
        """The terms that mention any of `names`, and the rest."""
        return _split_by(self, self.variables.intersection(names))

    def map_atoms(self, replace: Callable[[Atom], Expr | None]) -> Expr:
        """Replace each atom of the terms; `None` keeps it."""
        factors = tuple([replace(atom) for monomial, _ in self.terms for atom in monomial])
        return _with_factors(self, factors) if any(factors) else self

    def substitute(self, values: Mapping[str, Expr]) -> Expr:
        """Replace variables, all at once."""
        if values.keys().isdisjoint(self.variables):
            return self

        def replace(atom: Atom) -> Expr | None:
            if not atom.args:
                return values.get(atom.name)
            args = tuple([arg.substitute(values) for arg in atom.args])
            return None if args == atom.args else _call(atom.name, *args)

        return self.map_atoms(replace)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value, given integers or NumPy integer arrays for the variables."""
        result: Any = self.offset
        for monomial, coefficient in self.terms:
            term: Any = coefficient
            for atom in monomial:
                if atom.args:
                    args = [arg.evaluate(values) for arg in atom.args]
                    term = term * FUNCTIONS[atom.name].evaluate(*args)
                else:
                    term = term * values[atom.name]
            result = result + term
        return result

    def __add__(self, other: ExprLike) -> Expr:
        if isinstance(other, int):
            return _intern(self.terms, self.offset + other) if other else self
        return _add(self, other)

    __radd__ = __add__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: ExprLike) -> Expr:
        return self + -other if isinstance(other, int) else _subtract(self, other)

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __mul__(self, other: ExprLike) -> Expr:
        if not isinstance(other, int):
            if self.terms and other.terms:
                return _multiply(self, other)
            self, other = (self, other.offset) if self.terms else (other, self.offset)
        if other == 1:
            return self
        if other == 0:
            return ZERO
        return _scale(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: ExprLike) -> Expr:
        return _call("div", self, const(other))

    def __mod__(self, other: ExprLike) -> Expr:
        return _call("mod", self, const(other))

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.terms, self.offset)

    def __repr__(self) -> str:
        if self._text is None:
            self._text = sum_text(self, _factor_text, "*")
        return self._text


@_remembered
def _intern(terms: Terms, offset: int) -> Expr:
    key = (terms, offset)
    found = _exprs.get(key)
    if found is None:
        with _interning:
            found = _exprs.setdefault(key, Expr(terms, offset))
    return found


def _atom(name: str, args: tuple[Expr, ...]) -> Atom:
    key = (name, args)
    found = _atoms.get(key)
    if found is None:
        with _interning:
            found = _atoms.setdefault(key, Atom(name, args))
    return found


@_remembered
def _term_order(term: tuple[Monomial, int]) -> list[str]:
    return list(map(_text_of, term[0]))


def from_terms(terms: Iterable[tuple[Monomial, int]], offset: int = 0) -> Expr:
    """The sum of `terms`, whose monomials are in order but may repeat or be empty."""
    summed: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        summed[monomial] = summed.get(monomial, 0) + coefficient
    offset += summed.pop((), 0)
    kept = [term for term in summed.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=_term_order)
    return _intern(tuple(kept), offset)


@_remembered
def _add(a: Expr, b: Expr) -> Expr:
    return total((a, b))


@_remembered
def _subtract(a: Expr, b: Expr) -> Expr:
    return from_terms([*a.terms, *[(m, -c) for m, c in b.terms]], a.offset - b.offset)


@_remembered
def _scale(a: Expr, factor: int) -> Expr:
    return _intern(tuple([(m, c * factor) for m, c in a.terms]), a.offset * factor)


@_remembered
def _multiply(a: Expr, b: Expr) -> Expr:
    return from_terms(
        (tuple(sorted(m + n, key=_text_of)) if m and n else m + n, c * d)
        for m, c in (*a.terms, ((), a.offset))
        for n, d in (*b.terms, ((), b.offset))
        if c and d
    )


@_remembered
def _split_by(expr: Expr, names: frozenset[str]) -> tuple[Expr, Expr]:
    return expr.partition(lambda atoms, _: any(a.variables & names for a in atoms))


@_remembered
def _with_factors(expr: Expr, factors: tuple[Expr | None, ...]) -> Expr:
    """`factors` has an entry for each atom of each term in turn."""
    remaining = iter(factors)
    parts: list[ExprLike] = [expr.offset]
    for monomial, coefficient in expr.terms:
        term = next(remaining) or monomial[0].expr
        for atom in monomial[1:]:
            term *= next(remaining) or atom.expr
        parts.append(term * coefficient)
    return total(parts)


def const(value: ExprLike) -> Expr:
    """`value` as an expression."""
    return value if isinstance(value, Expr) else _intern((), int(value))


@_remembered
def var(name: str) -> Expr:
    return _atom(name, ()).expr


ZERO = const(0)
ONE = const(1)


def total(parts: Iterable[ExprLike]) -> Expr:
    offset = 0
    sums: list[Terms] = []
    for part in parts:
        if isinstance(part, int):
            offset += part
        else:
            offset += part.offset
            if part.terms:
                sums.append(part.terms)
    if len(sums) <= 1:
        return _intern(sums[0] if sums else (), offset)
    return from_terms(chain.from_iterable(sums), offset)


def product(factors: Iterable[ExprLike]) -> Expr:
    result = ONE
    for factor in factors:
        result = result * factor
    return result


def call(name: str, *operands: ExprLike) -> Expr:
    """Apply one of `FUNCTIONS`."""
    return _call(name, *map(const, operands))


@_remembered
def _call(name: str, *args: Expr) -> Expr:
    if not any(arg.terms for arg in args):
        return const(FUNCTIONS[name].evaluate(*(arg.offset for arg in args)))
    if name in ("div", "udiv") and (args[1] is ONE or args[0] is ZERO):
        return args[0]
    if name in ("mod", "umod") and (args[1] is ONE or args[0] is ZERO):
        return ZERO
    if name == "xor" and ZERO in args:
        return args[0] + args[1]
    if name in ("min", "max"):
        gap = (args[0] - args[1]).constant
        if gap is not None:
            return args[(gap > 0) == (name == "min")]
        args = tuple(sorted(args, key=repr))
    if name == "broadcast":
        return _broadcast(args)
    return _atom(name, args).expr


def _broadcast(args: tuple[Expr, ...]) -> Expr:
    # The extents that are not 1 must agree, so their order is free and a number speaks for all.
    extents: set[Expr] = set()
    for arg in args:
        atom = arg.atom
        extents.update(atom.args if atom is not None and atom.is_call("broadcast") else (arg,))
    ordered = sorted(extents - {ONE}, key=lambda extent: (bool(extent.terms), repr(extent)))
    if len(ordered) == 1 or not ordered[0].terms:
        return ordered[0]
    return _atom("broadcast", tuple(ordered)).expr


@_remembered
def ceil_div(numerator: ExprLike, denominator: ExprLike) -> Expr:
    return (const(numerator) + denominator - 1) // denominator


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return call("min", a, b)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return call("max", a, b)


def broadcast_extent(*extents: ExprLike) -> Expr:
    """The extent of an axis on which operands of these extents meet, each of which may be 1."""
    return call("broadcast", *extents)


def _call_text(name: str, args: tuple[Expr, ...]) -> str:
    if name not in ("div", "mod"):
        return f"{name}({', '.join(map(repr, args))})"
    left, right = (
        repr(arg) if arg.name or (not arg.terms and arg.offset >= 0) else f"({arg})" for arg in args
    )
    return f"{left} {name} {right}"


def _factor_text(atom: Atom, alone: bool) -> str:
    return f"({atom.text})" if atom.is_call("div", "mod") and not alone else atom.text


def sum_text(expr: Expr, spell: Callable[[Atom, bool], str], times: str) -> str:
    """`spell` is told whether an atom stands alone between the signs."""
    text = ""
    # Large strides first and subtractions last, as people write offsets.
    for monomial, coefficient in sorted(
        expr.terms, key=lambda t: (t[1] < 0, -len(t[0]), -abs(t[1]))
    ):
        alone = len(monomial) == 1 and abs(coefficient) == 1 and (coefficient > 0 or bool(text))
        factors = [spell(atom, alone) for atom in monomial]
        if abs(coefficient) != 1:
            factors.append(str(abs(coefficient)))
        sign = ("-" if coefficient < 0 else "") if not text else " - " if coefficient < 0 else " + "
        text += sign + times.join(factors)
    if not text:
        return str(expr.offset)
    if expr.offset:
        text += f" {'-' if expr.offset < 0 else '+'} {abs(expr.offset)}"
    return text
