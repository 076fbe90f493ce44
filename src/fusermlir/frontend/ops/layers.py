"""Whole layers, written with the other ops. They compute in at least Float and round once."""

from collections.abc import Sequence

from fusermlir.errors import FusionError
from fusermlir.frontend.handles import Extent, Handle, ScalarLike, Tensor
from fusermlir.frontend.ops.family import expect_kind
from fusermlir.frontend.ops.reductions import Dims, ReductionOps, count_of
from fusermlir.frontend.recording import recorded
from fusermlir.scalars.dtypes import Kind


class LayerOps(ReductionOps):
    def _widened(self, arg: Tensor) -> Tensor:
        expect_kind("the tensor", self._tensor(arg)._dtype, Kind.FLOAT)
        return self._wrap(arg._as(arg._dtype.widened))

    def _rounded(self, result: Tensor, like: Tensor) -> Tensor:
        return self._wrap(result._as(like._dtype))

    @recorded
    def softmax(self, arg: Tensor, dim: Dims = -1) -> Tensor:
        x = self._widened(arg)
        grown = self.exp(x - self.max(x, dim, keepdim=True))
        return self._rounded(grown / self.sum(grown, dim, keepdim=True), arg)

    @recorded
    def log_softmax(self, arg: Tensor, dim: Dims = -1) -> Tensor:
        x = self._widened(arg)
        shifted = x - self.max(x, dim, keepdim=True)
        return self._rounded(
            shifted - self.log(self.sum(self.exp(shifted), dim, keepdim=True)), arg
        )

    @recorded
    def gelu(self, arg: Tensor, approximate: str = "none") -> Tensor:
        """`approximate` is "none" or "tanh"."""
        if approximate not in ("none", "tanh"):
            raise FusionError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
        function = "gelu" if approximate == "none" else "gelu_tanh"
        return self._rounded(
            self._wrap(self._graph.apply(function, self._widened(arg)._value)), arg
        )

    def _last_axes(self, x: Tensor, normalized_shape: Sequence[Extent] | Extent | None) -> range:
        if normalized_shape is None:
            shape = x._shape[-1:]
        elif isinstance(normalized_shape, Sequence):
            shape = self._exprs(normalized_shape)
        else:
            shape = (self._expr(normalized_shape),)
        if not 1 <= len(shape) <= x.ndim:
            raise FusionError(f"cannot normalise the last {len(shape)} axes of {x}")
        axes = range(x.ndim - len(shape), x.ndim)
        own = x._shape[axes.start :]
        shape = tuple(o if n.constant == -1 else n for n, o in zip(shape, own, strict=True))
        self._expect_shape("normalized_shape", shape, own)
        return axes

    def _placed(self, what: str, part: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
        """`part`, which has `x`'s extents on `axes`, with `x`'s rank and dtype."""
        self._expect_shape(what, self._tensor(part)._shape, tuple(x._shape[a] for a in axes))
        return self._wrap(self._graph.unsqueeze(part._as(x._dtype), axes, x.ndim))

    def _affine(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, axes: Sequence[int]
    ) -> Tensor:
        y = x if weight is None else x * self._placed("the weight", weight, x, axes)
        return y if bias is None else y + self._placed("the bias", bias, x, axes)

    @recorded
    def layer_norm(
        self,
        arg: Tensor,
        normalized_shape: Sequence[Extent] | Extent | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: ScalarLike = 1e-5,
    ) -> Tensor:
        """Over the last axes, which have `normalized_shape`; by default over the last one."""
        x = self._widened(arg)
        axes = self._last_axes(x, normalized_shape)
        mean, m2 = self._moments(x, axes)
        invstd = self.rsqrt(m2 / self._size(count_of(x, axes)) + self._scalar(eps))
        centre, scale = (self._reduced(part._value, x, axes, True) for part in (mean, invstd))
        return self._rounded(self._affine((x - centre) * scale, weight, bias, axes), arg)

    @recorded
    def rms_norm(
        self,
        arg: Tensor,
        normalized_shape: Sequence[Extent] | Extent | None = None,
        weight: Tensor | None = None,
        eps: ScalarLike | None = None,
    ) -> Tensor:
        """`eps` defaults to the machine epsilon of the dtype computed in."""
        x = self._widened(arg)
        axes = self._last_axes(x, normalized_shape)
        if eps is None:
            eps = 2.0**-23 if x._dtype.itemsize == 4 else 2.0**-52
        scale = self.rsqrt(self.mean(x * x, axes, keepdim=True) + self._scalar(eps))
        return self._rounded(self._affine(x * scale, weight, None, axes), arg)

    @recorded
    def batch_norm(
        self,
        arg: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: ScalarLike,
        eps: ScalarLike,
        training: bool,
        channels_last: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result, the mean and the inverse standard deviation, all in at least Float.

        Training updates the running statistics in place, with the unbiased variance.
        """
        x = self._widened(arg)
        if x.ndim < 2:
            raise FusionError(f"needs a tensor of rank 2 or more, got {x}")
        if (running_mean is None) != (running_var is None):
            raise FusionError("give both running_mean and running_var, or neither")
        channel = x.ndim - 1 if channels_last else 1
        axes = [axis for axis in range(x.ndim) if axis != channel]
        running = [self._tensor(s) for s in (running_mean, running_var) if s is not None]
        for statistic in running:
            self._expect_shape("a running statistic", statistic._shape, (x._shape[channel],))
        if running and not training:
            mean, variance = (self._wrap(statistic._as(x._dtype)) for statistic in running)
        else:
            count = count_of(x, axes)
            mean, m2 = self._moments(x, axes)
            variance = m2 / self._size(count)
            if running:
                weight_of_new = self._convert(self._scalar(momentum), x._dtype)
                self._blend(running[0], mean, weight_of_new)
                self._blend(running[1], m2 / self._size(count - 1), weight_of_new)
        invstd = self.rsqrt(variance + self._scalar(eps))
        centre, scale = (self._reduced(part._value, x, axes, True) for part in (mean, invstd))
        return self._affine((x - centre) * scale, weight, bias, [channel]), mean, invstd

    def _blend(self, running: Tensor, new: Tensor, momentum: Handle) -> None:
        self._graph.update(running._value, (running * (1 - momentum) + new * momentum)._value)
