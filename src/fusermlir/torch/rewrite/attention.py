"""Finds the products of a graph that make attention, or its gradients, and keeps them together."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fusermlir.analysis.products.chains import FEWEST_KEYS, WIDEST_HEAD
from fusermlir.torch.graph import Graph, Node, Role, nodes_in
from fusermlir.torch.lower.products import factors_of
from fusermlir.torch.rewrite.attention_scores import PRODUCTS

_BETWEEN = ("amax", "sum")
_LONGEST = 200  # nodes between the products
_STORED = "its scores or weights are also returned, or saved for the backward"
_SIZES = f"that takes {FEWEST_KEYS} keys or more, and heads of 2 to {WIDEST_HEAD}"


def _is_product(node: Node) -> bool:
    if not node.is_fused or node.op not in PRODUCTS:
        return False
    return factors_of(node)[1].tensor.dtype in (torch.float16, torch.bfloat16)


def _size(node: Node) -> int:
    return max((layout.numel for layout in node.layouts), default=0)


def _leading_to(scores: Node) -> Iterator[Node]:
    """As far back as the products, through what is as large, or a statistic of that."""
    found = [scores]
    for node in found:
        yield node
        passes = node.role in (Role.VIEW, Role.CHEAP, Role.PART) or node.op in _BETWEEN
        if passes and node.role is not Role.TORCH and len(found) < _LONGEST:
            found += [used for used in node.inputs if used not in found]


def _firsts(second: Node, side: int, kept: set[Node]) -> list[Node]:
    """The products from which one operand of `second` can be computed on its way.

    If that is a softmax and they cannot, the verdict of `second` says why.
    """
    scores, values = factors_of(second)[:: 1 - 2 * side]
    keys, columns = values.tensor.sizes[-2:][:: 1 - 2 * side]
    fits = keys >= FEWEST_KEYS and 1 < columns <= WIDEST_HEAD
    if not fits and second.op != "bmm":
        return []
    between = list(_leading_to(scores))
    alike = [node for node in between if _is_product(node) and _size(node) == _size(scores)]
    firsts = [node for node in alike if factors_of(node)[0].tensor.sizes[-1] <= WIDEST_HEAD]
    follow = {node for node in between if not set(firsts or alike).isdisjoint(_leading_to(node))}
    ops = {node.op for node in follow}
    stored = (node for node in follow & kept if node.layout and _size(node) == _size(scores))
    is_softmax = "amax" in ops
    is_stored = is_softmax and any(node.tensor.dtype.is_floating_point for node in stored)
    if is_stored or not (fits and firsts):
        if is_softmax:
            second.verdict = f"it is not attention, as {_STORED if fits and firsts else _SIZES}"
        return []
    # Without a softmax, two plain matrices in a row are a small network, and not attention.
    is_attention = "exp" in ops or "bmm" in ops
    return firsts if is_attention and ("sum" not in ops or is_softmax or firsts[1:]) else []


def choose_attention(graph: Graph, choice: str) -> None:
    """Products that share their scores get one `team`."""
    seconds = [node for node in graph.nodes if _is_product(node)] if choice != "library" else []
    by_torch = [node.inputs for node in graph.nodes if node.role is Role.TORCH]
    kept = graph.viewed_by(nodes_in([graph.outputs, by_torch])) if seconds else set()
    for second in seconds:
        members = [first for side in (0, 1) for first in _firsts(second, side, kept)]
        team = next((first.team for first in members if first.team), second.name)
        for node in (*members, second) if members else ():
            node.team, node.verdict = team, "generated as attention, whose scores are never stored"
