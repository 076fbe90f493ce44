"""Questions about the nodes around attention's scores, in torch's own graphs."""

from typing import Any

from torch import fx
from torch.utils import _pytree as pytree

from fusermlir.torch.rewrite import attention_gradients as gradients

Scores, behind, example = gradients._Scores, gradients._behind, gradients._example
is_backward, is_repeatable = gradients._is_backward, gradients._is_repeatable
name_of, uncast = gradients._name, gradients._uncast


def call(like: fx.Node, target: Any, *args: Any, **options: Any) -> fx.Node:
    """A new node, of the same pass and source line as `like`."""
    node = like.graph.call_function(target, args, options)
    examples = pytree.tree_map_only(fx.Node, example, args)
    with example(like).fake_mode:
        node.meta = like.meta | {"val": target(*examples, **options)}
    node.meta.pop("tensor_meta", None)
    return node
