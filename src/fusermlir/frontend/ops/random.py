"""Random numbers: Philox4x32-10, keyed on the logical element and so on no schedule.

With `rng_seed` and `rng_offset`, the values are a function of those two and the shape. Without
them each call draws a seed, and each op of the fusion has its own stream.
"""

import math
from collections.abc import Sequence

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType, element_type
from fusermlir.frontend.handles import Extent, Scalar, ScalarLike, Tensor
from fusermlir.frontend.ops.family import ORDERED, expect_kind
from fusermlir.frontend.ops.pointwise import PointwiseOps
from fusermlir.frontend.recording import recorded
from fusermlir.index import Index, dense_strides, dot
from fusermlir.scalars.dtypes import DType, Kind

_WORDS_PER_COUNTER = 4


class RandomOps(PointwiseOps):
    def _words(
        self, shape: Index, count: int, seed: Extent | None, offset: Extent | None
    ) -> list[Tensor]:
        """`count` independent 32-bit words for each element."""
        graph = self._graph
        if (seed is None) != (offset is None):
            raise FusionError("give both rng_seed and rng_offset, or neither")
        if seed is None:
            key = list(graph.random_stream())
        else:
            given = self._scalar(seed), self._scalar(offset)
            for scalar in given:
                expect_kind("rng_seed and rng_offset", scalar._dtype, Kind.INTEGER)
            key = [scalar._as(DType.I64) for scalar in given]
        element = dot([ft.coordinate(axis) for axis in range(len(shape))], dense_strides(shape))
        sharing = _WORDS_PER_COUNTER // count
        counter = graph.index(element // sharing, shape)
        lanes = (graph.index(element % sharing * count + word, shape) for word in range(count))
        return [self._wrap(graph.apply("philox", *key, counter, lane)) for lane in lanes]

    def _fractions(
        self, shape: Index, dtype: DType, count: int, seed: Extent | None, offset: Extent | None
    ) -> list[Tensor]:
        """`count` tensors uniform in [0, 1), with as many random bits as `dtype` computes with."""
        expect_kind("the result", dtype, Kind.FLOAT)
        if dtype is not DType.F64:
            # Through Int32, whose conversion to Float is the cheap one.
            tops = (word >> 8 for word in self._words(shape, count, seed, offset))
            narrowed = (self._graph.cast(top._as(DType.I32), DType.F32) for top in tops)
            return [self._wrap(top) * 2.0**-24 for top in narrowed]
        words = self._words(shape, 2 * count, seed, offset)
        pairs = zip(words[::2], words[1::2], strict=True)
        return [((high << 21) | (low >> 11)) * 2.0**-53 for high, low in pairs]

    def _real(self, what: str, argument: ScalarLike) -> Scalar:
        scalar = self._scalar(argument)
        expect_kind(what, scalar._dtype, *ORDERED)
        return scalar

    def _scaled(self, x: Tensor, scale: Scalar, shift: Scalar) -> Tensor:
        if scale._constant != 1:
            x = x * scale
        return x if shift._constant == 0 else x + shift

    @recorded
    def uniform(
        self,
        minval: ScalarLike,
        maxval: ScalarLike,
        shape: Sequence[Extent],
        dtype: DataType = DataType.Float,
        *,
        rng_seed: Extent | None = None,
        rng_offset: Extent | None = None,
    ) -> Tensor:
        """From `minval` up to, but never at, `maxval`."""
        element = element_type(dtype)
        (unit,) = self._fractions(self._new_shape(shape), element, 1, rng_seed, rng_offset)
        low, high = self._real("minval", minval), self._real("maxval", maxval)
        if (low._constant, high._constant) == (0, 1):
            if not element.is_narrow:
                return unit
        else:
            span = self._convert(high, element.widened) - self._convert(low, element.widened)
            unit = self._scaled(unit, span, low)
        rounded = self._wrap(unit._as(element))
        reached = self.eq(rounded, self._convert(high, element))
        result: Tensor = self.where(reached, self._convert(low, element), rounded)
        return result

    @recorded
    def normal(
        self,
        mean: ScalarLike,
        std: ScalarLike,
        shape: Sequence[Extent],
        dtype: DataType = DataType.Float,
        *,
        rng_seed: Extent | None = None,
        rng_offset: Extent | None = None,
    ) -> Tensor:
        element = element_type(dtype)
        radial, turn = self._fractions(self._new_shape(shape), element, 2, rng_seed, rng_offset)
        # Box and Muller's transform; 1 - radial is never 0.
        standard = self.sqrt(-2 * self.log(1 - radial)) * self.cos(turn * (2 * math.pi))
        scaled = self._scaled(standard, self._real("std", std), self._real("mean", mean))
        return self._wrap(scaled._as(element))

    @recorded
    def rand_like(
        self, arg: Tensor, *, rng_seed: Extent | None = None, rng_offset: Extent | None = None
    ) -> Tensor:
        x = self._tensor(arg)
        return self.uniform(0, 1, x.shape(), x.dtype(), rng_seed=rng_seed, rng_offset=rng_offset)

    @recorded
    def randn_like(
        self, arg: Tensor, *, rng_seed: Extent | None = None, rng_offset: Extent | None = None
    ) -> Tensor:
        x = self._tensor(arg)
        return self.normal(0, 1, x.shape(), x.dtype(), rng_seed=rng_seed, rng_offset=rng_offset)

    @recorded
    def dropout_mask(
        self,
        arg: Tensor,
        p: ScalarLike = 0.5,
        *,
        rng_seed: Extent | None = None,
        rng_offset: Extent | None = None,
    ) -> Tensor:
        """A Bool tensor of `arg`'s shape, False with probability `p`: what `dropout` keeps."""
        share = self._scalar(p)
        expect_kind("p", share._dtype, Kind.INTEGER, Kind.FLOAT)
        if share._constant is None:
            threshold = self.cast(share * 2.0**32, DataType.Int)
        elif 0 <= share._constant.real <= 1:
            threshold = round(share._constant.real * 2**32)
        else:
            raise FusionError(f"p must be between 0 and 1, got {share._constant}")
        (word,) = self._words(self._tensor(arg)._shape, 1, rng_seed, rng_offset)
        kept: Tensor = word >= threshold
        return kept

    @recorded
    def dropout(
        self,
        arg: Tensor,
        p: ScalarLike = 0.5,
        training: bool = True,
        *,
        rng_seed: Extent | None = None,
        rng_offset: Extent | None = None,
    ) -> Tensor:
        """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
        x, share = self._tensor(arg), self._scalar(p)
        expect_kind("the tensor", x._dtype, Kind.FLOAT)
        if not training or share._constant == 0:
            return self._wrap(x._value)
        kept = self.dropout_mask(x, share, rng_seed=rng_seed, rng_offset=rng_offset)
        if share._constant is None:
            scale = self.reciprocal(1 - self._convert(share, x._dtype.widened))
        else:
            scale = 0.0 if share._constant == 1 else 1 / (1 - share._constant)
        # A product, as in PyTorch, so that a dropped NaN still shows.
        factor = self.where(kept, self._convert(self._scalar(scale), x._dtype.widened), False)
        return self._wrap((x * factor)._as(x._dtype))
