"""One specialisation as data: its `fgpu` text and its binaries. The plan is read off the text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp, UnknownLoc
from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import Binary
from fusermlir.backend_nvptx.driver import Device
from fusermlir.dialects import gpu
from fusermlir.dialects.scalar import ApplyOp
from fusermlir.dialects.tensor import MapOp
from fusermlir.dialects.text import InvalidIR, parse_module, print_module
from fusermlir.errors import FusionError
from fusermlir.index import Guard
from fusermlir.runtime.launch.launcher import Function
from fusermlir.runtime.saved.archive import Reader, Writer
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.runtime.specialise.layouts import only_program
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.scalars import defined
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.settings import Settings

_FOR_ONE_GPU = re.compile(r"(?m)^\.target sm_\d+[a-z]")  # PTX that no later GPU runs


class SavedText(NamedTuple):
    """IR that another process can parse: it brings the user's own functions along."""

    text: str
    functions: Mapping[str, str]  # the CUDA of each
    origin: str = "<saved>"

    @staticmethod
    def of(module: ModuleOp) -> SavedText:
        module, functions = module.clone(), {}
        for op in module.walk():
            if not isinstance(op, gpu.FaultOp):  # whose message cites the line
                op.location = UnknownLoc()
            if isinstance(op, ApplyOp | MapOp) and FUNCTIONS[op.function.data].template:
                functions[op.function.data] = FUNCTIONS[op.function.data].template
        text = print_module(module, locations=True).replace(" loc(unknown)\n", "\n")
        return SavedText(text, functions)

    def parse(self) -> ModuleOp:
        for name, cuda in self.functions.items():
            try:
                defined.define(name, None, cuda)
            except FusionError as error:
                raise FusionError(f"{self.origin} defines {name!r}, but {error}") from None
        try:
            return parse_module(self.text, self.origin)
        except InvalidIR as error:
            raise FusionError(f"this file is damaged, or too new: {error}") from None

    def write(self, writer: Writer, name: str) -> None:
        writer.add(name, self.text)
        writer.manifest.setdefault("functions", {}).update(self.functions)

    @staticmethod
    def read(reader: Reader, name: str) -> SavedText:
        functions = {str(key): str(cuda) for key, cuda in reader.manifest["functions"].items()}
        return SavedText(reader.read(name).decode(), functions, f"{reader.path}/{name}")


class SavedCode(NamedTuple):
    ir: SavedText
    binaries: tuple[Binary, ...]  # of each launch
    assumed: Guard = ()  # some of what the text assumes, by which it can be passed over unparsed

    @staticmethod
    def of(compilation: Compilation) -> SavedCode:
        if isinstance(compilation, SavedCompilation):
            return compilation.saved
        module = compilation.module  # whose binaries these must be, and not those of a stored plan
        binaries = tuple(binary for _, binary in compilation._assemble())
        assumed = (*compilation.signature.assumed, *compilation.plan.assumed)
        return SavedCode(SavedText.of(module), binaries, tuple(dict.fromkeys(assumed)))

    def write(self, writer: Writer, folder: str) -> list[dict[str, int]]:
        """Gives its entry in the manifest."""
        self.ir.write(writer, f"{folder}/gpu.mlir")
        for number, binary in enumerate(self.binaries):
            writer.add(f"{folder}/{number}.cubin", binary.cubin)
            writer.add(f"{folder}/{number}.ptx", binary.ptx)
        return [{"registers": b.registers, "spill_bytes": b.spill_bytes} for b in self.binaries]

    @staticmethod
    def read(reader: Reader, folder: str, kernels: list[dict[str, int]]) -> SavedCode:
        binaries = (
            Binary(
                reader.read(f"{folder}/{number}.cubin"),
                reader.read(f"{folder}/{number}.ptx").decode(),
                int(figures["registers"]),
                int(figures["spill_bytes"]),
                log="",
            )
            for number, figures in enumerate(kernels)
        )
        return SavedCode(SavedText.read(reader, f"{folder}/gpu.mlir"), tuple(binaries))


class SavedCompilation(Compilation):
    """Runs no pass, and never calls NVRTC."""

    def __init__(self, saved: SavedCode) -> None:
        self.saved, self._parsed = saved, saved.ir.parse()
        program = only_program(self._parsed)
        super().__init__(self._parsed.clone, program.target.data, program.example(), Settings())
        self.signature = Signature.of(program)
        if len(self.plan.launches) != len(saved.binaries):
            raise FusionError(f"{saved.ir.origin} is damaged: not each kernel has one binary")

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedCompilation, (self.saved,)

    @property
    def passes(self) -> list[ModulePass]:
        return []

    @cached_property
    def _lowered(self) -> ModuleOp:
        return self._parsed

    @cached_property
    def module(self) -> ModuleOp:
        return self._parsed

    def binaries(self) -> list[Binary]:
        return list(self.saved.binaries)

    def _check_fit(self, device: Device) -> None:
        """A later GPU compiles the PTX for itself. Each launch checks its threads and memory."""
        wanted, found = self.target, device.target
        cluster = max((step.cluster.offset for step in self.plan.launches), default=1)
        if found.arch < wanted.arch:
            lack = "is older"
        elif found.arch > wanted.arch and any(_FOR_ONE_GPU.search(b.ptx) for b in self.binaries()):
            lack = "lacks some of its instructions"
        elif found.cluster < min(cluster, wanted.cluster):
            lack = f"has no clusters of {cluster} blocks"
        else:
            return
        raise FusionError(
            f"{self.saved.ir.origin} was compiled for {wanted.name}, and GPU {device.index}"
            f" ({found.name}) {lack}: compile and save it for this GPU"
        )

    def _load(self, binaries: list[Binary], device: Device) -> list[Function]:
        if device.target.arch != self.target.arch:
            binaries = [replace(binary, cubin=b"") for binary in binaries]
        return super()._load(binaries, device)
