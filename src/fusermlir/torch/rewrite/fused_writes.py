"""Lets a region write to an input by index, in the kernel that computes what is written.

Torch's `index_put_` is a launch of its own, which no other op may cross. That order matters to no
one if all other users of the input come after it. So those read its result instead, and it is an op
like any other, but that its result is the input's own memory.
"""

from dataclasses import replace

import torch

from fusermlir.torch.graph import Graph, Node, Role, map_leaves
from fusermlir.torch.partition.reading import can_fuse

aten = torch.ops.aten


def fuse_writes(graph: Graph) -> None:
    """For an inference graph, which saves nothing."""
    untouched, results = set(graph.inputs), dict[Node, Node]()
    changes = [x.owner for node in graph.nodes for x in node.written]
    for node in graph.nodes:
        if results:
            node.replace_inputs(lambda used: results.get(used, used))
        x = node.args[0] if node.target is aten.index_put_.default else None
        if x in untouched and changes.count(x) == 1 and _overwrites(node, graph):
            node.role, node.reason, results[x] = Role.COSTLY, None, node
        untouched.difference_update(node.inputs)
    graph.outputs = map_leaves(graph.outputs, Node, lambda used: results.get(used, used))


def _overwrites(write: Node, graph: Graph) -> bool:
    """A sum or a complex number would be computed in a copy of all of the input."""
    adds = (*write.args[3:], write.kwargs.get("accumulate"))[0]
    functional = replace(write, target=aten.index_put.default)
    return not adds and can_fuse(functional, graph) and not write.tensor.dtype.is_complex
