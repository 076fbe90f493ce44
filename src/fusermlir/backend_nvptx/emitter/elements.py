"""Scalars in CUDA: their types, literals, casts and bits, and the functions applied to them."""

import math
import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from fusermlir.errors import FusionError
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.scalars.numpy_types import encode

_BUILT_IN = {DType.I32: "int", DType.F32: "float", DType.F64: "double"}


def c_type(dtype: DType) -> str:
    """The type that stores `dtype`; for a narrow float, its bits."""
    if dtype.kind is Kind.COMPLEX:
        raise FusionError(f"a kernel cannot hold {dtype}: run split-complex first")
    return _BUILT_IN.get(dtype, dtype.text)


def literal(value: Number, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.kind is Kind.INTEGER:
        return integer_literal(int(value.real), dtype)
    number = float(encode(float(value.real), dtype))
    if math.isfinite(number):
        return repr(number) if dtype is DType.F64 else f"{np.float32(number)!s}f"
    text = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return f"(double){text}" if dtype is DType.F64 else text


def integer_literal(value: int, dtype: DType) -> str:
    suffix = {DType.I64: "LL", DType.U64: "ULL"}.get(dtype, "")
    if dtype.itemsize >= 4 and value < 0 and value == dtype.limits[0]:
        return f"({value + 1}{suffix} - 1)"  # the digits alone would not fit
    return f"{value}{suffix}"


def tight(text: str) -> str:
    """`text`, in parentheses if it has a binary operator outside any."""
    if " " in text:
        depth = 0
        for character in text:
            depth += (character in "([") - (character in ")]")
            if character == " " and not depth:
                return f"({text})"
    return text


@cache
def spelling(function: str, operands: DType, result: DType) -> str:
    """How to write `function`, with `{0}`, `{1}`... for operands, of which the last is given."""
    if operands.is_narrow or result.is_narrow:
        raise FusionError("a kernel computes with no narrow float: run widen-floats first")
    if function == "cast":
        return _cast(operands, result)
    row, own = FUNCTIONS[function], c_type(operands)
    if operands not in row.cuda:
        remedy = "expand-composites" if row.expand else "split-complex"
        raise FusionError(f"CUDA has no {function} of {operands}: run {remedy} first")
    text = row.cuda[operands].replace("{T}", own)
    text = text.replace("{U}", "u64" if operands.itemsize == 8 else "u32")
    return text.replace("{f}", "f" if operands is DType.F32 else "")


def _cast(source: DType, target: DType) -> str:
    own = c_type(target)
    if source is target:
        return "{0}"
    if target is DType.BOOL:
        return "{0} != 0"
    if source.kind is Kind.INTEGER and source.itemsize == 1 and target is DType.F32:
        return f"{source}_to_f32({{0}})"
    if source.kind is not Kind.FLOAT or target.kind is Kind.FLOAT:
        return f"({own}){{0}}"
    # C leaves a value out of range undefined, while these saturate. Only f32 to i32 zeroes a NaN.
    to = {DType.I64: "ll", DType.U64: "ull"}.get(target, "int")
    text = f"__{c_type(source)}2{to}_rz({{0}})"
    if source is DType.F64 or target.itemsize == 8:
        text = f"{{0}} != {{0}} ? 0 : {text}"
    return text if target.itemsize >= 4 else f"({own}){tight(text)}"


def fill(template: str, operands: Sequence[str]) -> str:
    """`template` with its operands, in parentheses where they need them."""

    def operand(slot: re.Match[str]) -> str:
        text = operands[int(slot[1])]
        before, after = template[: slot.start()], template[slot.end() :]
        if template == slot[0] or (before.endswith(("(", ", ")) and after.startswith((")", ","))):
            return text
        return f"({text})" if before.endswith("-") and text.startswith("-") else tight(text)

    return re.sub(r"\{(\d+)\}", operand, template)


def from_bits(bits: str, dtype: DType) -> str:
    """The value of the element in the low bits of an unsigned word."""
    if dtype.is_narrow:
        return f"{dtype}_to_f32({bits})"
    if dtype.kind is Kind.FLOAT:
        return f"__uint_as_float({bits})" if dtype is DType.F32 else f"__longlong_as_double({bits})"
    return f"(u8){tight(bits)} != 0" if dtype is DType.BOOL else f"({c_type(dtype)}){tight(bits)}"


def to_bits(value: str, dtype: DType) -> str:
    """An unsigned word with the element in its low bits, and zeros above."""
    if dtype.is_narrow:
        return f"f32_to_{dtype}({value})"
    if dtype is DType.F32:
        return f"__float_as_uint({value})"
    if dtype is DType.F64:
        return f"(u64)__double_as_longlong({value})"
    unsigned = {1: "(u32)(u8)", 2: "(u32)(unsigned short)", 4: "(u32)", 8: "(u64)"}[dtype.itemsize]
    return unsigned + tight(value)
