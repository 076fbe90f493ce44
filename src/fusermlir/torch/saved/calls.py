"""A graph's steps as a flat list of calls, which is all that a file says of them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusermlir.errors import FusionError
from fusermlir.index import var
from fusermlir.torch.graph import Graph, Node, Role
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run.fallback import as_graph
from fusermlir.torch.run.sequence import Step, laid_out
from fusermlir.torch.saved.values import encoded, name_of_op

aten = torch.ops.aten


class Calls:
    """Values are numbered: first those that are `given`, and then the result of each call."""

    def __init__(
        self, given: Sequence[Node | None], steps: Sequence[Step], fusions: Mapping[Region, int]
    ) -> None:
        self._numbers = {node: at for at, node in enumerate(given) if node}
        self._first = len(given)
        self.entries: list[dict[str, Any]] = []
        for step in steps:
            if isinstance(step, Node):
                self._call(step)
            elif step in fusions:
                self._fusion(step, fusions[step])
            else:
                self._by_torch(step, as_graph(step))

    def encoded(self, value: Any) -> Any:
        return encoded(value, self._number)

    def _number(self, node: Node) -> int:
        node = node.args[0] if node.is_fused_write else node
        if node not in self._numbers:
            if node.role is Role.INPUT:
                raise FusionError("a file cannot hold a higher-order op with a graph inside")
            self._call(node)  # a view, which is made when first needed
        return self._numbers[node]

    def _add(self, node: Node, entry: dict[str, Any]) -> Node:
        self._numbers[node] = self._first + len(self.entries)
        self.entries.append(entry)
        return node

    def _call(self, node: Node) -> Node:
        # A library may choose other strides for other sizes, and `view` might refuse those.
        op = aten.reshape.default if node.target is aten.view.default else node.target
        entry = {"args": self.encoded(node.args), "op": name_of_op(op)}
        if node.kwargs:
            entry["kwargs"] = {key: self.encoded(value) for key, value in node.kwargs.items()}
        return self._add(node, entry | ({"measures": node.measures} if node.measures else {}))

    def _apply(self, op: Any, *args: Any) -> Node:
        return self._call(Node("call", Role.TORCH, op, args))

    def _fusion(self, region: Region, number: int) -> None:
        arguments = [
            self._apply(aten.item.default, x) if region.is_scalar(x) and not x.is_number else x
            for x in region.inputs
        ]
        entry = {"fusion": number, "args": self.encoded([*arguments, *map(var, region.symbols)])}
        results = self._add(Node("results", Role.TORCH), entry)
        for at, node in enumerate(region.results):
            self._numbers[node] = self._number(self._apply(operator.getitem, results, at))

    def _by_torch(self, region: Region, graph: Graph) -> None:
        """For one that the compiler refused."""
        for twin, node in zip(graph.inputs, region.inputs, strict=False):
            self._numbers[twin] = self._number(node)
        for twin in graph.nodes:
            if twin.role is Role.TORCH:
                self._call(twin)
        for twin, node in zip(graph.outputs, region.results, strict=True):
            cast = self._apply(aten.to.dtype, twin, node.tensor.dtype)
            self._numbers[node] = self._number(self._apply(laid_out, cast, node.tensor.order))
