"""The caller's arguments, checked against the types that the program gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusermlir.errors import FusionError
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.library import Shape


def literal(value: Number, dtype: DType) -> Array:
    """The element of `dtype` nearest to `value`, decoded, with rank 0."""
    if dtype.kind is Kind.INTEGER:
        wrapped = np.array(int(value.real) % 2**64, np.uint64)
        return wrapped.astype(numpy_types.storage(dtype))
    if dtype.is_narrow:
        return np.asarray(numpy_types.convert(np.array(value, np.float64), DType.F64, dtype))
    return np.array(value, numpy_types.storage(dtype))


def stored(arguments: Sequence[Any], position: int, dtype: DType, shape: Shape) -> Array:
    """The argument at `position` as an array in its storage dtype. An array is not copied."""
    if position >= len(arguments):
        raise FusionError(f"input {position} is missing: got {len(arguments)} arguments")
    argument = arguments[position]
    if isinstance(argument, bool | int | float | complex):
        argument = numpy_types.encode(literal(argument, dtype), dtype)
    array = np.asarray(argument)
    if array.dtype != numpy_types.storage(dtype) or array.shape != shape:
        raise FusionError(
            f"input {position} should be {dtype}{list(shape)}, got {array.dtype}{list(array.shape)}"
        )
    return array
