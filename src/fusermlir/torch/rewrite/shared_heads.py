"""Spares a step of decoding the copies of its keys and values, one for each head that shares them.

With one query a head, the heads that share keys can be the queries of one head. So the whole cache
is read once, where the model's own spelling writes and reads it again for each head.
"""

from typing import Any

from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusermlir.torch.dynamo_graph import example_of, memory_of
from fusermlir.torch.graph import op_name
from fusermlir.torch.rewrite.attention_calls import ATTENTION, OPERANDS, arguments_of

_HEADS = 1


def share_heads(module: fx.GraphModule) -> None:
    """For one of Dynamo's graphs, in which torch has yet to choose a kernel for attention."""
    for call in filter(shares_heads, module.graph.find_nodes(op="call_function", target=ATTENTION)):
        given = arguments_of(call)
        shared = (_unrepeated(given[name]) for name in ("key", "value"))
        call.target, call.kwargs = _attend_by_groups, {}
        call.args = (given["query"], *shared, given.get("attn_mask"), given.get("scale"))
        module.recompile()


def shares_heads(call: fx.Node) -> bool:
    given = arguments_of(call)
    if given.get("is_causal") or given.get("dropout_p") or not _decodes(call):
        return False
    heads = tuple(example_of(call).shape[:2])
    leading = (tuple(example_of(given[name]).shape[:-2]) for name in OPERANDS)
    alike = all(len(x) == 2 and statically_known_true(sym_eq(x, heads)) for x in leading)
    times = _repeats(given["key"]) if alike else None
    return times is not None and times == _repeats(given["value"])


def _decodes(call: fx.Node) -> bool:
    """Whether each head has one query, and the results of the heads follow one another."""
    result = example_of(call)
    if type(result) is not FakeTensor or result.ndim != 4:
        return False
    found = result.size(2), result.stride(_HEADS), result.stride(3)
    return statically_known_true(sym_eq(found, (1, result.size(3), 1)))


def _repeats(node: Any) -> int | None:
    """How many times in a row each head is there, if `node` does nothing but repeat them."""
    if not node.args or any(user.target is not ATTENTION for user in node.users):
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
    result = ATTENTION(query, key, value, mask, scale=scale)
    return result.reshape(batch, heads, 1, value.size(-1))
