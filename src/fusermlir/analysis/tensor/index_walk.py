"""Composes index maps from consumers back to producers.

Every movement op maps its result's index to its operands'. So asking for a value at an index asks
for other values at other indices, down to memory. Requests are memoised on (value, simplified
index): paths that meet again are one request, and no axes are ever compared.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from fusermlir.analysis.names import Names
from fusermlir.dialects import tensor
from fusermlir.dialects.types import shape_of
from fusermlir.index import (
    ONE,
    ZERO,
    Expr,
    Facts,
    Guard,
    Index,
    Relation,
    at_least,
    below,
    conjoin,
    var,
    within,
)


class Request(NamedTuple):
    """`value` at `index`. It is needed, and the index is in bounds, where `guard` holds."""

    value: SSAValue
    at: Index
    guard: Guard = ()


def stretch(request: Request, operand: SSAValue) -> Request:
    """The request for an operand of rank 0, or with extents of 1 that stretch."""
    pairs = zip(request.at, shape_of(operand), strict=False)
    return Request(operand, tuple(ZERO if n is ONE else i for i, n in pairs), request.guard)


def _either(a: Guard, b: Guard) -> Guard:
    """A guard that holds wherever `a` or `b` does."""
    like = {c.expr.terms: c for c in b if c.relation is Relation.GE}
    return conjoin(
        [c for c in a if c in b],
        (
            max(c, like[c.expr.terms], key=lambda either: either.expr.offset)
            for c in a
            if c.relation is Relation.GE and c.expr.terms in like
        ),
    )


class IndexWalk:
    def __init__(self, facts: Facts, order: Mapping[Operation, int], names: Names) -> None:
        self.facts = facts
        self._order = order
        self._names = names
        self._lookups: dict[tuple[Operation, Index, int], Expr] = {}

    def run(
        self, sinks: Iterable[Request], enter: Callable[[SSAValue, list[Request]], list[Request]]
    ) -> None:
        """Visit values, consumers first. `enter` gets a value's requests, and returns new ones."""
        waiting: dict[SSAValue, dict[Index, list[Guard]]] = {}
        heap: list[tuple[int, int, SSAValue]] = []

        def ask(requests: Iterable[Request]) -> None:
            for value, at, guard in requests:
                if value not in waiting:
                    assert isinstance(value, OpResult)
                    waiting[value] = {}
                    heapq.heappush(heap, (-self._order[value.op], value.index, value))
                waiting[value].setdefault(at, []).append(guard)

        ask(sinks)
        while heap:
            value = heapq.heappop(heap)[2]
            ask(enter(value, [self._merge(value, *pair) for pair in waiting.pop(value).items()]))

    def _merge(self, value: SSAValue, at: Index, guards: list[Guard]) -> Request:
        guard = guards[0]
        for other in guards[1:]:
            guard = guard if guard == other else _either(guard, other)
        if guard not in guards:
            # It now holds at points that nobody asked for, where the index may be out of bounds.
            bounds = (c for pair in zip(at, shape_of(value), strict=True) for c in within(*pair))
            guard = conjoin(guard, (c for c in bounds if not self.facts.prove(c)))
        return Request(value, at, guard)

    def operands(self, request: Request) -> list[Request]:
        """What a map, movement or gather op needs; a pad's fill and a gather's source last."""
        op = request.value.owner
        if isinstance(op, tensor.MapOp):
            return [stretch(request, operand) for operand in op.operands]
        if isinstance(op, tensor.ViewOp):
            return [Request(op.source, self.simplify(op.source_index(request.at)), request.guard)]
        if isinstance(op, tensor.DotOp):
            self.facts = self.facts.with_range(op.along.data, op.depth)
            deeper = request._replace(at=(*request.at, var(op.along.data)), guard=())  # whole tiles
            return [stretch(deeper, operand) for operand in op.operands]
        if isinstance(op, tensor.PadOp | tensor.CatOp):
            return [piece for piece, _ in self.pieces(request)]
        if isinstance(op, tensor.GatherOp):
            indices = [stretch(request, operand) for operand in op.indices]
            return [*indices, Request(op.source, self.indexed(op, request.at), request.guard)]
        return []

    def pieces(self, request: Request) -> list[tuple[Request, Guard]]:
        """The alternatives of a pad or cat: the first whose own guard holds gives the element."""
        found = []
        for value, at, lower, upper in _alternatives(request):
            inside = self.facts.simplify_guard(lower + upper)
            guard = None if inside is None else conjoin(request.guard, inside)
            if inside is not None and guard is not None and not _contradictory(guard):
                found.append((Request(value, self.simplify(at), guard), inside, upper))
                if not inside:
                    break
        if isinstance(request.value.owner, tensor.CatOp):
            # Each piece begins where the one before it ends, so its end alone tells it apart.
            return [(piece, self.facts.simplify_guard(end) or ()) for piece, _, end in found]
        return [(piece, inside) for piece, inside, _ in found]

    def indexed(self, op: tensor.GatherOp | tensor.WriteOp, at: Index) -> Index:
        """Where in the indexed tensor the point `at` of the domain goes."""
        _, _, axes, _ = op.pairing()
        return tuple(at[a] if a >= 0 else self._lookup(op, at, n) for n, a in enumerate(axes))

    def _lookup(self, op: Operation, at: Index, axis: int) -> Expr:
        if (op, at, axis) not in self._lookups:
            self._lookups[op, at, axis] = var(self._names.fresh("pick"))
        return self._lookups[op, at, axis]

    def simplify(self, index: Iterable[Expr]) -> Index:
        return tuple(map(self.facts.simplify, index))


def _contradictory(guard: Guard) -> bool:
    limits = {c.expr.terms: c.expr for c in guard if c.relation is Relation.GE}
    return any(
        (other := limits.get((-expr).terms)) is not None and expr.offset + other.offset < 0
        for expr in limits.values()
    )


def _alternatives(request: Request) -> Iterator[tuple[SSAValue, Index, Guard, Guard]]:
    """Each operand of a pad or cat, its index, and that index's lower and upper bounds."""
    op, at = request.value.owner, request.at
    if isinstance(op, tensor.PadOp):
        inner = tuple(i - before for i, before in zip(at, op.before.data, strict=True))
        axes = list(
            zip(inner, op.before.data, shape_of(op.source), shape_of(op.result), strict=True)
        )
        lower = tuple(at_least(i, 0) for i, before, _, _ in axes if before is not ZERO)
        upper = tuple(below(i, old) for i, before, old, new in axes if before + old is not new)
        yield op.source, stretch(Request(op.source, inner), op.source).at, lower, upper
        yield op.fill, (), (), ()
        return
    assert isinstance(op, tensor.CatOp)
    axis, start = op.axis.data, ZERO
    for number, piece in enumerate(op.pieces):
        i, extent = at[axis] - start, shape_of(piece)[axis]
        inner = stretch(Request(piece, (*at[:axis], i, *at[axis + 1 :])), piece).at
        last = number == len(op.operands) - 1
        yield piece, inner, (at_least(i, 0),) if number else (), () if last else (below(i, extent),)
        start += extent
