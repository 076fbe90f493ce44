"""Reductions and scans. `dims` is a list of axes, one axis, or None for all."""

import math
from collections.abc import Iterable, Sequence

from xdsl.ir import SSAValue

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType, label, optional_element_type
from fusermlir.frontend.handles import Handle, ScalarLike, Tensor
from fusermlir.frontend.ops.family import ORDERED, axes_of, axis_of, expect_kind
from fusermlir.frontend.ops.pointwise import PointwiseOps
from fusermlir.frontend.promotion import floating, real_of
from fusermlir.frontend.recording import recorded
from fusermlir.index import Expr, dense_strides, differ, dot, maximum, product
from fusermlir.scalars.dtypes import DType, Kind

Dims = Sequence[int] | int | None

_SCAN_STEPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def reduced_axes(x: Tensor, dims: Dims) -> list[int]:
    if dims is None:
        return list(range(x.ndim))
    listed = list(dims) if isinstance(dims, Iterable) else [dims]
    if not listed and x.ndim:
        raise FusionError("dims is empty; leave it out to reduce over all axes")
    axes = sorted(axes_of(listed, max(x.ndim, 1)))
    return axes if x.ndim else []


def count_of(x: Tensor, axes: Sequence[int]) -> Expr:
    return product(x._shape[axis] for axis in axes)


