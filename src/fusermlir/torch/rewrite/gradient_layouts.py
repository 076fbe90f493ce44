"""Keeps the layouts that eager's attention gives its gradients, whichever kernels take its place.

Only where the caller can see them: behind a product, a gradient's layout is that product's own.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.graphs import reachable
from fusermlir.torch.dynamo_graph import example_of, wants_gradient
from fusermlir.torch.graph import op_name
from fusermlir.torch.rewrite.attention_calls import ATTENTION, OPERANDS, arguments_of, laid_out
from fusermlir.torch.rewrite.shared_heads import shares_heads

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "conv1d", "conv2d")


def keep_gradient_layouts(module: fx.GraphModule) -> None:
    """For one of Dynamo's graphs, before any call of attention is changed."""
    nodes = module.graph.nodes
    if any("sdpa_kernel" in op_name(node.target) for node in nodes):
        return  # the graph chooses a kernel, which a trial would know nothing of
    count = len(nodes)
    for call in list(nodes):
        if op_name(call.target) == "flex_attention":
            operands = (
                _pinned(call, x, list(example_of(x).dim_order())) if _is_seen(x) else x
                for x in call.args[:3]
            )
            call.args = (*operands, *call.args[3:])
        elif call.target is ATTENTION and _may_be_tried(call) and not shares_heads(call):
            given = arguments_of(call)
            if seen := [name for name in OPERANDS if _is_seen(given[name])]:
                for name, order in zip(seen, _eager_orders(call, seen), strict=True):
                    given[name] = _pinned(call, given[name], order)
                call.args, call.kwargs = tuple(map(given.pop, OPERANDS)), given
    if len(nodes) > count:
        module.recompile()


def _may_be_tried(call: fx.Node) -> bool:
    tensors = [x for x in map(example_of, (call, *call.all_input_nodes)) if isinstance(x, Tensor)]
    return wants_gradient(call) and all(map(_is_plain, tensors))


def _is_plain(x: Any) -> bool:
    return type(x) is FakeTensor and not x.is_nested and not statically_known_true(x.numel() == 0)


def _is_seen(operand: Any) -> bool:
    def sources(node: fx.Node) -> Iterator[fx.Node]:
        return (x for x in node.all_input_nodes if op_name(node.target) not in _PRODUCTS)

    is_learned = _is_plain(example_of(operand)) and wants_gradient(operand)
    behind = reachable([operand], sources) if is_learned else ()
    return any(node.op == "placeholder" and wants_gradient(node) for node in behind)


def _eager_orders(call: fx.Node, names: Sequence[str]) -> list[list[int]]:
    result = example_of(call)
    trial: Any = dict(fx.node.map_arg(arguments_of(call), example_of))
    with result.fake_mode, torch.enable_grad():
        for name, x in trial.items():
            if isinstance(x, Tensor) and x.is_floating_point():  # which autocast may have cast
                trial[name] = x.detach().to(result.dtype).requires_grad_(x.requires_grad)
        made = ATTENTION(**trial)
        gradients = torch.autograd.grad(made, [trial[n] for n in names], torch.empty_like(made))
    return [list(gradient.dim_order()) for gradient in gradients]


def _pinned(call: fx.Node, operand: Any, order: list[int]) -> fx.Node:
    with call.graph.inserting_before(call):
        pinned = call.graph.call_function(_with_gradient_in, (operand, order))
    pinned.meta = call.meta | {"example_value": example_of(operand)}
    return pinned


def _with_gradient_in(x: Tensor, order: list[int]) -> Any:
    if torch._C._are_functorch_transforms_active():  # which take only torch's own ops
        return x
    return _GradientInOrder.apply(x, order)  # type: ignore[no-untyped-call]


class _GradientInOrder(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, order: list[int]) -> Tensor:
        context.order = order
        return x

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return laid_out(grad, context.order), None
