"""The backend's max pooling with offsets, as ops that stay whole when a listing is traced.

In a model each compiler puts in a form of its own, after tracing. A listing's call would be traced
through its definition, whose int64 arithmetic no model runs. So these ops stand for both forms.
"""

import torch
from torch._inductor import decomposition, inductor_prims

from fusermlir.torch.graph import op_name
from fusermlir.torch.lower import pool_offsets, table

_GEOMETRY = "int[] size, int[] stride, int[] padding, int[] dilation, bool ceil"


def _inductors_forward(x, *geometry):
    best, offsets = inductor_prims._low_memory_max_pool_with_offsets(x, *geometry)
    return best, offsets.to(torch.uint8)


def _inductors_backward(grad, offsets, shape, size, *rest):
    indices = inductor_prims._low_memory_max_pool_offsets_to_indices(
        offsets.to(torch.int8), size, shape[-len(size) :], *rest[:3]
    )
    backward = pool_offsets.MAX_POOLS[len(size)][1]
    return backward(grad, _like(grad, shape), size, *rest, indices)


def _like(grad, shape):
    """An empty image in the layout of its gradient."""
    return torch.empty_permuted(shape, grad.dim_order(), dtype=grad.dtype, device=grad.device)


def _op(function, schema: str, inductors):
    name = function.__name__
    made = torch.library.custom_op(f"bench::{name}", function, mutates_args=(), schema=schema)
    made.register_fake(function)
    op, ours = getattr(torch.ops.bench, name).default, table.lowering_of(function)
    table.lowers(op_name(op), role=ours.role)(ours.build)
    decomposition.register_decomposition(op)(inductors)
    return op


POOLS = {
    "max_pool_with_offsets": _op(
        pool_offsets.max_pool_with_offsets,
        f"(Tensor x, {_GEOMETRY}) -> (Tensor, Tensor)",
        _inductors_forward,
    ),
    "max_pool_backward_from_offsets": _op(
        pool_offsets.max_pool_backward_from_offsets,
        f"(Tensor grad, Tensor offsets, int[] shape, {_GEOMETRY}) -> Tensor",
        _inductors_backward,
    ),
}
