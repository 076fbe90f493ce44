"""Which kernel computes each op of the graph, once schedulers have cut and packed the segments.

Stages inherit the very location object of their op. So each op is given an object of its own, equal
to the one it had, and is found again by that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation

from fusermlir.dialects import host, iter_domain
from fusermlir.report.graph import Node


class Trace(NamedTuple):
    """What is kept of a stage."""

    origin: LocationAttr
    kind: type[Operation]


def mark_origins(segment: host.Kernel) -> None:
    for op in segment.block.ops:
        op.location = copy(op.location)


def traces_of(kernel: host.Kernel) -> list[Trace]:
    return [Trace(op.location, type(op)) for op in kernel.block.ops]


def coloured(nodes: Sequence[Node], kernels: Sequence[Sequence[Trace]]) -> list[Node]:
    """`nodes`, each in the group of the first kernel that computes it, and what kernels add."""
    found: defaultdict[int, list[tuple[int, type[Operation]]]] = defaultdict(list)
    for number, traces in enumerate(kernels):
        for origin, kind in traces:
            found[id(origin)].append((number, kind))

    def having(node: Node, wanted: type[Operation]) -> list[int]:
        return sorted({n for n, kind in found[id(node.origin)] if issubclass(kind, wanted)})

    # A view has no stage: it is in the index of whatever reads it.
    groups: defaultdict[Node, list[int]] = defaultdict(list)
    for node in reversed(nodes):
        groups[node] = having(node, iter_domain.Stage) or groups[node]
        for source in node.sources if node.origin else ():
            groups[source] += groups[node]
    result: list[Node] = []
    latest: dict[Node, Node] = {}
    for node in nodes:
        made = replace(node, sources=[latest[source] for source in node.sources])
        if node.is_memory:
            result += _with_copies(made, having(node, iter_domain.StoreOp)[1:])
        else:
            made.group = min(groups[node], default=None) if node.origin else None
            result += _with_merges(made, having(node, iter_domain.ReduceOp)[1:])
        latest[node] = result[-1]
    return result


def _with_merges(node: Node, kernels: Sequence[int]) -> Iterator[Node]:
    """A reduction that later kernels also have leaves them partial results."""
    yield node
    for kernel in kernels:
        yield (partial := Node("partial results", line=node.line, sources=[node], is_memory=True))
        yield (node := Node("merge", node.detail, kernel, node.line, [partial]))


def _with_copies(buffer: Node, kernels: Sequence[int]) -> Iterator[Node]:
    """A write that later kernels also have goes through a workspace."""
    for kernel in kernels:
        yield (workspace := replace(buffer, label="workspace"))
        buffer.sources = [Node("copy", buffer.detail, kernel, sources=[workspace])]
        yield buffer.sources[0]
    yield buffer
