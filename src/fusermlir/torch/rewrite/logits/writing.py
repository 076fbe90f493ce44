"""Adds ops to a traced graph, each with its example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fusermlir.torch.rewrite.logits.columns import CASTS, FACTORIES, RESHAPES, aten, example
from fusermlir.torch.rewrite.new_nodes import add_call

_SIZED = (*RESHAPES, *FACTORIES, aten.expand.default)
_INHERITED = ("stack_trace", "nn_module_stack", "custom")


class Writer:
    """Writes in front of `anchor`. Equal calls give one node."""

    def __init__(self, anchor: fx.Node) -> None:
        self._anchor, self._made = anchor, dict[str, fx.Node]()

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        anchor, key = self._anchor, repr((target, args, kwargs))
        if key not in self._made:
            meta = {name: anchor.meta[name] for name in _INHERITED if name in anchor.meta}
            with anchor.graph.inserting_before(anchor):
                self._made[key] = add_call(anchor, target, args, kwargs, meta)
        return self._made[key]

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        return x if example(x).dtype is dtype else self(CASTS[0], x, dtype=dtype)

    def widened(self, x: Any) -> Any:
        narrow = example(x).dtype in (torch.float16, torch.bfloat16)
        return self.cast(x, torch.float32) if narrow else x

    def like(self, node: Any, operands: Mapping[fx.Node, Any], axis: int, width: int | None) -> Any:
        """The op of `node` on other operands, which have `width` columns along its `axis`."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: operands.get(x, x))
        if node.target in _SIZED and width is not None:
            args = (args[0], [*args[1][:axis], width, *args[1][axis + 1 :]], *args[2:])
        if node.target in RESHAPES:  # what was a view of the whole may be none of a part
            dense = self(aten.clone.default, args[0], memory_format=torch.contiguous_format)
            args = (dense, *args[1:])
        return self(node.target, *args, **kwargs)


def restore_order(graph: fx.Graph) -> None:
    """Delays each op until its operands are made. The others keep their order."""
    order, done = list[fx.Node](), set[fx.Node]()
    waiting: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        offered = [node]
        for each in offered:
            if missing := next((x for x in each.all_input_nodes if x not in done), None):
                waiting.setdefault(missing, []).append(each)
            else:
                done.add(each)
                order.append(each)
                offered += waiting.pop(each, ())
    *body, output = order
    for node in body:
        output.prepend(node)
