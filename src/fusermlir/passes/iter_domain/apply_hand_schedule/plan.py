"""A hand schedule as data: for each tensor, its loop axes, its memory and how far it is inlined.

A plan knows no sizes and no kernel. Its axes are made from numbered roots, and the tensor axes that
pointwise ops pair off have the same root.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from fusermlir.errors import FusionError


class Root(NamedTuple):
    number: int


class Merged(NamedTuple):
    outer: Axis
    inner: Axis


class Part(NamedTuple):
    """One half of a split. `factor` is the extent of the inner half if `inner_split`."""

    source: Axis
    factor: int
    inner_split: bool
    is_inner: bool

    @property
    def sibling(self) -> Part:
        return self._replace(is_inner=not self.is_inner)


Axis: TypeAlias = Root | Merged | Part
Kind: TypeAlias = Literal["input", "partial", "compute", "copy"]


def sources(axis: Axis) -> tuple[Axis, ...]:
    if isinstance(axis, Merged):
        return axis.outer, axis.inner
    return (axis.source,) if isinstance(axis, Part) else ()


def lineage(axis: Axis) -> Iterator[Axis]:
    """`axis` and all that it was made from, each once."""
    waiting, seen = [axis], {axis}
    while waiting:
        yield (axis := waiting.pop())
        fresh = [source for source in reversed(sources(axis)) if source not in seen]
        seen.update(fresh)
        waiting += fresh


class Leaf(NamedTuple):
    axis: Axis
    binding: str
    reduced: bool


class Step(NamedTuple):
    """A tensor as the user sees it. Its first `inline` leaves are shared with its readers.

    None stands for as many as is legal. Unless `strict`, fewer will do.
    """

    name: str
    kind: Kind
    leaves: tuple[Leaf, ...]
    space: str
    inline: int | None
    strict: bool


class Named(NamedTuple):
    """The `ftensor` value of this name, and the roots of its axes."""

    name: str
    roots: tuple[int, ...]


class Chain(NamedTuple):
    """The steps that lead to `values`: partial reductions, the op itself, and caches.

    `combining` is the first result of the reduction or scan among them, with its input's roots.
    """

    values: tuple[Named, ...]
    combining: Named | None
    steps: tuple[Step, ...]


Plan: TypeAlias = tuple[Chain, ...]

_CLASSES = {kind.__name__: kind for kind in (Root, Merged, Part, Leaf, Step, Named, Chain)}


def parse_plan(text: str) -> Plan:
    """The plan whose `repr` is `text`. Nothing in it is executed."""

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple):
            return tuple(map(read, node.elts))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            keywords = {str(keyword.arg): read(keyword.value) for keyword in node.keywords}
            return _CLASSES[node.func.id](*map(read, node.args), **keywords)
        return ast.literal_eval(node)

    try:
        plan = read(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, KeyError) as error:
        raise FusionError(f"not a schedule's plan: {error!r}") from None
    if not isinstance(plan, tuple) or not all(isinstance(chain, Chain) for chain in plan):
        raise FusionError("not a schedule's plan: expected a tuple of Chain")
    return plan
