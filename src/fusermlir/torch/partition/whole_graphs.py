"""Finds the graphs of Dynamo's that stay with torch as a whole, before anything traces them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from fusermlir.backend_nvptx import driver
from fusermlir.errors import FusionError
from fusermlir.torch.dynamo_graph import (
    all_nodes,
    example_of,
    is_written_through,
    may_change,
    memory_of,
)
from fusermlir.torch.graph import op_name

# The ops that count from the start of a storage, and the position of their offset.
_BY_STORAGE = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


def why_untraced(module: fx.GraphModule, examples: Sequence[Any], simulate: bool) -> str | None:
    if not simulate and _is_on_host(module) and _has_gpu():
        return "its graph has only host tensors"
    if any(isinstance(x, torch.Tensor) and x._is_zerotensor() for x in examples):
        return "an input of its graph is a zero tensor, which has no memory"
    if _is_in_forward_mode():
        return "it is called under forward-mode AD, and a kernel would drop the tangents"
    if any(op_name(x.target) == "unfold" and is_written_through(x) for x in all_nodes(module)):
        return "its graph writes through unfold, and a trace would zero what no window holds"
    return _storage_hazard(module)


def _is_in_forward_mode() -> bool:
    """Dynamo does not tell a dual tensor from a plain one, so the answer needs a guard."""
    if TracingContext.try_get():
        install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0


def _is_on_host(module: fx.GraphModule) -> bool:
    examples = (x for node in all_nodes(module) for x in pytree.tree_leaves(example_of(node)))
    return not any(isinstance(x, torch.Tensor) and x.is_cuda for x in examples)


def _has_gpu() -> bool:
    try:
        return torch.cuda.is_available() or driver.device_count() > 0
    except FusionError:  # a driver that does not work
        return False


def _storage_hazard(module: fx.GraphModule) -> str | None:
    """A trace takes a changed input for a new tensor, with no storage around it. And it builds the
    offset of an input into a gradient, though the next call's may differ."""
    inputs = {memory_of(node) for node in module.graph.find_nodes(op="placeholder")} - {None}
    for node in all_nodes(module):
        position = _BY_STORAGE.get(op_name(node.target))
        if position is None or not node.all_input_nodes:
            continue
        source = node.all_input_nodes[0]
        if memory_of(source) not in inputs:
            continue
        changed = {memory_of(x) for other in all_nodes(module) for x in may_change(other)}
        if memory_of(source) in changed:
            return "its graph changes an input, and has as_strided look at that storage"
        offset = (*node.args[position:], node.kwargs.get("storage_offset"))[0]
        if offset is not None and example_of(node).requires_grad:
            return "its graph has a gradient through an offset into an input's storage"
    return None
