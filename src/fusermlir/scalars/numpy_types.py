"""Element types in NumPy, which has no bfloat16 and no 8-bit floats.

An array is either *storage*, the bytes in memory, or *values*, which is what is computed with. The
two differ only for narrow floats, whose values are float32.
"""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from fusermlir.scalars.dtypes import DType, Kind

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_BITS = {dtype: f"uint{8 * dtype.itemsize}" for dtype in DType if dtype.is_narrow}
_STORAGE: dict[DType, np.dtype[Any]] = {
    dtype: np.dtype(_BITS.get(dtype, dtype.long_name)) for dtype in DType
} | {DType.F16: np.dtype("float16")}


def storage(dtype: DType) -> np.dtype[Any]:
    """How NumPy holds `dtype` in memory: bf16 and the 8-bit floats as their bits."""
    return _STORAGE[dtype]


def decode(raw: Any, dtype: DType) -> Array:
    """The values that `raw` stores."""
    raw = np.asarray(raw)
    if dtype is DType.BF16:
        return np.asarray(raw.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype.is_narrow and dtype.itemsize == 1:
        return np.asarray(_byte_values(dtype)[raw])
    return np.asarray(raw, _STORAGE[dtype.widened])


def encode(values: Any, dtype: DType) -> Array:
    """The storage nearest to `values`. As in torch, a narrow float is reached through float32."""
    with np.errstate(all="ignore"):
        wide = np.asarray(values).astype(_STORAGE[dtype.widened], copy=False)
        if not dtype.is_narrow:
            return wide
        return np.asarray(_ENCODERS[dtype](wide)).astype(_STORAGE[dtype], copy=False)


def convert(values: Any, source: DType, target: DType) -> Array:
    """The `cast` function, from values to values."""
    values = np.asarray(values, _STORAGE[source.widened])
    if source.kind is Kind.COMPLEX and target.kind in (Kind.INTEGER, Kind.FLOAT):
        values = values.real
    if source.kind >= Kind.FLOAT and target.kind is Kind.INTEGER:
        # Smaller integers are reached through i32, so that -1.0 is 255 as a u8, as in torch.
        values = _truncate(values, target if target.itemsize == 8 else DType.I32)
    return decode(encode(values, target), target)


def _truncate(values: Array, target: DType) -> Array:
    low, high = target.limits
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        too_high = wide >= float(high + 1)
        inside = np.where(too_high | np.isnan(wide), 0.0, np.maximum(wide, float(low)))
    return np.where(too_high, np.array(high, _STORAGE[target]), inside.astype(_STORAGE[target]))


@cache
def _byte_values(dtype: DType) -> Array:
    codes = np.arange(256, dtype=np.uint16)
    with np.errstate(all="ignore"):
        if dtype is DType.F8E5M2:
            return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
        if dtype is DType.F8E8M0:
            return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0)).astype(np.float32)
    exponent, fraction = codes >> 3 & 15, codes & 7
    size = np.where(exponent == 0, fraction * 2.0, (8 + fraction) * 2.0**exponent) / 1024
    size = np.where(codes & 127 == 127, np.nan, size)
    return np.where(codes < 128, size, -size).astype(np.float32)


def _to_bf16(values: Array) -> Array:
    bits, sixteen = values.view(np.uint32), np.uint32(16)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> sixteen & np.uint32(1))) >> sixteen
    return np.where(np.isnan(values), np.uint32(0x7FC0), rounded)


def _to_byte(values: Array, fraction_bits: int, least_exponent: int, last_code: int) -> Array:
    size = np.fmin(np.abs(values).astype(np.float64), 2.0**20)
    exponent = np.frexp(np.maximum(size, 2.0**least_exponent))[1] - 1
    steps = np.rint(np.ldexp(size, fraction_bits - exponent))
    code = np.minimum((exponent - least_exponent) * 2**fraction_bits + steps, last_code)
    return np.asarray(np.where(np.isnan(values), 127, code) + np.signbit(values) * 128)


def _to_e8m0(values: Array) -> Array:
    size = values.view(np.uint32).astype(np.int64) & 0x7FFFFFFF
    # Halfway goes up, but code 0 stands for 2^-127 itself.
    return np.where(size <= 0x400000, 0, np.minimum((size + 0x400000) >> 23, 255))


_ENCODERS: dict[DType, Any] = {
    DType.F16: lambda values: values.astype(np.float16),
    DType.BF16: _to_bf16,
    DType.F8E4M3: lambda values: _to_byte(values, 3, -6, 0x7E),  # has no infinity: saturates
    DType.F8E5M2: lambda values: _to_byte(values, 2, -14, 0x7C),
    DType.F8E8M0: _to_e8m0,
}
