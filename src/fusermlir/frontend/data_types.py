"""The element types under nvFuser's names, and Python numbers as elements."""

import enum
import math

import numpy as np

from fusermlir.errors import FusionError
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType, Kind, Number


class DataType(enum.Enum):
    """An element type. Its value is the name that PyTorch and NumPy know it by."""

    Bool = "bool"
    Int8 = "int8"
    UInt8 = "uint8"
    Int16 = "int16"
    Int32 = "int32"
    Int = "int64"
    UInt64 = "uint64"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Half = "float16"
    BFloat16 = "bfloat16"
    Float = "float32"
    Double = "float64"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Index = "index"  # computed with as Int
    Null = "unspecified"
    Float4_e2m1fn = "float4_e2m1fn"  # the FP4 types are refused on use
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


DATA_TYPES = {dtype: DataType(dtype.long_name) for dtype in DType}
_ELEMENT_TYPES = {public: dtype for dtype, public in DATA_TYPES.items()} | {
    DataType.Index: DType.I64
}


def element_type(data_type: DataType) -> DType:
    if not isinstance(data_type, DataType):
        raise TypeError(f"expected a DataType, got {data_type!r}")
    if data_type is DataType.Null:
        raise FusionError("needs a dtype, got DataType.Null")
    if data_type not in _ELEMENT_TYPES:
        raise FusionError(f"{data_type} is not supported: fusermlir has no FP4")
    return _ELEMENT_TYPES[data_type]


def optional_element_type(data_type: DataType | None) -> DType | None:
    return None if data_type in (None, DataType.Null) else element_type(data_type)


def data_type_of(array_dtype: object) -> DataType:
    """Of a PyTorch, NumPy, CuPy or JAX dtype."""
    try:
        return DataType(str(array_dtype).removeprefix("torch."))
    except ValueError:
        raise FusionError(f"{array_dtype} is not a supported dtype") from None


def label(dtype: DType) -> str:
    """What messages call it."""
    return DATA_TYPES[dtype].name


def type_of_number(number: Number) -> DType:
    if isinstance(number, bool):
        return DType.BOOL
    if isinstance(number, int):
        if not -(2**63) <= number < 2**64:
            raise FusionError(f"{number} does not fit in 64 bits")
        return DType.I64 if number < 2**63 else DType.U64
    return DType.F64 if isinstance(number, float) else DType.C128


def literal(number: Number, dtype: DType) -> Number:
    """`number` as a constant of `dtype` spells it. Integers wrap; floats are rounded later."""
    if dtype.kind is Kind.BOOL:
        return bool(number)
    if dtype.kind is Kind.COMPLEX:
        return complex(number)
    if dtype.kind is Kind.FLOAT:
        return float(number.real)
    if not math.isfinite(number.real):
        raise FusionError(f"cannot convert {number} to {label(dtype)}")
    low, high = map(int, dtype.limits)
    return (int(number.real) - low) % (high - low + 1) + low


def converted(number: Number, dtype: DType) -> Number:
    """The element of `dtype` that `number` casts to."""
    number = literal(number, dtype)
    if dtype.kind <= Kind.INTEGER or dtype in (DType.F64, DType.C128):
        return number
    with np.errstate(all="ignore"):
        rounded: Number = numpy_types.convert(
            np.array([number]), type_of_number(number), dtype
        ).item()
    return rounded
