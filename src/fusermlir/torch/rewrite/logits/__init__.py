"""A linear layer and a cross entropy, without the whole logits in memory.

`mark_logits` keeps them from being saved, so the backward graph computes them again. In each graph
`cut_logits` then computes them a slab of classes at a time.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from fusermlir.graphs import reachable
from fusermlir.torch.dynamo_graph import user_line
from fusermlir.torch.graph import op_name
from fusermlir.torch.options import Options
from fusermlir.torch.partition.symbols import hint
from fusermlir.torch.rewrite.logits.columns import (
    FACTORIES,
    PRODUCTS,
    Logits,
    aten,
    example,
    operand_axes,
    reduced_axes,
    sums_exponentials,
)
from fusermlir.torch.rewrite.logits.gain import is_faster_in_slabs
from fusermlir.torch.rewrite.logits.shifts import take_out_shifts
from fusermlir.torch.rewrite.logits.slabs import sweep

_SLABS = "fusermlir_slabs"  # in a product's meta: the axis of its classes, and how many slabs
_MOST_SLABS = 8
# A slab this many times as wide as the hidden size is as large as the float32 sums between slabs.
_NARROWEST = 4


def _heads(graph: fx.Graph) -> Iterator[Logits]:
    """The products whose exponentials are summed over one axis, for the log of that."""
    logs = graph.find_nodes(op="call_function", target=aten.log.default)
    totals = (total for log in logs for total in log.all_input_nodes if sums_exponentials(total))
    found: list[Any] = [(total.args[0], *reduced_axes(total)) for total in totals]
    for node, axis in reachable(found, lambda pair: (operand_axes(*pair) or {}).items()):
        if node.target in PRODUCTS:
            yield Logits(node, axis)


def _obstacle(logits: Logits, taken: set[fx.Node]) -> str | None:
    if logits.obstacles:
        node = logits.obstacles[0]
        return "they are an output" if node.op == "output" else f"{op_name(node.target)} needs them"
    if any(node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE for node in logits.wide):
        return "they must be saved, as for the gradient of their maximum"
    if free_unbacked_symbols([logits.classes, logits.depth]):
        return "the size of the weight depends on data"
    return None if taken.isdisjoint(logits.wide) else "they meet other logits, which are not"


def _warn(product: fx.Node, obstacle: str) -> None:
    place = " of {}:{}".format(*line) if (line := user_line(product)) else ""
    warnings.warn(f"fusermlir stores the logits{place} whole: {obstacle}", stacklevel=1)


def mark_logits(graph: fx.Graph, options: Options) -> None:
    """In a joint graph, or in one for inference."""
    taken: set[fx.Node] = set()
    for logits in () if options.store_logits else _heads(graph):
        product: Any = logits.product
        asked = options.store_logits is False
        if obstacle := _obstacle(logits, taken):
            if asked:
                _warn(product, obstacle)
            continue
        depth = max(hint(logits.depth), 1)
        count = max(min(hint(logits.classes) // (_NARROWEST * depth), _MOST_SLABS), 1)
        if asked or is_faster_in_slabs(logits, count, options.settings.products):
            product.meta[_SLABS] = logits.axis, count
            taken.update(logits.wide)
            _never_save(logits)


def _never_save(logits: Logits) -> None:
    for node in logits.wide:
        # Torch would save what is read by a checkpoint with a greater id.
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)
        for user in list(node.users):
            if user.target in FACTORIES:
                user.update_kwarg("dtype", example(user).dtype)
                user.update_kwarg("device", example(user).device)
                user.update_arg(0, logits.product.args[-1])
            elif user.target is aten._assert_tensor_metadata.default:
                user.graph.erase_node(user)


def cut_logits(graph: fx.Graph) -> None:
    for product in [node for node in graph.nodes if _SLABS in node.meta]:
        axis, count = product.meta.pop(_SLABS)
        if obstacle := _obstacle(logits := Logits(product, axis), set()):
            _warn(product, obstacle)
        elif count > 1:
            take_out_shifts(logits)
            _remove_unused(Logits(product, axis))
            while (logits := Logits(product, axis)).sinks:
                sweep(logits, count)
            graph.eliminate_dead_code()


def _remove_unused(logits: Logits) -> None:
    for sink in logits.sinks:
        if not sink.users:
            sink.graph.erase_node(sink)
