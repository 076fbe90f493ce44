"""Which accesses can follow which with no barrier between them.

A stretch of code is summed up by the accesses that can come before its first barrier, those that
can come after its last, and whether it always has one. Summaries compose, so a barrier is asked for
between two whole statements, as far out and as late as it can stand.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeAlias

from xdsl.ir import Operation

from fusermlir.analysis.loop.memory_sites import (
    Branch,
    Fence,
    Finish,
    Loop,
    Node,
    Site,
    Touch,
    leaves,
)
from fusermlir.dialects.hardware import Scope
from fusermlir.index import ZERO, Expr, Facts, at_least, var

Sites: TypeAlias = dict[Site, None]  # an ordered set

# Told what can run just before a statement, what the statement can start with, and the loops in one
# iteration of which both lie, it says whether a barrier now stands before the statement.
Judge: TypeAlias = Callable[[Operation, Sites, Sites, tuple[str, ...]], bool]


class Summary(NamedTuple):
    head: Sites
    tail: Sites
    fenced: bool


_FENCE = Summary({}, {}, True)


class BarrierFlow:
    """One traversal for one scope. `barriers` are the existing ones that count."""

    def __init__(self, facts: Facts, barriers: Collection[Operation], judge: Judge) -> None:
        self._facts = facts
        self._barriers = barriers
        self._judge = judge

    def summarize(self, nodes: list[Node], loops: tuple[str, ...] = ()) -> Summary:
        return _chain(self._sequence(nodes, loops))

    def _sequence(self, nodes: list[Node], loops: tuple[str, ...]) -> list[tuple[Node, Summary]]:
        steps: list[tuple[Node, Summary]] = []
        pending: Sites = {}
        for node in nodes:
            summary = self._statement(node, loops)
            if pending and summary.head and self._judge(node.op, pending, summary.head, loops):
                summary = Summary({}, summary.tail, True)
            if summary.fenced:
                pending = {}
            pending.update(summary.tail)
            steps.append((node, summary))
        return steps

    def _statement(self, node: Node, loops: tuple[str, ...]) -> Summary:
        if isinstance(node, Touch):
            return Summary(dict.fromkeys(node.sites), dict.fromkeys(node.sites), False)
        if isinstance(node, Fence):
            return _FENCE if node.op in self._barriers else Summary({}, {}, False)
        if isinstance(node, Finish):
            return (
                _FENCE
                if node.op in self._barriers
                else Summary({}, dict.fromkeys(node.sites), False)
            )
        if isinstance(node, Branch):
            a, b = self.summarize(node.then, loops), self.summarize(node.otherwise, loops)
            return Summary(a.head | b.head, a.tail | b.tail, a.fenced and b.fenced)
        return self._loop(node, loops)

    def _loop(self, loop: Loop, outer: tuple[str, ...]) -> Summary:
        name = loop.variable
        steps = self._sequence(loop.body, (*outer, name))
        if not self._facts.nonnegative(1 - loop.trips):
            self._close_back_edge(name, steps, outer)
        body = _chain(steps)
        if not body.fenced:
            return body
        # With a barrier in every iteration, only the first and the last show from outside.
        runs = self._facts.nonnegative(loop.trips - 1)
        return Summary(_at(body.head, name, ZERO), _at(body.tail, name, loop.trips - 1), runs)

    def _close_back_edge(
        self, name: str, steps: list[tuple[Node, Summary]], outer: tuple[str, ...]
    ) -> None:
        body = _chain(steps)
        earlier, loops = body.tail, outer
        if body.fenced:
            # Only the iteration just before is near enough, which is what double buffers rely on.
            earlier, loops = _at(body.tail, name, var(name) - 1), (*outer, name)
            repeats = (at_least(var(name), 1),)
            earlier = {site._replace(guard=site.guard + repeats): None for site in earlier}
        for position, (node, summary) in enumerate(steps):
            if earlier and summary.head and self._judge(node.op, earlier, summary.head, loops):
                steps[position] = (node, Summary({}, summary.tail, True))
                return
            if summary.fenced:
                return


def _at(sites: Sites, name: str, value: Expr) -> Sites:
    return {site.substitute({name: value}): None for site in sites}


def _chain(steps: Iterable[tuple[Node, Summary]]) -> Summary:
    head: Sites = {}
    tail: Sites = {}
    fenced = False
    for _, summary in steps:
        if not fenced:
            head.update(summary.head)
        if summary.fenced:
            tail, fenced = {}, True
        tail.update(summary.tail)
    return Summary(head, tail, fenced)


def barriers_for(scope: Scope, nodes: list[Node]) -> list[Operation]:
    """The barriers that make at least the threads of `scope` wait."""
    fences = (node for node in leaves(nodes) if isinstance(node, Fence))
    return [fence.op for fence in fences if fence.scope.includes(scope)]
