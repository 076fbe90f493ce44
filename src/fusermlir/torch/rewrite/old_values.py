"""Saves a copy of whatever the backward pass would read from an input that the forward changes.

Torch's cut takes every input to last until the backward pass, and would rather compute a value
again from one than save it.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from fusermlir.torch.rewrite.strided_views import is_view, viewed

aten = torch.ops.aten


def updated_inputs(graph: fx.Graph) -> set[str]:
    """The names of those that the graph itself changes."""
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {viewed(update.args[0]).name for update in updates}


def save_old_values(
    forward: fx.Graph, backward: fx.Graph, visible: int, late: Collection[str]
) -> None:
    """`late` names the inputs that torch changes, once the forward graph has run."""
    changed = updated_inputs(forward) | set(late)
    output: Any = forward.output_node()
    outputs = list(output.args[0])
    arrivals = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for position in reversed(range(visible, len(outputs))):
        saved = outputs[position]
        is_tensor = isinstance(saved, fx.Node) and isinstance(saved.meta.get("val"), torch.Tensor)
        if not is_tensor or viewed(saved).name not in changed:
            continue
        arrival = arrivals[saved.name]
        if all(_only_writes(user, arrival) for user in arrival.users):
            continue
        copy = _copy_of(forward, saved)
        with backward.inserting_before(arrival):
            old = backward.placeholder(copy.name)
        # Layouts pass from one graph to the other by name.
        old.name, old.meta = copy.name, dict(copy.meta)
        arrival.replace_all_uses_with(old, lambda user, x=arrival: not _only_writes(user, x))
        if arrival.users:  # the backward pass changes it too
            outputs.insert(position, copy)
            if descriptions := output.meta.get("desc"):
                descriptions.insert(position, descriptions[position])
        else:
            outputs[position] = copy
            backward.erase_node(arrival)
    output.args = (tuple(outputs),)


def _only_writes(user: fx.Node, target: fx.Node) -> bool:
    return user.target is aten.copy_.default and user.args[1] is not target


def _copy_of(graph: fx.Graph, saved: fx.Node) -> fx.Node:
    place = saved
    while place.next.op == "placeholder" or is_view(place.next):
        place = place.next
    with graph.inserting_after(place):
        copy = graph.create_node("call_function", aten.clone.default, (saved,), {}, f"old_{saved}")
    with saved.meta["val"].fake_mode:
        copy.meta = {"val": saved.meta["val"].detach().clone()}
    return copy
