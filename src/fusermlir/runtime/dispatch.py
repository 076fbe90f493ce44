"""From a call to its launcher. A second call with the same kind of arguments touches no IR.

Any call can take the general path, which describes and checks each argument. Calls with torch
tensors leave a shortcut behind for the next.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from fusermlir.backend_nvptx.driver import Device
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import Allocator, Argument, Run
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.runtime.launch import faults
from fusermlir.runtime.launch.guards import unless_overlapping
from fusermlir.runtime.launch.shortcuts import Shortcuts
from fusermlir.runtime.specialise import overlap
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.placement import Site, place
from fusermlir.runtime.specialise.signature import Signature

_SHAPES_REMEMBERED = 4096


class Dispatcher(ABC):
    # A copy has no loaded code, and compiles again or reads the disk cache.
    _NOT_COPIED: ClassVar[tuple[str, ...]] = ("execute", "_shortcuts", "_runs")

    def __init__(self) -> None:
        self._start_caches()

    def _start_caches(self) -> None:
        self._shortcuts: Shortcuts | None = None
        self._runs: BoundedCache[Hashable, Run] = BoundedCache(_SHAPES_REMEMBERED)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_caches()

    @property
    @abstractmethod
    def _signature(self) -> Signature: ...

    @property
    @abstractmethod
    def _updated(self) -> Sequence[int]: ...

    @abstractmethod
    def _select(
        self, arguments: Sequence[Any], device: Device
    ) -> tuple[Compilation, Mapping[str, int]]:
        """The code for these arguments on that device, and their sizes."""

    def execute(self, inputs: Sequence[Any], *, device: Any = None) -> list[Any]:
        """The outputs, in the inputs' own kind of array and on their device.

        `device` is "sim" for the simulator, or the GPU on which host arrays are to run.
        """
        if self._shortcuts is not None:
            return self._shortcuts.execute(inputs, device=device)
        faults.check()
        return self._execute(inputs, device)

    def _admit(self, inputs: Sequence[Any], device: Any) -> tuple[list[Any], Site]:
        arguments = self._signature.accept(inputs)
        placement = place(self._signature, arguments, device)
        if self._updated:
            overlap.separate(self._signature, arguments, self._updated)
        return arguments, placement

    def _execute(self, inputs: Sequence[Any], device: Any) -> list[Any]:
        arguments, (library, home, gpu) = self._admit(inputs, device)
        are_alike = all(a.library is library for a in arguments if isinstance(a, Argument))
        allocator = arrays.allocator(library, home, gpu, are_alike)
        run = self._runner(arguments, allocator)
        if allocator.takes_tensors and _pass_as_they_are(inputs, arguments):
            if self._shortcuts is None:
                self._shortcuts = Shortcuts(self._signature, _SHAPES_REMEMBERED, self._execute)
                self.execute = self._shortcuts.execute  # type: ignore[method-assign]  # a call fewer
            self._shortcuts.add(inputs, device, self._guarded(run, arguments, device))
        results = allocator.execute(run, arguments, self._updated)
        if allocator.waits:
            faults.check(earlier=False)
        return library.returned(results)

    def _runner(self, arguments: Sequence[Any], allocator: Allocator) -> Run:
        pairs = zip(self._signature.parameters, arguments, strict=True)
        key = (
            allocator,
            *(
                (None if p.equals is None else p.as_size(a)) if p.scalar else (a.layout, a.align)
                for p, a in pairs
            ),
        )
        if (run := self._runs.get(key)) is None:
            compilation, sizes = self._select(arguments, allocator.device)
            run = self._runs.put(key, self._new_run(compilation, sizes, allocator))
        return run

    def _new_run(
        self, compilation: Compilation, sizes: Mapping[str, int], allocator: Allocator
    ) -> Run:
        return compilation.runner(allocator, sizes)

    def _guarded(self, run: Run, arguments: Sequence[Any], device: Any) -> Run:
        """A call with overlapping updates goes the long way."""
        general = partial(self._execute, device=device)
        return unless_overlapping(run, arguments, self._updated, general)


def _pass_as_they_are(inputs: Sequence[Any], arguments: Sequence[Any]) -> bool:
    """Whether there is a tensor to fix the device, and nothing had to be copied or converted."""
    return any(isinstance(a, Argument) for a in arguments) and all(
        a.value is given if isinstance(a, Argument) else type(given) in (bool, int, float, complex)
        for given, a in zip(inputs, arguments, strict=True)
    )
