"""Where a graph looks at memory rather than at elements, as `as_strided` does."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.graphs import reachable
from fusermlir.torch.graph import KEEP_GAPS, op_name

aten = torch.ops.aten

_BY_STRIDES = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy, aten.sym_stride)
_SCATTERS = (*KEEP_GAPS, "diagonal_scatter")


def is_view(node: Any) -> bool:
    """Or a list of views, as `split` gives, or one of such a list."""
    maker = node.args[0] if node.target is operator.getitem else node
    return getattr(maker.target, "is_view", False) or maker.target is aten._unsafe_view.default


def viewed(node: Any) -> fx.Node:
    """The node whose memory this one is in."""
    while is_view(node):
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def counts_from_storage(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _BY_STRIDES


def shows_strides(node: fx.Node) -> bool:
    """Whether the caller, or an op, could tell the tensor from a dense copy of it."""
    users = (user for alike in reachable([node], _inherit_strides) for user in alike.users)
    return any(user.op == "output" or counts_from_storage(user) for user in users)


def shows_surroundings(scatter: fx.Node) -> bool:
    """Whether an op could see that eager copies the whole storage of a scatter's base."""
    base = _under_scatters(scatter)
    return (base.op == "placeholder" or is_view(base)) and any(
        counts_from_storage(user) and user.args[0] is alike
        for alike in reachable([scatter], _inherit_strides)
        for user in alike.users
    )


def _under_scatters(node: Any) -> fx.Node:
    while op_name(node.target) in _SCATTERS and node.args:
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def _inherit_strides(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if is_view(user) or (op_name(user.target) in _SCATTERS and user.args[0] is node):
            yield user


def rewrite_strided_views(graph: fx.Graph) -> None:
    """Turns those that only reshape into `view`s. Global pooling leaves them in a channels-last
    model, where it restates the strides of axes of extent 1."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if _reshapes(node.args[0], *node.args[1:], **node.kwargs):
            node.target, node.args, node.kwargs = aten.view.default, node.args[:2], {}
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        base, source, *geometry = node.args
        shape = list(node.meta["val"].shape)
        if all(isinstance(n, int) for n in shape) and _reshapes(base, *geometry, **node.kwargs):
            with graph.inserting_before(node):
                view = graph.call_function(aten.view.default, (source, shape))
            view.meta.update(node.meta)
            node.target, node.args, node.kwargs = aten.copy.default, (base, view), {}


def _reshapes(base: Any, size: Any, stride: Any, storage_offset: Any = None) -> bool:
    """Whether these sizes and strides take all of `base`, in its own order."""
    x = base.meta["val"]
    size, stride, offset = fx.node.map_arg((size, stride, storage_offset), lambda n: n.meta["val"])
    counts = [_row_major_count(size, stride), _row_major_count(x.shape, x.stride())]
    if any(count is None for count in counts):
        return False
    # An input may be elsewhere in its storage at the next call.
    is_ours = viewed(_under_scatters(viewed(base))).op != "placeholder"
    in_place = offset is None or (is_ours and statically_known_true(offset == x.storage_offset()))
    return in_place and statically_known_true(counts[0] == counts[1])


def _row_major_count(size: Any, stride: Any) -> Any:
    """The number of elements, if they are dense and in order."""
    count = 1
    for extent, step in zip(reversed(size), reversed(stride), strict=True):
        if not (statically_known_true(extent == 1) or statically_known_true(step == count)):
            return None
        count *= extent
    return count
