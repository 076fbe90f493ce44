"""Keeps images channels-last between convolutions, as cuDNN's fast kernels want them.

A region reads and writes any layout for free, so this only changes what nodes say of themselves. A
copy back to the layout that torch traced goes wherever another op or the caller could tell.
"""

from collections.abc import Mapping

import torch

from fusermlir.torch.graph import Graph, Layout, Node, Role, is_part, map_leaves, nodes_in

aten = torch.ops.aten

_ORDER = (0, 2, 3, 1)
_IMAGE_OPERANDS = {"convolution": 2, "convolution_backward": 3}  # which come first
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def choose_layouts(graph: Graph, arrived: Mapping[Node, Layout]) -> None:
    """`arrived` has the layouts of inputs that the forward graph saved otherwise than traced."""
    if not arrived and not any(map(_gains, graph.nodes)):
        return
    traced: dict[Node, Layout] = {}  # of the nodes that no longer have it
    copies: dict[tuple[Node, Layout], Node] = {}
    convolutions: set[Node] = set()
    for node, layout in arrived.items():
        traced[node], node.layout = node.tensor, layout
    seen_by_torch = graph.viewed_by(
        [
            *(used for node in graph.nodes if node.role is Role.TORCH for used in node.inputs),
            *nodes_in(graph.outputs[: graph.visible]),
            # Should torch make this view, the two parts of each number must be neighbours.
            *(node for node in graph.nodes if node.op == "view_as_complex"),
        ]
    )
    nodes, changed = list[Node](), graph.changed()

    def copy_of(node: Node, layout: Layout) -> Node:
        if (node, layout) not in copies or node.owner in changed:
            copies[node, layout] = node.derive(Role.CHEAP, aten.clone.default, node, layout=layout)
            nodes.append(copies[node, layout])
        return copies[node, layout]

    def as_traced(node: Node) -> Node:
        return copy_of(node, traced[node]) if node in traced else node

    def flip(node: Node) -> None:
        if node.layout and len(node.layout.sizes) == 4 and not _is_flipped(node.layout):
            traced[node], node.layout = node.layout, node.layout.dense_in(_ORDER)

    for node in graph.nodes:
        if _gains(node):
            count = _IMAGE_OPERANDS[node.op]
            images = (
                x if _is_flipped(x.tensor) else copy_of(x, x.tensor.dense_in(_ORDER))
                for x in node.args[:count]
            )
            node.args = (*images, *node.args[count:])
            convolutions.add(node)
            flip(node)
        elif is_part(node) and node.args[0] in convolutions:
            flip(node)
        elif node.role is Role.TORCH or (node.role is Role.VIEW and node in seen_by_torch):
            node.replace_inputs(as_traced)
        elif node.is_fused and not node.written:
            reader = node.args[0] if node.role is Role.PART else node
            if any(_is_image(used.base) for used in reader.inputs):
                flip(node)
        nodes.append(node)
    visible = map_leaves(graph.outputs[: graph.visible], Node, as_traced)
    graph.nodes, graph.outputs = nodes, visible + graph.outputs[graph.visible :]


def _is_flipped(layout: Layout) -> bool:
    return layout.is_like(layout.dense_in(_ORDER))


def _is_image(node: Node) -> bool:
    """Whether `node` is channels-last, and not just because its sizes leave no choice."""
    layout = node.layout
    if layout is None or len(layout.sizes) != 4:
        return False
    return _is_flipped(layout) and not layout.is_like(layout.dense_in(range(4)))


def _gains(node: Node) -> bool:
    count = _IMAGE_OPERANDS.get(node.op) if node.role is Role.TORCH else None
    if count is None or not all(x.layout for x in node.args[:count]):
        return False
    weight = node.args[count - 1].tensor
    groups = node.args[8 if count == 2 else 9]
    # cuDNN has fast channels-last kernels for plain and depthwise convolutions, but not between.
    return (
        len(weight.sizes) == 4
        and weight.dtype in _DTYPES
        and weight.device.type in ("cuda", "cpu")
        and (groups == 1 or weight.sizes[1] == 1)
    )
