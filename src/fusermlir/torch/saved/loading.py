"""Opens an exported model. It needs neither Dynamo nor the model's Python."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

import torch

from fusermlir.backend_nvptx import driver
from fusermlir.forking import collector_paused
from fusermlir.runtime.saved.archive import FilePath, Reader, reading
from fusermlir.runtime.saved.code import SavedCode, SavedText
from fusermlir.runtime.saved.executor import SavedExecutor
from fusermlir.settings import Settings
from fusermlir.torch.graph import Graph, Node, Role
from fusermlir.torch.run.sequence import Run, write_sequence
from fusermlir.torch.saved.interface import Interface, built
from fusermlir.torch.saved.rehearsals import prepare_rehearsals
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
    fusions = _fusions(reader)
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


def _fusions(reader: Reader) -> list[Callable[..., list[Any]]]:
    """The libraries and our driver start meanwhile, for which they need little of Python."""
    entries = reader.manifest["fusions"]
    devices = [device_of_type(entry["device"]) for entry in entries]
    rehearse = prepare_rehearsals(reader.manifest.get("rehearsals", ()))
    with collector_paused(), ThreadPoolExecutor(3, thread_name_prefix="fusermlir-load") as pool:
        for index in {device.index for device in devices if device.type == "cuda"}:
            pool.submit(driver.device, index)  # a failure is met again at the first call
        parsed = pool.submit(list, map(partial(_fusion, reader), count(), entries, devices))
        rehearse(pool)
        return parsed.result()


def _fusion(
    reader: Reader, number: int, entry: dict[str, Any], device: torch.device
) -> Callable[..., list[Any]]:
    folder, code = f"fusions/{number}", []
    for at, each in enumerate(entry["code"]):
        saved = SavedCode.read(reader, f"{folder}/{at}", each["kernels"])
        code.append(saved._replace(assumed=decoded_conditions(each["assumes"])))
    module = SavedText.read(reader, f"{folder}/tensor.mlir").parse()
    executor = SavedExecutor(module, code, Settings())
    if code:
        executor.parsed(0)  # for the example's sizes
    where = "sim" if device.type == "cpu" else device.index
    return lambda *inputs: executor.execute(inputs, device=where)
