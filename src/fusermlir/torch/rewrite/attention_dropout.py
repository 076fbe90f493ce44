"""Has attention's dropout save a random word for each query and each key, and no mask.

A weight is kept if the product of its two words, which wraps, reaches a threshold. That takes two
instructions, whichever way a tile lies. The products of one row, or of one column, are independent.
Two rows are two multiples of the same words, which agree no more than chance has them.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusermlir.torch.rewrite.attention_scores import (
    Scores,
    call,
    example,
    is_backward,
    second_product,
    sizes_of,
)

aten = torch.ops.aten

_WORDS = torch.iinfo(torch.int32)


def redraw_dropout(graph: fx.Graph) -> None:
    """It looks only at the forward, so a checkpoint's two runs draw alike."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        weights, rate, trains = node.args
        if is_backward(node) or trains is False or not (isinstance(rate, float) and 0 < rate < 1):
            continue
        second = second_product(node)
        if second is None or not Scores(weights, second).are_generated:
            continue
        with graph.inserting_before(node):
            *heads, queries, keys = sizes_of(node, weights)
            words = _words(node, [*heads, queries, 1]), _words(node, [*heads, 1, keys])
            least = _WORDS.min + int(rate * 2**_WORDS.bits)
            kept = call(node, aten.ge.Scalar, call(node, aten.mul.Tensor, *words), least)
            left = call(node, aten.native_dropout_backward.default, weights, kept, 1 / (1 - rate))
        for part in list(node.users):
            part.replace_all_uses_with(kept if part.args[1] else left)
            graph.erase_node(part)
        graph.erase_node(node)


def _words(like: fx.Node, shape: list[int | fx.Node]) -> fx.Node:
    options = {"dtype": torch.int32, "device": example(like).device}
    words = call(like, aten.randint.low, _WORDS.min, _WORDS.max + 1, shape, **options)
    words.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return words
