"""Writes a small part of a large input in place, as a step of decoding does to its cache.

Functionalisation turns that into a changed copy of the whole input, which is then copied back.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

_VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_SMALLEST_SAVING = 1 << 20  # bytes; fewer are not worth a launch of torch's


def update_parts_in_place(graph: fx.Graph) -> None:
    for write_back in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, changed = write_back.args[:2]
        if not _changes_a_part(changed, target) or _sees_old_value(target, {changed, write_back}):
            continue
        if changed.target in _VIEWS:
            _copy_into_view(graph, changed, target)
        else:
            changed.target = aten.index_put_.default
        changed.replace_all_uses_with(target)
        write_back.replace_all_uses_with(target)
        graph.erase_node(write_back)


def _changes_a_part(changed: Any, target: Any) -> bool:
    by_index = changed.target is aten.index_put.default
    if not (by_index or changed.target in _VIEWS) or changed.args[0] is not target:
        return False
    if target.op != "placeholder" or any(user.op == "output" for user in changed.users):
        return False
    whole, part = target.meta["val"], changed.args[2 if by_index else 1].meta["val"]
    if by_index and any(x and x.meta["val"].dtype is torch.bool for x in changed.args[1]):
        return False  # a select, which fuses
    untouched = whole.numel() - 4 * part.numel()
    return statically_known_true(untouched * whole.dtype.itemsize >= _SMALLEST_SAVING)


def _sees_old_value(target: fx.Node, writers: set[fx.Node]) -> bool:
    """A `copy` into a view takes only its shape."""
    return not all(
        user.target in _VIEWS.values()
        and all(x.target is aten.copy.default and x.args[1] is not user for x in user.users)
        for user in target.users
        if user not in writers
    )


def _copy_into_view(graph: fx.Graph, scatter: Any, target: Any) -> None:
    op, (_, source, *place) = _VIEWS[scatter.target], scatter.args
    with graph.inserting_before(scatter):
        view = graph.call_function(op, (target, *place), scatter.kwargs)
    args, kwargs = fx.node.map_arg((view.args, view.kwargs), lambda node: node.meta["val"])
    with target.meta["val"].fake_mode:
        scatter.meta["val"] = op(*args, **kwargs)
    view.meta.update(scatter.meta)
    scatter.target, scatter.args, scatter.kwargs = aten.copy_.default, (view, source), {}
