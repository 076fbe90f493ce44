"""Replaces a library's sort or top-k of rows by ops that fuse."""

from __future__ import annotations

from functools import partial
from typing import cast

from xdsl.ir import SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import CatOp, LibraryOp, SortOp, coordinate
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, with_axis
from fusermlir.index import ONE, ZERO
from fusermlir.passes.editing.rules import Replacement, Rules, TensorPass, sweep
from fusermlir.scalars.combiners import TOPS
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.sort_keys import LONGEST_SORT, KeyFormat, key_format

_SELECTED_SHARE = 8  # a selection beats a sort if it keeps no more than one in this many


class _Keys:
    """Writes elements as keys, and reads them again."""

    def __init__(self, build: Builder, dtype: DType, form: KeyFormat, reverse: bool) -> None:
        self._build, self._dtype, self._form, self._reverse = build, dtype, form, reverse
        self._is_float = dtype.kind is Kind.FLOAT
        self._word = DType.I64 if dtype is DType.F64 else DType.I32
        self._sign = 8 * self._word.itemsize - 1

    def _apply(self, function: str, x: SSAValue, number: int) -> SSAValue:
        return self._build(function, x, self._build.constant(number, x))

    def _flip_negative(self, bits: SSAValue) -> SSAValue:
        """From sign and magnitude to two's complement, with -0.0 just below 0.0; and back."""
        flipped = self._apply("bitwise_xor", bits, (1 << self._sign) - 1)
        return self._build("where", self._apply("lt", bits, 0), flipped, bits)

    def write(self, x: SSAValue, axis: int) -> SSAValue:
        build, (dtype, value_bits, low_bits) = self._build, self._form
        sign = None
        if self._is_float:
            x = build.cast(x, self._dtype.widened)
            bits = build("to_bits", x)
            nan = build.constant((1 << self._sign) - 1, bits)
            bits = build("where", build("isnan", x), nan, bits)
            rank = self._flip_negative(bits)
            if low_bits:
                sign = self._apply("logical_right_shift", bits, self._sign)
                rank = build("add", self._shifted(rank, self._sign + 1 - value_bits), sign)
            x = rank
        key = build.cast(x, dtype)
        if low_bits:
            shape = shape_of(x)
            place = build.index(
                coordinate(axis) * 2, with_axis((ONE,) * len(shape), axis, shape[axis])
            )
            low = build.cast(place, DType.I32)
            low = low if sign is None else build("bitwise_or", low, build.cast(sign, DType.I32))
            low = self._apply("bitwise_xor", low, (1 << low_bits) - 1) if self._reverse else low
            high = self._apply("bitwise_left_shift", key, low_bits)
            key = build("bitwise_or", high, build.cast(low, dtype))
        return key

    def _shifted(self, x: SSAValue, by: int) -> SSAValue:
        return self._apply("bitwise_right_shift", x, by) if by else x

    def read(self, key: SSAValue) -> list[SSAValue]:
        """The elements, and their positions."""
        build, (_, value_bits, low_bits) = self._build, self._form
        low = self._apply("bitwise_and", key, (1 << low_bits) - 1)
        low = self._apply("bitwise_xor", low, (1 << low_bits) - 1) if self._reverse else low
        x = self._shifted(key, low_bits)
        if self._is_float and low_bits:
            size = build("abs", build.cast(x, self._word))
            size = self._apply("bitwise_left_shift", size, self._sign + 1 - value_bits)
            sign = self._apply("bitwise_left_shift", build.cast(low, self._word), self._sign)
            x = build("from_bits", build("bitwise_or", size, sign))
        elif self._is_float:
            x = build("from_bits", self._flip_negative(x))
        return [build.cast(x, self._dtype), build.cast(self._shifted(low, 1), DType.I64)]


def _greatest(build: Builder, keys: SSAValue, axis: int, count: int) -> SSAValue:
    top, shape = next(n for n in TOPS if n >= count), shape_of(keys)
    least = build.constant(dtype_of(keys).limits[0], keys)
    best = build.reduce(f"top{top}", [keys, *[least] * (top - 1)], [axis])[:count]
    others = [other for other in range(len(shape)) if other != axis]
    pieces = [build.broadcast(key, others, with_axis(shape, axis, ONE)) for key in best]
    return build.make(CatOp, pieces, with_axis(shape, axis, ONE * count), axis=axis)


def _generate(sizes: Sizes, op: LibraryOp, build: Builder) -> Replacement:
    if op.function.data not in ("argsort", "sort", "topk") or len(op.inputs) > 1:
        return None
    options, x = dict(op.options.data), op.inputs[0]
    axis, shape = cast("int", options["dim"]), shape_of(op.results[0])
    falling = bool(options.get("descending", options.get("largest")))
    positions = op.results[-1].first_use is not None or bool(options.get("stable"))
    length = sizes.ceiling(shape_of(x)[axis])
    count = shape[axis].constant if op.function.data == "topk" else None
    selects = (
        count and count <= TOPS[-1] and (length > LONGEST_SORT or count * _SELECTED_SHARE <= length)
    )
    form = key_format(dtype_of(x), length, count if count and selects else length, positions)
    if form is None:
        return None
    # Keys are made so that the wanted end is the greatest if they fall, and the least if not.
    codec = _Keys(build, dtype_of(x), form, reverse=falling)
    turned = falling != bool(selects)
    keys = codec.write(x, axis)
    keys = build("bitwise_not", keys) if turned else keys
    if count and selects:
        keys = _greatest(build, keys, axis, count)
    else:
        keys = build.make(SortOp, [keys], shape_of(x), combiner="min", axes=(axis,))
        keys = build.slice(keys, (ZERO,) * len(shape), shape)
    return codec.read(build("bitwise_not", keys) if turned else keys)[-len(op.results) :]


class GenerateSorts(TensorPass):
    """Sort rows of up to 8192 elements on chip, and pick up to 32 of a row of any length.

    Each element becomes one integer key, with its position if that is wanted. Picking is a
    reduction whose state is the best keys so far. What needs over 64 bits stays with the library.
    """

    name = "generate-sorts"

    def run_on(self, program: ProgramOp) -> None:
        if any(isinstance(op, LibraryOp) for op in program.block.ops):
            rule = partial(_generate, Sizes(program))
            sweep(program, Rules(program, {LibraryOp: [rule]}), revisit=False)
