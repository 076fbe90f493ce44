"""Runs passes in order, and leaves evidence when one of them goes wrong."""

from __future__ import annotations

import shlex
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from traceback import extract_tb

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fusermlir.dialects.host import programs
from fusermlir.dialects.text import InvalidIR, make_context, print_module, verify_module
from fusermlir.errors import FusionError
from fusermlir.forking import collector_paused
from fusermlir.passes.base import is_ours, refuse_foreign
from fusermlir.passes.dump import Dump, file_name


class CompilerBug(FusionError):
    """A pass crashed, or left invalid IR. `reproducer` is a file that shows it in `fuser-opt`."""

    reproducer: Path | None = None


def run_passes(
    module: ModuleOp,
    passes: Iterable[ModulePass],
    *,
    verify: bool = False,
    timings: list[tuple[str, float]] | None = None,
    rebuild: Callable[[], ModuleOp] | None = None,
    after: Callable[[ModulePass], None] | None = None,
    context: Context | None = None,
) -> None:
    """Apply `passes` to `module`, in place. Each is drawn only when the one before it has run.

    `timings` gains each pass's name and seconds, and `after` is called with each pass once it has
    run. `rebuild` gives the module again as it was at the start: it is called only to write the
    reproducer of a compiler bug, so a compile that works prints and clones nothing.
    """
    context = context or make_context()
    dump = Dump.requested(module)
    begun: list[ModulePass] = []
    with collector_paused():  # one full collection can take longer than the whole pipeline
        for step in passes:
            begun.append(step)
            try:
                _apply(step, context, module, verify, timings)
            except Exception as error:
                if dump:
                    dump.write_ir(f"{step.name}-failed")
                if isinstance(error, FusionError):
                    raise
                if is_ours(step):
                    refuse_foreign(_ops_of_programs(module), step.name)
                raise _compiler_bug(error, begun, context, rebuild, dump) from error
            if dump:
                dump.write_ir(step.name)
            if after:
                after(step)
    if dump:
        dump.write_cuda()


def _apply(
    step: ModulePass,
    context: Context,
    module: ModuleOp,
    verify: bool,
    timings: list[tuple[str, float]] | None,
) -> None:
    start = time.perf_counter()
    try:
        step.apply(context, module)
    except PassFailedException as error:
        raise FusionError(f"{step.name}: {error}") from error
    if timings is not None:
        timings.append((step.name, time.perf_counter() - start))
    if verify:
        try:
            verify_module(module)
        except InvalidIR as error:
            raise _LeftInvalidIR(error.complaint) from error


def _ops_of_programs(module: ModuleOp) -> Iterator[Operation]:
    return (op for program in programs(module) for op in program.walk())


class _LeftInvalidIR(Exception):
    """The pass is at fault, not the user, so this is no `FusionError`."""


def _compiler_bug(
    error: Exception,
    passes: Sequence[ModulePass],
    context: Context,
    rebuild: Callable[[], ModuleOp] | None,
    dump: Dump | None,
) -> CompilerBug:
    *earlier, culprit = passes
    if rebuild is None:
        return CompilerBug(_accusation(culprit, error))
    try:
        module = rebuild()
        before = print_module(module, locations=True)
        for step in earlier:
            try:
                _apply(step, context, module, True, None)
            except _LeftInvalidIR as damage:  # the pass that crashed was only its victim
                culprit, error = step, damage
                break
            before = print_module(module, locations=True)
        options = f"-p {shlex.quote(str(culprit))}"
        prefix = f"fusermlir-bug-{file_name(culprit.name)}-"
        handle, path = tempfile.mkstemp(".mlir", prefix, dump.folder if dump else None)
        with open(handle, "w", encoding="utf-8") as file:
            file.write(
                f"// {_accusation(culprit, error)}\n// RUN: fuser-opt %s {options}\n{before}"
            )
    except Exception as second:
        return CompilerBug(f"{_accusation(culprit, error)} (no reproducer was saved: {second!r})")
    command = f"fuser-opt {shlex.quote(path)} {options}"
    bug = CompilerBug(f"{_accusation(culprit, error)}. To reproduce it: {command}")
    bug.reproducer = Path(path)
    return bug


def _accusation(culprit: ModulePass, error: Exception) -> str:
    what = "it left invalid IR" if isinstance(error, _LeftInvalidIR) else type(error).__name__
    if not isinstance(error, _LeftInvalidIR) and (frames := extract_tb(error.__traceback__)):
        what += f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return f"compiler bug in {culprit.name}: {what}: {' '.join(str(error).split())}".rstrip(": ")
