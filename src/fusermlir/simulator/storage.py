"""The host's memory: what inputs, allocations and call results occupy, and buffers over it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusermlir.dialects.types import Buffer
from fusermlir.index.layout import reach
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.library import Shape


class Layout(NamedTuple):
    """A buffer's type with numbers for its sizes."""

    dtype: DType
    shape: Shape
    strides: Shape
    align: int

    @classmethod
    def of(cls, buffer: Buffer, sizes: Mapping[str, int]) -> Layout:
        shape, strides = (tuple(int(n.evaluate(sizes)) for n in part) for part in buffer[1:3])
        return cls(buffer.dtype, shape, strides, buffer.align)

    def reach(self) -> tuple[int, int]:
        return reach(self.shape, self.strides)

    def is_dense(self) -> bool:
        step = 1
        for stride, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and stride:
                if stride != step:
                    return False
                step *= n
        return True


class Storage:
    """A run of bytes. What is known about it is kept by the *cell*, its smallest element."""

    def __init__(self, data: Array, cell: int, *, written: bool) -> None:
        self.bytes = data
        self.cell = cell
        self.cells = data.size // cell
        self.written = None if written else np.zeros(self.cells, bool)  # None: all of it
        self.owned: Array | None = None  # False in the gaps between an input's elements


class Window(NamedTuple):
    """A buffer: a layout over storage, from the byte `start`."""

    storage: Storage
    start: int
    layout: Layout

    @classmethod
    def allocate(cls, layout: Layout, cell: int) -> Window:
        low, stop = (end * layout.dtype.itemsize for end in layout.reach())
        return cls(Storage(np.zeros(stop - low, np.uint8), cell, written=False), -low, layout)

    @classmethod
    def over(cls, array: Array, layout: Layout, cell: int) -> Window:
        """The caller's own memory. `array` has the strides of `layout`."""
        if not array.size:
            return cls.allocate(layout, cell)
        low, stop = layout.reach()
        rising = array[(*(slice(None, None, -1 if s < 0 else 1) for s in layout.strides), None)]
        data = as_strided(rising, (stop - low,), (array.itemsize,)).view(np.uint8)
        window = cls(Storage(data, cell, written=True), -low * array.itemsize, layout)
        if not layout.is_dense():
            window.storage.owned = np.zeros(window.storage.cells, bool)
            window.flags(window.storage.owned)[...] = True
        return window

    def fits(self) -> bool:
        low, stop = (end * self.layout.dtype.itemsize for end in self.layout.reach())
        return low == stop or 0 <= self.start + low <= self.start + stop <= self.storage.bytes.size

    def array(self) -> Array:
        dtype, shape, strides, _ = self.layout
        if not math.prod(shape):
            return np.empty(shape, numpy_types.storage(dtype))
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, numpy_types.storage(dtype), self.storage.bytes, self.start, steps)

    def flags(self, flags: Array) -> Array:
        """One flag a cell of the storage, seen in this shape, with a last axis for the cells."""
        dtype, shape, strides, _ = self.layout
        each = dtype.itemsize // self.storage.cell
        if not math.prod(shape):
            return np.empty((*shape, each), bool)
        steps = [*(stride * each for stride in strides), 1]
        return np.ndarray((*shape, each), bool, flags, self.start // self.storage.cell, steps)

    def first_unwritten(self) -> list[int] | None:
        if self.storage.written is None or (written := self.flags(self.storage.written)).all():
            return None
        return [int(i) for i in np.unravel_index(np.argmin(written), written.shape)[:-1]]
