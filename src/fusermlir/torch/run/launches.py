"""Compiles a graph's regions: those that are alike once, and their kernels in parallel."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fusermlir.dialects.target import DEFAULT_TARGET
from fusermlir.passes.runner import CompilerBug
from fusermlir.runtime import Executor, prepare_all
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.torch.graph import Graph, Node
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run.progress import progress_line
from fusermlir.torch.run.sequence import Launch

_executors: BoundedCache[Hashable, Executor] = BoundedCache(4096)


class Uncompiled(Exception):
    """The compiler has a bug, which these regions meet."""

    def __init__(self, bugs: dict[Region, CompilerBug]) -> None:
        self.bugs = bugs


class _Variant:
    """A fusion with the layouts of its inputs, which several regions may share."""

    def __init__(self, executor: Executor, region: Region, examples: list[Any]) -> None:
        self._executor, self._examples = executor, examples
        self.regions: list[Region] = []
        self.bound = executor.bind(examples) if region.device.type == "cuda" else None

    def prepare(self) -> None:
        if self.bound:
            prepare_all([self.bound])
        else:
            self._executor.compile(self._examples, target=DEFAULT_TARGET)


def compile_regions(
    graph: Graph, regions: Sequence[Region], title: str
) -> tuple[dict[Region, Launch], int]:
    """How to run each region, and how many distinct fusions they are."""
    launches: dict[Region, Launch] = {}
    executors: set[Executor] = set()
    variants: dict[Hashable, _Variant] = {}
    fake_mode = FakeTensorMode()
    for region in regions:
        key = region.key()
        executor = _executors.get(key) or _executors.put(key, Executor(region.convert()))
        executors.add(executor)
        layouts = (executor, region.device, *(node.layout for node in region.inputs))
        if layouts not in variants:
            examples = [_example(region, node, fake_mode) for node in region.inputs]
            examples += [graph.example[name] for name in region.symbols]
            variants[layouts] = _Variant(executor, region, examples)
        variants[layouts].regions.append(region)
        # With sizes that change, binding serves only to compile ahead.
        fixed = not region.variables and not all(map(region.is_scalar, region.inputs))
        bound = variants[layouts].bound if fixed else None
        launches[region] = Launch(_general(executor, region), bound)
    _prepare(list(variants.values()), title)
    return launches, len(executors)


def _prepare(variants: Sequence[_Variant], title: str) -> None:
    bugs: dict[Region, CompilerBug] = {}
    with progress_line(title) as progress:
        try:
            prepare_all([variant.bound for variant in variants if variant.bound], progress)
        except CompilerBug as bug:  # below, it is met again and tied to its regions
            if bug.reproducer:
                bug.reproducer.unlink()
        for done, variant in enumerate(variants):
            if not variant.bound:
                progress(done, len(variants))
            try:
                variant.prepare()
            except CompilerBug as bug:
                bugs |= dict.fromkeys(variant.regions, bug)
    if bugs:
        raise Uncompiled(bugs)


def _general(executor: Executor, region: Region) -> Callable[..., list[Any]]:
    execute = executor.execute
    device = "sim" if region.device.type == "cpu" else region.device.index
    return lambda *inputs: execute(inputs, device=device)


def _example(region: Region, node: Node, fake_mode: FakeTensorMode) -> Any:
    dtype, device, _, sizes, strides = node.tensor
    if region.is_scalar(node):
        return False  # converts to any dtype
    meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    return FakeTensor(fake_mode, meta, device)
