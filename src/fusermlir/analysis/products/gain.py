"""Whether generating a product beats a library's, with the work around it in other kernels.

It looks at a graph through `Graph`, so that torch's and our own are judged alike.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Generic, NamedTuple, Protocol, TypeVar

from fusermlir.analysis.cost import floor, streamed
from fusermlir.analysis.products.tilings import (
    FEW_ROWS,
    LOCAL_EXTENTS,
    Extents,
    best_split,
    least_price,
)
from fusermlir.dialects.atoms import MatrixAtom, best_atom
from fusermlir.dialects.target import WIDEST_ACCESS, Target
from fusermlir.graphs import reachable
from fusermlir.scalars.effort import BRANCHING

V = TypeVar("V", bound=Hashable)

_LONGEST_EPILOGUE = 64  # values
_LEAST_SHARE, _LEAST_GAIN = 0.04, 2.0  # µs. Less is within the model's error.
_NARROW_STORE = 12  # instructions' time
_FEWEST_WEIGHTS = 1 << 18  # that are worth a kernel's compile
# Of a copy's rate, that we reach with few rows. With more, reading those again takes a part of it.
_STREAMED_SHARE, _STREAMED_SHARE_OF_MORE = 0.9, 0.72
_IN_SERIES = 2  # times more for instructions that each wait for the one before
_LIBRARY_STREAMED_SHARE = 0.8


class Nature(enum.Enum):
    MOVES = enum.auto()  # a view, a cast or a piece of a cat
    COMPUTES = enum.auto()  # pointwise
    REDUCES = enum.auto()
    OTHER = enum.auto()  # its operands must be in memory


class Facts(NamedTuple, Generic[V]):
    """Of a value."""

    nature: Nature
    numel: int
    itemsize: int
    operands: list[V]
    users: list[V]
    leaves: bool  # it is an output
    instructions: float = 1
    function: str = ""
    width: int = 0  # its last extent


class Graph(Protocol[V]):
    def __call__(self, value: V, /) -> Facts[V]: ...


class Verdict(NamedTuple):
    generates: bool
    reason: str


class _Epilogue(NamedTuple):
    moved: int = 0  # bytes, fused or not
    instructions: float = 0
    is_needed: bool = False
    stalls: float = 0  # as instructions, where few warps run it


def _reached(start: Iterable[V], graph: Graph[V]) -> dict[V, Facts[V]]:
    """These values, and what pointwise work makes of them."""
    found = {value: graph(value) for value in start}
    waiting = list(found)
    while waiting and len(found) < _LONGEST_EPILOGUE:
        for user in found[waiting.pop(0)].users:
            if user not in found and graph(user).nature in (Nature.MOVES, Nature.COMPUTES):
                found[user] = graph(user)
                waiting.append(user)
    return found


def _source(value: V, graph: Graph[V]) -> V:
    while (facts := graph(value)).nature is Nature.MOVES and len(facts.operands) == 1:
        value = facts.operands[0]
    return value


def _joins_far_columns(inside: dict[V, Facts[V]], whole: int) -> bool:
    """Whether chunks meet that no tile holds together. Two halves become two products."""

    @cache
    def chunks(value: V) -> frozenset[V]:
        facts = inside[value]
        sources = [operand for operand in facts.operands if operand in inside]
        cuts = any(inside[x].numel > facts.numel and inside[x].width > facts.width for x in sources)
        if facts.nature is Nature.MOVES and cuts and facts.width > LOCAL_EXTENTS[-1]:
            return frozenset([value])
        return frozenset().union(*map(chunks, sources))

    met = (chunks(value) for value, facts in inside.items() if facts.nature is Nature.COMPUTES)
    return any(len(each) > 1 and any(2 * inside[x].numel != whole for x in each) for each in met)


def _epilogue(product: V, graph: Graph[V]) -> _Epilogue:
    inside, whole = _reached([product], graph), graph(product).numel
    if _joins_far_columns(inside, whole):
        return _Epilogue()
    sums = {
        u for facts in inside.values() for u in facts.users if graph(u).nature is Nature.REDUCES
    }
    after = _reached(sums, graph)
    # What needs a whole row's statistics is a kernel of its own, unless it is then reduced too.
    late = {value for value, facts in after.items() if facts.numel >= whole}
    outside = [u for value in late for u in after[value].users if u not in after]
    if any(after[v].leaves for v in late) or any(graph(u).nature is Nature.OTHER for u in outside):
        if any(whole // max(graph(each).numel, 1) not in LOCAL_EXTENTS for each in sums):
            return _Epilogue()
        inside |= after  # a warp holds such short rows whole
    stored = {
        _source(value, graph): facts.numel * facts.itemsize
        for value, facts in inside.items()
        if facts.leaves or any(graph(user).nature is Nature.OTHER for user in facts.users)
    }
    others = (o for value, facts in inside.items() if value != product for o in facts.operands)
    read = map(graph, {_source(other, graph) for other in others if other not in inside})
    computed = [facts for facts in inside.values() if facts.nature is Nature.COMPUTES]
    return _Epilogue(
        sum(stored.values()) + sum(facts.numel * facts.itemsize for facts in read),
        sum(facts.instructions * facts.numel for facts in (*computed, *map(graph, sums)))
        + 2 * whole * len(sums),
        bool(computed or sums),
        _stalls(sums, inside, graph),
    )


def _stalls(sums: Iterable[V], inside: dict[V, Facts[V]], graph: Graph[V]) -> float:
    """What is summed without being rounded first keeps its exact functions."""

    def wide_operands(value: V) -> list[V]:
        return [x for x in graph(value).operands if x in inside and inside[x].itemsize >= 4]

    terms = (operand for each in sums for operand in wide_operands(each))
    exact = [inside[value] for value in reachable(terms, wide_operands)]
    if BRANCHING.isdisjoint(facts.function for facts in exact):
        return 0
    return _IN_SERIES * sum(facts.instructions * facts.numel for facts in exact)


def _stored_bytes(value: V, graph: Graph[V], depth: int = 12) -> int:
    """What computing it reads."""
    facts = graph(value)
    if not depth or facts.nature not in (Nature.MOVES, Nature.COMPUTES) or facts.leaves:
        return facts.numel * facts.itemsize
    return max((_stored_bytes(each, graph, depth - 1) for each in facts.operands), default=0)


def _is_made_for_one(value: V, graph: Graph[V]) -> bool:
    """Whether only one reader needs it computed, as with the weights of the chosen experts."""
    facts = graph(value)
    if facts.leaves or len(facts.users) != 1:
        return False
    if facts.nature is Nature.MOVES and len(facts.operands) == 1:
        return _is_made_for_one(facts.operands[0], graph)
    return facts.nature is Nature.COMPUTES


def judge(
    product: V,
    factors: tuple[V, V],
    runs_along: bool,
    graph: Graph[V],
    extents: Extents,
    atom: MatrixAtom | None,
    target: Target,
    packed: int = 0,
) -> Verdict:
    """`runs_along` is whether the second factor's memory runs along the summed axis.

    So many bytes of the factors would have to be `packed` first.
    """
    if atom is None or not extents.results * extents.depth:
        return Verdict(False, "no tensor core takes it")
    size, itemsize = extents.results * graph(product).itemsize, atom.a.itemsize
    epilogue = _epilogue(product, graph)
    if narrow := extents.columns * graph(product).itemsize % WIDEST_ACCESS:
        # A library's result is padded and then copied. We store it in small pieces.
        more = extents.results * _NARROW_STORE / math.gcd(narrow, WIDEST_ACCESS)
        more += epilogue.instructions
        epilogue = _Epilogue(max(epilogue.moved, size), more, True, epilogue.stalls)
    apart = 0.0
    if epilogue.is_needed:
        apart = floor(0, target) + streamed(size + epilogue.moved, epilogue.instructions, target)
    weight, few, many = factors[1], extents.rows, extents.columns
    if many <= FEW_ROWS < few:
        weight, few, many, runs_along = factors[0], many, few, False
    whole = graph(weight).numel * itemsize
    streams = few <= FEW_ROWS and many * extents.depth >= _FEWEST_WEIGHTS
    stored = _stored_bytes(weight, graph) if streams else whole
    is_made = stored < whole or _is_made_for_one(weight, graph)
    if streams := streams and (runs_along or is_made):
        apart += floor(whole, target) / _LIBRARY_STREAMED_SHARE
        apart += floor(min(stored, whole) + whole, target) if is_made else 0
        share = _STREAMED_SHARE if few <= FEW_ROWS // 2 else _STREAMED_SHARE_OF_MORE
        fused = floor(min(stored, whole), target) / share
    elif extents.columns == 1:
        return Verdict(False, "one side is a vector")
    elif epilogue.is_needed:
        bare = extents._replace(moved=graph(product).itemsize)
        theirs = best_atom(atom.a, atom.b, target, rough=True) or atom  # it mends rough sums
        apart += best_split(bare, extents.depth, theirs, target)[0] * target.library_share
        moved = epilogue.moved / extents.results
        instructions = (epilogue.instructions + epilogue.stalls) / extents.results
        fused = least_price(extents._replace(moved=moved, instructions=instructions), atom, target)
        fused += floor(2 * packed, target) if packed else 0
    else:
        return Verdict(False, "nothing would fuse with it")
    generates = apart - fused > max(_LEAST_SHARE * apart, 0 if streams else _LEAST_GAIN)
    times = f"about {fused:.0f} µs generated, and {apart:.0f} with a library"
    return Verdict(generates, times + ", too close to tell" * (fused < apart and not generates))
