"""Replaces calls in Dynamo's graph, where the ops that a trace would find in them come too late.

A replacement takes the dtype of the result, which autocast may have chosen, and then torch's
arguments.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor

from fusermlir.torch.dynamo_graph import all_nodes, example_of
from fusermlir.torch.graph import op_name
from fusermlir.torch.lower.interpolation_ops import KERNELS, resized, transformable
from fusermlir.torch.rewrite.embedding_bags import embedding_bag


def _interpolate(
    dtype: torch.dtype,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    dims, given = input.ndim - 2, scale_factor if size is None else size
    numbers = list(given) if isinstance(given, Sequence) else [given] * dims
    plain = input.is_floating_point() and not any(isinstance(n, Tensor) for n in numbers)
    if (mode, dims) not in KERNELS or antialias or not plain:
        options = (mode, align_corners, recompute_scale_factor, antialias)
        return F.interpolate(input, size, scale_factor, *options)
    if input.is_cuda and torch.is_autocast_enabled("cuda"):  # which Dynamo's example may not show
        dtype = torch.promote_types(dtype, torch.float32)
    scales = [float(n) for n in numbers] if size is None else None
    if scales:
        numbers = [math.trunc(n * by) for n, by in zip(input.shape[2:], scales, strict=True)]
    shape, kept = [*input.shape[:2], *numbers], None if recompute_scale_factor else scales
    x, settings = input.to(dtype), (shape, mode, bool(align_corners), kept)
    if torch._C._are_functorch_transforms_active():
        return transformable(x, True, *settings)
    return resized(x, *settings)


_REPLACEMENTS: dict[Any, Any] = {F.interpolate: _interpolate, F.embedding_bag: embedding_bag}


def _is_plain(x: Tensor, among_duals: bool) -> bool:
    inside = torch.func.debug_unwrap(x)
    return isinstance(inside, FakeTensor) and not (among_duals and inside is x)


def replace_calls(module: fx.GraphModule) -> None:
    """But not for subclasses or the dual tensors of `forward_ad`, which need torch's ops."""
    nodes = [node for node in all_nodes(module) if node.op == "call_function"]
    found = [node for node in nodes if node.target in _REPLACEMENTS]
    duals = bool(found) and any("_dual" in op_name(node.target) for node in nodes)
    found = [node for node in found if _is_plain(example_of(node), duals)]
    for node in found:
        node.target, node.args = _REPLACEMENTS[node.target], (example_of(node).dtype, *node.args)
    for part in {node.graph.owning_module for node in found}:
        assert part is not None
        part.recompile()
