"""Adds a mask of -inf to one of the least float, wherever that changes no weight.

Only -inf lets attention skip a tile. The least float differs from it just in a row that it hides
whole, where it leaves all keys their weight.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.torch.rewrite.attention_scores import (
    Scores,
    behind,
    call,
    example,
    is_backward,
    is_repeatable,
    name_of,
    second_product,
    uncast,
)

aten = torch.ops.aten

_HIDDEN = -1e30  # so far below a row's greatest, a term leaves no weight beside any finite score
_MASKING = ("masked_fill", "where", "log")
_FEWEST_KEYS = 1024  # below which finding the tiles takes longer than skipping them saves


def _is_mask(term: Any, scores: Any) -> bool:
    """Shared by the heads, and either given or made from a number that large."""
    own, whole = example(term), example(scores)
    if not isinstance(own, torch.Tensor) or own.ndim != 4 or own.requires_grad:
        return False
    is_shared = statically_known_true(own.size(1) == 1) and whole.ndim == 4
    if not is_shared or own.dtype not in (torch.bfloat16, torch.float32):
        return False
    made_from = behind([term], is_repeatable)
    numbers = (x for node in made_from for x in node.args if isinstance(x, float))
    is_given = all(n.op == "placeholder" or getattr(n.target, "is_view", False) for n in made_from)
    return is_given or any(-math.inf < number < _HIDDEN for number in numbers)


def _hides_nothing(terms: Scores) -> bool:
    """Another mask could hide all the keys that this one leaves."""
    selects = any(name_of(node) in _MASKING for node in terms.between)
    numbers = (x for node in terms.between for x in node.args if isinstance(x, float))
    return (
        terms.are_generated
        and terms.is_modest()
        and not selects
        and all(map(math.isfinite, numbers))
    )


def _is_exponent(node: Any, peak: fx.Node) -> bool:
    """Whether it is the scores less their `peak`, for weights alone. Others could tell -inf."""
    if name_of(node) != "sub" or node.kwargs or any(name_of(x) != "exp" for x in node.users):
        return False
    shift = node.args[1]
    return peak is (shift.args[0] if name_of(shift) == "masked_fill" else shift)


def harden_masks(graph: fx.Graph) -> None:
    for peak in graph.find_nodes(op="call_function", target=aten.amax.default):
        scores: Any = peak.args[0]
        summed, keys = uncast(scores), example(scores).shape[-1:]
        along_rows = list(peak.args[1] if peak.args[1:] else ()) in ([-1], [3])
        if not along_rows or name_of(summed) != "add" or summed.kwargs or is_backward(peak):
            continue
        mask = next((term for term in summed.args if _is_mask(term, scores)), None)
        if mask is None or statically_known_true(keys[0] < _FEWEST_KEYS):
            continue
        second, other = second_product(peak), summed.args[summed.args[0] is mask]
        if (
            second is not None
            and isinstance(other, fx.Node)
            and _hides_nothing(Scores(other, second))
        ):
            readers = [peak, *(user for user in scores.users if _is_exponent(user, peak))]
            with graph.inserting_before(min(readers)):
                greatest = call(peak, aten.amax.default, mask, [-1], True)
                hidden = call(
                    peak, aten.lt.Scalar, call(peak, aten.sub.Tensor, mask, greatest), _HIDDEN
                )
                masked = call(peak, aten.masked_fill.Scalar, scores, hidden, -math.inf)
            scores.replace_all_uses_with(masked, readers.__contains__)
