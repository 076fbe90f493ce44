"""Calls whose shapes and strides someone else guards, as torch.compile does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import HOST, Allocator, Argument, Run
from fusermlir.runtime.cache.binaries import assemblers
from fusermlir.runtime.dispatch import Dispatcher
from fusermlir.runtime.launch.guards import Guards, entry_point
from fusermlir.runtime.python_source import tuple_text
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.overlap import check_updatable
from fusermlir.runtime.specialise.placement import Site, gpu_for
from fusermlir.runtime.specialise.plan import Plan
from fusermlir.scalars.dtypes import Number

_BINDING = "fusermlir_binding"  # the attribute by which `prepare_all` knows a bound function


class _Binding:
    """Writes `call`, whose global `run` compiles the fusion and then replaces itself."""

    def __init__(
        self, dispatcher: Dispatcher, arguments: list[Any], site: Site, device: Any
    ) -> None:
        self._dispatcher, self._arguments = dispatcher, arguments
        self._site, self._device = site, device
        self.is_prepared = False
        guards = Guards(dispatcher._signature)
        inputs = tuple_text(guards.names)
        body = [
            f"if {guards.differences(arguments)}:",
            f"    return execute({inputs}, device=device)",
            f"return run({inputs})",
        ]
        self.call = entry_point(
            ", ".join(guards.names),
            body,
            execute=dispatcher.execute,
            device=device,
            run=lambda inputs: self.prepare()(inputs),
        )
        setattr(self.call, _BINDING, self)

    @property
    def _allocator(self) -> Allocator:
        return arrays.allocator(*self._site, True)

    def select(self) -> Compilation:
        return self._dispatcher._select(self._arguments, self._allocator.device)[0]

    def compile(self) -> Compilation | None:
        """What NVRTC has still to assemble, which on the simulator is nothing."""
        compilation = self.select()
        return None if self._allocator.device.is_simulated else compilation

    def prepare(self) -> Run:
        dispatcher = self._dispatcher
        for position in dispatcher._updated:
            check_updatable(dispatcher._signature.parameters[position], self._arguments[position])
        run = dispatcher._runner(self._arguments, self._allocator)
        run = self.call.__globals__["run"] = dispatcher._guarded(run, self._arguments, self._device)
        self.is_prepared = True
        return run


def bind(dispatcher: Dispatcher, examples: Sequence[Any], device: Any) -> Callable[..., list[Any]]:
    def execute(*inputs: Any) -> list[Any]:
        return dispatcher.execute(inputs, device=device)

    if not all(map(_is_concrete, examples)):
        return execute
    arguments = dispatcher._signature.accept(examples)
    tensors = [a for a in arguments if isinstance(a, Argument)]
    plain = all(
        a.library.name == "torch" and a.device == tensors[0].device and a.value is example
        if isinstance(a, Argument)
        else isinstance(example, Number)
        for a, example in zip(arguments, examples, strict=True)
    )
    if not tensors or not plain:
        return execute
    home = tensors[0].device
    gpu = gpu_for(home, device)
    if gpu != (None if home == HOST else home):  # the tensors are copied to where they run
        return execute
    kept = [a._replace(value=None) if isinstance(a, Argument) else a for a in arguments]
    return _Binding(dispatcher, kept, Site(tensors[0].library, home, gpu), device).call


def _is_concrete(example: Any) -> bool:
    """Reading one of torch's symbolic sizes would make torch specialise on it."""
    if not hasattr(example, "storage_offset"):
        return isinstance(example, Number)
    sizes = (*example.shape, *example.stride(), example.storage_offset())
    return all(isinstance(size, int) for size in sizes)


def plan_behind(call: Callable[..., list[Any]]) -> Plan | None:
    """Of what `Executor.bind` gave, unless that compiles only when it is called."""
    binding = getattr(call, _BINDING, None)
    return binding and binding.select().plan


def prepare_all(
    bound: Iterable[Callable[..., list[Any]]],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Compiles what `Executor.bind` gave, with NVRTC in threads beside the passes.

    `progress` is told how many of how many are done.
    """
    found = (getattr(call, _BINDING, None) for call in bound)
    pending = [b for b in dict.fromkeys(found) if b is not None and not b.is_prepared]
    with assemblers() as pool:
        started = []
        for done, binding in enumerate(pending):
            if progress:
                progress(done, len(pending))
            compilation = binding.compile()
            started.append(compilation and pool.submit(compilation.binaries))
        for binding, assembling in zip(pending, started, strict=True):
            if assembling:
                assembling.result()
            binding.prepare()
    if progress and pending:
        progress(len(pending), len(pending))
