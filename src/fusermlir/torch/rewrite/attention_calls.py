"""Writes out `scaled_dot_product_attention` and `flex_attention`, so that they are generated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.analysis.products.chains import FEWEST_KEYS, WIDEST_HEAD
from fusermlir.torch.dynamo_graph import example_of, wants_gradient
from fusermlir.torch.graph import op_name

ATTENTION: Any = torch._C._nn.scaled_dot_product_attention
OPERANDS = ("query", "key", "value")
_PARAMETERS = (*OPERANDS, "attn_mask", "dropout_p", "is_causal")
_HALVES = (torch.float16, torch.bfloat16)


def write_out_attention(module: fx.GraphModule, choice: str) -> None:
    """For one of Dynamo's graphs. Under "auto" a call stays where cuDNN is as fast."""
    for node in module.graph.nodes if choice != "library" else ():
        is_wanted = node.target is ATTENTION and (choice == "generate" or _is_slow_there(node))
        if is_wanted and _is_generated(node, node):
            result = example_of(node)
            node.target = _scaled_dot_product
            node.args = (result.dtype, _order(result), *node.args)
        elif op_name(node.target) == "flex_attention" and _is_generated(node, node.args[0]):
            node.target, node.args = _flex, (_order(example_of(node)[0]), *node.args)
        else:
            continue
        module.recompile()


def arguments_of(call: fx.Node) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, call.args, strict=False)) | call.kwargs


def _is_slow_there(call: fx.Node) -> bool:
    """It takes no mask with a gradient, and leaves most of the GPU idle in a step of decoding."""
    result = example_of(call)
    decodes = not result.requires_grad and statically_known_true(result.size(-2) == 1)
    return decodes or wants_gradient(arguments_of(call).get("attn_mask"))


def _is_generated(call: fx.Node, like: Any) -> bool:
    named = [call.kwargs[name] for name in OPERANDS if name in call.kwargs]
    operands = [example_of(x) for x in (*call.args, *named)[:3] if isinstance(x, fx.Node)]
    plain = all(type(x) is FakeTensor and not x.is_nested and x.numel() for x in operands)
    return (
        plain
        and example_of(like).dtype in _HALVES
        # Products that stay apart would round the scores to 16 bits, which the call does not.
        and all(1 < x.size(-1) <= WIDEST_HEAD for x in operands)
        and operands[1].size(-2) >= FEWEST_KEYS
    )


def _repeated(x: Tensor, heads: int) -> Tensor:
    times = heads // x.size(-3)
    return x.unsqueeze(-3).expand(*x.shape[:-2], times, *x.shape[-2:]).flatten(-4, -3)


def _weigh(scores: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
    weights = torch.ops.aten._safe_softmax(scores, -1).to(value.dtype)
    result: Tensor = (F.dropout(weights, dropout) if dropout else weights) @ value
    return result


def _order(example: Tensor) -> list[int]:
    return list(example.dim_order())


def laid_out(x: Tensor, order: list[int]) -> Tensor:
    """As the call's own results are, which later views expect."""
    return x.permute(order).contiguous().permute([order.index(a) for a in range(x.ndim)])


def _scaled_dot_product(
    dtype: torch.dtype,
    order: list[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    query, key, value = (x.to(dtype) for x in (query, key, value))
    if enable_gqa:
        key, value = (_repeated(x, query.size(-3)) for x in (key, value))
    scores = (query @ key.mT).float() * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        rows, keys = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = scores.masked_fill(rows[:, None] < keys, -math.inf)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        is_cast = torch.is_autocast_enabled(query.device.type)
        scores = scores + (attn_mask.to(dtype) if is_cast else attn_mask)
    return laid_out(_weigh(scores, value, dropout_p), order)


def _for_each(function: Callable[..., Tensor], scores: Tensor) -> Tensor:
    """It takes one score and its indices. Broadcasting would misread `table[head][key]`."""
    axes = range(scores.ndim)
    for axis in reversed(axes):
        function = torch.vmap(function, (0, *(0 if each == axis else None for each in axes)))
    with TransformGetItemToIndex():
        return function(scores, *(torch.arange(n, device=scores.device) for n in scores.shape))


def _flex(
    order: list[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    options: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    """As in eager, the mask is its function, whatever blocks it lists."""
    key, value = (_repeated(x, query.size(1)) for x in (key, value))
    scores = (query @ key.mT).float() * scale

    def change(score: Tensor, *at: Tensor) -> Tensor:
        changed = score_mod(score, *at, *score_operands).float()
        return torch.where(block_mask[-1](*at, *mask_operands), changed, -math.inf)

    scores = _for_each(change, scores)
    statistics = scores.logsumexp(-1), scores.detach().amax(-1)
    return laid_out(_weigh(scores, value), order), *(x / math.log(2) for x in statistics)
