"""Replays a graph's steps as a CUDA graph, through torch's trees of them.

The trees let the forward and the backward pass share one memory pool, and copy only the inputs
whose addresses change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusermlir.torch.graph import Graph, Node, Role
from fusermlir.torch.lower.conversion import IN_PLACE

Run = Callable[[list[Any]], list[Any]]


def obstacle(graph: Graph, static: Sequence[int]) -> str | None:
    """Why the graph cannot be captured, if it cannot."""
    devices = _devices(graph)
    if len(devices) != 1 or devices.pop().type != "cuda":
        return "not all of its tensors are on one GPU"
    for node in graph.nodes:
        on_host = node.reason and (node.is_number or not node.layouts)
        if on_host or (node.mutates and node.reason != IN_PLACE):
            return f"{node.op} changes a tensor, or needs the host"
    if not _updated(graph) <= {graph.inputs[position] for position in static}:
        return "it changes an input that is no parameter or buffer"
    return None


def _updated(graph: Graph) -> set[Node]:
    return {node.args[0].base for node in graph.nodes if node.role is Role.UPDATE or node.mutates}


def _devices(graph: Graph) -> set[torch.device]:
    tensors = (node for node in (*graph.inputs, *graph.nodes) if not node.is_number)
    return {layout.device for node in tensors for layout in node.layouts}


def device_of(graph: Graph) -> int:
    return _devices(graph).pop().index


def capture(
    run: Run, graph: Graph, module: fx.GraphModule, kind: str, static: Sequence[int]
) -> Run:
    from torch._inductor.cudagraph_trees import cudagraphify_impl
    from torch._inductor.cudagraph_utils import get_placeholder_info

    updated = _updated(graph)
    constants = (node.target for node in graph.nodes if node.role is Role.INPUT)
    options = {
        "device_index": device_of(graph),
        "is_backward": kind == "backward",
        "is_inference": kind == "inference",
        "stack_traces": [None] * len(graph.outputs),
        "constants": tuple(x for x in constants if isinstance(x, torch.Tensor)),
        "placeholders": tuple(get_placeholder_info(module.graph)),
        "mutated_input_idxs": tuple(at for at, x in enumerate(graph.inputs) if x in updated),
    }
    replay: Any = None

    def captured(inputs: list[Any]) -> list[Any]:
        nonlocal replay
        if replay is None:  # the trees tell integers from tensors by looking at real inputs
            replay = cudagraphify_impl(run, inputs, static, **options)
        return replay(inputs)  # type: ignore[no-any-return]

    return captured


def uncaptured_backward(run: Run, device: int) -> Run:
    """The trees keep the forward pass's outputs until they hear that a backward pass has run."""
    from torch._inductor.cudagraph_trees import get_manager

    def announced(inputs: list[Any]) -> list[Any]:
        manager = get_manager(device, create_if_none_exists=False)
        if manager is not None:
            manager.set_to_running_backward()
        return run(inputs)

    return announced
