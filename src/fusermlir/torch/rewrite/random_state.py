"""Gives each fused random op a seed and a stream, all drawn by one call of torch's generator.

So `torch.manual_seed` repeats a run, and a CUDA graph's replay draws fresh values.
"""

from collections import defaultdict

import torch

from fusermlir.index import const
from fusermlir.torch.graph import Graph, Node, Role
from fusermlir.torch.lower import lowering_of
from fusermlir.torch.lower.conversion import random_state_layout

aten = torch.ops.aten


def draw_random_states(graph: Graph) -> None:
    users: dict[torch.device, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.role is Role.COSTLY and (lowering := lowering_of(node.target)) and lowering.random:
            users[node.layouts[0].device].append(node)
    draws = []
    for device, nodes in users.items():
        row, sizes = random_state_layout(device), (len(nodes), 2)
        layout = row._replace(shape=tuple(map(const, sizes)), sizes=sizes, strides=(2, 1))
        table = nodes[0].derive(Role.TORCH, aten.randint.default, 2**62, sizes, layout=layout)
        table.kwargs = {"device": device}
        draws.append(table)
        for number, node in enumerate(nodes):
            # Not a view to fuse: its offset would make each layer's region differ from the last.
            draws.append(node.derive(Role.TORCH, aten.select.int, table, 0, number, layout=row))
            node.kwargs = node.kwargs | {"state": draws[-1]}
    graph.nodes = draws + graph.nodes
