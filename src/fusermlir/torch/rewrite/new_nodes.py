"""Adds an op to one of AOTAutograd's graphs, in which each node has an example of its value."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree


def add_call(
    tensor: fx.Node, target: Any, args: Any, kwargs: Any, meta: Mapping[str, Any]
) -> fx.Node:
    """At the insertion point of the graph that has `tensor`, and in that one's fake mode."""
    node = tensor.graph.call_function(target, args, kwargs)
    given: Any = fx.map_arg((args, kwargs), lambda x: x.meta["val"])
    with pytree.tree_leaves(tensor.meta["val"])[0].fake_mode, torch._C._DisableAutocast():
        node.meta = {**meta, "val": target(*given[0], **given[1])}
    node.meta.pop("tensor_meta", None)
    return node
