"""Gives attention's softmax one form, whose gradient is known, however it was spelled.

Autograd would follow a maximum that is subtracted by hand, or a `cat` of sinks, through all scores.
In Dynamo's graph a step may be changed in place before the next, or be taken without its gradient.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.torch.dynamo_graph import all_nodes, example_of, stay_unchanged, wants_gradient
from fusermlir.torch.graph import op_name
from fusermlir.torch.rewrite.attention_calls import laid_out

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_PRODUCTS = ("matmul", "bmm", "mm", "einsum")
_FARTHEST = 10  # ops from a softmax to its product


def respell_softmaxes(module: fx.GraphModule) -> None:
    """For one of Dynamo's graphs. Forward-mode gradients need torch's own ops."""
    nodes = list(all_nodes(module))
    if any("_dual" in _name(node) for node in nodes):
        return
    changed = set()
    for node in nodes:
        respell = {"exp": _exponential, "softmax": _softmax}.get(_name(node))
        if respell and _weighs_values(node) and respell(node):
            changed.add(node.graph.owning_module)
    for part in filter(None, changed):
        part.recompile()


def _name(node: Any) -> str:
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    return op_name(node.target) if is_call else ""


def _is(node: Any, *names: str) -> bool:
    """Such an op with no options, on plain tensors."""
    return _name(node) in names and not node.kwargs and type(example_of(node)) is FakeTensor


def _weighs_values(node: fx.Node) -> bool:
    level = [node]
    for _ in range(_FARTHEST):
        level = list(dict.fromkeys(user for each in level for user in each.users))
        if products := [each for each in level if _name(each) in _PRODUCTS]:
            return example_of(products[0]).dtype in (torch.float16, torch.bfloat16)
    return False


def _along_rows(node: Any, *names: str, keeps: bool = True) -> Any:
    """The operand of such an op along the last axis."""
    if _name(node) not in names or not node.args:
        return None
    given = dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | node.kwargs
    axis, x = given.get("dim", given.get("axis")), node.args[0]
    first = example_of(x[0] if isinstance(x, list | tuple) else x)
    is_plain = type(first) is FakeTensor and first.is_floating_point()
    is_last = is_plain and axis in (-1, first.ndim - 1) and "out" not in given
    return x if is_last and (given.get("keepdim") is True or not keeps) else None


def _detached(node: Any) -> Any:
    return node.args[0] if _name(node) == "detach" else node


def _unshifted(node: Any) -> Any:
    """The `x` of `x - max(x)`."""
    if not _is(node, "sub") or len(node.users) != 1:
        return None
    x, peak = node.args[0], _detached(node.args[1])
    is_part = _name(peak) in ("getitem", "getattr") and peak.args[1] in (0, "values")
    maximum = peak.args[0] if is_part else peak
    if _detached(_along_rows(maximum, "max" if is_part else "amax")) is not x:
        return None
    return x if stay_unchanged({peak, *node.args}, maximum, node) else None


def _unnormalised(node: Any) -> Any:
    """The `x` of `x - logsumexp(x)`."""
    if not _is(node, "sub") or _along_rows(node.args[1], "logsumexp") is not node.args[0]:
        return None
    x, logarithm = node.args
    is_whole = stay_unchanged(node.args, logarithm, node) and _pass_gradients(x, logarithm)
    return x if is_whole else None


def _pass_gradients(x: Any, *steps: fx.Node) -> bool:
    """Whether none of these steps from `x` was taken under `no_grad`.

    One that is changed in place may have come by its gradient then.
    """
    tracked = (wants_gradient(step) and not example_of(step)._version for step in steps)
    return not wants_gradient(x) or all(tracked)


def _become(node: fx.Node, function: Any, *args: Any) -> bool:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, {}
    return True


def _become_copy(node: fx.Node, source: Any) -> bool:
    """A copy, as it may be changed in place while the softmax's gradient needs `source`."""
    like = example_of(node)
    order = None if like.is_contiguous() else list(like.dim_order())
    return _become(node, _copy, source, like.dtype, order)


def _copy(x: Tensor, dtype: torch.dtype, order: list[int] | None) -> Tensor:
    copy = x.to(dtype, copy=True)
    return laid_out(copy, order) if order else copy


