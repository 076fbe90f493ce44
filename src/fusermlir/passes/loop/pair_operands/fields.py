"""Recognises the integers that are bit fields of a thread's registers, and bounds integers."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.loop.terms import Term
from fusermlir.dialects.atoms import WORD
from fusermlir.dialects.types import buffer_of
from fusermlir.index import Expr, Facts
from fusermlir.scalars.dtypes import DType, Kind

Span = tuple[float, float]  # the least and the greatest value


class Field(NamedTuple):
    """`width` bits of a buffer's `word`, from bit `first` on, followed by so many `zeros`."""

    buffer: SSAValue
    word: Expr
    first: int
    width: int
    signed: bool
    zeros: int = 0

    @property
    def span(self) -> Span:
        count = 1 << self.width + self.zeros
        return (-count // 2, count // 2 - 1) if self.signed else (0, count - 1)


def _fits(span: Span | None, dtype: DType) -> bool:
    """Whether `dtype` holds each whole number in `span`."""
    most = {DType.BF16: 1 << 8, DType.F16: 1 << 11, DType.F32: 1 << 24}.get(dtype, 0)
    low, high = dtype.limits if dtype.kind is Kind.INTEGER else (-most, most)
    return span is not None and low <= span[0] and span[1] <= high


def holds_whole(term: Term, dtype: DType) -> bool:
    """Whether it is always a whole number that `dtype` holds."""
    return _fits(span_of(term), dtype)


def _converts_to(term: Term) -> DType | None:
    rounded = (t for t in DType if term.function == f"round_to_{t}")
    return term.dtype if term.function == "cast" else next(rounded, None)


def uncast(term: Term) -> Term:
    """Without the conversions that do not change it."""
    while (dtype := _converts_to(term)) and holds_whole(term.operands[0], dtype):
        term = term.operands[0]
    return term


def number_of(term: Term) -> float | None:
    term = uncast(term)
    return term.detail if term.function == "constant" else None


def span_of(term: Term) -> Span | None:
    """None unless it is always a whole number."""
    if field := field_of(term):
        return field.span
    if (number := number_of(term)) is not None:
        return (number, number) if float(number).is_integer() else None
    term = uncast(term)
    if is_exact_sum(term):
        return _span_of_sum(term)
    mask = number_of(term.operands[1]) if term.function == "bitwise_and" else None
    if mask is not None and mask >= 0:
        return 0, mask
    return term.dtype.limits if term.dtype.kind is Kind.INTEGER else None


def _span_of_sum(term: Term) -> Span | None:
    a, b = map(span_of, term.operands)
    if a is None or b is None:
        return None
    return (a[0] + b[0], a[1] + b[1]) if term.function == "add" else (a[0] - b[1], a[1] - b[0])


def is_exact_sum(term: Term) -> bool:
    """Whether it adds or subtracts whole numbers, and neither wraps nor rounds."""
    return term.function in ("add", "sub") and _fits(_span_of_sum(term), term.dtype)


def field_of(term: Term) -> Field | None:
    if term.dtype.kind is not Kind.INTEGER:
        return None
    bits, signed = 8 * term.dtype.itemsize, not term.dtype.is_unsigned
    if term.function == "read":
        if not term.is_in_place or bits not in (8, 32):
            return None
        buffer, offset = term.detail
        each = WORD // term.dtype.itemsize
        word, place = (Facts().simplify(e) for e in (offset // each, offset % each))
        whole = not buffer_of(buffer).numel.offset * term.dtype.itemsize % WORD
        return (
            Field(buffer, word, place.offset * bits, bits, signed)
            if whole and not place.terms
            else None
        )
    field = field_of(term.operands[0]) if term.operands else None
    if field is None or term.function == "cast":
        return field if field and _fits(field.span, term.dtype) else None
    number = number_of(term.operands[-1])
    return None if number is None else _cut(field, term.function, int(number), bits, signed)


def _cut(field: Field, function: str, number: int, bits: int, signed: bool) -> Field | None:
    """What is left of it after a mask or a shift, in an integer of so many `bits`."""
    width, dropped = field.width, number - field.zeros
    if function == "bitwise_right_shift" and 0 <= dropped < width:
        return field._replace(first=field.first + dropped, width=width - dropped, zeros=0)
    if field.zeros:
        return None
    if function == "bitwise_left_shift" and width == bits and 0 <= number < bits:
        return field._replace(width=width - number, zeros=number, signed=signed)
    if function == "bitwise_and" and 0 < number < 1 << width and not number & number + 1:
        return field._replace(width=number.bit_length(), signed=False)
    return None
