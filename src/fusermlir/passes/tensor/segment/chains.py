"""What may join the kernel of a chain: pointwise work on its results or scores, or a twin."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fusermlir.analysis.tensor.index_walk import IndexWalk, Request
from fusermlir.dialects.tensor import ChainOp, CutOp, DotOp
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.passes.tensor.segment.anchors import Anchor, Group, Refused
from fusermlir.passes.tensor.segment.directions import parts_of
from fusermlir.passes.tensor.segment.origins import Origins
from fusermlir.passes.tensor.segment.placement import Embedding, mentioned

_WIDEST_TWINS = 128  # columns, of which the registers hold two sums


def comes_last(op: CombiningOp) -> bool:
    """Whether it is a sum of scores that nothing waits for, which can join a chain before it."""
    reader = op.results[0].get_user_of_unique_use()
    return isinstance(op, ChainOp) and op.only_sums and isinstance(reader, CutOp)


def admit_to_chain(
    anchor: Anchor, placement: Embedding, group: Group, walk: IndexWalk, origins: Origins
) -> None:
    """Refuses what cannot join."""
    if not group.anchors:
        return
    op, lead = anchor.combines, group.anchors[0]
    if not isinstance(first := lead.combines, ChainOp) or not isinstance(op, ChainOp | None):
        raise Refused("a chain of products shares its kernel with no other reduction")
    reached: list[Request] = []

    def enter(value: SSAValue, requests: list[Request]) -> list[Request]:
        if isinstance(value.owner, DotOp | CombiningOp):
            reached.extend(requests if value in group.has and value not in group.reads else ())
        elif origins[value].is_scores or origins[value].reduction is not None:
            return [each for request in requests for each in walk.operands(request)]
        return []

    walk.run(anchor.sinks(placement), enter)
    if not reached or any(request.at not in group.has[request.value] for request in reached):
        raise Refused("it does not follow from the chain, point by point")
    of_dots = all(isinstance(request.value.owner, DotOp) for request in reached)
    if op is not None and op.only_sums:
        alike = parts_of(op, placement, group)[0] == parts_of(first, lead.placement, group)[0]
        if not (alike and of_dots) or placement.guard or first.combiner.data != "sum":
            raise Refused("a chain sums its scores only along the axis that it steps along")
    elif op is not None:
        narrow = (op.domain[-2].constant or _WIDEST_TWINS + 1) <= _WIDEST_TWINS
        alike = placement == lead.placement and op.properties == first.properties
        if not (narrow and alike and of_dots) or op.combiner.data != "sum" or group.anchors[1:]:
            raise Refused("a chain shares its kernel only with one that has its shape and scores")
    elif origins[anchor.value].is_scores:
        if placement.guard or first.combiner.data != "sum":
            raise Refused("only a chain without a softmax writes its scores")
    elif not parts_of(first, lead.placement, group)[0].isdisjoint(
        mentioned(placement.at, group.roots)
    ):
        raise Refused("it runs along the axis that a chain sums")
