"""Calls whose shapes and strides someone else guards, as torch.compile does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import HOST, Allocator, Argument, Run
from fusermlir.runtime.cache.binaries import Builder
from fusermlir.runtime.dispatch import Dispatcher
from fusermlir.runtime.launch import faults
from fusermlir.runtime.python_source import PythonSource, tuple_text
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.overlap import check_updatable
from fusermlir.scalars.dtypes import Number

_BINDING = "fusermlir_binding"  # the attribute by which `prepare_all` knows a bound function


class _Binding:
    """Writes `call`, whose global `run` compiles the fusion and then replaces itself."""

    def __init__(self, dispatcher: Dispatcher, arguments: list[Any], tensor: Argument) -> None:
        self._dispatcher = dispatcher
        self._arguments = arguments
        self._library, self._gpu = tensor.library, tensor.device
        self.is_prepared = False
        names = [f"x{position}" for position in range(len(arguments))]
        changed = []
        for x, parameter, example in zip(
            names, dispatcher._signature.parameters, arguments, strict=True
        ):
            if not parameter.scalar:
                changed.append(f"{x}.data_ptr() % {example.align:d}")
            elif parameter.equals is not None:
                changed.append(f"{x} != {example:d}")
        body = [
            "if pages:",
            "    check_faults()",
            f"if {' or '.join(changed)}:",
            f"    return execute({tuple_text(names)})",
            f"return run({tuple_text(names)})",
        ]
        self.call = PythonSource().define(
            ", ".join(names),
            body,
            pages=faults.pages,
            check_faults=faults.check,
            execute=dispatcher.execute,
            run=lambda inputs: self.prepare()(inputs),
        )
        setattr(self.call, _BINDING, self)

    @property
    def _allocator(self) -> Allocator:
        return arrays.allocator(self._library, self._gpu, False)

    def compile(self) -> Compilation:
        return self._dispatcher._select(self._arguments, self._allocator.device.target)[0]

    def prepare(self) -> Run:
        dispatcher = self._dispatcher
        for position in dispatcher._updated:
            check_updatable(dispatcher._signature.parameters[position], self._arguments[position])
        run = dispatcher._runner(self._arguments, self._allocator)
        run = self.call.__globals__["run"] = dispatcher._guarded(run, self._arguments, None)
        self.is_prepared = True
        return run


def bind(dispatcher: Dispatcher, examples: Sequence[Any]) -> Callable[..., list[Any]]:
    def execute(*inputs: Any) -> list[Any]:
        return dispatcher.execute(inputs)

    if not all(map(_is_concrete, examples)):
        return execute
    arguments = dispatcher._signature.accept(examples)
    tensors = [a for a in arguments if isinstance(a, Argument)]
    plain = all(
        a.library.name == "torch" and a.device == tensors[0].device != HOST and a.value is example
        if isinstance(a, Argument)
        else isinstance(example, Number)
        for a, example in zip(arguments, examples, strict=True)
    )
    if not tensors or not plain:
        return execute
    kept = [a._replace(value=None) if isinstance(a, Argument) else a for a in arguments]
    call: Callable[..., list[Any]] = _Binding(dispatcher, kept, tensors[0]).call
    return call


def _is_concrete(example: Any) -> bool:
    """Reading one of torch's symbolic sizes would make torch specialise on it."""
    if not hasattr(example, "storage_offset"):
        return isinstance(example, Number)
    sizes = (*example.shape, *example.stride(), example.storage_offset())
    return all(isinstance(size, int) for size in sizes)


def prepare_all(
    bound: Iterable[Callable[..., list[Any]]],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Compiles what `Executor.bind` gave, with NVRTC in threads beside the passes.

    `progress` is told how many of how many are done.
    """
    found = (getattr(call, _BINDING, None) for call in bound)
    pending = [b for b in dict.fromkeys(found) if b is not None and not b.is_prepared]
    with Builder() as builder:
        started = []
        for done, binding in enumerate(pending):
            if progress:
                progress(done, len(pending))
            compilation = binding.compile()
            started.append((compilation, [builder.start(s) for s in compilation.sources]))
        for binding, (compilation, waits) in zip(pending, started, strict=True):
            compilation.binaries = [wait() for wait in waits]
            binding.prepare()
    if progress and pending:
        progress(len(pending), len(pending))
