"""Seeded input tensors, in every layout that a caller can pass."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from fusermlir.frontend.data_types import DataType, element_type
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.numpy_types import Array

NEEDS_TORCH = (DType.BF16, DType.F8E4M3, DType.F8E5M2, DType.F8E8M0)
_LINE = 64  # `offset` counts from an address that is a multiple of this


@dataclass(frozen=True, repr=False)
class Input:
    """A tensor by its description. By default it is dense, row-major and aligned."""

    dtype: DataType
    shape: tuple[int, ...]
    seed: int = 0
    # Values.
    coarse: bool = False  # multiples of 1/4, which tie often and add up exactly
    nans: bool = False
    below: int | None = None  # indices into an axis of this extent, some from its end
    distinct: bool = False  # the indices do not repeat
    # Layout.
    order: tuple[int, ...] = ()  # the axes, from the outermost in memory
    step: int = 1  # the innermost stride
    gap: int = 0  # elements after each run of the innermost axis
    overlapping: bool = False  # the two innermost axes have one stride
    expanded: tuple[int, ...] = ()  # axes of stride 0
    flipped: tuple[int, ...] = ()  # axes of negative stride, which only NumPy has
    offset: int = 0  # elements before the lowest address

    def __repr__(self) -> str:
        own = [
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(self)
            if field.default not in (MISSING, getattr(self, field.name))
        ]
        return f"Input({', '.join([repr(self.dtype), str(self.shape), *own])})"

    def strides(self) -> list[int]:
        strides, step = [0] * len(self.shape), self.step
        inside_out = reversed(self.order or range(len(self.shape)))
        for depth, axis in enumerate(a for a in inside_out if a not in self.expanded):
            strides[axis] = step
            if depth or not self.overlapping:
                step = step * max(self.shape[axis], 1) + (0 if depth else self.gap)
        return strides

    def memory(self, *, filled: bool = True) -> Array:
        """Fresh, aligned storage for the tensor. If `filled`, its gaps have values too."""
        dtype = element_type(self.dtype)
        ends = (max(n - 1, 0) * s for n, s in zip(self.shape, self.strides(), strict=True))
        count = self.offset + sum(ends) + 1
        raw = np.empty(count * dtype.itemsize + _LINE, np.uint8)
        skew = -raw.ctypes.data % _LINE
        memory = raw[skew : skew + count * dtype.itemsize].view(numpy_types.storage(dtype))
        if not filled:
            return memory
        random = np.random.default_rng(self.seed)
        memory[:] = numpy_types.encode(self._values(random, dtype, count), dtype)
        if self.distinct:
            view = self.view(memory)
            view[...] = random.permutation(self.below or 0)[: view.size].reshape(view.shape)
        return memory

    def _values(self, random: np.random.Generator, dtype: DType, count: int) -> Array:
        if self.below:
            return random.integers(-self.below, self.below, count)
        if dtype.kind is Kind.BOOL:
            return random.random(count) < 0.5
        if dtype.kind is Kind.INTEGER:
            return random.integers(0 if dtype.is_unsigned else -100, 100, count)
        parts = random.normal(0, 1.5, (2 if dtype.kind is Kind.COMPLEX else 1, count))
        if self.coarse:
            parts = np.rint(parts * 4) / 4
        if self.nans:
            parts[0, random.integers(0, count, 1 + (count > 100))] = np.nan
        return np.asarray(parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0])

    def view(self, memory: Array) -> Array:
        strides = [stride * memory.itemsize for stride in self.strides()]
        view = np.lib.stride_tricks.as_strided(memory[self.offset :], self.shape, strides)
        return np.flip(view, self.flipped) if self.flipped else view


class Arrays:
    """The kind of array that a fusion is called with: NumPy's, or torch's on a device."""

    def __init__(self, *, torch: bool = False, device: str = "sim", filled: bool = True) -> None:
        self._filled = filled
        self._device = None if not torch else "cuda" if device == "cuda" else "cpu"

    def place(self, spec: Input) -> tuple[Any, Any]:
        """The tensor's whole memory, and the tensor."""
        memory = spec.memory(filled=self._filled)
        if self._device is None:
            return memory, spec.view(memory)
        import torch

        placed = torch.from_numpy(memory.view(np.uint8)).to(self._device)
        placed = placed.view(getattr(torch, spec.dtype.value))
        return placed, placed.as_strided(spec.shape, spec.strides(), spec.offset)

    def stored(self, array: Any, dtype: DType) -> Array:
        """An array of this kind on the host, in its storage dtype."""
        if self._device is None:
            return np.asarray(array)
        import torch

        if dtype in NEEDS_TORCH:
            array = array.view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
        return np.asarray(array.cpu().numpy()).view(numpy_types.storage(dtype))
