"""What a kernel must do, and the record of one kernel while such work is added to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.index_walk import Request, stretch
from fusermlir.dialects import tensor
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.index import ONE, Expr, Facts, Index, dot, var
from fusermlir.passes.tensor.segment.placement import Embedding


class Refused(Exception):
    """An anchor cannot join a kernel. With `value`, it could if that were in memory."""

    def __init__(self, reason: str, value: SSAValue | None = None) -> None:
        self.reason, self.value = reason, value


@dataclass(eq=False)
class Anchor:
    """Combines `value` (`op` is a reduction or scan), or writes it, for `op` or later kernels."""

    value: SSAValue
    op: Operation | None = None
    scatters: bool = False
    innermost: int | None = None  # the axis along which the memory that it writes runs
    placement: Embedding = field(default=Embedding(()))

    @property
    def combines(self) -> CombiningOp | None:
        return self.op if isinstance(self.op, CombiningOp) else None

    def sinks(self, placement: Embedding) -> list[Request]:
        request = Request(self.value, *placement)
        others: list[SSAValue] = []
        if self.combines is not None:
            others = list(self.combines.operands[1:])
        elif self.scatters and isinstance(self.op, tensor.ScatterOp):
            others = list(self.op.indices)
        return [request, *(stretch(request, operand) for operand in others)]


Direction = frozenset[str]  # the roots that a reduction runs over


@dataclass(eq=False)
class Group:
    roots: dict[str, Expr]
    number: int
    cut: str | None = None
    anchors: list[Anchor] = field(default_factory=list)
    # Each value it has, at each index, with the directions of the reductions that lead to it.
    has: dict[SSAValue, dict[Index, frozenset[Direction]]] = field(default_factory=dict)
    reads: dict[SSAValue, None] = field(default_factory=dict)
    directions: set[Direction] = field(default_factory=set)
    reused: set[Direction] = field(default_factory=set)  # whose results meet their own roots again
    stages: int = 0
    tiled: bool = False
    span: int = 1  # of columns, within which the readers of its products move

    @property
    def products(self) -> list[tensor.ContractOp]:
        """They come first."""
        return [a.op for a in self.anchors[:2] if isinstance(a.op, tensor.ContractOp)]

    @property
    def chains(self) -> list[tensor.ChainOp]:
        return [a.op for a in self.anchors[:2] if isinstance(a.op, tensor.ChainOp)]

    @property
    def combining(self) -> list[CombiningOp]:
        return [anchor.combines for anchor in self.anchors if anchor.combines]

    @contextmanager
    def split(
        self, root: str, inner: Expr, facts: Facts
    ) -> Iterator[Callable[[Embedding], Embedding]]:
        """Make two roots of one, unless the block is refused. Gives what moves an embedding."""
        before, placements = dict(vars(self)), [anchor.placement for anchor in self.anchors]
        parts = {f"{root}.hi": facts.simplify(self.roots[root] // inner), f"{root}.lo": inner}
        whole = {root: dot(tuple(map(var, parts)), (inner, ONE))}
        self.roots = {
            name: extent
            for old in self.roots.items()
            for name, extent in (parts.items() if old[0] == root else [old])
        }
        ranged = facts.with_ranges(self.roots.items())

        def index(at: Index) -> Index:
            return tuple(ranged.simplify(i.substitute(whole)) for i in at)

        def moved(old: Embedding) -> Embedding:
            return Embedding(index(old.at), tuple(c.substitute(whole) for c in old.guard))

        def renamed(directions: Iterable[Direction]) -> set[Direction]:
            return {d - {root} | set(parts) if root in d else d for d in directions}

        self.directions, self.reused = renamed(self.directions), renamed(self.reused)
        self.has = {
            value: {index(at): frozenset(renamed(behind)) for at, behind in places.items()}
            for value, places in self.has.items()
        }
        for anchor in self.anchors:
            anchor.placement = moved(anchor.placement)
        try:
            yield moved
        except Refused:
            vars(self).update(before)
            for anchor, placement in zip(self.anchors, placements, strict=True):
                anchor.placement = placement
            raise
