"""Points at which a set of facts holds. Most claims that cannot be proved are false at one of
them, and evaluating there is far cheaper than a search for a proof that fails."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

from fusermlir.index.condition import Condition, Relation
from fusermlir.index.expr import Atom, Expr
from fusermlir.index.functions import FUNCTIONS

_KINDS = ("last", "first", "one", "another")  # which value of its range each variable takes


class _Unknown(Exception):
    """The expression has no value at this point."""


class Witness:
    def __init__(self, sizes: Mapping[str, int], kind: str | None = None) -> None:
        self._sizes, self._kind = sizes, kind
        self._values: dict[str, int] = {}  # of the ranged variables
        self._atoms: dict[Atom, int] = {}

    def value(self, expr: Expr) -> int | None:
        try:
            return self._of_sum(expr)
        except _Unknown:
            return None

    def satisfies(self, condition: Condition) -> bool:
        value = self.value(condition.expr)
        if value is None or condition.relation is Relation.GE:
            return value is not None and value >= 0
        return (value == 0) == (condition.relation is Relation.EQ)

    def within(self, ranges: Sequence[tuple[str, Expr]]) -> list[Witness]:
        """This point with values for more ranged variables, unless a range is empty here."""
        points = (self._extended(ranges, kind) for kind in ([self._kind] if self._kind else _KINDS))
        return [point for point in points if point is not None]

    def _extended(self, ranges: Sequence[tuple[str, Expr]], kind: str) -> Witness | None:
        point = Witness(self._sizes, kind)
        point._values.update(self._values)
        for name, extent in ranges:
            count = point.value(extent)
            if count is None or count < 1 or name in point._values or name in self._sizes:
                return None
            if kind in ("last", "first"):
                point._values[name] = count - 1 if kind == "last" else 0
            else:
                point._values[name] = zlib.crc32(f"{kind} {name}".encode()) % count
        return point

    def _of_sum(self, expr: Expr) -> int:
        total, atoms = expr.offset, self._atoms
        for monomial, term in expr.terms:
            for atom in monomial:
                term *= atoms[atom] if atom in atoms else self._of_atom(atom)
            total += term
        return total

    def _of_atom(self, atom: Atom) -> int:
        if atom.args and atom.name != "pow2":  # which may be too large to write down
            value = int(FUNCTIONS[atom.name].evaluate(*map(self._of_sum, atom.args)))
        elif not atom.args and atom.name in self._values:
            value = self._values[atom.name]
        elif not atom.args and atom.name in self._sizes:
            value = self._sizes[atom.name]
        else:
            raise _Unknown
        self._atoms[atom] = value
        return value
