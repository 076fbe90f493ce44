"""Has torch run a region that the compiler refuses."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fusermlir.torch.graph import Graph, Node, Role
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run.sequence import laid_out, write_sequence


def run_by_torch(region: Region) -> Callable[..., list[Any]]:
    """It takes what the region's fusion would, and gives its results in the same layouts."""
    graph = as_graph(region)
    steps = [node for node in graph.nodes if node.role is Role.TORCH]
    run = write_sequence(graph, steps, {})
    by_value = {
        position: node.tensor.dtype
        for position, node in enumerate(region.inputs)
        if region.is_scalar(node) and not node.is_number
    }
    stored = [(node.tensor.dtype, node.tensor.order) for node in region.results]

    def call(*arguments: Any) -> list[Any]:
        inputs = list(arguments)
        for position, dtype in by_value.items():
            inputs[position] = torch.tensor(inputs[position], dtype=dtype, device="cpu")
        results = zip(run(inputs), stored, strict=True)
        return [laid_out(x.to(dtype), order) for x, (dtype, order) in results]

    return call


def as_graph(region: Region) -> Graph:
    twins = {node: Node(node.name, Role.INPUT, layout=node.layout) for node in region.inputs}
    inputs = [*twins.values(), *(Node(name, Role.INPUT) for name in region.symbols)]
    symbols: dict[str, tuple[int, int | None]] = {
        extent.name: (position, axis)
        for position, node in enumerate(region.inputs)
        for axis, extent in enumerate(node.tensor.shape)
        if extent.name
    }
    symbols |= {name: (at, None) for at, name in enumerate(region.symbols, len(region.inputs))}
    for node in region.nodes:
        twin = replace(node, role=Role.VIEW if node.role is Role.VIEW else Role.TORCH)
        twin.replace_inputs(twins.__getitem__)
        twin.kwargs.pop("state", None)  # torch draws from its own generator
        twins[node] = twin
    nodes, outputs = ([twins[node] for node in some] for some in (region.nodes, region.results))
    return Graph(inputs, nodes, outputs, len(outputs), symbols, {})
