"""What a kernel must do, and the record of one kernel while such work is added to it."""

from __future__ import annotations

from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.index_walk import Request, stretch
from fusermlir.dialects import tensor
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.index import Expr, Index
from fusermlir.passes.tensor.segment.placement import Placement


@dataclass(eq=False)
class Anchor:
    """Combines `value` (`op` is a reduction or scan), or writes it, for `op` or later kernels."""

    value: SSAValue
    op: Operation | None = None
    scatters: bool = False
    innermost: int | None = None  # the axis along which the memory that it writes runs
    placement: Placement = field(default=Placement(()))

    @property
    def combines(self) -> CombiningOp | None:
        return self.op if isinstance(self.op, CombiningOp) else None

    def sinks(self, placement: Placement) -> list[Request]:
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

    @property
    def combining(self) -> list[CombiningOp]:
        return [anchor.combines for anchor in self.anchors if anchor.combines]
