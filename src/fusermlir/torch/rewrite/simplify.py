"""Removes work that a traced graph holds but does not need."""

import torch

from fusermlir.index import ONE
from fusermlir.torch.graph import Graph, Node, Role, nodes_in

aten = torch.ops.aten

_ZEROS = ("zeros", "zeros_like", "new_zeros")


def simplify(graph: Graph) -> None:
    # With nothing changed in place, a copy shows only to the caller and to torch's own views, which
    # may look at its offset or hand its memory on.
    views = [node for node in graph.nodes if node.is_torchs_view]
    exposed = graph.viewed_by(nodes_in([graph.outputs, [view.inputs for view in views]]))
    pure = not any(node.mutates for node in graph.nodes)
    changed = graph.changed()
    updated = {node.args[0] for node in graph.nodes if node.role is Role.UPDATE}

    def rewrite(node: Node) -> list[Node] | None:
        if node.role is Role.COSTLY and node.op == "sum":
            return _sum_of_scatter(node, changed)
        if node in exposed or node.role not in (Role.VIEW, Role.CHEAP):
            return None
        if node.op in ("alias", "detach"):
            return [node.args[0]]
        if node.op == "clone" and pure and node.args[0].base not in updated:
            same = node.tensor.is_like(node.args[0].tensor) and not node.args[0].is_negated
            return [node.args[0]] if same else None
        return None

    graph.rewrite(rewrite)
    graph.remove_unused()


def _sum_of_scatter(total: Node, changed: set[Node]) -> list[Node] | None:
    """A row of zeros with one element put in sums to that element: cross entropy's gradient."""
    scatter, dims, *_ = (*total.args, None)
    if scatter.op in ("_to_copy", "prims.convert_element_type") and scatter.is_fused:
        exact = torch.promote_types(scatter.args[0].tensor.dtype, scatter.tensor.dtype)
        scatter = scatter.args[0] if exact is scatter.tensor.dtype else scatter
    if scatter.target is not aten.scatter.src or not scatter.is_fused or len(dims or ()) != 1:
        return None
    zeros, dim, index, source = scatter.args
    if source.owner in changed:
        return None
    shape = list(scatter.tensor.shape)
    shape[dim] = ONE
    one_a_row = tuple(shape) == index.tensor.shape == source.tensor.shape == total.tensor.shape
    if zeros.op not in _ZEROS or not one_a_row or (dims[0] - dim) % len(shape):
        return None
    return [total.derive(Role.CHEAP, aten.add.Tensor, source, 0, layout=total.tensor)]
