"""`FUSERMLIR_DUMP=dir`: the IR after each pass, and the CUDA, in a folder for each compile."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects.host import programs
from fusermlir.dialects.text import print_module
from fusermlir.errors import FusionError
from fusermlir.passes.base import level_of


@dataclass
class Dump:
    module: ModuleOp
    folder: Path
    written: int = 0

    @classmethod
    def requested(cls, module: ModuleOp) -> Dump | None:
        """A dump that already holds the input, if the environment asks for one."""
        if not (root := os.environ.get("FUSERMLIR_DUMP")):
            return None
        title = next((program.title.data for program in programs(module)), "module")
        try:
            dump = cls(module, _fresh_folder(Path(root), file_name(title)))
        except OSError as error:
            raise FusionError(f"FUSERMLIR_DUMP: cannot write in {root}: {error.strerror}") from None
        dump.write_ir("input")
        return dump

    def write_ir(self, name: str) -> None:
        try:
            text = print_module(self.module, locations=True)
        except Exception as error:  # a pass that failed half way may leave anything
            text = f"// The IR cannot be printed: {error!r}\n"
        self._write(f"{file_name(name)}.mlir", text)

    def write_cuda(self) -> None:
        from fusermlir.backend_nvptx import emit_program

        for program in programs(self.module):
            if level_of(program) == "gpu":
                self._write(f"{file_name(program.title.data)}.cu", emit_program(program))

    def _write(self, name: str, text: str) -> None:
        path = self.folder / f"{self.written:02}-{name}"
        self.written += 1
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise FusionError(f"FUSERMLIR_DUMP: cannot write {path}: {error.strerror}") from None


def file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:64]


def _fresh_folder(root: Path, title: str) -> Path:
    """Threads and processes may share `root`: whoever makes a folder owns it."""
    root.mkdir(parents=True, exist_ok=True)
    numbers = count(len(os.listdir(root)))
    while True:
        folder = root / f"{next(numbers):03}-{title}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
