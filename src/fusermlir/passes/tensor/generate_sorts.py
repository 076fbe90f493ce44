"""Replaces a library's sort or top-k of rows by ops that fuse."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import cast

from xdsl.ir import SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    CatOp,
    GatherOp,
    LibraryOp,
    PadOp,
    ReshapeOp,
    SortOp,
    coordinate,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, with_axis
from fusermlir.index import ONE, ZERO, Expr, Index, ceil_div, const
from fusermlir.passes.editing.rules import Replacement, Rules, TensorPass, sweep
from fusermlir.scalars.combiners import COMBINERS, TOPS
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.sort_keys import LONGEST_SORT, KeyFormat, key_format

_SELECTED_SHARE = 8  # a selection beats a sort if it keeps no more than one in this many
_CHUNKED_SHARE = 32  # and so do two sorts of chunks
_SHORTEST_CHUNK, _SHORTEST_CHUNKED, _FEWEST_CHUNKED = 8, 1024, 4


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

    def rank(self, x: SSAValue) -> tuple[SSAValue, SSAValue | None]:
        """An integer that is ordered as `x` is, and the sign of a float if that leaves it out."""
        build, (_, value_bits, low_bits) = self._build, self._form
        if not self._is_float:
            return x, None
        x = build.cast(x, self._dtype.widened)
        bits = build("to_bits", x)
        bits = build("where", build("isnan", x), build.constant((1 << self._sign) - 1, bits), bits)
        rank = self._flip_negative(bits)
        if not low_bits:
            return rank, None
        sign = self._apply("logical_right_shift", bits, self._sign)
        return build("add", self._shifted(rank, self._sign + 1 - value_bits), sign), sign

    def write(self, x: SSAValue, place: SSAValue) -> SSAValue:
        build, (dtype, _, low_bits) = self._build, self._form
        rank, sign = self.rank(x)
        key = build.cast(rank, dtype)
        if low_bits:
            low = self._apply("mul", build.cast(place, DType.I32), 2)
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


def _places(build: Builder, shape: Index, axis: int) -> SSAValue:
    return build.index(coordinate(axis), with_axis((ONE,) * len(shape), axis, shape[axis]))


def _chunk_for(length: int, count: int) -> int | None:
    """The length of the chunks that a row is best searched in: both sorts are then about alike."""
    long = length > LONGEST_SORT or length >= max(count * _CHUNKED_SHARE, _SHORTEST_CHUNKED)
    if count < _FEWEST_CHUNKED or not long:
        return None
    chunk = max(min(math.isqrt(length // count), LONGEST_SORT // count), _SHORTEST_CHUNK)
    return 1 << chunk.bit_length() - 1


@dataclass
class _Order:
    """Finds the first elements along an axis, in `falling` or rising order."""

    build: Builder
    sizes: Sizes
    axis: int
    falling: bool

    def first(
        self, x: SSAValue, wanted: Expr, picks: bool, positions: bool
    ) -> list[SSAValue] | None:
        """So many elements, and their positions. It `picks` them if they are few."""
        build, axis, whole = self.build, self.axis, shape_of(x)
        length, count = self.sizes.ceiling(whole[axis]), wanted.constant if picks else None
        chunk = _chunk_for(length, count) if count else None
        few = count and count <= TOPS[-1] and not chunk
        selects = count and few and (length > LONGEST_SORT or count * _SELECTED_SHARE <= length)
        picked = count if count and (selects or chunk) else LONGEST_SORT + 1
        form = key_format(dtype_of(x), length, picked, positions or bool(chunk))
        if form is None:
            return None
        codec, place = _Keys(build, dtype_of(x), form, self.falling), _places(build, whole, axis)
        if chunk:
            place = self._in_best_chunks(codec.rank(x)[0], form.value_bits, wanted, chunk)
            last = build.index(whole[axis] - 1)
            inside = build("minimum", place, last)
            axes = tuple(-1 if other == axis else other for other in range(len(whole)))
            x = build.make(GatherOp, [x, inside], shape_of(place), axes=axes)
        # Keys are made so that the wanted end is the greatest if they fall, and the least if not.
        keys, turned = codec.write(x, place), self.falling != bool(selects)
        keys = build("bitwise_not", keys) if turned else keys
        if chunk:
            worst = build.constant(form.dtype.limits[1], keys)
            keys = build("where", build("gt", place, last), worst, keys)
        if selects:
            keys = _greatest(build, keys, axis, picked)
        else:
            keys = build.make(SortOp, [keys], shape_of(x), combiner="min", axes=(axis,))
            keys = build.slice(keys, (ZERO,) * len(whole), with_axis(whole, axis, wanted))
        return codec.read(build("bitwise_not", keys) if turned else keys)

    def _in_best_chunks(self, rank: SSAValue, bits: int, wanted: Expr, chunk: int) -> SSAValue:
        """The places of the chunks whose best elements are best. They hold all that are wanted."""
        build, axis, whole = self.build, self.axis, shape_of(rank)
        combiner, rank = "max" if self.falling else "min", build.cast(rank, DType.I32)
        count = self.sizes.facts.simplify(ceil_div(whole[axis], chunk))
        if count * chunk is not whole[axis]:
            worst = build.constant(COMBINERS[combiner].identity(DType.I32)[0], rank)
            padded = with_axis(whole, axis, count * chunk)
            rank = build.make(PadOp, [rank, worst], padded, before=(ZERO,) * len(whole))
        chunks = build.make(ReshapeOp, [rank], with_axis(whole, axis, count, const(chunk)))
        (best,) = build.reduce(combiner, [chunks], [axis + 1])
        found = self.first(build.cast(best, DType.I16) if bits <= 16 else best, wanted, True, True)
        assert found is not None
        starts = build("mul", found[1], build.constant(chunk, found[1]))
        starts = build.make(ReshapeOp, [starts], with_axis(whole, axis, wanted, ONE))
        steps = _places(build, with_axis(whole, axis, wanted, const(chunk)), axis + 1)
        places = build("add", starts, steps)
        return build.make(ReshapeOp, [places], with_axis(whole, axis, wanted * chunk))


def _generate(sizes: Sizes, op: LibraryOp, build: Builder) -> Replacement:
    if op.function.data not in ("argsort", "sort", "topk") or len(op.inputs) > 1:
        return None
    options = dict(op.options.data)
    axis = cast("int", options["dim"])
    order = _Order(build, sizes, axis, bool(options.get("descending", options.get("largest"))))
    positions = op.results[-1].first_use is not None or bool(options.get("stable"))
    wanted = shape_of(op.results[0])[axis]
    found = order.first(op.inputs[0], wanted, op.function.data == "topk", positions)
    return found and found[-len(op.results) :]


class GenerateSorts(TensorPass):
    """Sort rows of up to 8192 elements on chip, and pick up to 1024 of a much longer row.

    Each element becomes one integer key, with its position if that is wanted. Picking up to 32 is a
    reduction whose state is the best keys so far. To pick 4 or more from a long row, only the
    chunks with the best maxima are searched. What needs over 64 bits stays with the library.
    """

    name = "generate-sorts"

    def run_on(self, program: ProgramOp) -> None:
        if any(isinstance(op, LibraryOp) for op in program.block.ops):
            rule = partial(_generate, Sizes(program))
            sweep(program, Rules(program, {LibraryOp: [rule]}), revisit=False)
