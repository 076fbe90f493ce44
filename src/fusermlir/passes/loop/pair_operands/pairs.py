"""Builds two terms at once, as the halves of a word."""

from __future__ import annotations

from functools import cache

from xdsl.ir import SSAValue

from fusermlir.analysis.loop.terms import Opaque, Term
from fusermlir.dialects import loop
from fusermlir.dialects.atoms import WORD
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import ConstantOp
from fusermlir.dialects.types import dtype_of, scalar_type
from fusermlir.index import Expr
from fusermlir.passes.loop.pair_operands.fields import (
    Field,
    field_of,
    holds_whole,
    is_exact_sum,
    number_of,
    uncast,
)
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.numpy_types import convert, encode

_FRACTION_BITS = {DType.BF16: 7, DType.F16: 10}
_BOTH_HALVES = 0x10001
_SUMS = {"add": 1, "sub": -1}


class Pairs:
    def __init__(self, dtype: DType, build: Builder) -> None:
        self._dtype, self._build = dtype, build
        self._unit = 1 << _FRACTION_BITS[dtype]  # from here on, the last bit is worth 1
        self.has_fields = False
        self._scalar, self._word = cache(self._build_scalar), cache(self._build_word)
        self._joined, self._constant = cache(self._build_joined), cache(self._build_constant)

    def rounded(self, low: Term, high: Term) -> SSAValue:
        """Each as the nearest 16-bit float."""
        low, high = uncast(low), uncast(high)
        if word := self._fields(low, high, 0):
            return word
        function, operands = low.function, list(zip(low.operands, high.operands, strict=False))
        if low == high or function != high.function or not self._reads_fields(low):
            return self._joined(low, high)
        if function == f"round_to_{self._dtype}":
            return self.rounded(*operands[0])
        if function == "where" and low.operands[0] == high.operands[0]:
            choices = (self.rounded(*each) for each in operands[1:])
            return self._build("where", self._scalar(low.operands[0]), *choices)
        is_float = low.dtype is high.dtype is DType.F32
        if function in _SUMS and (is_float or (is_exact_sum(low) and is_exact_sum(high))):
            return self._sum(_SUMS[function], *operands)
        if function in ("mul", "fma") and is_float:
            a, b, *c = (self._exact(*each) for each in operands)
            return self._fma(a, b, c[0] if c else self._twice(-0.0))
        raise Opaque

    def _exact(self, low: Term, high: Term) -> SSAValue:
        for term in (low, high):
            number = number_of(term)
            is_narrow = term.dtype is self._dtype or term.function == f"round_to_{self._dtype}"
            is_narrow |= number is not None and convert(number, DType.F64, self._dtype) == number
            if not is_narrow and not holds_whole(term, self._dtype):
                raise Opaque
        return self.rounded(low, high)

    def _sum(self, sign: int, first: tuple[Term, Term], second: tuple[Term, Term]) -> SSAValue:
        number = number_of(second[0]) if second[0] == second[1] else None
        low, high = map(uncast, first)
        word = None if number is None else self._fields(low, high, sign * number)
        return word or self._fma(self._exact(*second), self._twice(sign), self._exact(*first))

    def _reads_fields(self, term: Term) -> bool:
        return field_of(term) is not None or any(map(self._reads_fields, term.operands))

    def _fields(self, low: Term, high: Term, plus: float) -> SSAValue | None:
        a, b = field_of(low), field_of(high)
        if a is None or b is None or (a.width, a.signed) != (b.width, b.signed) or a == b:
            return None
        sign_bit = a.signed << a.width - 1
        excess = self._unit + sign_bit - plus
        exact = float(convert(excess, DType.F64, self._dtype)) == excess and plus == int(plus)
        if a.zeros or b.zeros or 1 << a.width > self._unit or a.width > 8 or not exact:
            return None
        self.has_fields, build = True, self._build
        order = a.first // 8 * 0x11 + (WORD + b.first // 8) * 0x1100
        both = build("permute_bytes", self._shifted(a), self._shifted(b), self._integer(order))
        mask = self._integer(((1 << a.width) - 1) * _BOTH_HALVES)
        exponent = self._integer((self._bits(self._unit) | sign_bit) * _BOTH_HALVES)
        floats = build("masked_xor", both, mask, exponent)
        return self._fma(floats, self._twice(1), self._twice(-excess))

    def _shifted(self, field: Field) -> SSAValue:
        """Its word, moved so that the field starts a byte."""
        word, bits = self._word(field.buffer, field.word), field.first % 8
        return self._build("rotate_right", word, self._integer(bits)) if bits else word

    def _build_word(self, buffer: SSAValue, number: Expr) -> SSAValue:
        count = WORD // dtype_of(buffer).itemsize
        parts = [_load(self._build, buffer, number * count + at) for at in range(count)]
        return self._build("join_bytes", *parts) if count > 1 else parts[0]

    def _fma(self, *operands: SSAValue) -> SSAValue:
        return self._build(f"fma_pairs_{self._dtype}", *operands)

    def _bits(self, number: float) -> int:
        return int(encode(number, self._dtype).view("u2"))

    def _twice(self, number: float) -> SSAValue:
        return self._integer(self._bits(number) * _BOTH_HALVES)

    def _integer(self, bits: int) -> SSAValue:
        return self._constant(bits - (bits >> 31 << 32), DType.I32)

    def _build_constant(self, number: Number, dtype: DType) -> SSAValue:
        return self._build.add(ConstantOp, (), [scalar_type(dtype)], value=number).result

    def _build_joined(self, low: Term, high: Term) -> SSAValue:
        build, halves = self._build, []
        for value in map(self._scalar, (low, high)):
            is_whole = dtype_of(value).kind is not Kind.FLOAT
            halves.append(build.apply("cast", [value], DType.F32) if is_whole else value)
        return build(f"pair_{self._dtype}", *halves)

    def _build_scalar(self, term: Term) -> SSAValue:
        build = self._build
        if term.function == "constant":
            return self._constant(term.detail, term.dtype)
        if term.function == "test":
            return build.test(term.detail)
        if term.held:
            return _load(build, *term.held)
        if term.function == "read":
            raise Opaque
        return build.apply(term.function, list(map(self._scalar, term.operands)), term.dtype)


def _load(build: Builder, buffer: SSAValue, offset: Expr) -> SSAValue:
    kind = scalar_type(dtype_of(buffer).widened)
    return build.add(loop.LoadOp, [buffer], [kind], index=(offset,), flat=True).result
