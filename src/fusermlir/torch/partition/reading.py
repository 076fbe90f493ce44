"""Reads one of AOTAutograd's graphs, and decides which of its ops can be fused."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fusermlir.index import Expr, total
from fusermlir.torch.dynamo_graph import user_line
from fusermlir.torch.graph import (
    KEEP_GAPS,
    Graph,
    Layout,
    Node,
    Role,
    is_part,
    map_leaves,
    nodes_in,
)
from fusermlir.torch.lower import lowering_of
from fusermlir.torch.lower.conversion import IN_PLACE, refusal
from fusermlir.torch.partition.symbols import Symbols
from fusermlir.torch.rewrite.strided_views import with_visible_strides, with_visible_surroundings

aten = torch.ops.aten

_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind")
_TAKE_LITERALS = (
    aten.copy.default,
    aten.fill.Tensor,
    aten.index_put.default,
    aten.masked_fill.Tensor,
    aten.where.self,
    aten._to_copy.default,
)
_DEPENDS_ON_DATA = "the size of its result depends on data"
_NUMBER = Layout(torch.float64, torch.device("cpu"), (), (), ())


def read_graph(module: fx.GraphModule, visible: int | None, *, eager_random: bool) -> Graph:
    """With `eager_random`, random ops stay with torch."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    reader = _Reader(module, Symbols([n.meta.get("val") for n in placeholders]), eager_random)
    for placeholder in placeholders:
        reader.read_input(placeholder)
    for node in module.graph.nodes:
        if node.op == "output":
            outputs = list(reader.arguments(node.args[0]))
        elif node.op != "placeholder":
            reader.read(node)
    symbols, visible = reader.symbols, len(outputs) if visible is None else visible
    graph = Graph(reader.inputs, reader.nodes, outputs, visible, symbols.sources, symbols.example)
    graph.guessed = frozenset(symbols.guessed)
    _fuse_updates(graph, reader.on_gpu)
    return graph


def with_zeros(graph: Graph, positions: Collection[int]) -> Graph:
    """A copy in which those inputs are zero throughout, and will not be passed."""
    graph, zeros = graph.copy(), dict[Node, Node]()
    on_gpu = _is_on_gpu(graph)
    for x in (graph.inputs[position] for position in positions):
        layout, x.layout = x.tensor.dense_in(x.tensor.order), None
        zero = zeros[x] = x.derive(
            Role.TORCH, aten.zeros.default, list(layout.shape), layout=layout
        )
        zero.kwargs = {"dtype": layout.dtype, "device": layout.device}
        _assign_role(zero, on_gpu, eager_random=False)
    for node in graph.nodes if zeros else ():
        node.replace_inputs(lambda used: zeros.get(used, used))
    graph.nodes = [*zeros.values(), *graph.nodes]
    graph.outputs = map_leaves(graph.outputs, Node, lambda used: zeros.get(used, used))
    extents = {
        extent.name: (position, axis)
        for position, x in enumerate(graph.inputs)
        for axis, extent in enumerate(x.layout.shape if x.layout else ())
    }
    graph.symbols = {
        name: extents[name] if source[0] in positions else source
        for name, source in graph.symbols.items()
    }
    return graph


