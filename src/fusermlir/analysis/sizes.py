"""How a pass may look at the sizes of the call being compiled."""

from __future__ import annotations

from fusermlir.dialects.host import ProgramOp
from fusermlir.index import Condition, Expr, Facts, Guard, Relation, at_least, equal


def _is_looser(old: Condition, new: Condition) -> bool:
    return old.relation is Relation.GE and old.expr.offset >= new.expr.offset


class Sizes:
    """Answers questions from the program's example sizes, and adds each answer to what it assumes.

    So a program is specialised on what its passes asked about. Only `peek` looks without assuming.
    """

    def __init__(self, program: ProgramOp) -> None:
        self._program = program
        self._example = program.example()
        self.symbols = frozenset(self._example)
        self.facts: Facts = program.facts()

    def peek(self, expr: Expr) -> int:
        """The example's value. It assumes nothing, so no result may depend on it being exact."""
        return int(expr.evaluate(self._example))

    def holds(self, condition: Condition) -> bool:
        """Whether it holds for the example. The program then assumes the answer."""
        truth = bool(condition.evaluate(self._example))
        if condition.variables and self.facts.decide(condition) is None:
            learnt = condition if truth else condition.negated()
            self._program.set(assumed=(*self._not_implied_by(learnt), learnt))
            self.facts = self.facts.assume(learnt)
        return truth

    def _not_implied_by(self, new: Condition) -> Guard:
        """What the program assumes, less the looser bounds on the same expression."""
        assumed, terms = self._program.assumed.data, new.expr.terms
        if new.relation is not Relation.GE:
            return assumed
        return tuple([old for old in assumed if old[0].terms != terms or not _is_looser(old, new)])

    def same(self, a: Expr, b: Expr) -> bool:
        """Whether two extents are equal. Being told no assumes nothing: it may only cost speed."""
        return a is b or (self.peek(a) == self.peek(b) and self.holds(equal(a, b)))

    def at_least(self, expr: Expr, bound: int) -> bool:
        """Whether `expr >= bound`, as `holds` answers it."""
        return self.holds(at_least(expr, bound))

    def ceiling(self, expr: Expr, steps: tuple[int, ...] = (2,)) -> int:
        """A number that `expr` stays at or below: its value if static, else the end of its range.

        Ranges end at a power of two times one of `steps`, so (2, 3) gives 2, 3, 4, 6, 8, 12, ...
        """
        value = self.peek(expr)
        if not expr.terms:
            return value
        ends = sorted({1} | {step << k for step in steps for k in range(value.bit_length() + 1)})
        top = next(end for end in ends if end >= value)
        self.at_least(expr, top + 1)
        self.at_least(expr, max((end for end in ends if end < top), default=0) + 1)
        return top

    def capped(self, expr: Expr, cap: int) -> int:
        """Roughly `min(expr, cap)`, for a heuristic that treats all larger values alike."""
        return cap if self.at_least(expr, cap) else min(self.ceiling(expr), cap)
