"""One specialisation on its way from IR to launches. Each step is taken when first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import Binary, emit_cuda
from fusermlir.backend_nvptx.driver import Device
from fusermlir.backend_nvptx.spills import assemble
from fusermlir.dialects import gpu
from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError, SettingError
from fusermlir.forking import Lock
from fusermlir.passes.base import kernels, level_of
from fusermlir.passes.runner import run_passes
from fusermlir.runtime.arrays.base import Allocator, Run
from fusermlir.runtime.cache.binaries import Source, assemblers, build
from fusermlir.runtime.cache.plans import Entry, Ranks, StoredPlans
from fusermlir.runtime.launch.launcher import Adapter, Function, make_launcher
from fusermlir.runtime.launch.timing import Stopwatch
from fusermlir.runtime.python_source import PythonSource
from fusermlir.runtime.specialise.layouts import only_program
from fusermlir.runtime.specialise.plan import Plan, plan_of
from fusermlir.runtime.specialise.portable import PortableModule
from fusermlir.runtime.specialise.signature import Signature, unmet
from fusermlir.settings import Settings, is_switched_on

if TYPE_CHECKING:
    from fusermlir.runtime.launch.rehearsal import Stage

T = TypeVar("T")
R = TypeVar("R")


def wants_line_info() -> bool:
    return is_switched_on("FUSERMLIR_LINE_INFO")


class Compilation:
    """`source` builds the module before any pass, afresh each time. It is cheaper than a copy kept.

    With `stored`, the plan is saved there when it is first launched.
    """

    def __init__(
        self,
        source: Callable[[], ModuleOp],
        target: Target,
        example: dict[str, int],
        settings: Settings,
        stored: Callable[[], StoredPlans] | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.source = source
        self.target = target
        self.example = example
        self._settings = settings
        self._stored = stored
        self._ranks = ranks if settings.tune else ()
        self._winner: Compilation | None = None  # of tuning, which has lowered it already
        self._line_info = wants_line_info()
        self._assembling = Lock()
        self._assembled: list[tuple[str, Binary]] | None = None
        self._stored_cuda: tuple[str, ...] | None = None
        self._launchers: dict[Allocator, Callable[[Mapping[str, int]], Run]] = {}

    def restored(self, entry: Entry) -> Compilation:
        self.plan, self._stored_cuda, self._ranks = entry.plan, entry.cuda, entry.ranks
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        source = PortableModule(self.source()).clone
        return Compilation, (source, self.target, self.example, self._settings, None, self._ranks)

    def reranked(self, ranks: Ranks) -> Compilation:
        """The same, with other candidates of some schedulers."""
        settings = replace(self._settings, tune=True)
        return Compilation(self.source, self.target, self.example, settings, ranks=ranks)

    @property
    def ranks(self) -> Ranks:
        if self._ranks is None:
            from fusermlir.runtime.specialise.tuning import fastest

            self._winner = fastest(self.reranked(()))
            self._ranks = self._winner.ranks
        return self._ranks

    @cached_property
    def signature(self) -> Signature:
        return Signature.of(only_program(self.source()))

    @property
    def passes(self) -> list[ModulePass]:
        self._lowered  # noqa: B018  # only running them shows what `fuser-pipeline` stands for
        return list(self._ran)

    @cached_property
    def _lowered(self) -> ModuleOp:
        ranks = self.ranks
        if (winner := self._winner) is not None:
            self._ran, self.signature = winner.passes, winner.signature
            return winner._lowered
        module, are_chosen = self.source(), self._settings.passes is not None
        self.signature = Signature.of(only_program(module))
        ran: list[ModulePass] = []
        passes: Iterable[ModulePass] = self._settings.passes_for(module)
        if are_chosen:
            from fusermlir.catalog import spelled_out

            passes = (self._settings.told([step])[0] for step in spelled_out(passes, module))
        if ranks:
            from fusermlir.runtime.specialise.tuning import ranked

            passes = (ranked(step, ranks) for step in passes)
        # Tests and fuzzers verify our own passes. Another order may leave IR that is not valid.
        verify = are_chosen or is_switched_on("FUSERMLIR_VERIFY")
        run_passes(module, passes, verify=verify, rebuild=self.source, after=ran.append)
        if are_chosen and (level := level_of(only_program(module))) not in ("gpu", None):
            last = f"after {ran[-1].name}" if ran else "as there are none"
            raise SettingError(
                f"the passes stopped short of the gpu level, at the {level} level, {last}:"
                " end them with the default passes, which a string calls fuser-pipeline"
            )
        self._ran = ran
        return module

    @cached_property
    def plan(self) -> Plan:
        return plan_of(only_program(self._lowered), self.signature)

    @cached_property
    def accepts(self) -> Callable[[Mapping[str, int]], bool]:
        source = PythonSource()
        test = " and ".join(map(source.condition, self.plan.assumed)) or "True"
        accepts: Callable[[Mapping[str, int]], bool] = source.define("sizes", [f"return {test}"])
        return accepts

    def sizes_of(self, arguments: Sequence[Any]) -> dict[str, int]:
        """Refuses arguments that this code is not right for."""
        sizes = self.signature.bind(arguments, layouts=True)
        for condition in self.plan.assumed:
            if not condition.evaluate(sizes):
                raise unmet(condition, sizes)
        return sizes

    @property
    def _kernels(self) -> list[gpu.KernelOp]:
        return list(kernels(only_program(self._lowered), gpu.KernelOp))

    def _build(self, cuda: str) -> Binary:
        return build(Source(cuda, self.target.arch, self._line_info))

    def _assemble(self) -> list[tuple[str, Binary]]:
        """Each kernel's CUDA and binary. Only this settles its launch bounds in the IR."""
        with self._assembling:
            if self._assembled is None:
                each = partial(assemble, build=self._build, line_info=self._line_info)
                self._assembled = _in_parallel(each, self._kernels)
            return self._assembled

    def binaries(self) -> list[Binary]:
        if self._stored_cuda is not None:
            return _in_parallel(self._build, self.cuda)
        return [binary for _, binary in self._assemble()]

    @cached_property
    def module(self) -> ModuleOp:
        """The IR that the binaries are made from. It can be read even if they cannot be made."""
        module = self._lowered
        with suppress(FusionError):
            self._assemble()
        return module

    @cached_property
    def cuda(self) -> tuple[str, ...]:
        if self._stored_cuda is not None:
            return self._stored_cuda
        launched = kernels(only_program(self.module), gpu.KernelOp)
        return tuple(emit_cuda(kernel, line_info=self._line_info) for kernel in launched)

    def runner(self, allocator: Allocator, sizes: Mapping[str, int]) -> Run:
        if allocator not in self._launchers:
            self._launchers[allocator] = self._launcher(allocator)
        with allocator.current():
            return self._launchers[allocator](sizes)

    def timed_runner(self, allocator: Allocator, sizes: Mapping[str, int], watch: Stopwatch) -> Run:
        with allocator.current():
            return self._launcher(allocator, watch.around)(sizes)

    def _launcher(
        self, allocator: Allocator, adapt: Adapter = list
    ) -> Callable[[Mapping[str, int]], Run]:
        device, plan = allocator.device, self.plan
        if device.is_simulated:
            from fusermlir.runtime.launch.simulation import simulated_launcher

            return simulated_launcher(plan, only_program(self._lowered), allocator, adapt)
        self._check_fit(device)
        binaries = self.binaries()
        if (stored := self._stored) is not None:
            self._stored = None
            cuda = tuple(cuda for cuda, _ in self._assemble())
            stored().store(plan, cuda, self.example, self.ranks)
        with allocator.current():
            return make_launcher(
                plan, adapt(self._load(binaries, device)), allocator, device.target
            )

    def _check_fit(self, device: Device) -> None:
        if (name := device.target.name) != self.target.name:
            raise FusionError(
                f"the program was compiled for {self.target.name}, but GPU {device.index} is"
                f' {name}: pass target="{name}"'
            )

    def _load(self, binaries: list[Binary], device: Device) -> list[Function]:
        pairs = zip(binaries, self.plan.launches, strict=True)
        return [device.load(b.image, step.name, step.cluster.offset) for b, step in pairs]

    def rehearsal(self, stage: Stage) -> Callable[[], object]:
        return stage.rehearsal(self.plan, self._load(self.binaries(), stage.device), self.example)


def _in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) <= 1:
        return list(map(work, items))
    with assemblers() as pool:
        return list(pool.map(work, items))
