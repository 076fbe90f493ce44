"""Spells updates in place of the scores, such as `s[mask] = -inf` and `s += bias`, as plain ops."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusermlir.torch.rewrite.attention_scores import (
    behind,
    example,
    has_rows_of,
    is_backward,
    is_repeatable,
    name_of,
)


def _are_scores(node: fx.Node) -> bool:
    return any(
        name_of(x) in ("bmm", "baddbmm") and example(x).itemsize == 2 and has_rows_of(x, node)
        for x in behind([node], is_repeatable)
    )


def _fills(put: Any) -> bool:
    """Whether it sets the elements that one mask of the whole selects to one number."""
    x, indices, value, *adds = put.args
    if len(indices) != 1 or any(adds) or put.kwargs or example(value).ndim:
        return False
    mask, x = example(indices[0]), example(x)
    return (mask.dtype, mask.ndim, mask.device) == (torch.bool, x.ndim, x.device)


def _is_whole(copy: Any) -> bool:
    """Autograd makes such copies for the gradient of a view that was updated."""
    made, source = example(copy), example(copy.args[1])
    layouts = ((tuple(x.shape), x.stride()) for x in (made, source))
    is_alike = (made.dtype, made.device, made.ndim) == (source.dtype, source.device, source.ndim)
    return is_alike and statically_known_true(sym_eq(*layouts))


def respell_updates(graph: fx.Graph) -> None:
    node: Any
    for node in graph.nodes:
        if name_of(node) == "index_put" and _fills(node) and _are_scores(node.args[0]):
            x, (mask,), value = node.args[:3]
            node.target, node.args = torch.ops.aten.masked_fill.Tensor, (x, mask, value)
        elif name_of(node) == "copy" and is_backward(node):
            source = node.args[1]
            if isinstance(source, fx.Node) and _is_whole(node) and _are_scores(source):
                node.replace_all_uses_with(source, lambda user: user.op != "output")
