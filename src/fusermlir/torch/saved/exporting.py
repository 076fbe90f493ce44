"""Writes a model, compiled for inference, to a file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fusermlir.errors import FusionError
from fusermlir.runtime.saved.archive import FilePath, Writer, writing
from fusermlir.torch.graph import Graph, Node
from fusermlir.torch.options import Options
from fusermlir.torch.report import Recorder
from fusermlir.torch.saved import guards
from fusermlir.torch.saved.calls import Calls
from fusermlir.torch.saved.capture import Captured, capture
from fusermlir.torch.saved.fusions import Fusion, fusions_of
from fusermlir.torch.saved.rehearsals import rehearsals_of
from fusermlir.torch.saved.values import encoded_conditions, encoded_size
from fusermlir.torch.saved.weights import write_weights


def export_model(
    model: Callable[..., Any],
    example_inputs: Sequence[Any] | Mapping[str, Any],
    path: FilePath,
    dynamic_shapes: Any,
    given: Mapping[str, Any] | None,
) -> None:
    if not isinstance(example_inputs, tuple | list | Mapping):
        raise FusionError(
            "example_inputs must be a tuple of arguments or a dict of keywords, got a"
            f" {type(example_inputs).__name__}"
        )
    options = Options.of(None, given)
    args, kwargs = (
        ((), example_inputs) if isinstance(example_inputs, Mapping) else (example_inputs, {})
    )
    with writing(path, "model") as writer:  # first, so that a bad path wastes no compile
        _write(writer, capture(model, args, kwargs, dynamic_shapes, options), options)


def _write(writer: Writer, captured: Captured, options: Options) -> None:
    cut, graph, spec = captured.cut, captured.cut.graph, captured.program.call_spec
    _check_devices(graph)
    numbers = itertools.count()
    args, kwargs = (_tree(part, numbers) for part in spec.in_spec.children())
    results = _tree(spec.out_spec, itertools.count())
    bounds, assumed = guards.declared_bounds(captured), guards.assumptions(captured)
    samples = guards.sample_sizes(captured, bounds, assumed)
    fusions = list(fusions_of(graph, cut.regions, options.settings, samples))
    fusion_of = {region: at for at, each in enumerate(fusions) for region in each.regions}
    calls = Calls([*(node for node, _ in captured.inputs), *captured.weights], cut.steps, fusion_of)
    changed = {x.owner for node in graph.nodes for x in node.written}
    writer.manifest |= {
        "functions": {},
        "args": args,
        "kwargs": kwargs,
        "inputs": [_input(*pair, changed, calls, captured) for pair in captured.inputs],
        "symbols": list(captured.symbols.example),
        "guards": list(map(encoded_conditions, dict.fromkeys((*bounds, *assumed)))),
        "outputs": calls.encoded(graph.outputs),
        "calls": calls.entries,
        "results": results,
        "rehearsals": rehearsals_of(cut.steps, graph.example),
    }
    if any(_takes_default_dtype(step) for step in cut.steps if isinstance(step, Node)):
        writer.manifest["default_dtype"] = str(torch.get_default_dtype()).removeprefix("torch.")
    writer.manifest["fusions"] = [_fusion(writer, at, each) for at, each in enumerate(fusions)]
    write_weights(writer, list(captured.weights.values()))
    _report(captured, fusions, options)


def _takes_default_dtype(call: Node) -> bool:
    """Whether one of torch's ops makes floats, and no operand or argument says which."""

    def has_floats(node: Node) -> bool:
        return any(x.dtype.is_floating_point or x.dtype.is_complex for x in node.layouts)

    told = any(isinstance(x, torch.dtype) for x in (*call.args, *call.kwargs.values()))
    return has_floats(call) and not told and not any(map(has_floats, call.inputs))


def _check_devices(graph: Graph) -> None:
    devices = {x.device for node in (*graph.inputs, *graph.nodes) for x in node.layouts}
    others = devices - {torch.device("cpu")}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        listed = ", ".join(sorted(map(str, others)))
        raise FusionError(f"a file holds a model for the host or one GPU, not for {listed}")


def _tree(spec: pytree.TreeSpec, numbers: Iterator[int]) -> Any:
    """A file names no class, so a subclass becomes a plain tuple or dict."""
    if spec.is_leaf():
        return next(numbers)
    parts = [_tree(child, numbers) for child in spec.children()]
    is_class = isinstance(spec.type, type)  # or else the function `namedtuple`
    if not is_class or issubclass(spec.type, tuple | list):
        return {"list" if spec.type is list else "tuple": parts}
    if issubclass(spec.type, Mapping) and all(isinstance(key, str | int) for key in spec.context):
        return {"dict": list(zip(spec.context, parts, strict=True))}
    raise FusionError(f"a file cannot take or give a {spec.type.__name__}: use tuples and dicts")


def _input(
    node: Node | None, example: Any, changed: set[Node], calls: Calls, captured: Captured
) -> dict[str, Any]:
    if not isinstance(example, torch.Tensor):
        is_size = isinstance(example, torch.SymInt)
        return {"equals": calls.encoded(captured.symbols.expr(example) if is_size else example)}
    if node is None or node.layout is None:
        raise FusionError("a file cannot take a sparse or nested tensor")
    return {
        "dtype": str(node.layout.dtype).removeprefix("torch."),
        "device": node.layout.device.type,
        "shape": list(map(encoded_size, node.layout.shape)),
        "order": node.layout.order,
        "changed": node in changed,
        "strided": node in captured.strided,
    }


def _fusion(writer: Writer, number: int, fusion: Fusion) -> dict[str, Any]:
    folder = f"fusions/{number}"
    fusion.ir.write(writer, f"{folder}/tensor.mlir")
    code = [
        {"kernels": x.write(writer, f"{folder}/{at}"), "assumes": encoded_conditions(x.assumed)}
        for at, x in enumerate(fusion.code)
    ]
    return {"device": fusion.regions[0].device.type, "code": code}


def _report(captured: Captured, fusions: list[Fusion], options: Options) -> None:
    plans = {region: fusion.plan for fusion in fusions for region in fusion.regions}
    recorder = Recorder("inference", captured.cut.steps, options.report, None)
    for region in captured.cut.regions:
        if region not in plans:
            recorder.refuse(region, "the compiler refused its region")
    recorder.publish(len(fusions), plans)
