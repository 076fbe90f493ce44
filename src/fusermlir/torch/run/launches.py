"""Compiles a graph's regions: those that are alike once, and their kernels in parallel."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fusermlir.dialects.target import DEFAULT_TARGET
from fusermlir.errors import FusionError, SettingError
from fusermlir.passes.runner import CompilerBug
from fusermlir.runtime import Executor, prepare_all
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.runtime.launch.bound import plan_behind
from fusermlir.runtime.saved.code import SavedCode
from fusermlir.runtime.saved.executor import SavedExecutor
from fusermlir.settings import Settings
from fusermlir.torch.graph import Graph, Node
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run.fallback import run_by_torch
from fusermlir.torch.run.progress import progress_line
from fusermlir.torch.run.sequence import Launch

Refuse = Callable[[Region, str], None]  # hears that torch runs a region, and why

_executors: BoundedCache[Hashable, Executor] = BoundedCache(4096)


def compile_regions(
    graph: Graph,
    regions: Sequence[Region],
    title: str,
    refuse: Refuse,
    settings: Settings,
    saved: Mapping[Region, Sequence[SavedCode]],
) -> tuple[dict[Region, Launch], int]:
    """How to run each region, and how many distinct fusions they are."""
    variants: dict[Hashable, _Variant] = {}
    fake_mode = FakeTensorMode()
    for region in regions:
        key = (region.key(), region.device, *(node.layout for node in region.inputs))
        if key not in variants:
            examples = examples_of(region, graph.example, fake_mode)
            variants[key] = _Variant(key[0], region, examples, settings, saved.get(region, ()))
        variants[key].regions.append(region)
    _prepare(list(variants.values()), title)
    launches: dict[Region, Launch] = {}
    for variant in variants.values():
        for region in variant.regions:
            if variant.refusal is None:
                launches[region] = variant.launch(region, refuse)
            else:
                launches[region] = Launch(run_by_torch(region), None)
                refuse(region, variant.refusal)
    return launches, len({v.executor for v in variants.values() if v.refusal is None})


class _Variant:
    """A fusion with the layouts of its inputs, which several regions may share."""

    def __init__(
        self,
        key: Hashable,
        region: Region,
        examples: list[Any],
        settings: Settings,
        saved: Sequence[SavedCode],
    ) -> None:
        self._examples, self._device = examples, region.device
        self.regions: list[Region] = []
        self.refusal: str | None = None
        key = (key, settings)
        try:
            if saved:
                self.executor: Executor = SavedExecutor(region.convert(), saved, settings)
            else:
                self.executor = _executors.get(key) or _executors.put(
                    key, Executor(region.convert(), **vars(settings))
                )
            self.bound = self.executor.bind(examples, device=_where(region))
        except FusionError as error:
            self.refusal = _reason(error)

    def prepare(self) -> None:
        try:
            prepare_all([self.bound])
        except CompilerBug as bug:
            self.refusal = _reason(bug)
        except FusionError as error:
            self.refusal = _refusal(self.executor, self._examples, self._device)
            if self.refusal is None:  # NVRTC or the driver failed, which is no routine matter
                warnings.warn(f"fusermlir leaves a region to torch: {error}", stacklevel=1)
                self.refusal = _reason(error)

    def launch(self, region: Region, refuse: Refuse) -> Launch:
        # With sizes that change, binding serves only to compile ahead.
        fixed = not region.variables and not all(map(region.is_scalar, region.inputs))
        # Torch may hand over a conjugate view that the trace does not show, and binding ignores.
        fixed &= not any(node.layout and node.layout.dtype.is_complex for node in region.inputs)
        general = _GeneralCall(self.executor, region, refuse)
        plan = plan_behind(self.bound) if any(node.team for node in region.nodes) else None
        return Launch(general, self.bound if fixed else None, plan)


def _prepare(variants: Sequence[_Variant], title: str) -> None:
    with progress_line(title) as progress:
        try:
            prepare_all(
                [variant.bound for variant in variants if variant.refusal is None], progress
            )
        except FusionError as error:  # below, it is met again and tied to its regions
            if isinstance(error, CompilerBug) and error.reproducer:
                error.reproducer.unlink()
        for variant in variants:
            if variant.refusal is None:
                variant.prepare()


class _GeneralCall:
    """Takes any sizes and strides. New ones may need new code, which a pass may refuse."""

    def __init__(self, executor: Executor, region: Region, refuse: Refuse) -> None:
        self._executor, self._region, self._refuse = executor, region, refuse
        self._execute = partial(executor.execute, device=_where(region))
        self._refused: set[Hashable] = set()

    @cached_property
    def _by_torch(self) -> Callable[..., list[Any]]:
        return run_by_torch(self._region)

    def __call__(self, *inputs: Any) -> list[Any]:
        if not self._refused or _layouts(inputs) not in self._refused:
            try:
                return self._execute(inputs)
            except FusionError as error:
                is_bug, device = isinstance(error, CompilerBug), self._region.device
                reason = _reason(error) if is_bug else _refusal(self._executor, inputs, device)
                if reason is None:  # the call is at fault, as with an index out of range
                    raise
            self._refused.add(_layouts(inputs))
            self._refuse(self._region, reason)
        return self._by_torch(*inputs)


def _layouts(inputs: Sequence[Any]) -> Hashable:
    return tuple(
        (x.shape, x.stride()) if isinstance(x, torch.Tensor) else isinstance(x, int) and x
        for x in inputs
    )


def _where(region: Region) -> Any:
    return "sim" if region.device.type == "cpu" else region.device.index


def _refusal(executor: Executor, inputs: Sequence[Any], device: torch.device) -> str | None:
    try:  # the passes, and nothing after them
        executor.compile(inputs, target=DEFAULT_TARGET if device.type == "cpu" else None)
    except FusionError as error:
        return _reason(error)
    return None


def _reason(error: FusionError) -> str:
    """For the report. A bug is worth a warning too, and a wrong setting is no region's fault."""
    if isinstance(error, SettingError):
        raise error
    if isinstance(error, CompilerBug):
        warnings.warn(f"fusermlir leaves a region to torch, because of a {error}", stacklevel=1)
        return "the compiler failed on its region"
    return f"the compiler refused its region: {str(error).partition(chr(10))[0]}"


def examples_of(region: Region, sizes: Mapping[str, int], fake_mode: FakeTensorMode) -> list[Any]:
    def example(node: Node) -> Any:
        dtype, device, _, extents, strides = node.tensor.at(sizes)
        if region.is_scalar(node):
            return False  # converts to any dtype
        meta = torch.empty_strided(extents, strides, dtype=dtype, device="meta")
        return FakeTensor(fake_mode, meta, device)

    return [*map(example, region.inputs), *(sizes[name] for name in region.symbols)]
