"""Floats inside an index expression, for sizes such as `floor(n * 0.75)`.

A float of any dtype is the integer that has the bits of the same number as a float64. The algebra
knows nothing about these functions, and only the host computes them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS, Function
from fusermlir.scalars.numpy_types import convert

_FLOATS = tuple(dtype for dtype in DType if dtype.kind is Kind.FLOAT)


def to_index(values: Any, dtype: DType) -> Any:
    """The integers that stand for these values, once they are rounded to `dtype`."""
    if dtype.kind is Kind.FLOAT:
        values = np.asarray(convert(values, DType.F64, dtype), np.float64).view(np.int64)
    return np.asarray(values, np.int64) if np.ndim(values) else int(values)


def from_index(integers: Any, dtype: DType) -> Any:
    """The values of `dtype` that these integers stand for."""
    if isinstance(integers, int):  # which has no bounds, as in a prover's trials
        integers = (integers + 2**63) % 2**64 - 2**63
    integers = np.asarray(integers, np.int64)
    if dtype.kind is Kind.FLOAT:
        return convert(integers.view(np.float64), DType.F64, dtype)
    return convert(integers, DType.I64, dtype)


def _cast(source: DType, target: DType, x: Any) -> Any:
    return to_index(convert(from_index(x, source), source, target), target)


def _apply(function: Function, dtype: DType, *operands: Any) -> Any:
    result = function.evaluate(*(from_index(x, dtype) for x in operands))
    return to_index(result, function.result_dtype([dtype]))


def float_functions() -> Iterator[tuple[str, int, Callable[..., Any]]]:
    """The name, arity and value of each: `f64_mul`, `f32_of_integer`, `i32_of_float` and so on."""
    for target in DType:
        if target.kind is not Kind.COMPLEX:
            yield f"{target}_of_float", 1, partial(_cast, DType.F64, target)
    for target in _FLOATS:
        yield f"{target}_of_integer", 1, partial(_cast, DType.I64, target)
    for name, function in FUNCTIONS.items():
        is_plain = not (function.selects or function.converts or function.template)
        for dtype in (DType.F32, DType.F64):
            is_real = function.result_dtype([dtype]).kind is not Kind.COMPLEX
            if is_plain and is_real and dtype in function.takes:
                yield f"{dtype}_{name}", function.arity, partial(_apply, function, dtype)