class _Reader:
    def __init__(self, module: fx.GraphModule, symbols: Symbols, eager_random: bool) -> None:
        self._module, self._eager_random = module, eager_random
        self._values: dict[fx.Node, Any] = {}
        self._visible_strides = with_visible_strides(module.graph)
        self._visible_surroundings = with_visible_surroundings(module.graph)
        self.symbols = symbols
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        examples = (node.meta.get("val") for node in module.graph.nodes)
        self.on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in examples)

    def arguments(self, arguments: Any) -> Any:
        return map_leaves(arguments, fx.Node, self._values.__getitem__)

    def _size(self, source: fx.Node) -> Expr | int | None:
        example = source.meta.get("val")
        size = self.symbols.expr(example) if isinstance(example, torch.SymInt) else None
        return size if size is None or size.terms else size.offset

    def read_input(self, source: fx.Node) -> None:
        example, size = source.meta.get("val"), self._size(source)
        node = Node(source.name, Role.INPUT, layout=self.symbols.layout(example))
        node.is_negated = _is_negated(example)
        self.inputs.append(node)
        self._values[source] = node if size is None else size

    def read(self, source: fx.Node) -> None:
        example, size = source.meta.get("val"), self._size(source)
        if size is not None:
            self._values[source] = size
            return
        measures = self.symbols.measure(example)
        node = Node(source.name, Role.TORCH, source.target, layout=self.symbols.layout(example))
        node.is_negated, node.measures = _is_negated(example), measures
        if source.op == "get_attr":
            node.role, node.target = Role.INPUT, operator.attrgetter(str(node.target))(self._module)
            self.nodes.append(node)
        else:
            node.args, node.kwargs = self.arguments((source.args, source.kwargs))
            node.line = user_line(source)
            if isinstance(example, torch.SymFloat):
                node.layout, node.is_number = _NUMBER, True
            if isinstance(example, list | tuple):
                node.parts = tuple(map(self.symbols.layout, example))
            if node.op in KEEP_GAPS and node.layout and source not in self._visible_strides:
                node.layout = node.layout.dense_in(node.layout.order)
            if node.target in (aten.lift_fresh_copy.default, aten.zeros.default):
                _read_literal(node, source)
            elif node.target is aten._to_copy.default and not isinstance(node.args[0], Node):
                _read_number(node, source)
            elif node.target is aten._efficientzerotensor.default:  # which has no memory
                node.target = aten.zeros.default
            self._add(node)
            if node.op in KEEP_GAPS and source in self._visible_surroundings:
                node.role, node.reason = Role.TORCH, "as_strided sees the storage that it copies"
        self._values[source] = node

    def _add(self, node: Node) -> None:
        whole = node.args[0] if is_part(node) else None
        if isinstance(whole, Node) and whole.op in _SPLITS and whole.role is Role.VIEW:
            _read_piece(node, whole)
        if node.op in _SPLITS and node.parts and all(node.parts):
            node.role = Role.VIEW  # unused once its pieces are read as slices
        elif is_part(node):
            node.role = Role.PART if isinstance(whole, Node) and whole.is_fused else Role.TORCH
        elif not _is_bookkeeping(node):
            _assign_role(node, self.on_gpu, self._eager_random)
        self.nodes.append(node)


def _assign_role(node: Node, on_gpu: bool, eager_random: bool) -> None:
    lowering = lowering_of(node.target)
    reason = _out_of_reach(node, on_gpu) if lowering else None
    if lowering and lowering.random and eager_random:
        reason = "fallback_random asks for eager's values"
    reason = reason or (_DEPENDS_ON_DATA if node.measures else refusal(node))
    if lowering and not reason:
        node.role = lowering.role
    elif not node.is_torchs_view:
        node.reason = reason


def can_fuse(node: Node, graph: Graph) -> bool:
    """For an op with a lowering, which a rewrite means to add."""
    return not (_out_of_reach(node, _is_on_gpu(graph)) or refusal(node))


def _is_on_gpu(graph: Graph) -> bool:
    return any(x.device.type == "cuda" for node in graph.inputs for x in node.layouts)


def _read_literal(node: Node, source: fx.Node) -> None:
    """The 7 of `x[0] = 7` is traced as a host tensor, and so is the 0 that its gradient takes.

    Make it where its users are, as a number.
    """
    results = [user.meta.get("val") for user in source.users]
    devices = {x.device if isinstance(x, torch.Tensor) else None for x in results}
    is_host_number = node.layout and not node.layout.sizes and node.layout.device.type == "cpu"
    if not is_host_number or len(devices) != 1 or not (device := devices.pop()):
        return
    constant = None if node.target is aten.zeros.default else node.args[0].target
    is_known = constant is None or type(constant) is torch.Tensor
    if is_known and all(user.target in _TAKE_LITERALS for user in source.users):
        with unset_fake_temporarily():
            number = 0 if constant is None else constant.item()
        node.target, node.args = aten.full.default, ([], number)
        node.kwargs = {"dtype": node.tensor.dtype, "device": device}
        node.layout = node.tensor._replace(device=device)


