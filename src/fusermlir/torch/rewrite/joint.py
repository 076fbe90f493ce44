"""Rewrites of the joint forward and backward graph that make it save, or read, fewer bytes."""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusermlir.torch.lower.pool_offsets import (
    MAX_POOLS,
    MOST_OFFSETS,
    max_pool_backward_from_offsets,
    max_pool_with_offsets,
    per_axis,
)

aten = torch.ops.aten

_ALIASES = (aten.detach.default, aten.alias.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten._to_copy.default)
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def rewrite_joint_graph(graph: fx.Graph) -> None:
    # The cut recomputes nothing across a `detach` or a `transpose`, though both are free.
    for node in [node for node in graph.nodes if node.target in _ALIASES]:
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        _as_permute(node)
    for node in graph.nodes:
        if getattr(node.target, "is_view", False) and _is_flagged(node.meta.get("val")):
            _never_save(node)
    for node in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        _recompute_relu_mask(node)
    for dims, (pool, _) in MAX_POOLS.items():
        for node in graph.find_nodes(op="call_function", target=pool):
            if "recompute" not in node.meta:
                _save_pool_offsets(graph, node, dims)


def _is_flagged(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and (example.is_conj() or example.is_neg())


def _never_save(view: fx.Node) -> None:
    """A kernel can conjugate or negate, but cannot read a tensor that was saved with that flag."""
    view.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    view.meta.setdefault("ac_graph_id", 0)


def _as_permute(node: Any) -> None:
    source, first, second = node.args
    axes = list(range(node.meta["val"].ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    node.target, node.args = aten.permute.default, (source, axes)


def _recompute_relu_mask(backward: Any) -> None:
    """After a batch norm, take the mask from the norm's input, which the gradient reads anyway."""
    grad, relu, threshold = backward.args
    if relu.target is not aten.relu.default or threshold != 0:
        return
    source, normalises = relu.args[0], False
    while source.target in _ARITHMETIC or source.target in _CASTS:
        large = [x for x in source.all_input_nodes if _spans(x, relu)]
        if len(large) != 1:
            return
        source = large[0]
        readers = [
            r for user in source.users for r in (user.users if user.target in _CASTS else ())
        ]
        normalises |= any(r.target is aten.var_mean.correction for r in (*source.users, *readers))
    if normalises:
        backward.args = (grad, relu.args[0], threshold)


def _spans(node: fx.Node, other: fx.Node) -> bool:
    """Whether `node` has `other`'s shape, judged without a guard."""
    shapes = (getattr(x.meta.get("val"), "shape", ()) for x in (node, other))
    return operator.eq(*(list(map(str, shape)) for shape in shapes))  # type: ignore[no-any-return]


def _save_pool_offsets(graph: fx.Graph, pool: Any, dims: int) -> None:
    indices = next((part for part in pool.users if part.args[1] == 1), None)
    gradients = list(indices.users) if indices else []
    backward = MAX_POOLS[dims][1]
    if indices is None or not gradients or any(node.target is not backward for node in gradients):
        return
    size, stride, *rest = gradients[0].args[2:7]
    size, shape = per_axis(size, dims), gradients[0].meta["val"].shape
    if (
        not all(isinstance(number, int) for number in (*size, *stride))
        or math.prod(size) > MOST_OFFSETS
    ):
        return
    geometry, x = (size, stride or size, *rest), pool.args[0]
    extents: list[Any] = list(shape)
    for axis, extent in enumerate(shape):
        if not isinstance(extent, int):
            with graph.inserting_before(pool):
                extents[axis] = graph.call_function(aten.sym_size.int, (x, axis))
            extents[axis].meta.update(pool.meta, val=extent)
    with indices.meta["val"].fake_mode:
        indices.meta["val"] = torch.empty_like(indices.meta["val"], dtype=torch.uint8)
    indices.meta.pop("tensor_meta", None)
    pool.target, pool.args = max_pool_with_offsets, (x, *geometry)
    pool.meta["val"] = (pool.meta["val"][0], indices.meta["val"])
    for node in gradients:
        node.target = max_pool_backward_from_offsets
        node.args = (node.args[0], indices, extents, *geometry)
