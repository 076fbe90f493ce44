"""`load`: from IR, ours or upstream MLIR, or from a saved file, to a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeGuard

from xdsl.dialects.builtin import ModuleOp

from fusermlir.backend_nvptx.driver import Device
from fusermlir.dialects.target import WIDEST_ACCESS, Target, target_named
from fusermlir.dialects.text import parse_module
from fusermlir.dialects.upstream import CONSTANTS, upstream_ops
from fusermlir.errors import FusionError
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.convert_linalg_to_ftensor import ConvertLinalgToFtensor
from fusermlir.passes.runner import run_passes
from fusermlir.runtime.arrays.base import Library
from fusermlir.runtime.executor import Executor
from fusermlir.runtime.program import Program
from fusermlir.runtime.saved.archive import FilePath, is_saved
from fusermlir.runtime.saved.programs import read_program
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.layouts import InputLayout, Observation, observe, only_program
from fusermlir.runtime.specialise.placement import place
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.scalars.numpy_types import Array
from fusermlir.settings import Passes, Pipeline, Settings


def load(
    ir: str | PathLike[str] | ModuleOp,
    passes: Passes | None = None,
    *,
    target: str | Target | None = None,
    **settings: Any,
) -> Program:
    """Compiles IR of any level the rest of the way, for the sizes and layouts that it states.

    Upstream MLIR states neither, so its program compiles again for a call that needs other code.
    A file that `Program.save` wrote is opened as it is.
    """
    if _names_saved_file(ir):
        return _open_saved(ir, {"passes": passes, **settings}, target)
    module = _module_of(ir)
    wanted = Settings().updated({"passes": passes, **settings}, module)
    if is_upstream := bool(upstream_ops(module)):
        wanted = _convert(module, wanted)
    program = only_program(module)
    if target is not None:
        program.set(target=target_named(target))
    chosen, example, held = program.target.data, program.example(), {}
    if CONSTANTS in module.attributes:
        from fusermlir.upstream.held import held_arrays

        held = held_arrays(module, program)
        del module.attributes[CONSTANTS]  # no pass reads them, and no cache's key needs them
    loaded = (
        _AdaptingProgram(Executor(module, **vars(wanted)), chosen, example)
        if is_upstream
        else Program(Compilation(module.clone, chosen, example, wanted), example)
    )
    return _ProgramWithWeights(loaded, list(held.values())) if held else loaded


def _names_saved_file(ir: object) -> TypeGuard[FilePath]:
    if isinstance(ir, str):
        return "\n" not in ir and is_saved(ir)
    return isinstance(ir, PathLike) and is_saved(ir)


def _open_saved(path: FilePath, settings: Mapping[str, Any], target: object) -> Program:
    if Settings().updated(settings) != Settings():
        raise FusionError(f"{fspath(path)} is compiled already, so it takes no settings")
    compilation, weights = read_program(path)
    if target is not None and target_named(target).arch != compilation.target.arch:
        raise FusionError(f"{fspath(path)} is compiled already, for {compilation.target.name}")
    program = Program(compilation, compilation.example)
    return _ProgramWithWeights(program, weights) if weights else program


def _module_of(ir: object) -> ModuleOp:
    if isinstance(ir, ModuleOp):
        return ir.clone()
    if isinstance(ir, str):
        if ir.endswith(".mlir") and "\n" not in ir:
            raise FusionError(f"load takes a string for the IR itself: pass Path({ir!r})")
        return parse_module(ir)
    if not isinstance(ir, PathLike):
        raise FusionError(f"load takes text, a Path or xDSL's ModuleOp, got {type(ir).__name__}")
    try:
        return parse_module(Path(ir).read_text(encoding="utf-8-sig"), fspath(ir))
    except (OSError, UnicodeError) as error:
        raise FusionError(f"cannot read {fspath(ir)}: {error}") from None


def _convert(module: ModuleOp, settings: Settings) -> Settings:
    """Runs the conversion, after the user's passes that precede it. The result has the others."""
    from fusermlir.catalog import PIPELINE

    conversion, steps = ConvertLinalgToFtensor(), settings.passes.steps if settings.passes else ()
    names = (conversion.name, PIPELINE)
    ours = (
        n for n, step in enumerate(steps) if isinstance(step, ProgramPass) or step.name in names
    )
    first = next(ours, len(steps))
    run_passes(
        module, [*steps[:first], conversion], verify=bool(first), rebuild=module.clone().clone
    )
    rest = tuple(step for step in steps[first:] if step.name != conversion.name)
    return replace(settings, passes=settings.passes and Pipeline(rest))


class _AdaptingProgram(Program):
    """Shows the code for the example's sizes, and runs whatever code a call's arguments need."""

    def __init__(self, executor: Executor, target: Target, example: dict[str, int]) -> None:
        self._executor = executor
        dense = InputLayout(None, WIDEST_ACCESS)
        layouts = tuple(None if each.scalar else dense for each in self._signature.parameters)
        first = executor._find(Observation(layouts, example), target, from_disk=False)
        super().__init__(first, example)

    @property
    def _signature(self) -> Signature:
        return self._executor._signature

    def _select(
        self, arguments: Sequence[Any], device: Device
    ) -> tuple[Compilation, Mapping[str, int]]:
        if not device.is_simulated:
            return self._executor._select(arguments, device)
        observation = observe(self._signature, arguments)
        return self._executor._find(observation, self.target, from_disk=False), observation.sizes


class _ProgramWithWeights(Program):
    """Passes its last inputs itself. They are copied once to each device that a call comes from."""

    _NOT_COPIED = (*Program._NOT_COPIED, "_placed")

    def __init__(self, whole: Program, weights: list[Array]) -> None:
        super().__init__(whole._compilation, whole.sizes)
        self._whole, self._weights = whole, weights
        self._own = self._signature._replace(parameters=self._signature.parameters[: -len(weights)])

    def _start_caches(self) -> None:
        super()._start_caches()
        self._placed: dict[tuple[Library, int], list[Any]] = {}

    def execute(self, inputs: Sequence[Any], *, device: Any = None) -> list[Any]:
        library, home, _ = place(self._own, self._own.accept(inputs), device)
        if (placed := self._placed.get((library, home))) is None:
            last = self._signature.parameters[len(inputs) :]
            placed = self._placed[library, home] = [
                library.from_host(weight, parameter.dtype, home)
                for weight, parameter in zip(self._weights, last, strict=True)
            ]
        return self._whole.execute([*inputs, *placed], device=device)

    def execute_stored(self, inputs: Sequence[Any], *, device: Any = None) -> list[Any]:
        return self._whole.execute_stored([*inputs, *self._weights], device=device)
