"""Runs passes in order, and leaves evidence when one of them goes wrong."""

from __future__ import annotations

import gc
import os
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fusermlir.dialects.host import programs
from fusermlir.dialects.text import InvalidIR, make_context, print_module, verify_module
from fusermlir.errors import FusionError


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
) -> Path | None:
    """Apply `passes` to `module`, in place. Returns the folder that `FUSERMLIR_DUMP` filled.

    `timings` gains each pass's name and seconds, and `after` is called with each pass once it has
    run. `rebuild` gives the module again as it was at the start: it is called only to write the
    reproducer of a compiler bug, so a compile that works prints and clones nothing.
    """
    passes = list(passes)
    context = context or make_context()
    dump = _dump_folder(module)
    if dump:
        _dump(dump / "00-input.mlir", module)
    with _collector_paused():
        for number, step in enumerate(passes, 1):
            try:
                _apply(step, context, module, verify, timings)
            except FusionError:
                if dump:
                    _dump(dump / f"{number:02}-{_file_name(step.name)}.failed.mlir", module)
                raise
            except Exception as error:
                raise _compiler_bug(error, passes[:number], context, rebuild, dump) from error
            if dump:
                _dump(dump / f"{number:02}-{_file_name(step.name)}.mlir", module)
            if after:
                after(step)
    return dump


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


class _LeftInvalidIR(Exception):
    """The pass is at fault, not the user, so this is no `FusionError`."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """One full collection can take longer than the whole pipeline."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compiler_bug(
    error: Exception,
    passes: Sequence[ModulePass],
    context: Context,
    rebuild: Callable[[], ModuleOp] | None,
    dump: Path | None,
) -> CompilerBug:
    *earlier, culprit = passes
    what = "it left invalid IR" if isinstance(error, _LeftInvalidIR) else type(error).__name__
    message = f"compiler bug in {culprit.name}: {what}: {' '.join(str(error).split())}".rstrip(": ")
    if rebuild is None:
        return CompilerBug(message)
    try:
        module = rebuild()
        for step in earlier:
            step.apply(context, module)
        options = f"-p {shlex.quote(str(culprit.spec()))}"
        prefix = f"fusermlir-bug-{_file_name(culprit.name)}-"
        handle, path = tempfile.mkstemp(".mlir", prefix, dump)
        with open(handle, "w", encoding="utf-8") as file:
            file.write(f"// {message}\n// RUN: fuser-opt %s {options}\n")
            file.write(print_module(module, locations=True))
    except Exception as second:
        return CompilerBug(f"{message} (no reproducer could be saved: {second!r})")
    bug = CompilerBug(f"{message}. To reproduce it: fuser-opt {shlex.quote(path)} {options}")
    bug.reproducer = Path(path)
    return bug


def _dump_folder(module: ModuleOp) -> Path | None:
    """A folder of this run's own, even where threads or processes share `FUSERMLIR_DUMP`."""
    if not (root := os.environ.get("FUSERMLIR_DUMP")):
        return None
    title = _file_name(next((program.title.data for program in programs(module)), "module"))
    try:
        os.makedirs(root, exist_ok=True)
        number = len(os.listdir(root))
        while True:
            folder = Path(root, f"{number:03}-{title}")
            try:
                folder.mkdir()
            except FileExistsError:
                number += 1
            else:
                return folder
    except OSError as error:
        raise FusionError(f"FUSERMLIR_DUMP: cannot write in {root}: {error.strerror}") from None


def _dump(path: Path, module: ModuleOp) -> None:
    try:
        text = print_module(module, locations=True)
    except Exception as error:  # a pass that failed half way may leave anything
        text = f"// The IR cannot be printed: {error!r}\n"
    path.write_text(text, encoding="utf-8")


def _file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:64]
