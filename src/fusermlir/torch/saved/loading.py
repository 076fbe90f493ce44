"""Opens an exported model. It needs neither Dynamo nor the model's Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusermlir.forking import collector_paused
from fusermlir.runtime.saved.archive import FilePath, Reader, reading
from fusermlir.runtime.saved.code import SavedCode, SavedText
from fusermlir.runtime.saved.executor import SavedExecutor
from fusermlir.settings import Settings
from fusermlir.torch.graph import Graph, Node, Role
from fusermlir.torch.run.sequence import Run, write_sequence
from fusermlir.torch.saved.interface import Interface, built
from fusermlir.torch.saved.libraries import libraries_starting
from fusermlir.torch.saved.values import decoded, decoded_conditions, device_of_type, op_of_name
from fusermlir.torch.saved.weights import read_weights


def load(path: FilePath) -> Callable[..., Any]:
    """The model that `export` wrote, with its weights. It records no gradients."""
    with reading(path, "model") as reader:
        interface, tree = Interface(reader.manifest), reader.manifest["results"]
        run = _sequence(reader, interface)
        built(tree, reader.manifest["outputs"])  # so that damage shows now

    def model(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():  # the trace has all its casts
            return built(tree, run(interface.accept(args, kwargs)))

    return model


def _sequence(reader: Reader, interface: Interface) -> Run:
    manifest, leaves = reader.manifest, len(interface.parameters)
    with libraries_starting(manifest), collector_paused():
        fusions = [_fusion(reader, at, entry) for at, entry in enumerate(manifest["fusions"])]
    inputs = [Node("input", Role.INPUT) for _ in range(leaves + len(interface.symbols))]
    values = inputs[:leaves] + [Node("weight", Role.INPUT, x) for x in read_weights(reader)]
    calls = []
    for entry in manifest["calls"]:
        op = fusions[entry["fusion"]] if "fusion" in entry else op_of_name(entry["op"])
        kwargs = {key: decoded(x, values) for key, x in entry.get("kwargs", {}).items()}
        calls.append(Node("call", Role.TORCH, op, tuple(decoded(entry["args"], values)), kwargs))
        calls[-1].measures = {name: int(axis) for name, axis in entry.get("measures", {}).items()}
        values.append(calls[-1])
    outputs = decoded(manifest["outputs"], values)
    graph = Graph(inputs, calls, outputs, len(outputs), {}, {})
    graph.symbols = {name: (at, None) for at, name in enumerate(interface.symbols, leaves)}
    return write_sequence(graph, calls, {})


def _fusion(reader: Reader, number: int, entry: dict[str, Any]) -> Callable[..., list[Any]]:
    folder, device = f"fusions/{number}", device_of_type(entry["device"])
    code = []
    for at, each in enumerate(entry["code"]):
        saved = SavedCode.read(reader, f"{folder}/{at}", each["kernels"])
        code.append(saved._replace(assumed=decoded_conditions(each["assumes"])))
    module = SavedText.read(reader, f"{folder}/tensor.mlir").parse()
    executor = SavedExecutor(module, code, Settings())
    if code:
        executor.parsed(0)  # for the example's sizes
    where = "sim" if device.type == "cpu" else device.index
    return lambda *inputs: executor.execute(inputs, device=where)
