"""One specialisation on its way from IR to launches. Each step is taken when first needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import Binary, emit_cuda
from fusermlir.dialects import gpu
from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError
from fusermlir.passes.base import kernels
from fusermlir.passes.runner import run_passes
from fusermlir.runtime.arrays.base import Allocator, Run
from fusermlir.runtime.cache.binaries import Source, build
from fusermlir.runtime.cache.plans import Entry, Shelf
from fusermlir.runtime.launch.launcher import make_launcher
from fusermlir.runtime.python_source import PythonSource
from fusermlir.runtime.specialise.layouts import only_program
from fusermlir.runtime.specialise.plan import Plan, plan_of
from fusermlir.runtime.specialise.signature import Signature


def wants_line_info() -> bool:
    return os.environ.get("FUSERMLIR_LINE_INFO", "0") not in ("", "0")


def _standard_passes(module: ModuleOp) -> list[ModulePass]:
    from fusermlir.pipeline import passes_for

    return list(passes_for(module))


class Compilation:
    """`source` builds the module before any pass, afresh each time. It is cheaper than a copy kept.

    With a `shelf`, the plan is saved there when it is first launched.
    """

    def __init__(
        self,
        source: Callable[[], ModuleOp],
        target: Target,
        example: dict[str, int],
        passes: Sequence[ModulePass] | None = None,
        shelf: Callable[[], Shelf] | None = None,
    ) -> None:
        self.source = source
        self.target = target
        self.example = example
        self._chosen_passes = passes
        self._shelf = shelf
        self._line_info = wants_line_info()
        self._launchers: dict[Allocator, Callable[[Mapping[str, int]], Run]] = {}

    @staticmethod
    def restored(entry: Entry, source: Callable[[], ModuleOp], target: Target) -> Compilation:
        compilation = Compilation(source, target, dict(entry.example))
        compilation.plan, compilation.cuda = entry.plan, entry.cuda
        return compilation

    @cached_property
    def signature(self) -> Signature:
        return Signature.of(only_program(self.source()))

    @cached_property
    def passes(self) -> list[ModulePass]:
        chosen = self._chosen_passes
        return _standard_passes(self.source()) if chosen is None else list(chosen)

    @cached_property
    def module(self) -> ModuleOp:
        module = self.source()
        self.signature = Signature.of(only_program(module))
        if self._chosen_passes is None:
            self.passes = _standard_passes(module)
        # Our own passes are verified by their tests. Another order may leave IR that is not valid.
        run_passes(module, self.passes, verify=bool(self._chosen_passes), rebuild=self.source)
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
        if (shelf := self._shelf) is not None:
            self._shelf = None
            shelf().store(self.plan, self.cuda, self.example)
        with allocator.current():
            if allocator not in self._launchers:
                self._launchers[allocator] = make_launcher(self.plan, cubins, allocator)
            return self._launchers[allocator](sizes)
