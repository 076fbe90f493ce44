"""Library calls, which the evaluator and the simulator both hand to their caller."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusermlir.dialects.base import describe
from fusermlir.dialects.host import CallOp
from fusermlir.dialects.tensor import LibraryOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.scalars.dtypes import DType, Number
from fusermlir.scalars.numpy_types import Array

Shape: TypeAlias = tuple[int, ...]

# (function, options, operands, their dtypes, the results' dtypes) -> results, in storage dtypes.
Library: TypeAlias = Callable[
    [str, dict[str, Number], list[Any], list[DType], list[DType]], Sequence[Any]
]


def call(
    library: Library | None, op: CallOp | LibraryOp, operands: list[Any], sizes: Mapping[str, int]
) -> list[Array]:
    name = op.function.data
    if library is None:
        raise FusionError(describe(op, f"{name} is a library call, and no library was given"))
    shapes = [tuple(n.evaluate(sizes) for n in shape_of(result)) for result in op.results]
    dtypes = [dtype_of(value) for value in op.operands]
    wanted = [dtype_of(value) for value in op.results]
    results = [
        np.asarray(r) for r in library(name, dict(op.options.data), operands, dtypes, wanted)
    ]
    if (found := [result.shape for result in results]) != shapes:
        raise FusionError(describe(op, f"{name} gave the shapes {found}, expected {shapes}"))
    return results
