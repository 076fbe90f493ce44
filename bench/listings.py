"""Workloads as text: a Python function, whose annotations say how to make its inputs.

def scale(x: bf16([64, 32], strides=[1, 64]), rows: i64([16], below=64)):
    return x[rows] * 2
"""

import linecache
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.pools import POOLS
from bench.workloads import Workload

DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "b8": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    sizes: Sequence[int]
    strides: Sequence[int] | None = None  # contiguous by default
    offset: int = 0
    below: int = 2  # integers are from `least` up to this
    distinct: bool = False  # no integer comes again before all have come
    positive: bool = False  # floats are in [0.5, 1.5), and not normal
    least: int = 0

    def __str__(self) -> str:
        given = ((f.name, getattr(self, f.name), f.default) for f in fields(self)[2:])
        options = "".join(f", {name}={value}" for name, value, usual in given if value != usual)
        return f"{DTYPE_NAMES[self.dtype]}({list(self.sizes)}{options})"

    def make(self, device: torch.device | str) -> Tensor:
        if self.strides is None:
            memory = self._values(self.offset + math.prod(self.sizes), device)
            return memory[self.offset :].view(self.sizes)
        last = sum((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))
        memory = self._values(self.offset + last + 1, device)
        return memory.as_strided(self.sizes, self.strides, self.offset)

    def _values(self, count: int, device: torch.device | str) -> Tensor:
        memory = torch.empty(count, dtype=self.dtype, device=device)
        if memory.is_meta:
            return memory
        if self.dtype.is_floating_point:
            return memory.uniform_(0.5, 1.5) if self.positive else memory.normal_()
        if self.distinct:
            shuffled = torch.randperm(max(count, self.below), device=device)
            return memory.copy_(shuffled[:count] % self.below)
        return memory.random_(self.least, self.below)


def vocabulary() -> dict[str, object]:
    """The global names of a listing."""
    makers = {name: partial(Input, dtype) for name, dtype in DTYPES.items()}
    modules = {"torch": torch, "F": F, "aten": torch.ops.aten, "prims": torch.ops.prims}
    return {"inf": math.inf, "nan": math.nan, **modules, **makers, **POOLS}


def listing(name: str, inputs: dict[str, Input], body: Sequence[str]) -> str:
    parameters = (f"    {parameter}: {made}," for parameter, made in inputs.items())
    return "\n".join([f"def {name}(", *parameters, "):", *(f"    {line}" for line in body), ""])


def workload_of(name: str, family: str, text: str) -> Workload:
    # Dynamo looks a function's globals up by the name of its module.
    module = sys.modules[f"_listing_{name}"] = ModuleType(f"_listing_{name}")
    names, file = vars(module), f"<{name}>"
    names.update(vocabulary())
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    exec(compile(text, file, "exec"), names)
    inputs = list(names[name].__annotations__.values())

    def make(randn) -> list[Tensor]:
        device = randn(0).device
        return [x.make(device) for x in inputs]

    return Workload(name, family, names[name], make)
