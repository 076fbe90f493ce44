"""MLIR's types as ours. A signless integer is held as a signed one, and an `index` as an i64."""

from __future__ import annotations

from xdsl.dialects.builtin import DYNAMIC_INDEX, NoneAttr, TensorType
from xdsl.ir import Attribute

from fusermlir.scalars.dtypes import DType

_DTYPES = {
    **{"i1": DType.BOOL, "index": DType.I64, "ui8": DType.U8, "ui64": DType.U64},
    **{"i8": DType.I8, "i16": DType.I16, "i32": DType.I32, "i64": DType.I64},
    **{"si8": DType.I8, "si16": DType.I16, "si32": DType.I32, "si64": DType.I64},
    **{"f16": DType.F16, "bf16": DType.BF16, "f32": DType.F32, "f64": DType.F64},
    **{"f8E4M3FN": DType.F8E4M3, "f8E5M2": DType.F8E5M2},
    **{"complex<f32>": DType.C64, "complex<f64>": DType.C128},
}
MAX_RANK = 32


class Unsupported(Exception):
    """Why an op cannot be converted. Whoever knows the op adds its name and line."""


def dtype_for(type: Attribute) -> DType:
    """Of a scalar, or of the elements of a ranked tensor."""
    is_plain = isinstance(type, TensorType) and isinstance(type.encoding, NoneAttr)
    element = type.element_type if isinstance(type, TensorType) and is_plain else type
    if (dtype := _DTYPES.get(str(element))) is None:
        raise Unsupported(f"the type {type} is not supported")
    return dtype


def extents_of(type: Attribute) -> tuple[int | None, ...]:
    """`None` stands for `?`. A scalar has no extents."""
    shape = type.get_shape() if isinstance(type, TensorType) else ()
    if len(shape) > MAX_RANK:
        raise Unsupported(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    return tuple(None if extent == DYNAMIC_INDEX else extent for extent in shape)
