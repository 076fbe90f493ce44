"""Spares a step of decoding the copies of its keys and values, one for each head that shares them.

With one query a head, the heads that share keys can be the queries of one head. So the whole cache
is read once, where the model's own spelling writes and reads it again for each head.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusermlir.torch.dynamo_graph import example_of, memory_of
from fusermlir.torch.graph import op_name

_attention: Any = torch._C._nn.scaled_dot_product_attention
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEADS = 1


def share_heads(module: fx.GraphModule) -> None:
    """For one of Dynamo's graphs, in which torch has yet to choose a kernel for attention."""
    for call in module.graph.find_nodes(op="call_function", target=_attention):
        given = dict(zip(_PARAMETERS, call.args, strict=False)) | call.kwargs
        query, key, value = (given[name] for name in _PARAMETERS[:3])
        if given.get("is_causal") or given.get("dropout_p") or not _decodes(call):
            continue
        heads = tuple(example_of(call).shape[:2])
        leading = (tuple(example_of(x).shape[:-2]) for x in (query, key, value))
        alike = all(len(x) == 2 and statically_known_true(sym_eq(x, heads)) for x in leading)
        if alike and (times := _repeats(key)) and times == _repeats(value):
            shared = (_unrepeated(x) for x in (key, value))
            call.target, call.kwargs = _attend_by_groups, {}
            call.args = (query, *shared, given.get("attn_mask"), given.get("scale"))
            module.recompile()


def _decodes(call: fx.Node) -> bool:
    """Whether each head has one query, and the results of the heads follow one another."""
    result = example_of(call)
    if type(result) is not FakeTensor or result.ndim != 4:
        return False
    found = result.size(2), result.stride(_HEADS), result.stride(3)
    return statically_known_true(sym_eq(found, (1, result.size(3), 1)))


def _repeats(node: Any) -> int | None:
    """How many times in a row each head is there, if `node` does nothing but repeat them."""
    if not node.args or any(user.target is not _attention for user in node.users):
        return None
    source, name, shape = node.args[0], op_name(node.target), example_of(node).shape
    if name == "repeat_interleave":
        given = dict(zip(("repeats", "dim"), node.args[1:], strict=False)) | node.kwargs
        times = given.get("repeats") if given.get("dim") in (_HEADS, _HEADS - 4) else None
    elif name in ("reshape", "flatten") and op_name(source.target) == "expand":
        wide, narrow = example_of(source).shape, example_of(source.args[0]).shape
        if len(wide) != 5 or len(narrow) != 5 or not statically_known_true(narrow[2] == 1):
            return None
        merged = (wide[0], wide[1] * wide[2], *wide[3:])
        times = wide[2] if statically_known_true(sym_eq(tuple(shape), merged)) else None
    else:
        return None
    return times if isinstance(times, int) and times > 1 else None


def _unrepeated(node: Any) -> fx.Node:
    """A copy just where `node` is one, since its source may change before attention reads it."""
    with node.graph.inserting_before(node):
        copies = memory_of(node) != memory_of(node.args[0])
        heads: fx.Node = node.graph.call_function(_one_of_each, (node.args[0], copies))
    return heads


def _one_of_each(x: Tensor, copies: bool) -> Tensor:
    x = x[:, :, 0] if x.ndim == 5 else x
    return x.clone() if copies else x


def _attend_by_groups(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Any:
    """Each group is an item of the batch, so that any kernel gives the heads in their order."""
    (batch, heads, _, width), (_, groups, length, _) = query.shape, key.shape
    if mask is not None:
        is_for_all = mask.ndim < 3 or statically_known_true(mask.size(-3) == 1)
        rows = 1 if is_for_all else heads // groups
        mask = mask.expand(batch, groups * rows, 1, length).reshape(batch * groups, 1, rows, length)
    query = query.reshape(batch * groups, 1, heads // groups, width)
    key, value = (x.flatten(0, 1).unsqueeze(1) for x in (key, value))
    result = _attention(query, key, value, mask, scale=scale)
    return result.reshape(batch, heads, 1, value.size(-1))
