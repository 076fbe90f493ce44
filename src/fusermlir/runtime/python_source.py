"""Writes and runs the Python that launchers are made of.

No text of a user's or of a cache's gets into it: only numbers, and names made here.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fusermlir.index import Atom, Condition, Expr, Relation
from fusermlir.index.functions import FUNCTIONS

_OPERATORS = {Relation.GE: ">=", Relation.EQ: "==", Relation.NE: "!="}
_FUNCTIONS = {f"index_{name}": function.evaluate for name, function in FUNCTIONS.items()}
_FUNCTIONS |= {"index_min": min, "index_max": max}


def tuple_text(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class PythonSource:
    """A function under construction. `prologue` computes expressions from a dict `sizes`."""

    def __init__(self) -> None:
        self.prologue: list[str] = []
        self._globals: dict[str, Any] = dict(_FUNCTIONS)
        self._atoms: dict[Atom, str] = {}

    def constant(self, value: object, hint: str) -> str:
        """The name under which the code finds `value`."""
        name = f"{hint}_{len(self._globals)}"
        self._globals[name] = value
        return name

    def precomputed(self, text: str, hint: str) -> str:
        name = f"{hint}{len(self.prologue)}"
        self.prologue.append(f"{name} = {text}")
        return name

    def expr(self, expr: Expr) -> str:
        terms = [
            "*".join([*map(self._atom, monomial), f"{coefficient:d}"]).removesuffix("*1")
            for monomial, coefficient in expr.terms
        ]
        return " + ".join([*terms, f"{expr.offset:d}"] if expr.offset or not terms else terms)

    def exprs(self, exprs: Iterable[Expr]) -> str:
        return tuple_text(map(self.expr, exprs))

    def condition(self, condition: Condition) -> str:
        return f"{self.expr(condition.expr)} {_OPERATORS[condition.relation]} 0"

    def _atom(self, atom: Atom) -> str:
        if atom not in self._atoms:
            if atom.args:
                assert atom.name in FUNCTIONS
                text = f"index_{atom.name}{self.exprs(atom.args)}"
            else:
                text = f"sizes[{self.constant(atom.name, 'symbol')}]"
            self._atoms[atom] = self.precomputed(text, "size")
        return self._atoms[atom]

    def define(self, parameters: str, body: Sequence[str], **names: object) -> Any:
        """The function, whose code also finds `names`."""
        text = "\n".join([f"def function({parameters}):", *indented([*self.prologue, *body])])
        scope = self._globals | names
        exec(compile(text, "<fusermlir launcher>", "exec"), scope)
        return scope.pop("function")
