"""What is known about variables, and what follows from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fusermlir.index.condition import Condition, Guard, Relation, conjoin
from fusermlir.index.expr import ZERO, Expr, ExprLike, const
from fusermlir.index.prover import Prover
from fusermlir.index.ranges import Ranges
from fusermlir.index.simplifier import Simplifier


class Facts(Ranges):
    """An immutable set of facts, with the proofs made from it memoised.

    A *ranged* variable counts from 0 up to an extent, as a loop's does. Any other is a *size*, of
    which only what was assumed is known. Every answer is sound and none is complete: `prove`
    returning False means only that no proof was found. An `example` of the sizes changes no
    answer, but lets hopeless proofs be given up at once.
    """

    def __init__(self, example: Mapping[str, int] | None = None) -> None:
        super().__init__(example)
        self._children: dict[object, Facts] = {}
        # Each of the two calls on the other.
        self._prover = Prover(self, self.simplify)
        self._simplifier = Simplifier(self, self._prover.nonnegative)

    def _copy(self) -> Facts:
        """It shares what is known, so replace a table before changing it. Proofs start afresh."""
        child = Facts()
        child.extents, child.multiples = self.extents, self.multiples
        child.relations, child._related = self.relations, self._related
        child._intervals = self._intervals
        child._witnesses, child._unwitnessed = self._witnesses, self._unwitnessed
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
            child._unwitnessed += key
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
            child._witnesses = [w for w in self.witnesses if all(map(w.satisfies, conditions))]
            child._unwitnessed = ()
        return self._children[conditions]

    def divisor(self, expr: Expr) -> int:
        """A number that always divides `expr`, the largest found; 0 if `expr` is 0."""
        return self._simplifier.divisor(expr)

    def simplify(self, expr: Expr) -> Expr:
        return self._simplifier.simplify(expr) if expr.terms else expr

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
