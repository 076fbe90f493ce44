"""Puts the body of each `nested_compile_region` in the place of its call.

Torch has traced the body, and cut it into forward and backward, only once. Regions that are alike
are compiled once anyway, so the copies cost little, and they fuse with what is around them.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph

from fusermlir.torch.dynamo_graph import has_effects, is_opaque, may_change, memory_of


def inline_nested_regions(module: fx.GraphModule) -> None:
    """For one of AOTAutograd's graphs."""
    _inline_those(module, lambda _: True)


def inline_regions_that_write(module: fx.GraphModule) -> None:
    """For one of Dynamo's. A trace would run a body that changes its inputs on copies of them."""
    _inline_those(module, _writes)


def _writes(body: fx.GraphModule) -> bool:
    inputs = set(map(memory_of, body.graph.find_nodes(op="placeholder"))) - {None}
    nodes = (node for node in body.graph.nodes if node.op.startswith("call_"))
    writers = (node for node in nodes if has_effects(node) or not is_opaque(node))
    return any(memory_of(x) in inputs for node in writers for x in may_change(node))


def _inline_those(module: fx.GraphModule, chosen: Callable[[fx.GraphModule], bool]) -> None:
    calls: Any = module.graph.find_nodes(op="call_function", target=invoke_subgraph)
    for call in calls:
        _inline_those(body := getattr(module, call.args[0].target), chosen)
        if chosen(body):
            _inline(module, call, body)
    if calls:
        module.recompile()


def _inline(module: fx.GraphModule, call: Any, body: Any) -> None:
    graph, (holder, _, *operands) = module.graph, call.args
    values = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(body)
                name = f"{holder.target}_{node.target}".replace(".", "_")
                setattr(module, name, held)
                values[node] = graph.get_attr(name)
                values[node].meta = dict(node.meta)
            elif node.op.startswith("call_"):
                values[node] = graph.node_copy(node, values.__getitem__)
    results: Any = fx.node.map_arg(body.graph.output_node().args[0], values.__getitem__)
    for part in list(call.users):
        _replace(part, results[part.args[1]])
    graph.erase_node(call)
    if not holder.users:
        graph.erase_node(holder)


def _replace(part: Any, result: Any) -> None:
    """An output keeps its node, by whose name the backward graph knows it."""
    is_output = any(user.op == "output" for user in part.users)
    if is_output and isinstance(part.meta.get("val"), torch.Tensor) and result is not None:
        part.target, part.args = torch.ops.aten.alias.default, (result,)
        part.meta["val"] = result.meta["val"]
        return
    for user in list(part.users):
        swap = lambda x: result if x is part else x  # noqa: E731
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), swap)
    part.graph.erase_node(part)
