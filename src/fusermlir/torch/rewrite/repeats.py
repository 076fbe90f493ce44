"""Computes once the small tensors that a model makes again in each layer, as it does its masks."""

from collections.abc import Hashable

from fusermlir.torch.graph import Graph, Node, Role, nodes_in
from fusermlir.torch.lower.conversion import frozen

_LARGEST = 1 << 20  # bytes; keeping more from layer to layer may cost more than the launches


def merge_repeats(graph: Graph) -> None:
    """For an inference graph. Torch has done so for one that trains."""
    if any(node.mutates for node in graph.nodes):
        return
    views = [node.inputs for node in graph.nodes if node.is_torchs_view]
    exposed = graph.viewed_by(nodes_in([graph.outputs, views]))  # each keeps memory of its own
    same = {node: node for node in (*graph.inputs, *graph.nodes)}
    first: dict[Hashable, Node] = {}

    def rewrite(node: Node) -> list[Node] | None:
        is_small = node.role is Role.CHEAP and node.nbytes <= _LARGEST
        if node in exposed or not node.layout or not (is_small or node.role is Role.VIEW):
            return None
        key = node.target, frozen((node.args, node.kwargs), same), node.layout
        return [first.setdefault(key, node)]

    graph.rewrite(rewrite)
