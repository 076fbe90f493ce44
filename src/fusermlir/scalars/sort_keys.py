"""Integers that are ordered as torch orders elements: NaN last, and then by position.

A key holds an element's rank among the values of its dtype, then its position, and last its sign,
which only a zero needs. So nothing but keys has to be moved.
"""

from __future__ import annotations

from typing import NamedTuple

from fusermlir.scalars.dtypes import DType, Kind

LONGEST_SORT = 8192  # elements; a block holds a row in its registers
_MOST_PICKED = LONGEST_SORT // 8  # from a longer row: a chunk for each of them is sorted
_CHUNKS_PAY = 16  # times as many elements as are picked; with fewer, the library is faster

# The leading bits of a float32 that tell the values of a narrower float apart.
_FLOAT_BITS = {DType.BF16: 16, DType.F16: 19, DType.F32: 32, DType.F64: 64}


class KeyFormat(NamedTuple):
    dtype: DType
    value_bits: int
    low_bits: int  # for the position and the sign; 0 if equal elements need not be told apart


def key_format(dtype: DType, length: int, wanted: int, positions: bool) -> KeyFormat | None:
    """For the first `wanted` of a row of `length`. None if a library does that better."""
    if length > LONGEST_SORT and wanted > min(_MOST_PICKED, length // _CHUNKS_PAY):
        return None
    if dtype.kind is Kind.FLOAT:
        bits = _FLOAT_BITS.get(dtype, _FLOAT_BITS[DType.F16])
    else:
        bits = 8 * dtype.itemsize + (dtype.limits[0] == 0)
        positions |= dtype.itemsize < 8  # or else a key could be a negation: see `greater_key`
    low = (max(length - 1, 1).bit_length() + 1) * positions
    if bits + low > 64:
        return None
    return KeyFormat(DType.I32 if bits + low <= 32 else DType.I64, bits, low)
