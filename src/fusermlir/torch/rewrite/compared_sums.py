"""Keeps a backward pass from adding up anew what it then compares for equality.

A maximum's gradient goes to the elements that equal it. A sum or a product that is computed again,
in another kernel, may differ in its last bits, and then none would.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusermlir.torch.rewrite.attention_scores import (
    PRODUCTS,
    behind,
    is_backward,
    is_repeatable,
    name_of,
)
from fusermlir.torch.rewrite.strided_views import viewed

_AGAIN = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
# What torch may choose to compute again outside a checkpoint, besides pointwise ops and views.
_EXACT = ("getitem", "index", "gather", "amax", "max", "min")
_SUMS = ("sum", "prims.sum", "mean", "var", "prims.var", "var_mean", "std")


def save_compared_sums(graph: fx.Graph) -> None:
    for test in filter(
        is_backward, graph.find_nodes(op="call_function", target=torch.ops.aten.eq.Tensor)
    ):
        read = (viewed(node) for node in behind([test], is_backward) if not is_backward(node))
        compared = list(filter(name_of, read))
        if not all(map(_is_checkpointed, compared)):  # else the maximum is found again too
            for saved in [each for node in compared for each in _to_save_for(node)]:
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _to_save_for(node: fx.Node) -> list[fx.Node]:
    """Itself, as eager does, unless a few sums are enough."""
    sources = [each for each in behind([node], _is_exact) if not _is_exact(each)]
    if any(name_of(each) in PRODUCTS or _is_checkpointed(each) for each in sources):
        return [node, *node.all_input_nodes] if name_of(node) == "getitem" else [node]
    return [each for each in sources if name_of(each) in _SUMS]


def _is_exact(node: fx.Node) -> bool:
    return is_repeatable(node) or name_of(node) in _EXACT


def _is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _AGAIN
