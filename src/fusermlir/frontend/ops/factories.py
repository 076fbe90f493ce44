"""Ops whose values follow from their position."""

import math
from collections.abc import Sequence

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType, element_type, label
from fusermlir.frontend.handles import Extent, Scalar, ScalarLike, Tensor
from fusermlir.frontend.ops.family import expect_kind
from fusermlir.frontend.ops.pointwise import PointwiseOps
from fusermlir.frontend.recording import recorded
from fusermlir.index import ONE
from fusermlir.scalars.dtypes import DType, Kind


class FactoryOps(PointwiseOps):
    @recorded
    def full(self, shape: Sequence[Extent], fill_value: ScalarLike, dtype: DataType) -> Tensor:
        extents, fill = self._new_shape(shape), self._scalar(fill_value)
        element = element_type(dtype)
        if fill._constant is not None:
            return self._wrap(self._graph.full(fill._constant, element, extents))
        return self._wrap(self._graph.broadcast(fill._as(element), (), extents))

    @recorded
    def iota(
        self,
        length: Extent,
        start: ScalarLike | None = None,
        step: ScalarLike | None = None,
        dtype: DataType = DataType.Int,
    ) -> Tensor:
        """`start + i * step` for each `i` below `length`; by default 0, 1, 2, ..."""
        graph, element = self._graph, element_type(dtype)
        expect_kind("the result", element, Kind.INTEGER, Kind.FLOAT)
        first = self._progression("start", start, 0, element)
        stride = self._progression("step", step, 1, element)
        if stride._constant == 0:
            raise FusionError("the step cannot be 0")
        wide = DType.I64 if element.kind is Kind.INTEGER else element.widened
        value = graph.cast(graph.index(ft.coordinate(0), self._new_shape([length])), wide)
        if stride._constant != 1:
            value = graph.apply("mul", value, stride._as(wide))
        # Adding zero turns the -0.0 of `0 * -step` into +0.0.
        if first._constant != 0 or (element.kind is Kind.FLOAT and stride._constant != 1):
            value = graph.apply("add", value, first._as(wide))
        return self._wrap(graph.cast(value, element))

    def _progression(
        self, what: str, argument: ScalarLike | None, default: int, dtype: DType
    ) -> Scalar:
        if argument is None:
            return self._scalar(default)
        scalar = self._scalar(argument)
        if scalar._dtype.kind is not dtype.kind:
            raise FusionError(f"the {what} is {label(scalar._dtype)}, but the dtype {label(dtype)}")
        if scalar._constant is not None and not math.isfinite(scalar._constant.real):
            raise FusionError(f"the {what} must be finite, got {scalar._constant}")
        return scalar

    @recorded
    def triu(self, arg: Tensor, diagonal: Extent = 0) -> Tensor:
        """Zero where `column - row < diagonal`, on the last two axes."""
        x = self._tensor(arg)
        if x.ndim < 2:
            raise FusionError(f"needs a tensor of rank 2 or more, got {x}")
        offset = self._scalar(diagonal)
        expect_kind("the diagonal", offset._dtype, Kind.INTEGER)
        plane = (ONE,) * (x.ndim - 2) + x._shape[-2:]
        above = self._graph.index(ft.coordinate(x.ndim - 1) - ft.coordinate(x.ndim - 2), plane)
        kept: Tensor = self.where(self._wrap(above) >= offset, x, False)
        return kept
