"""Index expressions and guards, compiled to closures that compute them for all lanes at once.

They are computed exactly, in 64 bits. Where a GPU would get another number, say by overflow, the
value carries a *flaw*. Hoisting computes indices for threads that never use them, so a flaw is
reported only when a running thread acts on the value.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from fusermlir.index import Atom, Condition, Expr, Guard, Relation
from fusermlir.index.functions import FUNCTIONS
from fusermlir.simulator.report import Violation
from fusermlir.simulator.threads import Integers, Mask, both, first_lane, inverse, settled


class Flaw(NamedTuple):
    lanes: Mask
    complaint: str


Flaws: TypeAlias = tuple[Flaw, ...]
Computed: TypeAlias = "tuple[Integers, Flaws]"
Closure: TypeAlias = Callable[[], Computed]


class Variable:
    """One binding of a name. Of two in scope, the later is rebound whenever the earlier is."""

    __slots__ = ("computed", "position", "version")

    def __init__(self, position: int) -> None:
        self.position = position
        self.version = 0
        self.computed: Computed = (0, ())

    def bind(self, value: Integers, flaws: Flaws = ()) -> None:
        self.computed = (value, flaws)
        self.version += 1


def span(values: Integers) -> tuple[int, int]:
    if isinstance(values, np.ndarray):
        return int(values.min()), int(values.max())
    return values, values


def outside(values: Integers, first: int, stop: int, complaint: str) -> Flaws:
    """A flaw on the lanes whose value is not from `first` up to `stop`."""
    low, high = span(values)
    if first <= low and high < stop:
        return ()
    return (Flaw(settled((values < first) | (values >= stop)), complaint),)


def _report(flaws: Flaws, mask: Mask) -> None:
    for lanes, complaint in flaws:
        if (affected := both(mask, lanes)) is not False:
            raise Violation(complaint, first_lane(affected))


def _merged(a: Flaws, b: Flaws) -> Flaws:
    return a + tuple(flaw for flaw in b if not any(flaw is known for known in a))


class Indices:
    """Compiles the expressions of one kernel, in program order."""

    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._scope: dict[str, Variable] = {}
        self._declared = 0
        self._compiled: dict[object, Closure] = {}

    def declare(self, name: str) -> Variable:
        self._declared += 1
        variable = self._scope[name] = Variable(self._declared)
        return variable

    def value(self, expr: Expr) -> Callable[[Mask], Integers]:
        """For a value that the lanes of the mask act on."""
        if not expr.terms and self._fits(expr.offset):
            return lambda mask: expr.offset
        compute = self._exact(expr)

        def use(mask: Mask) -> Integers:
            value, flaws = compute()
            if flaws:
                _report(flaws, mask)
            return value

        return use

    def guard(self, guard: Guard) -> Callable[[Mask], Mask]:
        """Gives the lanes of the mask on which the guard holds."""
        conditions = [self._condition(condition) for condition in guard]

        def narrow(mask: Mask) -> Mask:
            doubts: Flaws = ()
            for condition in conditions:
                holds, flaws = condition()
                # A flawed condition does no harm on lanes that a sound one turns off.
                for flaw in flaws:
                    holds = settled(holds | flaw.lanes)  # type: ignore[arg-type]
                doubts += flaws
                if (mask := both(mask, holds)) is False:  # type: ignore[arg-type]
                    return False
            if doubts:
                _report(doubts, mask)
            return mask

        return narrow

    def _fits(self, number: int) -> bool:
        return -(1 << self._bits - 1) <= number < 1 << self._bits - 1

    def _innermost(self, names: frozenset[str]) -> tuple[str, Variable]:
        name = max(names, key=lambda name: self._scope[name].position)
        return name, self._scope[name]

    def _cached(self, key: object, names: frozenset[str], build: Callable[[], Closure]) -> Closure:
        """The closure that `build` makes, shared, and run again only once a variable is rebound."""
        if not names:
            constant = build()()
            return lambda: constant
        variable = self._innermost(names)[1]
        if (key, variable) in self._compiled:
            return self._compiled[key, variable]
        compute, version = build(), -1
        result: Computed = (0, ())

        def cached() -> Computed:
            nonlocal version, result
            if version != variable.version:
                version, result = variable.version, compute()
            return result

        self._compiled[key, variable] = cached
        return cached

    def wrapping(self, expr: Expr) -> Closure:
        """For a value of which only the low bits matter so far: sums and products may wrap."""
        if not expr.terms:
            constant = (expr.offset, ())
            return lambda: constant
        if expr.atom is not None:
            return self._atom(expr.atom)
        return self._cached(expr, expr.variables, lambda: self._sum(expr))

    def _sum(self, expr: Expr) -> Closure:
        changing, steady = expr.split_by({self._innermost(expr.variables)[0]})
        rest = self.wrapping(steady)
        terms = [(scale, [self._atom(a) for a in atoms]) for atoms, scale in changing.terms]

        def compute() -> Computed:
            total, flaws = rest()
            for scale, factors in terms:
                term: Integers = scale
                for factor in factors:
                    value, more = factor()
                    term = term * value
                    if more:
                        flaws = _merged(flaws, more)
                total = total + term
            return total, flaws

        return compute

    def _exact(self, expr: Expr) -> Closure:
        limit = 1 << self._bits - 1
        return self._ranged(expr, -limit, limit, f"overflows {self._bits} bits")

    def _ranged(self, expr: Expr, first: int, stop: int, problem: str) -> Closure:
        def build() -> Closure:
            inner = self.wrapping(expr)
            complaint = f"the index {expr} {problem}"

            def compute() -> Computed:
                value, flaws = inner()
                return value, flaws + outside(value, first, stop, complaint)

            return compute

        return self._cached((expr, first, stop, problem), expr.variables, build)

    def _atom(self, atom: Atom) -> Closure:
        if not atom.args:
            variable = self._scope[atom.name]
            return lambda: variable.computed
        return self._cached(atom, atom.variables, lambda: self._call(atom))

    def _call(self, atom: Atom) -> Closure:
        function = FUNCTIONS[atom.name].evaluate
        if atom.is_call("udiv", "umod", "mulshift"):
            limits = (31, 32, 6) if atom.name == "mulshift" else (self._bits - 1,) * 2
            operands = [
                self._ranged(arg, 0, 1 << bits, f"is negative or overflows, in {atom.name}")
                for arg, bits in zip(atom.args, limits, strict=True)
            ]
        else:
            operands = [self._exact(arg) for arg in atom.args]

        def compute() -> Computed:
            values = []
            flaws: Flaws = ()
            for operand in operands:
                value, more = operand()
                values.append(value)
                if more:
                    flaws = _merged(flaws, more)
            return function(*values), flaws

        return compute

    def _condition(self, condition: Condition) -> Closure:
        def build() -> Closure:
            # CUDA compares the two sides, so each must fit, and their difference need not.
            left, relation, right = condition.sides()
            sides = self._exact(left), self._exact(right)

            def compute() -> Computed:
                (a, flaws), (b, more) = sides[0](), sides[1]()
                if condition.relation is not Relation.GE:
                    same = settled(a == b)
                    holds = same if condition.relation is Relation.EQ else inverse(same)
                else:
                    holds = settled(
                        a < b if relation == "<" else a <= b if relation == "<=" else a >= b
                    )
                return holds, _merged(flaws, more) if more else flaws

            return compute

        return self._cached(condition, condition.variables, build)
