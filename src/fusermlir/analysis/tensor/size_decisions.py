"""What `concretize-broadcasts` decides about sizes, and the spelling of each size that follows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fusermlir.analysis.tensor.families import Families
from fusermlir.dialects.host import ProgramOp
from fusermlir.index import (
    ONE,
    Atom,
    Condition,
    Expr,
    Facts,
    Guard,
    Relation,
    at_least,
    call,
    conjoin,
    const,
    differ,
    equal,
    var,
)

# No size is this large, though "to the end" is often spelled so.
_UNREACHABLE = 2**62


class SizeDecisions:
    """Gathers facts that hold for the example. `conclude` gives `symbols` and `assumed`.

    An equality that can be solved for a symbol removes that symbol. It is still checked on each
    call, because the input that used to bind the symbol now spells out the solution.
    """

    def __init__(
        self, program: ProgramOp, scalars: Iterable[str], definitions: Mapping[str, Expr]
    ) -> None:
        self.symbols = program.sizes.data
        self.assumed: Guard = ()
        self._example = program.example()
        self._positions = {name: position for position, name in enumerate(self._example)}
        self._definitions = definitions
        self._scalars = frozenset(scalars)
        self._conditions: dict[Condition, None] = {}
        self._solved: dict[str, Expr] = {}
        self._dependants: defaultdict[str, set[str]] = defaultdict(set)  # solved in terms of each
        self._equal_pairs: dict[tuple[Expr, Expr], None] = {}
        self._values: dict[Expr, int] = {}
        self._resolved: dict[tuple[Expr, bool], Expr] = {}
        self._classified: set[Expr] = set()
        self._parts: dict[str, int] = {}
        self._facts = Facts()
        self._spelled: dict[Expr, Expr] = {}
        self._aliases: dict[Expr, Expr] = {}
        for condition in program.assumed.data:
            self.require(condition)

    def value(self, expr: Expr) -> int:
        """The example's value."""
        if not expr.terms:
            return expr.offset
        if expr not in self._values:
            self._values[expr] = expr.offset + sum(
                coefficient * math.prod(map(self._atom_value, monomial))
                for monomial, coefficient in expr.terms
            )
        return self._values[expr]

    def _atom_value(self, atom: Atom) -> int:
        # Extents nest as deep as the program is long, so each part is evaluated only once.
        if not atom.args:
            defined = self._definitions.get(atom.name)
            return self._example[atom.name] if defined is None else self.value(defined)
        return call(atom.name, *map(self.value, atom.args)).offset

    def holds(self, condition: Condition) -> bool:
        value = const(self.value(condition.expr))
        return bool(Condition(value, condition.relation).evaluate({}))

    def resolve(self, expr: Expr, *, comparisons: bool = True) -> Expr:
        """`expr` without `broadcast` and, with `comparisons`, without `min` and `max`."""
        if not expr.terms:
            return expr
        key = (expr, comparisons)
        if key not in self._resolved:
            self._resolved[key] = expr.map_atoms(lambda a: self._resolve_atom(a, comparisons))
        return self._resolved[key]

    def _resolve_atom(self, atom: Atom, comparisons: bool) -> Expr | None:
        if not atom.args:
            defined = self._definitions.get(atom.name)
            return None if defined is None else self.resolve(defined)
        if atom.name == "broadcast":
            for extent in atom.args:
                self.classify(extent)
            return next((self.resolve(n) for n in atom.args if self.value(n) != 1), ONE)
        args = [self.resolve(arg, comparisons=comparisons) for arg in atom.args]
        if comparisons and atom.name in ("min", "max"):
            # In a tie the number counts as the smaller, so that larger sizes share the kernel.
            small, large = sorted(args, key=lambda arg: (self.value(arg), bool(arg.terms)))
            if all(arg.terms or abs(arg.offset) < _UNREACHABLE for arg in args):
                self._note(at_least(large, small))
            return small if atom.name == "min" else large
        if comparisons and atom.name in ("div", "mod") and self.value(args[1]) > 0:
            self._note(at_least(args[1], 1))
        return call(atom.name, *args)

    def classify(self, expr: Expr) -> None:
        """Decide whether `expr` is 0, 1, larger or negative."""
        if not expr.terms or expr in self._classified:
            return
        self._classified.add(expr)
        value = self.value(expr)
        if value in (0, 1):
            self.equate(expr, const(value))
        else:
            self.require(at_least(expr, 2) if value > 0 else at_least(-1, expr))

    def equate(self, a: Expr, b: Expr) -> None:
        """Two extents are equal, and are to be spelled alike."""
        a, b = self.resolve(a), self.resolve(b)
        if a is not b and (a, b) not in self._equal_pairs:
            self._equal_pairs[a, b] = None
            self._note(equal(a, b))

    def require(self, condition: Condition) -> None:
        if condition.variables:
            self._note(condition.with_expr(self.resolve(condition.expr)))

    def note_parts(self, name: str, parts: int) -> None:
        """A symbol is cut into this many equal parts, whose alignment matters as its own does."""
        self._parts[name] = parts

    def record_alignment(self, exprs: Iterable[Expr], widest: int) -> None:
        """Decide which power of two, up to `widest`, divides each symbol of `exprs`.

        A symbol that is halved, say, must be twice as well aligned for its half to be.
        """
        limits: dict[str, int] = {}
        for atom in (atom for expr in exprs for atom in self.current(expr).atoms()):
            quotient = atom.is_call("div") and atom.args[0].name is not None
            for name in atom.variables:
                divisor = (quotient and atom.args[1].constant) or self._parts.get(name, 1)
                limits[name] = max(limits.get(name, 1), widest * (divisor & -divisor))
        for name, limit in sorted(limits.items()):
            factor = self._alignment(name, limit)
            self._note(equal(var(name) % factor, 0))
            if factor < limit:  # a better aligned call deserves its own kernel
                self._note(differ(var(name) % (2 * factor), 0))

    def _alignment(self, name: str, widest: int) -> int:
        bits = self._example[name] | widest
        return bits & -bits

    def current(self, expr: Expr) -> Expr:
        """`expr` in the symbols that are left so far."""
        return self.resolve(expr).substitute(self._solved)

    def is_from_scalars(self, expr: Expr) -> bool:
        """Whether `expr` depends on an integer input that no extent stands in for."""
        return not self._scalars.isdisjoint(expr.variables) and not self._scalars.isdisjoint(
            self.current(expr).variables
        )

    def _note(self, condition: Condition) -> None:
        condition = condition.substitute(self._solved)
        if not condition.variables:
            return
        if condition.relation is Relation.EQ:
            if self._solve(condition.expr):
                return
            condition = _as_divisibility(condition)
        self._conditions[condition] = None

    def _solve(self, zero: Expr) -> bool:
        """Remove a symbol by way of `zero == 0`, if one has a solution without calls."""
        if _has_calls(zero):
            return False
        options = []
        for name in sorted(zero.variables):
            own, rest = zero.split_by({name})
            if own is var(name) or -own is var(name):
                solution = -rest if own is var(name) else rest
                subtracts = any(coefficient < 0 for _, coefficient in solution.terms)
                # Extents outlast scalars, and well aligned symbols outlast the others.
                rank = (
                    name not in self._scalars,
                    subtracts,
                    self._alignment(name, 16),
                    -self._positions[name],
                )
                options.append((rank, name, solution))
        if not options:
            return False
        _, name, solution = min(options, key=lambda option: option[0])
        self._solved[name] = var(name)
        for dependant in (name, *self._dependants.pop(name, ())):
            self._solved[dependant] = self._solved[dependant].substitute({name: solution})
            for other in solution.variables:
                self._dependants[other].add(dependant)
        return True

    def settle(self) -> None:
        """Remove the symbols that the facts, taken together, leave no choice about."""
        while True:
            solved = len(self._solved)
            conditions, self._conditions = self._conditions, {}
            for condition in conditions:
                self._note(condition)
            if len(self._solved) == solved:
                facts = Facts().assume(*conjoin(self._conditions))
                for name in self._example:
                    low, high = facts.bounds(var(name))
                    if low == high:
                        self._note(equal(var(name), int(low)))
                # Two extents that equal a third may have a solution where neither pair had.
                for dropped, kept in self._spellings(facts).items():
                    if not _has_calls(dropped):
                        self._note(equal(dropped, kept))
            if len(self._solved) == solved:
                return

    def conclude(self) -> None:
        """Find the symbols that are left, and the facts that no others imply."""
        self.settle()
        self.symbols = tuple(pair for pair in self.symbols if pair[0] not in self._solved)
        conditions = sorted(conjoin(self._conditions), key=_plainest_first)
        self.assumed = _not_implied(conditions, self._example)
        self._facts = Facts(self._example).assume(*self.assumed)
        # A symbol that is left is bound by the input whose extent it is, so it keeps its spelling.
        spellings = self._spellings(self._facts).items()
        self._aliases = {dropped: kept for dropped, kept in spellings if dropped.name is None}

    def _spellings(self, facts: Facts) -> dict[Expr, Expr]:
        """For each extent that was equated with a plainer one, the plainest of them all."""
        plainer: dict[Expr, Expr] = {}

        def plainest(expr: Expr) -> Expr:
            while expr in plainer:
                expr = plainer[expr]
            return expr

        for pair in self._equal_pairs:
            ends = (plainest(self._simplified(expr, facts)) for expr in pair)
            kept, dropped = sorted(ends, key=_shortest_first)
            if kept is not dropped:
                plainer[dropped] = kept
        return {expr: plainest(expr) for expr in plainer}

    def _simplified(self, resolved: Expr, facts: Facts) -> Expr:
        expr = resolved.substitute(self._solved)
        return facts.simplify(expr) if _has_calls(expr) else expr

    def spell(self, expr: Expr, *, comparisons: bool = True) -> Expr:
        """After `conclude`, the final form of an expression that `resolve` has seen."""
        expr = self.resolve(expr, comparisons=comparisons)
        if expr not in self._spelled:
            self._spelled[expr] = self._simplified(expr, self._facts)
        return self._spelled[expr]

    def extent(self, expr: Expr) -> Expr:
        """Like `spell`, with one spelling for extents that were equated."""
        if not expr.terms:
            return expr
        expr = self.spell(expr)
        return self._aliases.get(expr, expr)


