"""Respells an `index_fill` whose value wants a gradient.

Torch's formula for that gradient takes the distinct indices, whose number depends on data. Before
torch 2.13 a trace takes it to be one.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fusermlir.torch.dynamo_graph import all_nodes, wants_gradient
from fusermlir.torch.graph import op_name


def _fill_copy(input: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    return _fill_in_place(input.clone(), dim, index, value)


def _fill_in_place(input: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    axis = dim % max(input.ndim, 1)
    shape = [extent if at == axis else 1 for at, extent in enumerate(input.shape)]
    chosen = input.new_zeros(shape, dtype=torch.bool).index_fill(dim, index, True)
    if input.is_complex():  # whose sums multiply by 1, which changes zeros and infinities
        return input.copy_(torch.where(chosen, value.to(input), input))
    # Adding -0 changes nothing. And unlike a copy, a sum leaves its gradient laid out as it came.
    filling = torch.where(chosen, value.to(input), -0.0)  # now, as `value` may be an element
    return input.index_fill_(dim, index, -0.0).add_(filling)


_SPELLINGS = {"index_fill": _fill_copy, "index_fill_": _fill_in_place}


def respell_index_fills(module: fx.GraphModule) -> None:
    for node in all_nodes(module):
        spelling = _SPELLINGS.get(op_name(node.target)) if node.op.startswith("call_") else None
        value: Any = (*node.args[3:], node.kwargs.get("value"))[0]
        if spelling and wants_gradient(value):
            node.op, node.target = "call_function", spelling
            node.kwargs = {"input" if key == "self" else key: x for key, x in node.kwargs.items()}
            node.graph.owning_module.recompile()  # type: ignore[union-attr]
