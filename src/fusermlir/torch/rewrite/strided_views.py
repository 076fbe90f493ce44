"""Where a graph looks at memory rather than at elements, as `as_strided` does."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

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


def with_visible_strides(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that the caller, or an op, could tell from a dense copy."""
    viewers = (node for node in graph.nodes if node.op == "output" or counts_from_storage(node))
    return set(reachable((x for node in viewers for x in node.all_input_nodes), _laid_out_by))


def with_visible_surroundings(graph: fx.Graph) -> set[fx.Node]:
    """The scatters where an op could see that eager copies the whole storage of their base."""
    seen = reachable((x.args[0] for x in graph.nodes if counts_from_storage(x)), _laid_out_by)
    bases = {x: _under_scatters(x) for x in seen if _is_scatter(x)}
    return {x for x, base in bases.items() if base.op == "placeholder" or is_view(base)}


def _is_scatter(node: fx.Node) -> bool:
    return node.op == "call_function" and op_name(node.target) in _SCATTERS


def _under_scatters(node: Any) -> fx.Node:
    while _is_scatter(node):
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def _laid_out_by(node: Any) -> tuple[Any, ...]:
    """The operand from whose strides a node has its own, if there is one."""
    return tuple(node.args[:1]) if is_view(node) or _is_scatter(node) else ()


def rewrite_strided_views(graph: fx.Graph) -> None:
    """Turns those that only reshape into `view`s. Global pooling leaves them in a channels-last
    model, where it restates the strides of axes of extent 1."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if _reshapes(node.args[0], *node.args[1:], **node.kwargs):
            node.target, node.args, node.kwargs = aten.view.default, node.args[:2], {}
            _keep_channels_last(node)
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        base, source, *geometry = node.args
        shape = list(node.meta["val"].shape)
        if all(isinstance(n, int) for n in shape) and _reshapes(base, *geometry, **node.kwargs):
            with graph.inserting_before(node):
                view = graph.call_function(aten.view.default, (source, shape))
            view.meta.update(node.meta)
            node.target, node.args, node.kwargs = aten.copy.default, (base, view), {}


def _keep_channels_last(view: Any) -> None:
    """Torch's kernels follow that format even where only axes of extent 1 show it."""
    x, (source, size) = view.meta["val"], view.args
    if x.ndim > 3 and statically_known_true(sym_eq((x.stride(1), x.stride(-1)), (1, x.size(1)))):
        with view.graph.inserting_before(view), x.fake_mode:
            pixels = view.graph.call_function(view.target, (source, [size[0], *size[2:], size[1]]))
            pixels.meta.update(view.meta, val=x.movedim(1, -1))
        view.target = aten.permute.default
        view.args = (pixels, [0, x.ndim - 1, *range(1, x.ndim - 1)])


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
