"""One specialisation on its way from IR to launches. Each step is taken when first needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import Binary, emit_cuda
from fusermlir.dialects import gpu
from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError, SettingError
from fusermlir.passes.base import kernels, level_of
from fusermlir.passes.runner import run_passes
from fusermlir.runtime.arrays.base import Allocator, Run
from fusermlir.runtime.cache.binaries import Source, build
from fusermlir.runtime.cache.plans import Entry, StoredPlans
from fusermlir.runtime.launch.launcher import make_launcher
from fusermlir.runtime.python_source import PythonSource
from fusermlir.runtime.specialise.layouts import only_program
from fusermlir.runtime.specialise.plan import Plan, plan_of
from fusermlir.runtime.specialise.portable import PortableModule
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.settings import Settings


def wants_line_info() -> bool:
    return os.environ.get("FUSERMLIR_LINE_INFO", "0") not in ("", "0")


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
    ) -> None:
        self.source = source
        self.target = target
        self.example = example
        self._settings = settings
        self._stored = stored
        self._line_info = wants_line_info()
        self._launchers: dict[Allocator, Callable[[Mapping[str, int]], Run]] = {}

    def restored(self, entry: Entry) -> Compilation:
        self.plan, self.cuda = entry.plan, entry.cuda
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        source = PortableModule(self.source()).clone
        return Compilation, (source, self.target, self.example, self._settings)

    @cached_property
    def signature(self) -> Signature:
        return Signature.of(only_program(self.source()))

    @property
    def passes(self) -> list[ModulePass]:
        self.module  # noqa: B018  # only running them shows what `fuser-pipeline` stands for
        return list(self._ran)

    @cached_property
    def module(self) -> ModuleOp:
        module, are_chosen = self.source(), self._settings.passes is not None
        self.signature = Signature.of(only_program(module))
        ran: list[ModulePass] = []
        passes: Iterable[ModulePass] = self._settings.passes_for(module)
        if are_chosen:
            from fusermlir.catalog import spelled_out

            passes = spelled_out(passes, module)
        # Our own passes are verified by their tests. Another order may leave IR that is not valid.
        run_passes(module, passes, verify=are_chosen, rebuild=self.source, after=ran.append)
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
        return plan_of(only_program(self.module), self.signature)

    @cached_property
    def accepts(self) -> Callable[[Mapping[str, int]], bool]:
        source = PythonSource()
        test = " and ".join(map(source.condition, self.plan.assumed)) or "True"
        accepts: Callable[[Mapping[str, int]], bool] = source.define("sizes", [f"return {test}"])
        return accepts

    @cached_property
    def cuda(self) -> tuple[str, ...]:
        launched = kernels(only_program(self.module), gpu.KernelOp)
        return tuple(emit_cuda(kernel, line_info=self._line_info) for kernel in launched)

    @property
    def sources(self) -> list[Source]:
        return [Source(text, self.target.arch, self._line_info) for text in self.cuda]

    @cached_property
    def binaries(self) -> list[Binary]:
        return build(self.sources)

    def runner(self, allocator: Allocator, sizes: Mapping[str, int]) -> Run:
        found = allocator.device.target
        if found.arch != self.target.arch:
            raise FusionError(
                f"the program was compiled for {self.target.name}, but GPU"
                f' {allocator.device.index} is {found.name}: pass target="{found.name}"'
            )
        cubins = [binary.cubin for binary in self.binaries]
        if (stored := self._stored) is not None:
            self._stored = None
            stored().store(self.plan, self.cuda, self.example)
        with allocator.current():
            if allocator not in self._launchers:
                self._launchers[allocator] = make_launcher(self.plan, cubins, allocator)
            return self._launchers[allocator](sizes)
