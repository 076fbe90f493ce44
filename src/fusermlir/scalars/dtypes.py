"""Element types."""

import enum


class Kind(enum.IntEnum):
    """In promotion order."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DType(enum.Enum):
    BOOL = ("bool", "bool", Kind.BOOL, 1)
    I8 = ("i8", "int8", Kind.INTEGER, 1)
    U8 = ("u8", "uint8", Kind.INTEGER, 1)
    I16 = ("i16", "int16", Kind.INTEGER, 2)
    I32 = ("i32", "int32", Kind.INTEGER, 4)
    I64 = ("i64", "int64", Kind.INTEGER, 8)
    U64 = ("u64", "uint64", Kind.INTEGER, 8)
    F8E4M3 = ("f8e4m3", "float8_e4m3fn", Kind.FLOAT, 1)
    F8E5M2 = ("f8e5m2", "float8_e5m2", Kind.FLOAT, 1)
    F8E8M0 = ("f8e8m0", "float8_e8m0fnu", Kind.FLOAT, 1)
    F16 = ("f16", "float16", Kind.FLOAT, 2)
    BF16 = ("bf16", "bfloat16", Kind.FLOAT, 2)
    F32 = ("f32", "float32", Kind.FLOAT, 4)
    F64 = ("f64", "float64", Kind.FLOAT, 8)
    C64 = ("c64", "complex64", Kind.COMPLEX, 8)
    C128 = ("c128", "complex128", Kind.COMPLEX, 16)

    def __init__(self, text: str, long_name: str, kind: Kind, itemsize: int) -> None:
        self.text = text
        self.long_name = long_name  # as NumPy, ml_dtypes and torch all spell it
        self.kind = kind
        self.itemsize = itemsize
        # A narrow float is a storage format: it is computed with as float32.
        self.is_narrow = kind is Kind.FLOAT and itemsize < 4
        self.is_unsigned = text[0] == "u"

    @property
    def widened(self) -> "DType":
        return DType.F32 if self.is_narrow else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value; infinite for floats."""
        if self.kind is Kind.BOOL:
            return False, True
        if self.kind is not Kind.INTEGER:
            return float("-inf"), float("inf")
        count = 1 << 8 * self.itemsize
        return (0, count - 1) if self.is_unsigned else (-count // 2, count // 2 - 1)

    def __repr__(self) -> str:
        return self.text

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own hashes the name, in Python


DTYPES = {dtype.text: dtype for dtype in DType}

Number = bool | int | float | complex
