"""The tensors that a program is called with, described so that each run gets its own, alike."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# "learned" is a leaf that wants a gradient, and "computed" comes from one, so it may be changed.
Kind = Literal["plain", "learned", "computed", "buffer", "parameter"]


@dataclass(frozen=True, repr=False)
class Operand:
    """Operands of one `storage` share memory. It also seeds the values."""

    storage: int
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    kind: Kind = "plain"
    order: tuple[int, ...] | None = None  # of the axes, from the outermost
    offset: int = 0
    gap: int = 0  # elements after each innermost row
    expanded: int | None = None  # an axis of stride zero

    def __repr__(self) -> str:
        given = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if field.default not in (MISSING, getattr(self, field.name))
        ]
        return f"Operand({', '.join([str(self.storage), str(self.shape), *given])})"

    @property
    def strides(self) -> list[int]:
        strides, step, gap = [0] * len(self.shape), 1, self.gap
        for axis in reversed(self.order or range(len(self.shape))):
            if axis != self.expanded:
                strides[axis], step, gap = step, step * max(self.shape[axis], 1) + gap, 0
        return strides

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum(max(extent - 1, 0) * stride for extent, stride in steps)


class Arguments(NamedTuple):
    tensors: list[Tensor]
    storages: list[Tensor]  # whole, with what lies around and between the elements
    leaves: list[Tensor]  # those that want a gradient


def make_arguments(operands: Sequence[Operand], device: str) -> Arguments:
    storages: dict[int, Tensor] = {}
    tensors, leaves = list[Tensor](), list[Tensor]()
    for operand in operands:
        sharing = [other for other in operands if other.storage == operand.storage]
        if operand.storage not in storages:
            memory = _values(operand, max(other.end for other in sharing)).to(device)
            if operand.kind == "computed":
                leaves.append(memory.requires_grad_())
                memory = memory.clone()
            storages[operand.storage] = memory
        x = storages[operand.storage].as_strided(operand.shape, operand.strides, operand.offset)
        if operand.kind in ("learned", "parameter"):
            x = torch.nn.Parameter(x) if operand.kind == "parameter" else x.detach()
            leaves.append(x.requires_grad_())
        elif operand.kind != "computed" and len(sharing) == 1 and not operand.offset:
            x = x.detach()  # no view
        tensors.append(x)
    return Arguments(tensors, list(storages.values()), leaves)


def _values(operand: Operand, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(operand.storage)
    if operand.dtype.is_floating_point:
        return torch.randn(count, generator=generator).to(operand.dtype)
    low, high = (0, 2) if operand.dtype is torch.bool else (-4, 10)
    return torch.randint(low, high, [count], generator=generator).to(operand.dtype)