def _read_number(node: Node, source: fx.Node) -> None:
    """`vmap` casts the 0.5 of `integers * 0.5` as a host tensor. Make it where its users are."""
    results = (user.meta.get("val") for user in source.users)
    devices = {x.device for x in results if isinstance(x, torch.Tensor)}
    if len(devices) == 1:
        node.layout = node.tensor._replace(device=devices.pop())
    node.target, node.args = aten.full.default, ([], node.args[0])
    node.kwargs = {"dtype": node.tensor.dtype, "device": node.tensor.device}


def _read_piece(node: Node, split: Node) -> None:
    source, number = split.args[0], node.args[1]
    position = 1 if split.op == "unbind" else 2
    axis = split.args[position] if len(split.args) > position else split.kwargs.get("dim", 0)
    if split.op == "unbind":
        node.target, node.args = aten.select.int, (source, axis, number)
    else:
        start = total(layout.shape[axis] for layout in split.layouts[:number])
        end = start + node.tensor.shape[axis]
        node.target, node.args = aten.slice.Tensor, (source, axis, start, end)


def _is_bookkeeping(node: Node) -> bool:
    """Python's arithmetic on sizes, and torch's checks of them."""
    name = node.op
    plain = getattr(node.target, "__module__", None) in ("_operator", "math", "torch", "builtins")
    return plain or name.startswith(("sym_", "_assert_scalar", "_assert_tensor_metadata"))


def _is_negated(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and (example.is_neg() or example.is_conj())


def _out_of_reach(node: Node, on_gpu: bool) -> str | None:
    """Why no kernel can get at the op's tensors."""
    # A flag that a fused view sets is no obstacle: the view's lowering does what it stands for.
    flagged_result = node.is_negated and not getattr(node.target, "is_view", False)
    if flagged_result or any(x.base.is_negated for x in node.inputs):
        return "a tensor of its has the negative or the conjugate flag"
    devices = {layout.device for layout in node.layouts}
    for used in node.inputs:
        if used.layout and (used.layout.sizes or used.layout.device.type != "cpu"):
            devices.add(used.layout.device)
    if len(devices) > 1:
        return "it moves data between devices"
    for device in devices:
        if device.type != ("cuda" if on_gpu else "cpu"):
            return f"it runs on the {device.type} device"
    return None


def _fuse_updates(graph: Graph, on_gpu: bool) -> None:
    """Functionalisation ends a graph with a `copy_` for each input that the user's code changed."""
    inputs, used_later = set(graph.inputs), set[Node]()
    # Where torch aliases or changes an input by itself, the order of reads is not ours to see.
    hidden = {
        used.base
        for node in graph.nodes
        if node.mutates or node.is_torchs_view
        if node.target is not aten.copy_.default or node.args[0] not in inputs
        for used in node.inputs
    }
    for node in reversed(graph.nodes):
        if node.target is aten.copy_.default and node.layout:
            target = node.args[0]
            if target not in inputs or target in hidden or {node, target} & used_later:
                whole = target in inputs
                node.reason = "other ops see the memory that it changes" if whole else IN_PLACE
                used_later.update(used.base for used in node.inputs)
                continue
            as_copy = node.derive(Role.CHEAP, aten.copy.default, *node.args, layout=node.tensor)
            node.reason = _out_of_reach(as_copy, on_gpu) or refusal(as_copy) or _overlaps(target)
            if node.reason is None:
                node.role = Role.UPDATE
                used_later.add(target)
                continue
        used_later.update(used.base for used in node.inputs)
    if any(node.role is Role.UPDATE for node in nodes_in(graph.outputs)):
        graph.outputs = map_leaves(
            graph.outputs, Node, lambda node: node.args[0] if node.role is Role.UPDATE else node
        )


def _overlaps(target: Node) -> str | None:
    layout: Layout = target.tensor
    repeats = any(n > 1 and not step for n, step in zip(layout.sizes, layout.strides, strict=True))
    return "its target is expanded" if repeats else None
