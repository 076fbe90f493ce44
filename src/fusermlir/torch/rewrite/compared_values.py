"""Keeps a backward pass from computing anew, with other last bits, what it compares for equality.

A maximum's gradient goes to the elements that equal it, and then none would. Another kernel may add
in another order, and round a 16-bit value at other steps. The gradient of `logsumexp` is as touchy.
"""

from collections.abc import Iterator

import torch
from torch import fx
from torch._functorch.partitioners import must_recompute
from torch.utils.checkpoint import CheckpointPolicy

from fusermlir.torch.rewrite.attention_scores import (
    CASTS,
    PRODUCTS,
    behind,
    example,
    is_backward,
    is_repeatable,
    name_of,
)
from fusermlir.torch.rewrite.new_nodes import add_call
from fusermlir.torch.rewrite.strided_views import is_view, viewed

aten = torch.ops.aten

# What torch may choose to compute again outside a checkpoint, besides pointwise ops and views.
_CHOICES = ("getitem", "index", "gather", "amax", "max", "min")
_SUMS = ("sum", "prims.sum", "mean", "var", "prims.var", "var_mean", "std")
_PAIRWISE = ("maximum", "minimum")
_KEEP_DIGITS = (*_CHOICES, *_PAIRWISE, "abs", "neg", "relu", "where", "masked_fill", "clone")


def save_compared_values(graph: fx.Graph) -> None:
    tests = graph.find_nodes(op="call_function", target=aten.eq.Tensor)
    for test in filter(is_backward, tests):
        read = [node for node in behind([test], is_backward) if not is_backward(node)]
        compared = list(filter(name_of, map(viewed, read)))
        # Within one checkpoint the maximum is found again too.
        if not all(map(must_recompute, compared)) and not _only_breaks_a_tie(read):
            for saved in [each for node in compared for each in _to_save_for(node)]:
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def round_shifted_values(graph: fx.Graph) -> None:
    """In `exp(x - logsumexp(x))`, half an ulp of a large `x` is a large factor."""
    for power in filter(is_backward, graph.find_nodes(op="call_function", target=aten.exp.default)):
        (shift,) = power.all_input_nodes
        x = shift.args[0] if shift.target is aten.sub.Tensor and is_backward(shift) else None
        if isinstance(x, fx.Node) and _is_rounded_for_the_forward(x):
            with graph.inserting_before(shift):
                shift.update_arg(0, add_call(x, aten._to_copy.default, (x,), {}, shift.meta))


def _is_rounded_for_the_forward(x: fx.Node) -> bool:
    casts = (user for user in x.users if name_of(user) in CASTS and not is_backward(user))
    return _is_narrow(x) and _is_cheap(viewed(x)) and any(casts)


def _only_breaks_a_tie(read: list[fx.Node]) -> bool:
    """The gradient of the greater of two goes to one of them in any case."""
    users = (user for user in read[0].users if name_of(user) in _PAIRWISE)
    return any(set(read) <= set(user.all_input_nodes) for user in users)


def _to_save_for(node: fx.Node) -> Iterator[fx.Node]:
    """Itself, as eager does, unless a few sums are enough."""
    steps = behind([node], _is_cheap)
    if not any(map(_may_differ, steps)):
        yield from (step for step in steps if name_of(step) in _SUMS)
    elif name_of(node) == "getitem":  # an op's results are saved together, or not at all
        (maker,) = node.all_input_nodes
        yield from (maker, *maker.users)
    else:
        yield node


def _may_differ(step: fx.Node) -> bool:
    if not _is_cheap(step):
        return name_of(step) in PRODUCTS or must_recompute(step)
    return _is_narrow(step) and not is_view(step) and name_of(step) not in _KEEP_DIGITS


def _is_narrow(node: fx.Node) -> bool:
    value = example(node)
    return torch.is_tensor(value) and value.is_floating_point() and value.itemsize < 4


def _is_cheap(node: fx.Node) -> bool:
    return is_repeatable(node) or name_of(node) in _CHOICES
