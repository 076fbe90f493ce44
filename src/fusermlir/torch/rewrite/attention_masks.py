"""Drops attention masks that are known to be causal or to hide nothing.

Libraries of models pass `is_causal` in eager mode, but build the mask when they are traced, as they
cannot look at it then. With `is_causal`, attention skips half its work and reads no mask.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from fusermlir.graphs import reachable
from fusermlir.torch.dynamo_graph import example_of, may_change, memory_of
from fusermlir.torch.graph import op_name
from fusermlir.torch.lower import built_in_lowering
from fusermlir.torch.rewrite.attention_calls import ATTENTION, OPERANDS, arguments_of

_LEAST_SCALE = torch.finfo(torch.float32).tiny


def drop_known_masks(module: fx.GraphModule) -> None:
    """For one of Dynamo's graphs, in which torch has yet to choose a kernel for attention."""
    calls = module.graph.find_nodes(op="call_function", target=ATTENTION)
    constants = _constants(module.graph) if calls else set()
    causal: dict[fx.Node, bool | None] = {}
    for call in calls:
        given = arguments_of(call)
        mask = given.get("attn_mask")
        if mask not in constants or given.get("is_causal", False) is not False:
            continue
        if not isinstance(example_of(call), FakeTensor):  # a subclass chooses its own kernel
            continue
        if mask not in causal:
            causal[mask] = _is_causal(_evaluate(module, mask))
        lengths = tuple(example_of(given[name]).shape[-2] for name in ("query", "key"))
        whole = all(isinstance(n, int) for n in lengths) and lengths == example_of(mask).shape[-2:]
        if causal[mask] is False or (causal[mask] and whole and _is_positive(given.get("scale"))):
            given |= {"attn_mask": None, "is_causal": causal[mask]}
            if _keeps_strides(call, given):
                call.args, call.kwargs = (), given
    if causal:
        module.recompile()


def _is_positive(scale: Any) -> bool:
    """A causal kernel may scale scores that it has already hidden, and -inf must stay -inf."""
    return scale is None or (isinstance(scale, int | float) and scale >= _LEAST_SCALE)


def _constants(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that depend on no input, and that nothing changes in place."""
    changed = {None, *(memory_of(x) for node in graph.nodes for x in may_change(node))}
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_call = node.op in ("call_function", "call_method")
        if is_call and found.issuperset(node.all_input_nodes) and memory_of(node) not in changed:
            found.add(node)
    return found


class _Unknown(Exception):
    """An op may give another result the next time."""


class _OnlyRepeatable(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lowering = built_in_lowering(op)
        if (lowering is None or lowering.random) and op_name(op) != "lift_fresh":
            raise _Unknown
        return op(*args, **(kwargs or {}))


def _evaluate(module: fx.GraphModule, mask: fx.Node) -> Tensor | None:
    needed = set(reachable([mask], lambda node: node.all_input_nodes))
    interpreter = fx.Interpreter(module)
    with unset_fake_temporarily(), torch.no_grad(), _OnlyRepeatable():  # type: ignore[no-untyped-call]
        for node in filter(needed.__contains__, module.graph.nodes):
            try:
                value = interpreter.env[node] = interpreter.run_node(node)
            except _Unknown:
                return None
            if value.dtype is not example_of(node).dtype:  # autocast had a say
                return None
    return interpreter.env[mask]  # type: ignore[no-any-return]


def _is_causal(mask: Tensor | None) -> bool | None:
    """False if the mask hides nothing, and None if it is neither."""
    if mask is None or mask.ndim < 2:
        return None
    with unset_fake_temporarily():
        seen = mask
        if mask.is_floating_point():
            seen = mask == 0
            if not (seen | (mask == -torch.inf)).all():
                return None
        if seen.all():
            return False
        triangle = seen.new_ones(mask.shape[-2:]).tril()
        return True if mask.shape[-2] == mask.shape[-1] and (seen == triangle).all() else None


def _keeps_strides(call: fx.Node, given: dict[str, Any]) -> bool:
    """Another kernel may lay its result out otherwise, and then a later `view` could fail."""
    before = example_of(call)
    arguments: Any = fx.node.map_arg(given, example_of)
    with before.fake_mode:
        cast = {name: arguments[name].to(before.dtype) for name in OPERANDS}
        after = ATTENTION(**dict(arguments) | cast)
    return str(after.stride()) == str(before.stride())
