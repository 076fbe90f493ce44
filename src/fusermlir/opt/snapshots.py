"""`--mlir-print-ir-after-all` and its kin: the IR around each pass."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.catalog import PIPELINE
from fusermlir.errors import FusionError
from fusermlir.opt.emit import printed
from fusermlir.passes.dump import file_name


class Snapshots:
    """Told of each pass, it prints what the command line asks for."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._filtered = args.mlir_print_ir_after_change or args.mlir_print_ir_after_failure
        self._before: str | None = None
        self._written = 0

    def before(self, step: ModulePass, module: ModuleOp) -> None:
        args = self._args
        if args.mlir_print_ir_before_all or _is_among(step, args.mlir_print_ir_before):
            self._show(step, "Before {}", printed(module, args))
        if args.mlir_print_ir_after_change:
            self._before = printed(module, args)

    def after(self, step: ModulePass, module: ModuleOp) -> None:
        args = self._args
        if args.print_between_passes:
            print(f"// IR after {step.name}\n{printed(module, args)}", file=sys.stderr)
        only_failures = args.mlir_print_ir_after_failure and not args.mlir_print_ir_after_change
        if not self._follows(step) or only_failures:
            return
        if (text := printed(module, args)) != self._before:
            self._show(step, "After {}", text)

    def failed(self, step: ModulePass, module: ModuleOp) -> None:
        if self._follows(step):
            try:
                text = printed(module, self._args)
            except Exception as error:  # a pass that failed half way may leave anything
                text = f"// The IR cannot be printed: {error!r}\n"
            self._show(step, "After {} Failed", text)

    def _follows(self, step: ModulePass) -> bool:
        named = self._args.mlir_print_ir_after
        every = self._args.mlir_print_ir_after_all or (self._filtered and not named)
        return every or _is_among(step, named)

    def _show(self, step: ModulePass, when: str, text: str) -> None:
        title = when.format(type(step).__name__)
        text = f"// -----// IR Dump {title} ({step.name}) //----- //\n{text}"
        if (folder := self._args.mlir_print_ir_tree_dir) is None:
            print(text, file=sys.stderr)
            return
        path = Path(folder, f"{self._written:02}_{file_name(step.name)}.mlir")
        self._written += 1
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise FusionError(f"cannot write {path}: {error.strerror}") from None


def _is_among(step: ModulePass, names: list[str]) -> bool:
    """`fuser-pipeline` runs as its passes, so it stands for them all."""
    return step.name in names or PIPELINE in names