def _not_implied(conditions: Sequence[Condition], example: Mapping[str, int]) -> Guard:
    """Those that do not follow from the ones before. Unrelated symbols stay apart, for speed."""
    conditions = [condition for condition in conditions if condition.variables]  # the rest hold
    related = Families((min(c.variables), name) for c in conditions for name in c.variables)
    known: dict[str, Facts] = {}
    kept = []
    for condition in conditions:
        head = related.head(min(condition.variables))
        facts = known.get(head) or Facts(example)
        if facts.decide(condition) is None:
            known[head] = facts.assume(condition)
            kept.append(condition)
    return tuple(kept)


def _has_calls(expr: Expr) -> bool:
    return any(atom.args for atom in expr.atoms())


def _as_divisibility(condition: Condition) -> Condition:
    """`n == (n div 8)*8`, from a reshape with an inferred extent, in the form that `Facts` uses."""
    for atom in condition.expr.atoms():
        if atom.is_call("div") and (divisor := atom.args[1].constant) and divisor > 0:
            whole = atom.args[0]
            if equal(whole, atom.expr * divisor) == condition:
                shared = math.gcd(divisor, whole.offset, whole.content)
                return equal(whole.scaled_down(shared) % (divisor // shared), 0)
    return condition


def _plainest_first(condition: Condition) -> tuple[int, int, int]:
    """Bounds of a symbol, then divisibility from the largest factor down, then what these leave."""
    expr, relation = condition
    atoms = expr.atoms()
    if len(atoms) == 1 and not atoms[0].args and relation is Relation.GE:
        return 0, 0, 0
    if expr.atom is not None and expr.atom.is_call("mod"):
        return 1, relation is not Relation.EQ, -expr.atom.args[1].offset
    return 2, relation is not Relation.EQ, len(repr(expr))


def _shortest_first(expr: Expr) -> tuple[bool, bool, bool, bool, int, str]:
    """A sum that was sealed somewhere counts as short, or it would be opened everywhere."""
    is_open = expr.atom is None or not expr.atom.is_call("sealed")
    text = repr(expr)
    return bool(expr.terms), expr.name is None, is_open, _has_calls(expr), len(text), text
