"""Has `torch.export` capture a model, and takes its graph through the backend's own steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from fusermlir.errors import FusionError
from fusermlir.torch.compiled import Cut
from fusermlir.torch.compiler import Tracer
from fusermlir.torch.dynamo_graph import all_nodes, example_of, has_effects
from fusermlir.torch.graph import Node, Role
from fusermlir.torch.options import Options
from fusermlir.torch.partition.symbols import Symbols, symbol_hint
from fusermlir.torch.rewrite.strided_views import counts_from_storage, viewed
from fusermlir.torch.saved.small_sizes import least_sizes

aten = torch.ops.aten


class Captured(NamedTuple):
    program: ExportedProgram
    cut: Cut
    inputs: list[tuple[Node | None, Any]]  # the user's, with examples; a constant has no node
    weights: dict[Node, Tensor]
    symbols: Symbols
    shapes: Any  # torch's `ShapeEnv`, or None
    least: list[tuple[Any, int]]  # sympy's symbols, with the bounds that the trace needs
    strided: set[Node]  # the inputs whose strides and offsets the model reads


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def capture(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    options: Options,
) -> Captured:
    model = getattr(model, "_orig_mod", model)  # from inside `torch.compile`'s wrapper
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    # Copies are dense and apart, so that the trace assumes nothing of strides or shared memory.
    args, kwargs = pytree.tree_map_only(Tensor, _fresh, (tuple(args), dict(kwargs)))
    with torch.no_grad():
        program = torch.export.export(
            module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
        return _traced(program, options)


def _fresh(x: Tensor) -> Tensor:
    return x.detach().clone()


def _traced(program: ExportedProgram, options: Options) -> Captured:
    module, least = program.graph_module, list(least_sizes(program))
    _respell_as_dynamo(module)
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    for node in placeholders:
        if not isinstance(example_of(node), Tensor | torch.SymInt) and not node.users:
            module.graph.erase_node(node)
    results = (example_of(node) for node in module.graph.nodes)
    fake_mode = detect_fake_mode(list(results)) or FakeTensorMode()
    _take_symbols(module.graph, fake_mode.shape_env)
    module.recompile()
    given = module.graph.find_nodes(op="placeholder")
    examples, tracer = list(map(example_of, given)), Tracer(options)
    with tracing(TracingContext(fake_mode)):
        tracer.trace(module, examples, describes=False)
    cut, metadata = tracer.traced.forward, tracer.metadata
    if metadata.tokens:
        raise FusionError("a file cannot hold an op with ordered effects")
    if len(cut.graph.inputs) != len(given) or metadata.num_mutated_inp_runtime_indices:
        raise FusionError(
            "a file cannot hold a model that has tensor subclasses, reshapes an input in place, or"
            " changes buffers that share memory"
        )
    nodes, state = dict(zip(given, cut.graph.inputs, strict=True)), program.state_dict
    inputs, weights = [], {}
    for source, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append((nodes.get(source), example_of(source)))
        else:
            name = str(spec.target)
            weights[nodes[source]] = state[name] if name in state else program.constants[name]
    constants = (node for node in cut.graph.nodes if node.role is Role.INPUT)
    weights |= {node: node.target for node in constants if isinstance(node.target, Tensor)}
    read = (viewed(node.args[0]) for node in module.graph.nodes if counts_from_storage(node))
    strided = {nodes[source] for source in read if source in nodes}
    return Captured(
        program, cut, inputs, weights, Symbols(examples), fake_mode.shape_env, least, strided
    )


def _respell_as_dynamo(module: fx.GraphModule) -> None:
    """Our rewrites read Dynamo's notes, in which an op that works in place gives its operand."""
    for node in list(all_nodes(module)):
        if node.target is aten._assert_tensor_metadata.default:  # the inputs' checks imply it
            node.graph.erase_node(node)
            continue
        if node.target is aten.scaled_dot_product_attention.default:
            node.target = torch._C._nn.scaled_dot_product_attention
        in_place = has_effects(node) and str(node.target).split(".")[1].endswith("_")
        first = node.args[0] if in_place and isinstance(node.args[0], fx.Node) else None
        node.meta["example_value"] = example_of(first) if first else node.meta.get("val")
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            part.recompile()


def _take_symbols(graph: fx.Graph, shapes: Any) -> None:
    """Adds an input for each symbol that is none yet, as Dynamo does."""
    inputs = graph.find_nodes(op="placeholder")
    sizes = (size for x in map(example_of, inputs) for size in getattr(x, "shape", [x]))
    exprs = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
    given = {x.node.expr for x in map(example_of, inputs) if isinstance(x, torch.SymInt)}
    for symbol in sorted({s for e in exprs for s in e.free_symbols} - given, key=str):
        with graph.inserting_after(inputs[-1]):
            node = graph.placeholder(f"root_{symbol}")
        size = shapes.create_symintnode(symbol, hint=int(symbol_hint(shapes, symbol)))
        node.meta["val"] = node.meta["example_value"] = size
