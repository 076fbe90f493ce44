"""Bounds on the integers that stages compute, from the constants and clamps on their way."""

from __future__ import annotations

import operator
from itertools import product

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.types import dtype_of
from fusermlir.scalars.dtypes import Kind

Range = tuple[float, float]  # both ends belong to it

# Their extremes lie at the corners of their operands' ranges.
_MONOTONE = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
    "clamp": lambda x, low, high: min(max(x, low), high),
    "cast": lambda x: x,
}


def value_ranges(kernel: fiter.KernelOp) -> dict[SSAValue, Range]:
    """For those integers that are known better than by their dtype."""
    ranges: dict[SSAValue, Range] = {}
    for op in kernel.block.ops:
        if not isinstance(op, fiter.ConstantOp | fiter.MapOp):
            continue
        if (dtype := dtype_of(op.result)).kind is not Kind.INTEGER:
            continue
        if isinstance(op, fiter.ConstantOp):
            ranges[op.result] = (int(op.value.data.real),) * 2
            continue
        given = [ranges.get(value, dtype_of(value).limits) for value in op.inputs]
        corners = _corners(op.function.data, given)
        if corners and dtype.limits[0] <= min(corners) and max(corners) <= dtype.limits[1]:
            ranges[op.result] = min(corners), max(corners)
    return ranges


def _corners(function: str, given: list[Range]) -> list[float]:
    if function in _MONOTONE:
        return [_MONOTONE[function](*corner) for corner in product(*given)]  # type: ignore[operator]
    if function == "where":
        return [*given[1], *given[2]]
    if function == "bitwise_right_shift" and 0 <= given[1][0] == given[1][1] < 8:
        return [int(end) >> int(given[1][0]) for end in given[0]]
    if function in ("bitwise_and", "remainder") and given[1][0] > 0:
        return [0, given[1][1] - (function == "remainder")]
    return []
