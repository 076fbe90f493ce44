"""With `fallback_random`, gives each element the draw that it has in eager torch."""

import torch
from torch import fx

from fusermlir.torch.graph import op_name
from fusermlir.torch.rewrite.new_nodes import add_call

aten = torch.ops.aten

_IN_PLACE = {aten.bernoulli.p: aten.bernoulli_.float, aten.bernoulli.Tensor: aten.bernoulli_.Tensor}


def draw_in_place(graph: fx.Graph) -> None:
    """`bernoulli_` draws in memory's order, but a trace has its namesake, which goes by rows."""
    for functional, in_place in _IN_PLACE.items():
        for node in graph.find_nodes(op="call_function", target=functional):
            (*_, (_, called)), x = node.meta.get("source_fn_stack") or [("", "")], node.args[0]
            if op_name(called) != "bernoulli":
                with graph.inserting_before(node):
                    copy = add_call(x, aten.clone.default, (x,), {}, node.meta)
                node.target, node.args = in_place, (copy, *node.args[1:])