class ReductionOps(PointwiseOps):
    def _reduced(self, value: SSAValue, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
        if not isinstance(keepdim, int):
            raise TypeError(f"keepdim must be a bool, got {keepdim!r}")
        if keepdim:
            kept = (axis for axis in range(x.ndim) if axis not in axes)
            value = self._graph.unsqueeze(value, kept, x.ndim)
        return Tensor(self, value, reduced=bool(axes))

    def _reduce(self, combiner: str, x: Tensor, dims: Dims, keepdim: bool, dtype: DType) -> Tensor:
        graph, axes = self._graph, reduced_axes(x, dims)
        (value,) = graph.reduce(combiner, [graph.cast(x._as(dtype), dtype.widened)], axes)
        return self._reduced(graph.cast(value, dtype), x, axes, keepdim)

    def _accumulate(
        self, combiner: str, arg: Tensor, dims: Dims, keepdim: bool, dtype: DataType
    ) -> Tensor:
        x = self._tensor(arg)
        wide = DType.I64 if x._dtype.kind <= Kind.INTEGER else x._dtype
        return self._reduce(combiner, x, dims, keepdim, optional_element_type(dtype) or wide)

    def _extreme(
        self, combiner: str, arg: Tensor, dims: Dims, keepdim: bool, dtype: DataType
    ) -> Tensor:
        x = self._tensor(arg)
        expect_kind("the tensor", x._dtype, *ORDERED)
        if optional_element_type(dtype) is not None:
            raise FusionError(f"takes no dtype, got {dtype}; cast the tensor instead")
        return self._reduce(combiner, x, dims, keepdim, x._dtype)

    @recorded
    def sum(
        self, arg: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DataType = DataType.Null
    ) -> Tensor:
        """Integers and Bool add up as Int, unless `dtype` says otherwise."""
        return self._accumulate("sum", arg, dims, keepdim, dtype)

    @recorded
    def prod(
        self, arg: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DataType = DataType.Null
    ) -> Tensor:
        return self._accumulate("prod", arg, dims, keepdim, dtype)

    @recorded
    def max(
        self, arg: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DataType = DataType.Null
    ) -> Tensor:
        """NaN wins. No elements give the least value of the dtype."""
        return self._extreme("max", arg, dims, keepdim, dtype)

    @recorded
    def min(
        self, arg: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DataType = DataType.Null
    ) -> Tensor:
        return self._extreme("min", arg, dims, keepdim, dtype)

    @recorded
    def mean(
        self, arg: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DataType = DataType.Null
    ) -> Tensor:
        x = self._tensor(arg)
        result = optional_element_type(dtype) or _fractional(x._dtype)
        expect_kind("the result", result, Kind.FLOAT, Kind.COMPLEX)
        axes = reduced_axes(x, dims)
        total = self._reduce("sum", self._wrap(x._as(result)), dims, False, result.widened)
        mean = total / self._size(count_of(x, axes))
        return self._reduced(mean._as(result), x, axes, keepdim)

    def _position(self, combiner: str, arg: Tensor, dims: Dims, keepdim: bool) -> Tensor:
        x, graph = self._tensor(arg), self._graph
        expect_kind("the tensor", x._dtype, *ORDERED)
        axes = reduced_axes(x, dims)
        count = count_of(x, axes)
        graph.require(differ(count, 0), "there are {} elements to choose from", count)
        strides = dense_strides([x._shape[axis] for axis in axes])
        position = graph.index(dot([ft.coordinate(axis) for axis in axes], strides), x._shape)
        keys = x._as(DType.I32 if x._dtype is DType.BOOL else x._dtype.widened)
        return self._reduced(graph.reduce(combiner, [keys, position], axes)[1], x, axes, keepdim)

    @recorded
    def argmax(self, arg: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        """The row-major position within `dims` of the first maximum. NaN wins."""
        return self._position("argmax", arg, dims, keepdim)

    @recorded
    def argmin(self, arg: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self._position("argmin", arg, dims, keepdim)

    def _moments(self, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The mean and the sum of squared deviations, in at least Float."""
        graph, dtype = self._graph, floating(x._dtype)
        if dtype.kind is Kind.COMPLEX:
            real, imag = (self._moments(part(x), axes) for part in (self.real, self.imag))
            return self.complex(real[0], imag[0]), real[1] + imag[1]
        states = [x._as(dtype), graph.full(0, dtype), graph.full(1, dtype)]
        mean, m2, _ = graph.reduce("welford", states, axes)
        return self._wrap(mean), self._wrap(m2)

    def _nan_if_none(self, mean: Tensor, count: Expr) -> Handle:
        return mean if count.constant else self.where(self.eq(self._size(count), 0), math.nan, mean)

    def _var_mean(
        self, x: Tensor, dims: Dims, correction: float, keepdim: bool
    ) -> tuple[Tensor, Tensor]:
        axes, dtype = reduced_axes(x, dims), _fractional(x._dtype)
        if not 0 <= correction < math.inf:
            raise FusionError(f"the correction cannot be negative or infinite, got {correction}")
        count = count_of(x, axes)
        mean, m2 = self._moments(x, axes)
        if correction == int(correction):
            freedom = self._size(maximum(count - int(correction), 0) if correction else count)
        else:
            freedom = self.maximum(self._size(count) - correction, 0)
        variance = (m2 / freedom)._as(real_of(dtype))
        return (
            self._reduced(variance, x, axes, keepdim),
            self._reduced(self._nan_if_none(mean, count)._as(dtype), x, axes, keepdim),
        )

    @recorded
    def var(
        self, arg: Tensor, dims: Dims = None, correction: float = 1, keepdim: bool = False
    ) -> Tensor:
        """The sum of squared deviations from the mean, over `max(N - correction, 0)`."""
        return self._var_mean(self._tensor(arg), dims, correction, keepdim)[0]

    @recorded
    def var_mean(
        self, arg: Tensor, dims: Dims = None, correction: float = 1, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        x = self._tensor(arg)
        if x._dtype.is_narrow:
            raise FusionError(f"does not take {label(x._dtype)}; cast the tensor to Float first")
        return self._var_mean(x, dims, correction, keepdim)

    @recorded
    def welford(self, arg: Tensor, dims: Dims = None) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the sum of squared deviations from it, and the count."""
        x = self._tensor(arg)
        axes, dtype = reduced_axes(x, dims), _fractional(x._dtype)
        count, (mean, m2) = count_of(x, axes), self._moments(x, axes)
        return (
            self._reduced(self._nan_if_none(mean, count)._as(dtype), x, axes, False),
            self._reduced(m2._as(real_of(dtype)), x, axes, False),
            self._reduced(self._graph.index(count, mean._shape), x, axes, False),
        )

    def _scan(self, combiner: str, arg: Tensor, dim: int, init: ScalarLike | None) -> Tensor:
        x, graph = self._tensor(arg), self._graph
        ordered = combiner in ("max", "min")
        if ordered:
            expect_kind("the tensor", x._dtype, *ORDERED)
        axis, wide = axis_of(dim, max(x.ndim, 1)), x._dtype.widened
        value = x._as(wide)
        if x.ndim:
            (value,) = graph.scan(combiner, [value], axis)
        if init is not None:
            first = self._bound(init, wide) if ordered else self._scalar(init)
            value = graph.apply(_SCAN_STEPS[combiner], first._as(wide), value)
        return self._wrap(graph.cast(value, x._dtype))

    @recorded
    def cumsum(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Inclusive, in `arg`'s dtype. `init` comes before the first element."""
        return self._scan("sum", arg, dim, init)

    @recorded
    def cumprod(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        return self._scan("prod", arg, dim, init)

    @recorded
    def cummax(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        return self._scan("max", arg, dim, init)

    @recorded
    def cummin(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        return self._scan("min", arg, dim, init)


def _fractional(dtype: DType) -> DType:
    return DType.F32 if dtype.kind < Kind.FLOAT else dtype
