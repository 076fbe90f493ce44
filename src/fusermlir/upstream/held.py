"""The large constants that a module holds for its program's last inputs, as arrays."""

from __future__ import annotations

import math

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, DenseIntOrFPElementsAttr, DictionaryAttr, ModuleOp
from xdsl.ir import Attribute

from fusermlir.dialects import host, tensor
from fusermlir.dialects.types import dtype_of
from fusermlir.dialects.upstream import CONSTANTS
from fusermlir.errors import FusionError
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array, storage


def held_arrays(module: ModuleOp, program: host.ProgramOp) -> dict[int, Array]:
    """By the position of their inputs, and in storage dtype."""
    held = module.attributes.get(CONSTANTS, DictionaryAttr({}))
    data = (
        held.data.get(program.title.data, ArrayAttr([]))
        if isinstance(held, DictionaryAttr)
        else None
    )
    ops = (op for op in program.block.ops if isinstance(op, tensor.InputOp | host.InputOp))
    dtypes = {op.position.data: dtype_of(op.result) for op in ops}
    if not isinstance(data, ArrayAttr) or len(data) > len(dtypes):
        raise FusionError(f"{CONSTANTS} must give a program's title a list for its last inputs")
    positions = sorted(dtypes)[len(dtypes) - len(data) :]
    return {n: _array(each, n, dtypes[n]) for n, each in zip(positions, data, strict=True)}


def _array(data: Attribute, position: int, dtype: DType) -> Array:
    if not isinstance(data, DenseIntOrFPElementsAttr):
        raise FusionError(f"{CONSTANTS}: the data of input {position} is not in the file")
    shape, raw = data.get_shape(), data.data.data
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise FusionError(f"{CONSTANTS}: input {position} is {dtype}, but its data is {data.type}")
    if dtype is DType.BOOL:  # any byte but 0 is true
        return np.frombuffer(raw, np.uint8).reshape(shape).astype(bool)
    return np.frombuffer(raw, storage(dtype)).reshape(shape).copy()  # aligned, and writable
