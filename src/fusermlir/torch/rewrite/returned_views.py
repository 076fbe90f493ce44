"""Takes a returned view of a changed input from that input, and not from its new value.

Torch makes such an output again in the input's storage, with the strides and offset of the tensor
that the graph returns. The new value is in memory of its own, where both may be different.
"""

from typing import Any

from torch import fx

from fusermlir.torch.aot_metadata import measured_views, new_values
from fusermlir.torch.rewrite.new_nodes import add_call
from fusermlir.torch.rewrite.strided_views import is_view


def return_views_of_inputs(graph: fx.Graph, metadata: Any) -> None:
    output: Any = graph.output_node()
    results = list(output.args[0])
    for position, changed in measured_views(graph, metadata).items():
        node, views, ends = results[position], [], new_values(graph, changed)
        while node not in ends and is_view(node):
            views.append(node)
            node = node.args[0]
        if node not in ends:
            continue
        results[position] = changed
        for view in reversed(views):
            results[position] = _repeated(view, results[position])
        output.args = (tuple(results),)
        for view in views:
            if not view.users:
                graph.erase_node(view)


def _repeated(view: Any, base: fx.Node) -> fx.Node:
    """As early as it can be, since an update is not fused if its input is used after it."""
    graph, args = view.graph, (base, *view.args[1:])
    last_input = graph.find_nodes(op="placeholder")[-1]
    with graph.inserting_after(max(last_input, base, *view.all_input_nodes[1:])):
        return add_call(base, view.target, args, view.kwargs, view.meta)
