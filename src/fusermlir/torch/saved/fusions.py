"""Compiles regions for another process, which is to need no compiler."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch._subclasses.fake_tensor import FakeTensorMode

from fusermlir.dialects.target import DEFAULT_TARGET, Target
from fusermlir.errors import FusionError, SettingError
from fusermlir.runtime import Executor
from fusermlir.runtime.cache.binaries import assemblers
from fusermlir.runtime.saved.code import SavedCode, SavedText
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.plan import Plan
from fusermlir.settings import Settings
from fusermlir.torch.graph import Graph
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run.launches import examples_of


class Fusion(NamedTuple):
    regions: list[Region]  # that are alike
    ir: SavedText  # at the tensor level
    code: list[SavedCode]  # that for the example's sizes first
    plan: Plan  # of that


def fusions_of(
    graph: Graph,
    regions: Sequence[Region],
    settings: Settings,
    other_sizes: Sequence[Mapping[str, int]] = (),
) -> Iterator[Fusion]:
    """A region that the compiler refuses is in none. Each has code for `other_sizes` too."""
    alike: dict[Hashable, list[Region]] = {}
    for region in regions:
        alike.setdefault(region.key(), []).append(region)
    fake_mode, started = FakeTensorMode(), []
    with assemblers() as pool:
        for group in alike.values():
            where = DEFAULT_TARGET if group[0].device.type == "cpu" else None
            layouts = {tuple(x.layout for x in region.inputs): region for region in group}.values()
            found: list[Compilation] = []
            try:
                executor = Executor(module := group[0].convert(), **vars(settings))
                for region in layouts:
                    _cover(executor, examples_of(region, graph.example, fake_mode), where, found)
            except SettingError:
                raise
            except FusionError:
                continue
            for region in layouts:
                for sizes in _distinct(other_sizes, region.variables):
                    with suppress(FusionError):  # it is met again if those sizes ever come
                        examples = examples_of(region, {**graph.example, **sizes}, fake_mode)
                        _cover(executor, examples, where, found)
            code = [pool.submit(SavedCode.of, each) for each in found]
            started.append((group, module, code, found[0]))
        for group, module, code, first in started:
            yield Fusion(group, SavedText.of(module), [each.result() for each in code], first.plan)


def _distinct(sizes: Sequence[Mapping[str, int]], names: list[str]) -> list[Mapping[str, int]]:
    return list({tuple(map(each.get, names)): each for each in sizes}.values()) if names else []


def _cover(
    executor: Executor, examples: list[Any], target: Target | None, found: list[Compilation]
) -> None:
    """Adds to `found`, unless some code there is right for such arguments."""
    arguments = executor._signature.accept(examples)
    for compilation in found:
        with suppress(FusionError):
            compilation.sizes_of(arguments)
            return
    found.append(executor.compile(examples, target=target)._compilation)
