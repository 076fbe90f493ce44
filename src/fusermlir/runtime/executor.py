"""A fusion with its specialisations: each call finds one that fits, or compiles another."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.dialects import tensor
from fusermlir.dialects.base import is_foreign
from fusermlir.dialects.target import DEFAULT_TARGET, Target
from fusermlir.errors import FusionError
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.runtime.cache.plans import Fingerprint, Shelf
from fusermlir.runtime.dispatch import Dispatcher
from fusermlir.runtime.launch.bound import bind
from fusermlir.runtime.launch.simulation import run_on_host
from fusermlir.runtime.program import Program
from fusermlir.runtime.specialise.compilation import Compilation, wants_line_info
from fusermlir.runtime.specialise.layouts import (
    Layouts,
    Observation,
    observe,
    only_program,
    specialize,
)
from fusermlir.runtime.specialise.placement import SIMULATOR, target_for, target_named
from fusermlir.runtime.specialise.signature import Signature

_LAYOUTS_REMEMBERED = 64
_COMPILATIONS_A_LAYOUT = 128


class Executor(Dispatcher):
    """Runs an `ftensor` module whose inputs state no layout, and which it never changes.

    Calls share code if their inputs are laid out alike and their sizes meet what it assumes. Code
    for a poorer layout is not reused for a better one, so speed does not depend on earlier calls.
    """

    def __init__(self, module: ModuleOp, passes: Sequence[ModulePass] | None = None) -> None:
        super().__init__()
        self._module = module
        self._program = only_program(module)
        self._passes = None if passes is None else tuple(passes)
        self._compiled: BoundedCache[tuple[Layouts, Target], tuple[Compilation, ...]] = (
            BoundedCache(_LAYOUTS_REMEMBERED)
        )
        self._compiling = threading.RLock()
        for op in self._program.block.ops:
            if op.dialect_name() != "ftensor" and not is_foreign(op):
                raise FusionError(f"an Executor takes unsegmented ftensor, not {op.name}: use load")

    def compile(
        self,
        inputs: Sequence[Any],
        *,
        target: str | Target | None = None,
        passes: Sequence[ModulePass] | None = None,
    ) -> Program:
        """Needs no GPU and reads no tensor's data."""
        arguments = self._signature.accept(inputs)
        observation = observe(self._signature, arguments)
        chosen = target_for(arguments) if target is None else target_named(target)
        if passes is None:
            return Program(self._find(observation, chosen, from_disk=False), observation.sizes)
        source = partial(specialize, self._module, observation, chosen)
        return Program(
            Compilation(source, chosen, observation.sizes, tuple(passes)), observation.sizes
        )

    def evaluate(self, inputs: Sequence[Any], *, device: Any = SIMULATOR) -> list[Any]:
        """The outputs by the tensor evaluator, which runs no pass: the reference for `execute`.

        `device` only decides where the results of a call with no array are.
        """
        from fusermlir.simulator import evaluate

        arguments, (library, home, _) = self._admit(inputs, device)
        sizes = self._signature.bind(arguments, layouts=False)
        return run_on_host(
            evaluate, self._program, arguments, sizes, (library, home), self._updated
        )

    def bind(self, examples: Sequence[Any]) -> Callable[..., list[Any]]:
        """The cheapest `f(*inputs)` for callers who vouch that inputs are like `examples`.

        Dtypes, shapes, strides and the device are trusted. Alignment, overlap and scalars that are
        sizes are still checked. Examples may be fake tensors, and are not kept.
        """
        return bind(self, examples)

    @cached_property
    def _signature(self) -> Signature:
        return Signature.of(self._program)

    @cached_property
    def _updated(self) -> Sequence[int]:
        updates = (op for op in self._program.block.ops if isinstance(op, tensor.UpdateOp))
        owners = (update.input.owner for update in updates)
        return sorted({op.position.data for op in owners if isinstance(op, tensor.InputOp)})

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self._module)

    def _select(
        self, arguments: Sequence[Any], gpu: Target | None
    ) -> tuple[Compilation, Mapping[str, int]]:
        observation = observe(self._signature, arguments)
        found = self._find(observation, gpu or DEFAULT_TARGET, from_disk=gpu is not None)
        return found, observation.sizes

    def _find(self, observation: Observation, target: Target, from_disk: bool) -> Compilation:
        key = (observation.layouts, target)
        with self._compiling:
            known = self._compiled.get(key, ())
            for compilation in known:
                if compilation.accepts(observation.sizes):
                    return compilation
            compilation = self._make(observation, target, from_disk)
            self._compiled.put(key, (*known, compilation)[-_COMPILATIONS_A_LAYOUT:])
            return compilation

    def _make(self, observation: Observation, target: Target, from_disk: bool) -> Compilation:
        def shelf() -> Shelf:
            return Shelf.of(self._fingerprint, observation.layouts, target)

        def source(sizes: dict[str, int]) -> Callable[[], ModuleOp]:
            return partial(specialize, self._module, observation._replace(sizes=sizes), target)

        sizes = observation.sizes
        ordinary = self._passes is None and not wants_line_info()
        if ordinary and from_disk and not os.environ.get("FUSERMLIR_DUMP"):
            for entry in shelf().entries():
                if all(condition.evaluate(sizes) for condition in entry.plan.assumed):
                    return Compilation.restored(entry, source(dict(entry.example)), target)
        compilation = Compilation(
            source(sizes), target, sizes, self._passes, shelf if ordinary else None
        )
        compilation.plan  # noqa: B018  # sizes that the passes refuse must leave nothing behind
        return compilation
