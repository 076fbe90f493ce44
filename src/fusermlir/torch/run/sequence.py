"""Writes the one Python function that runs a graph's steps, and frees each value after its use."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch

from fusermlir.index import Expr, var
from fusermlir.runtime.python_source import PythonSource, tuple_text
from fusermlir.runtime.specialise.plan import Plan
from fusermlir.torch.graph import Graph, Node, Role, map_leaves, nodes_in
from fusermlir.torch.lower import lowering_of
from fusermlir.torch.lower.conversion import LIBRARY, Region
from fusermlir.torch.run.strided import chain_of, reinterpret

aten = torch.ops.aten

Run: TypeAlias = Callable[[list[Any]], list[Any]]  # it empties the list
Step: TypeAlias = Node | Region

# Torch's own bindings take a few microseconds less than `torch.ops`. Unlike `view`, `reshape` also
# takes a saved tensor that is left, or comes back, in another layout.
_FASTER: dict[Any, Any] = {
    aten.view.default: torch.Tensor.reshape,
    aten._unsafe_view.default: lambda x, shape: x.reshape(shape).detach(),  # no view, to autograd
    aten.t.default: torch.Tensor.t,
    aten.transpose.int: torch.Tensor.transpose,
    aten.permute.default: torch.Tensor.permute,
    aten.expand.default: torch.Tensor.expand,
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.convolution.default: torch.convolution,
}


class Launch(NamedTuple):
    """Two ways to run a region, each `f(*arguments) -> outputs`."""

    general: Callable[..., list[Any]]
    bound: Callable[..., list[Any]] | None  # for inputs with just the layouts that their nodes say
    plan: Plan | None = None  # for the example's sizes, if it holds attention's products


class Piece(NamedTuple):
    """Several steps as one. `run` takes `inputs`, and then the values of `symbols`."""

    run: Run
    inputs: Sequence[Node]
    symbols: Sequence[str]
    outputs: Sequence[Node]


def laid_out(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """`x` or a copy of it, dense with its axes in `order`."""
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


class _Line(NamedTuple):
    text: str
    defines: Sequence[Node]
    uses: Sequence[Node]


def write_sequence(
    graph: Graph,
    steps: Sequence[Step | Piece],
    launches: Mapping[Region, Launch],
    detached: Collection[Node] = (),
) -> Run:
    """The function empties the list of arguments, so that it holds the last reference to each.

    `detached` are outputs that are to be no views in autograd's eyes.
    """
    writer = _Writer(graph)
    for step in steps:
        if isinstance(step, Region):
            writer.region(step, launches[step])
        elif isinstance(step, Piece):
            writer.piece(step)
        else:
            writer.call(step)
    function = writer.finish(detached)
    sources = tuple(graph.symbols.items())

    def run(inputs: list[Any]) -> list[Any]:
        sizes = {
            name: inputs[at] if axis is None else inputs[at].size(axis)
            for name, (at, axis) in sources
        }
        return function(inputs, sizes)  # type: ignore[no-any-return]

    return run


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._source = PythonSource()
        self._measured = {name for node in graph.nodes for name in node.measures}
        self._names = {node: f"v{at}" for at, node in enumerate(graph.inputs)}
        unpacked = f"{tuple_text(self._names.values())} = inputs; inputs.clear()"
        self._lines = [_Line(unpacked, graph.inputs, ())]

    def _define(self, node: Node) -> str:
        return self._names.setdefault(node, f"v{len(self._names)}")

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            if value not in self._names:
                self._make(value)
            return self._names[value]
        if isinstance(value, Expr):
            if not self._measured.isdisjoint(value.variables):  # it cannot be computed up front
                return f"{self._source.constant(value, 'late_size')}.evaluate(sizes)"
            return f"({self._source.expr(value)})"
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            return tuple_text(map(self._text, value))
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._text(k)}: {self._text(v)}' for k, v in value.items())}}}"
        if value is None or type(value) in (bool, int):
            return repr(value)
        return self._source.constant(value, "constant")

    def _make(self, node: Node) -> None:
        """A constant, or a view with those that it is a view of."""
        views = []
        while node.role is Role.VIEW and node not in self._names:
            views.append(node)
            node = node.args[0]
        if node not in self._names:
            assert node.role is Role.INPUT, node
            constant = self._source.constant(node.target, "constant")
            self._lines.append(_Line(f"{self._define(node)} = {constant}", [node], ()))
        for view in reversed(views):
            self.call(view)

    def call(self, node: Node) -> None:
        args = map_leaves(node.args, Node, self._operand) if node.reason == LIBRARY else node.args
        arguments = [*map(self._text, args)]
        if node.target is operator.getitem:
            text = "{}[{}]".format(*arguments)
        else:
            arguments += [f"**{self._text(node.kwargs)}"] if node.kwargs else []
            function = self._source.constant(_FASTER.get(node.target, node.target), "op")
            text = f"{function}({', '.join(arguments)})"
            if node.layout and inspect.isfunction(node.target) and lowering_of(node.target):
                # An op of our own stands for one of torch's, whose layout the trace has.
                text = f"{self._source.constant(laid_out, 'op')}({text}, {node.tensor.order})"
        name = self._define(node)
        measured = (f"; sizes[{size!r}] = {name}.size({at})" for size, at in node.measures.items())
        uses = list(nodes_in((args, node.kwargs)))
        self._lines.append(_Line(f"{name} = {text}{''.join(measured)}", [node], uses))

    def _operand(self, node: Node) -> Node:
        """For a library, which only reads it: a view is made in one step where that is known."""
        if node in self._names or not (chain := chain_of(node)):
            return node
        base, operand = self._text(chain.base), replace(node)
        quick = f"{self._source.constant(reinterpret, 'op')}({base}, *{chain.geometry})"
        slow = f"{self._source.constant(chain, 'views')}({base})"
        text = f"{quick} if {base}.stride() == {chain.base.tensor.strides} else {slow}"
        self._lines.append(_Line(f"{self._define(operand)} = {text}", [operand], [chain.base]))
        return operand

    def region(self, region: Region, launch: Launch) -> None:
        arguments = [
            self._text(x) + ".item()" * (region.is_scalar(x) and not x.is_number)
            for x in region.inputs
        ]
        arguments += [self._text(var(name)) for name in region.symbols]
        function = self._source.constant(launch.general, "general")
        if launch.bound:
            # Torch's kernels do not always choose the strides that tracing foretold.
            foreign = [x for x in region.inputs if not x.is_fused and x.tensor.numel > 1]
            checks = [f"{self._text(x)}.stride() == {x.tensor.strides}" for x in foreign]
            bound = self._source.constant(launch.bound, "bound")
            function = f"({bound} if {' and '.join(checks)} else {function})" if checks else bound
        results = tuple_text(map(self._define, region.results))
        text = f"{results} = {function}({', '.join(arguments)})"
        for write in (node for node in region.outputs if node.is_fused_write):
            text += f"; {self._define(write)} = {self._text(write.args[0])}"
        self._lines.append(_Line(text, region.outputs, region.inputs))

    def piece(self, piece: Piece) -> None:
        """In two lines, so that by the second only the list holds what nothing later needs."""
        arguments = self._text([*piece.inputs, *map(var, piece.symbols)])
        self._lines.append(_Line(f"arguments = {arguments}", (), piece.inputs))
        results = tuple_text(map(self._define, piece.outputs))
        text = f"{results} = {self._source.constant(piece.run, 'piece')}(arguments)"
        self._lines.append(_Line(text, piece.outputs, ()))

    def finish(self, detached: Collection[Node]) -> Any:
        returned = f"return {self._text(self._graph.outputs)}"
        for name in sorted(self._names[node] for node in detached):
            self._lines.append(_Line(f"{name} = {name}.detach()", (), ()))
        seen, body = set(nodes_in(self._graph.outputs)), [returned]
        for line in reversed(self._lines):
            last = [node for node in dict.fromkeys((*line.defines, *line.uses)) if node not in seen]
            seen.update(last)
            if last:
                body.append(f"del {', '.join(self._names[node] for node in last)}")
            body.append(line.text)
        return self._source.define("inputs, sizes", body[::-1])
