"""A fusion and its calls as plain data, which prints as a script."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fusermlir.frontend.data_types import DATA_TYPES, DataType
from fusermlir.frontend.definition import FusionDefinition
from fusermlir.fuzz.inputs import Input
from fusermlir.fuzz.schedules import draw_schedule
from fusermlir.scalars.dtypes import DType, Number

Extent: TypeAlias = tuple[int, ...]  # its value in each call
Shape: TypeAlias = tuple[Extent, ...]

VALUE_NAME = re.compile(r"\b[st]\d+\b")


@dataclass(frozen=True)
class Value:
    """An input, which has `arguments`, or else the result of `code`."""

    name: str
    dtype: DType
    shape: Shape = ()
    code: str = ""
    arguments: tuple[Input | Number, ...] = ()  # one for each call
    static: tuple[bool, ...] = ()  # which extents an input declares

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_scalar(self) -> bool:
        return self.name.startswith("s")

    def line(self) -> str:
        dtype = DATA_TYPES[self.dtype]
        if self.code:
            return f"{self} = {self.code}"
        if self.is_scalar:
            return f"{self} = fd.define_scalar(dtype={dtype!r})"
        shape = [n[0] if fixed else -1 for n, fixed in zip(self.shape, self.static, strict=True)]
        return f"{self} = fd.define_tensor({shape}, dtype={dtype!r})"


@dataclass(frozen=True)
class Case:
    values: tuple[Value, ...]
    outputs: tuple[str, ...]  # each is the arguments of an `add_output`
    calls: int
    torch: bool
    sms: int | None = None
    hand: int | None = None  # the seed of a hand schedule
    products: bool = False  # whether they are all generated
    arch: int | None = None  # of the simulated GPU
    choice: int | None = None  # among the schedulers' candidates
    compile_only: bool = False

    def pruned(self) -> Case:
        """Without the values that no output needs."""
        needed = set(VALUE_NAME.findall(" ".join(self.outputs)))
        for value in reversed(self.values):
            if value.name in needed:
                needed.update(VALUE_NAME.findall(value.code))
        return replace(self, values=tuple(v for v in self.values if v.name in needed))

    def fixed(self) -> Case:
        """Only its first call, with every size declared."""
        values = (replace(value, static=(True,) * len(value.static)) for value in self.values)
        return replace(self, values=tuple(values), calls=1)

    def arguments(self, call: int) -> list[Input | Number]:
        return [value.arguments[call] for value in self.values if value.arguments]

    def _definition(self) -> str:
        lines = [
            "ops = fd.ops",
            *(value.line() for value in self.values),
            *(f"fd.add_output({output})" for output in self.outputs),
        ]
        settings = 'products="generate"' * self.products
        return "\n    ".join([f"with FusionDefinition({settings}) as fd:", *lines])

    def define(self) -> FusionDefinition:
        scope: dict[str, Any] = {"FusionDefinition": FusionDefinition, "DataType": DataType}
        exec(compile(self._definition(), "<fusion>", "exec"), scope)
        fd: FusionDefinition = scope["fd"]
        if self.hand is not None:
            draw_schedule(fd, self.hand)
        return fd

    def script(self, device: str) -> str:
        options = f'device="{device}"' + ", torch=True" * self.torch
        options += f", sms={self.sms}" * (self.sms is not None)
        options += f", arch={self.arch}" * (self.arch is not None)
        options += f", passes=with_candidate({self.choice})" * (self.choice is not None)
        options += ", compile_only=True" * self.compile_only
        calls = (
            "".join(["inputs = [\n", *(f"    {given!r},\n" for given in self.arguments(call))])
            + f"]\ncheck(fd, inputs, {options})"
            for call in range(self.calls)
        )
        names, parts = "DataType, FusionDefinition", [self._definition()]
        if self.hand is not None:
            names += ", MemoryType, ParallelType"
            try:
                parts.append("\n".join(draw_schedule(replace(self, hand=None).define(), self.hand)))
            except Exception:  # drawing the schedule is what fails
                parts.append("from fusermlir.fuzz.schedules import draw_schedule")
                parts.append(f"draw_schedule(fd, {self.hand})")
        imports = f"from fusermlir import {names}\nfrom fusermlir.fuzz import Input, check"
        if self.choice is not None:
            imports += "\nfrom fusermlir.fuzz.candidates import with_candidate"
        return "\n\n".join([imports, *parts, *calls]) + "\n"
