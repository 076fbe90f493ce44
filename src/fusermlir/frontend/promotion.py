"""The dtype that mixed operands meet in.

Operands fall in three tiers: tensors with axes, 0-d tensors and scalars. Each tier is promoted on
its own, and a lower tier then counts only if its kind is higher. So a Double scalar leaves a Float
tensor Float, and makes an integer tensor Double.
"""

import enum
from collections.abc import Iterable

from fusermlir.scalars.dtypes import DType, Kind


class Tier(enum.IntEnum):
    SCALAR = 0
    ZERO_DIMENSIONAL = 1
    TENSOR = 2


def complex_of(dtype: DType) -> DType:
    return DType.C128 if dtype in (DType.F64, DType.C128) else DType.C64


def real_of(dtype: DType) -> DType:
    return {DType.C64: DType.F32, DType.C128: DType.F64}.get(dtype, dtype)


def floating(dtype: DType) -> DType:
    """What a function with a fractional result computes in."""
    return DType.F32 if dtype.kind < Kind.FLOAT else dtype.widened


def promote_pair(a: DType, b: DType) -> DType:
    if a is b:
        return a
    low, high = sorted((a, b), key=lambda dtype: (dtype.kind, dtype.itemsize))
    if high.kind is Kind.COMPLEX:
        return DType.C128 if low is DType.F64 else high
    if low.kind is not high.kind:
        return high
    if low.itemsize < high.itemsize:
        return high
    # Two formats of one width, neither of which holds the other.
    if high.kind is Kind.FLOAT:
        return DType.F32
    return DType.I16 if high.itemsize == 1 else DType.U64


def promote(operands: Iterable[tuple[Tier, DType]]) -> DType:
    tiers: dict[Tier, DType] = {}
    for tier, dtype in operands:
        tiers[tier] = promote_pair(tiers.get(tier, dtype), dtype)
    result, *lower = (tiers[tier] for tier in sorted(tiers, reverse=True))
    for dtype in lower:
        if dtype.kind is Kind.COMPLEX and result.kind is Kind.FLOAT:
            result = complex_of(result)
        elif dtype.kind > result.kind:
            result = dtype
    return result
