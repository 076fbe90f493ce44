"""A fusion with its specialisations: each call finds one that fits, or compiles another."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from fusermlir.backend_nvptx.driver import Device
from fusermlir.dialects import tensor
from fusermlir.dialects.base import is_foreign
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.target import Target, target_named
from fusermlir.errors import FusionError
from fusermlir.forking import Lock
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.runtime.cache.plans import Fingerprint, StoredPlans
from fusermlir.runtime.dispatch import Dispatcher
from fusermlir.runtime.evaluation import evaluated
from fusermlir.runtime.launch.bound import bind
from fusermlir.runtime.program import Program
from fusermlir.runtime.specialise.compilation import Compilation, wants_line_info
from fusermlir.runtime.specialise.layouts import (
    Layouts,
    Observation,
    observe,
    only_program,
    specialize,
)
from fusermlir.runtime.specialise.placement import SIMULATOR, target_for
from fusermlir.runtime.specialise.portable import PortableModule
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.settings import Passes, Settings

_LAYOUTS_REMEMBERED = 64
_COMPILATIONS_A_LAYOUT = 128


class Executor(Dispatcher):
    """Runs an `ftensor` module whose inputs state no layout, and which it never changes.

    Calls share code if their inputs are laid out alike and their sizes meet what it assumes. Code
    for a poorer layout is not reused for a better one, so speed does not depend on earlier calls.
    """

    _NOT_COPIED = (*Dispatcher._NOT_COPIED, "_compiled", "_compiling")

    def __init__(self, module: ModuleOp, passes: Passes | None = None, **settings: Any) -> None:
        super().__init__()
        self._generic = PortableModule(module)
        self._given = Settings().updated({"passes": passes, **settings})
        for op in self._program.block.ops:
            if op.dialect_name() != "ftensor" and not is_foreign(op):
                raise FusionError(f"an Executor takes unsegmented ftensor, not {op.name}: use load")

    def _start_caches(self) -> None:
        super()._start_caches()
        self._compiled: BoundedCache[tuple[Layouts, Target], tuple[Compilation, ...]] = (
            BoundedCache(_LAYOUTS_REMEMBERED)
        )
        self._compiling = Lock()

    def compile(
        self,
        inputs: Sequence[Any],
        *,
        target: str | Target | None = None,
        passes: Passes | None = None,
        **settings: Any,
    ) -> Program:
        """Needs no GPU and reads no tensor's data. Settings given here replace its own."""
        wanted = self._given.updated({"passes": passes, **settings})
        arguments = self._signature.accept(inputs)
        observation = observe(self._signature, arguments)
        chosen = target_for(arguments) if target is None else target_named(target)
        if wanted == self._given:
            return Program(self._find(observation, chosen, from_disk=False), observation.sizes)
        compilation = self._make(observation, chosen, wanted, from_disk=False)
        return Program(compilation, observation.sizes)

    def evaluate(self, inputs: Sequence[Any], *, device: Any = SIMULATOR) -> list[Any]:
        """The outputs by the tensor evaluator, which runs no pass: the reference for `execute`.

        `device` only decides where the results of a call with no array are.
        """
        arguments, (library, home, _) = self._admit(inputs, device)
        sizes = self._signature.bind(arguments, layouts=False)
        return evaluated(self._program, arguments, sizes, (library, home), self._updated)

    def bind(self, examples: Sequence[Any], *, device: Any = None) -> Callable[..., list[Any]]:
        """The cheapest `f(*inputs)` for callers who vouch that inputs are like `examples`.

        Dtypes, shapes, strides and the device are trusted. Alignment, overlap and scalars that are
        sizes are still checked. Examples may be fake tensors, and are not kept. `device` is
        `execute`'s.
        """
        return bind(self, examples, device)

    @property
    def _program(self) -> ProgramOp:
        return only_program(self._generic.module)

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
        return Fingerprint.of(self._generic.module)

    def _select(
        self, arguments: Sequence[Any], device: Device
    ) -> tuple[Compilation, Mapping[str, int]]:
        observation = observe(self._signature, arguments)
        found = self._find(observation, device.target, from_disk=not device.is_simulated)
        return found, observation.sizes

    def _find(self, observation: Observation, target: Target, from_disk: bool) -> Compilation:
        key = (observation.layouts, target)
        with self._compiling:
            known = self._compiled.get(key, ())
            for compilation in known:
                if compilation.accepts(observation.sizes):
                    return compilation
            compilation = self._make(observation, target, self._given, from_disk)
            self._compiled.put(key, (*known, compilation)[-_COMPILATIONS_A_LAYOUT:])
            return compilation

    def _make(
        self, observation: Observation, target: Target, settings: Settings, from_disk: bool
    ) -> Compilation:
        def stored() -> StoredPlans:
            return StoredPlans.of(self._fingerprint, observation.layouts, target, settings)

        def source(sizes: dict[str, int]) -> Callable[[], ModuleOp]:
            observed = observation._replace(sizes=sizes)
            return partial(specialize, self._generic.module, observed, target)

        sizes = observation.sizes
        # A key on disk cannot tell that the code of a user's pass has changed.
        storable = settings.passes is None and not wants_line_info()
        if storable and from_disk and not os.environ.get("FUSERMLIR_DUMP"):
            for entry in stored().entries():
                if all(condition.evaluate(sizes) for condition in entry.plan.assumed):
                    example = dict(entry.example)
                    return Compilation(source(example), target, example, settings).restored(entry)
        compilation = Compilation(
            source(sizes), target, sizes, settings, stored if storable else None
        )
        compilation.plan  # noqa: B018  # sizes that the passes refuse must leave nothing behind
        return compilation
