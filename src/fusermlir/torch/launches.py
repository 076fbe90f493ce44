"""Compiles a graph's regions: those that are alike once, and their kernels in parallel."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fusermlir.runtime import Executor, prepare_all
from fusermlir.runtime.bounded import BoundedCache
from fusermlir.torch.conversion import Region
from fusermlir.torch.graph import Graph, Node
from fusermlir.torch.progress import progress_line
from fusermlir.torch.sequence import Launch

_executors: BoundedCache[Hashable, Executor] = BoundedCache(4096)


def compile_regions(
    graph: Graph, regions: Sequence[Region], title: str
) -> tuple[dict[Region, Launch], int]:
    """How to run each region, and how many distinct fusions they are."""
    launches: dict[Region, Launch] = {}
    executors: dict[Executor, None] = {}
    bindings: dict[Hashable, Callable[..., list[Any]]] = {}
    fake_mode = FakeTensorMode()
    for region in regions:
        key = region.key()
        executor = _executors.get(key) or _executors.put(key, Executor(region.convert()))
        executors[executor] = None
        bound = None
        if region.device.type == "cuda":
            layouts = (executor, region.device, *(node.layout for node in region.inputs))
            if layouts not in bindings:
                examples = [_example(region, node, fake_mode) for node in region.inputs]
                examples += [graph.example[name] for name in region.symbols]
                bindings[layouts] = executor.bind(examples)
            # With sizes that change, binding serves only to compile ahead.
            has_tensor = not all(map(region.is_scalar, region.inputs))
            bound = bindings[layouts] if has_tensor and not region.variables else None
        launches[region] = Launch(_general(executor, region), bound)
    with progress_line(title) as progress:
        prepare_all(bindings.values(), progress)
    return launches, len(executors)


def _general(executor: Executor, region: Region) -> Callable[..., list[Any]]:
    execute, device = (
        executor.execute,
        "sim" if region.device.type == "cpu" else region.device.index,
    )
    return lambda *inputs: execute(inputs, device=device)


def _example(region: Region, node: Node, fake_mode: FakeTensorMode) -> Any:
    dtype, device, _, sizes, strides = node.tensor
    if region.is_scalar(node):
        return False  # converts to any dtype
    meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    return FakeTensor(fake_mode, meta, device)
