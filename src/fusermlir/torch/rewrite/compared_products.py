"""Saves what a backward pass compares for equality, if it comes from a matrix product.

A maximum's gradient goes to the elements that equal it. A product that is computed again, in
another kernel, may differ in its last bits, and then none would.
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


def save_compared_products(graph: fx.Graph) -> None:
    for test in filter(
        is_backward, graph.find_nodes(op="call_function", target=torch.ops.aten.eq.Tensor)
    ):
        compared = [viewed(node) for node in behind([test], is_backward) if not is_backward(node)]
        if all(node.meta.get("recompute") in _AGAIN for node in compared):
            continue  # the maximum is found again too
        for node in compared:
            if any(name_of(source) in PRODUCTS for source in behind([node], is_repeatable)):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
