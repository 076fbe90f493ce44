"""Has the gradient of what a bias is made from come from each attention's own scores.

Autograd first sums over the batch and the layers, into a tensor as large as the bias, and only then
along its rows. In the other order the long sums are taken where the scores are computed.
"""

from functools import reduce
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusermlir.torch.rewrite.attention_scores import (
    call,
    example,
    firsts_behind,
    is_backward,
    name_of,
    sizes_of,
    summed_axes,
)

aten = torch.ops.aten

_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "_to_copy")


def _ends_alike(a: Any, b: Any, count: int) -> bool:
    first, second = (tuple(getattr(example(x), "shape", ()))[-count:] for x in (a, b))
    return len(first) == len(second) == count and statically_known_true(sym_eq(first, second))


def terms_of(node: Any, like: fx.Node) -> list[fx.Node] | None:
    """Values of the scores' shape which, each summed to its shape, add up to `node`."""
    if not isinstance(node, fx.Node) or not is_backward(node) or not node.args:
        return None
    name, source, rank = name_of(node), node.args[0], getattr(example(node), "ndim", 0)
    if rank < 2 or not example(node).is_floating_point():
        return None
    if len(firsts_behind(node)) == 1:
        return [node]
    if not isinstance(source, fx.Node):
        return None
    if name == "sum":
        axes, left = summed_axes(node), example(source).ndim - rank
        is_aligned = not left or sorted(axes) == list(range(-rank - left, -rank))
        return terms_of(source, like) if is_aligned and max(axes) < -2 else None
    if name in _RESHAPES and _ends_alike(node, source, min(rank, max(example(source).ndim, 2))):
        return terms_of(source, like)
    if name == "slice_scatter" and _ends_alike(node, node.args[1], rank):
        return terms_of(node.args[1], like)
    if name == "add" and not node.kwargs:
        both = [terms_of(x, like) for x in node.args]
        whole = all(both) and all(_ends_alike(node, x, rank) for x in node.args)
        return [term for each in both for term in each or ()] if whole else None
    if name in ("neg", "mul", "div") and not node.kwargs and _ends_alike(node, source, rank):
        found = terms_of(source, like) or ()
        return [call(like, node.target, term, *node.args[1:]) for term in found] or None
    return None


def added(like: fx.Node, parts: list[fx.Node]) -> fx.Node:
    """In float32, and then in the dtype of `like`."""
    total = reduce(lambda a, b: call(like, aten.add.Tensor, a, b), parts)
    return call(like, aten._to_copy.default, total, dtype=example(like).dtype)


def sum_rows_first(graph: fx.Graph) -> None:
    for total in [node for node in reversed(graph.nodes) if name_of(node) == "sum"]:
        source: Any = total.args[0]
        axes, shape = summed_axes(total), example(source).shape
        if not total.users or len(firsts_behind(source)) == 1:
            continue
        with graph.inserting_before(total):
            parts = []
            for term in terms_of(source, total) or ():
                own = range(-example(term).ndim, 0)
                gone = [a for a in own if -a > len(shape) or statically_known_true(shape[a] == 1)]
                along = sorted({*gone, *(a for a in axes if a in own)})
                wide = call(total, aten._to_copy.default, term, dtype=torch.float32)
                part = call(total, aten.sum.dim_IntList, wide, along) if along else wide
                parts.append(call(total, aten.view.default, part, _kept(total, part)))
            if parts:
                total.replace_all_uses_with(added(total, parts))


def _kept(total: fx.Node, part: fx.Node) -> list[Any]:
    """The shape of `total`, which has more axes of length 1."""
    longer = (n for n in sizes_of(total, part) if n != 1)
    return [1 if statically_known_true(n == 1) else next(longer) for n in example(total).shape]