def _weights(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.softmax(-1, dtype)


def _exponential(powers: Any) -> bool:
    """The softmax takes the place of the difference, as its operand may change afterwards."""
    if not _is(powers, "exp"):
        return False
    (difference,), dtype = powers.args, example_of(powers).dtype
    x = _along_rows(difference, "log_softmax", keeps=False) or _unnormalised(difference)
    if x is None and (quotient := _quotient(powers)) and (x := _unshifted(difference)):
        _become_copy(quotient, quotient.args[0])
    if x is None or len(difference.users) != 1:
        return False
    return _become(difference, _weights, x, dtype) and _become_copy(powers, difference)


def _quotient(powers: fx.Node) -> Any:
    """What divides the powers, or their product with the values, by their sum. Nothing else may
    see them."""
    total = next((user for user in powers.users if _along_rows(user, "sum") is powers), None)
    if total is None or len(total.users) != 1 or len(powers.users) != 2:
        return None
    (quotient,), (node,), source = total.users, set(powers.users) - {total}, powers
    while _name(node) in (*_CASTS, *_PRODUCTS[:3]) and len(node.users) == 1:
        if not _keeps_rows(node, source) or not _pass_gradients(powers, node):
            return None
        source, (node,) = node, node.users
    is_whole = node is quotient and _is(node, "truediv", "div") and node.args == (source, total)
    is_exact = is_whole and _keeps_rows(total, powers) and _pass_gradients(powers, total)
    return quotient if is_exact else None


def _keeps_rows(node: fx.Node, source: fx.Node) -> bool:
    """Whether a factor of each row of `source` passes through this cast, product or sum."""
    result, is_first = example_of(node), node.args[:1] == (source,)
    is_once = is_first and source not in (*node.args[1:], *node.kwargs.values())
    return is_once and result.is_floating_point() and result.ndim >= example_of(source).ndim


def _softmax(node: Any) -> bool:
    operand = _along_rows(node, "softmax", keeps=False)
    if x := _unshifted(operand):
        _become(operand, torch.clone, x)
    joined = x or operand
    pieces = _along_rows(joined, "cat", "concat", keeps=False) or ()
    weights = node
    while len(weights.users) == 1 and _name(user := next(iter(weights.users))) in _CASTS:
        if user.args[:1] != (weights,):
            return bool(x)
        weights = user
    if len(pieces) != 2 or len(weights.users) != 1 or not _only_shifted(joined, operand, node):
        return bool(x)
    (taken,) = weights.users
    own = _piece_taken(taken, pieces)
    if own is None or not _pass_gradients(joined, operand) or not _is_only_read(taken):
        return bool(x)
    with node.graph.inserting_before(joined):
        dtype = example_of(node).dtype
        made = node.graph.call_function(_beside_sinks, (pieces[own], pieces[1 - own], dtype))
        made.meta = node.meta.copy()
    _become_copy(node, made)
    return _become(taken, _copy, weights, example_of(taken).dtype, None)


def _only_shifted(joined: fx.Node, operand: fx.Node, softmax: fx.Node) -> bool:
    """Whether nothing can change the joined scores on their way."""
    others = (user for user in joined.users if user not in (operand, softmax))
    return all(_name(user) in ("max", "amax") for user in others)


def _is_only_read(piece: fx.Node) -> bool:
    """Whether nothing could tell a dense copy from this slice."""
    return all(
        _name(user) in (*_PRODUCTS, "mul", "truediv", "div", "masked_fill", "where", "size")
        or (_name(user) in (*_CASTS, "dropout") and _is_only_read(user))
        for user in piece.users
    )


def _piece_taken(node: Any, pieces: Any) -> int | None:
    """Which of two pieces a subscript takes, if the other has a fixed length."""
    if node.target is not operator.getitem or not isinstance(node.args[1], tuple):
        return None
    *others, last = node.args[1]
    rank = example_of(node).ndim
    if others not in ([...], [slice(None)] * (rank - 1)) or not isinstance(last, slice):
        return None
    first, second = (example_of(piece).size(-1) for piece in pieces)
    if not all(statically_known_true(n > 0) for n in (first, second)):
        return None
    ends = [n for n in (-second, first) if isinstance(n, int)]
    if any(last in (slice(None, end), slice(0, end)) for end in ends):
        return 0
    return 1 if isinstance(first, int) and last == slice(first, None) else None


def _beside_sinks(scores: Tensor, sinks: Tensor, dtype: torch.dtype) -> Tensor:
    if torch._C._are_functorch_transforms_active():  # which take only torch's own ops
        return torch.cat([scores, sinks], -1).softmax(-1, dtype)[..., : scores.size(-1)]
    wide = torch.promote_types(dtype, torch.float32)
    weights: Tensor = _BesideSinks.apply(scores.to(wide), sinks.to(wide))  # type: ignore[no-untyped-call]
    return weights.to(dtype)


class _BesideSinks(torch.autograd.Function):
    """The scores' part of a softmax over them and the sinks, which only add to its divisor."""

    @staticmethod
    def forward(context: Any, scores: Tensor, sinks: Tensor) -> Tensor:
        sink = sinks if sinks.size(-1) == 1 else sinks.logsumexp(-1, keepdim=True)
        peak = scores.amax(-1, keepdim=True)
        is_masked = peak == -torch.inf
        shift = peak.masked_fill(is_masked, 0)
        powers = (scores - shift).exp()
        total = powers.sum(-1, keepdim=True)
        divisor = (total + (sink - shift).exp()).masked_fill(is_masked & (sink > -torch.inf), 1)
        weights = powers / divisor
        context.save_for_backward(weights, sinks, sink, shift + total.log())
        return weights

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        weights, sinks, sink, logarithm = context.saved_tensors
        terms = grad * weights
        total = terms.sum(-1, keepdim=True)
        return terms - weights * total, -total * (sinks - torch.logaddexp(sink, logarithm)).exp()
