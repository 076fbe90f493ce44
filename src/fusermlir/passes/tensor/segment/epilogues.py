"""What may join a kernel that computes a matrix product: whatever a tile of it can compute."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from xdsl.ir import SSAValue

from fusermlir.analysis.products.tilings import LOCAL_EXTENTS
from fusermlir.analysis.tensor.index_walk import IndexWalk, Request
from fusermlir.analysis.tensor.layouts import too_long
from fusermlir.analysis.tensor.matching import soon_meet
from fusermlir.dialects.tensor import BroadcastOp, ContractOp, ReduceOp
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import ONE, ZERO, Index, Relation
from fusermlir.passes.tensor.segment.anchors import Anchor, Direction, Group, Refused
from fusermlir.passes.tensor.segment.directions import Directions, parts_of
from fusermlir.passes.tensor.segment.origins import Origins
from fusermlir.passes.tensor.segment.placement import Embedding, mentioned

_MOST_REDUCTIONS = 4
_MOST_READS = 4  # of one value, at different places
_MOST_TRIED = 1 << 20  # columns


def _kept(anchor: Anchor) -> Index:
    assert anchor.combines is not None
    return tuple(i for a, i in enumerate(anchor.placement.at) if a not in anchor.combines.axes.data)


def _unstretched(op: ContractOp) -> SSAValue:
    """Its first operand, as it was before `segment` gave it the whole domain's shape."""
    stretch = op.operands[0].owner
    assert isinstance(stretch, BroadcastOp)
    return stretch.source


def _column_root(group: Group) -> str | None:
    """The last of the product's roots, if only its second operand varies along that."""
    lead, op = group.anchors[0], group.products[0]
    at = [
        (a, i) for a, i in enumerate(lead.placement.at) if a not in op.axes.data and i is not ZERO
    ]
    if not at or shape_of(_unstretched(op))[at[-1][0]] is not ONE:
        return None
    return mentioned([at[-1][1]], group.roots)[-1]


def is_local(direction: Direction, group: Group) -> bool:
    """Whether a warp can reduce over it, and go on with the result."""
    root = _column_root(group)
    return root is not None and direction == {root} and group.roots[root].constant in LOCAL_EXTENTS


class Epilogues:
    def __init__(
        self, directions: Directions, origins: Origins, walk: Callable[[Group], IndexWalk]
    ) -> None:
        self._directions, self._origins, self._walk = directions, origins, walk

    def admit(self, anchor: Anchor, placement: Embedding, group: Group) -> int:
        """How far along the columns the kernel's readers then move. Refuses what cannot join."""
        op = anchor.combines
        if not group.anchors:
            return 1
        if not group.products:
            raise Refused("a product on tensor cores starts a kernel of its own")
        if isinstance(op, ContractOp):
            return self._admit_twin(op, placement, group)
        first = group.products[0]
        summed, kept = parts_of(first, group.anchors[0].placement, group)
        if not summed.isdisjoint(mentioned(placement.at, group.roots)):
            raise Refused("it runs along the axis that a product sums")
        span = self._span(anchor, placement, group)
        if first.streamed.data and (op is not None or span > 1):
            raise Refused("a product of few rows takes only pointwise work")
        if op is not None:
            self._admit_reduction(op, placement, group, summed, kept)
        root = _column_root(group)
        if span > 1 and (root is None or (group.roots[root].constant or 1) % span):
            raise Refused("it moves a product's results further than a tile reaches")
        return span

    def _admit_twin(self, op: ContractOp, placement: Embedding, group: Group) -> int:
        lead, *others = group.anchors
        first = group.products[0]
        alike = not others and placement == lead.placement and first.properties == op.properties
        alike = alike and shape_of(first.operands[1]) == shape_of(op.operands[1])
        if alike and _unstretched(first) is _unstretched(op) and soon_meet(first, op):
            return 1
        raise Refused("a product shares a kernel only with one of its shape, whose result it meets")

    def _admit_reduction(
        self,
        op: CombiningOp,
        placement: Embedding,
        group: Group,
        summed: Direction,
        kept: Direction,
    ) -> None:
        reduced, left = parts_of(op, placement, group)
        if not isinstance(op, ReduceOp) or placement.guard or reduced & left or not reduced:
            raise Refused("a product's tile cannot scan, sort or reduce a part")
        if reduced | left != kept or group.directions - {summed, reduced}:
            raise Refused("it reduces other axes than the product's kernel does")
        if len(group.combining) - len(group.products) >= _MOST_REDUCTIONS or len(op.operands) > 3:
            raise Refused("the product's kernel has as many reductions as fit")
        if any(dtype_of(part).itemsize > 4 for part in op.operands[:1]):
            raise Refused("a product's tile leaves no registers for 64 bits")
        if any(
            ".lo" in root and (n.constant or 0) < LOCAL_EXTENTS[0]
            for root, n in group.roots.items()
        ):
            raise Refused("it reduces too few of a product's rows or columns")
        count = self._origins.count(op.operands[0])
        if not is_local(reduced, group) and self._directions.meets_again(op, count):
            raise Refused("it normalises longer rows than a product's tile holds")

    def _span(self, anchor: Anchor, placement: Embedding, group: Group) -> int:
        """Goes all the way to the products: a known value may be asked for under a new guard."""
        walk, found = self._walk(group), list[Request]()
        own = {op.results[0] for op in group.products}
        fed = False

        def enter(value: SSAValue, requests: list[Request]) -> list[Request]:
            nonlocal fed
            if value in own:
                found.extend(requests)
            if isinstance(value.owner, CombiningOp):
                fed |= value in group.has and value not in group.reads
            elif self._origins[value].reduction is not None and value not in group.reads:
                if len(requests) > _MOST_READS or too_long(requests[0].at):
                    raise Refused("it reads a product's results at too many places")
                return [each for request in requests for each in walk.operands(request)]
            return []

        walk.run(anchor.sinks(placement), enter)
        if not fed:
            raise Refused("it does not follow from the product")
        return max([group.span, *(self._reach(request, group) for request in found)])

    def _reach(self, request: Request, group: Group) -> int:
        """The least span of columns in which the element asked for lies beside the point's own."""
        steps = [a - b for a, b in zip(request.at, _kept(group.anchors[0]), strict=True)]
        if all(step is ZERO for step in steps):
            return 1
        column = _kept(group.anchors[0])[-1]
        extents = {
            root: group.roots[root].constant or 0 for root in mentioned([column], group.roots)
        }
        sideways = (
            all(step is ZERO for step in steps[:-1]) and steps[-1].variables <= extents.keys()
        )
        if sideways and 0 < math.prod(extents.values()) <= _MOST_TRIED:
            points = dict(zip(extents, np.indices(list(extents.values())), strict=True))
            own, wanted = (np.asarray(i.evaluate(points)) for i in (column, request.at[-1]))
            apart = own ^ wanted
            for condition in request.guard:
                if condition.variables <= extents.keys() and condition.relation is Relation.GE:
                    apart = apart * (condition.expr.evaluate(points) >= 0)
            if apart.min() >= 0 and apart.max() < LOCAL_EXTENTS[-1]:
                return max(1 << int(apart.max()).bit_length(), 2)
        raise Refused("it moves a product's results further than a tile reaches")
