"""Ops that rearrange axes, and those that ask about them."""

from collections.abc import Sequence

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.handles import Extent, Scalar, Tensor, Vector
from fusermlir.frontend.nvfuser.descriptors import memory_order
from fusermlir.frontend.ops.family import Family, axes_of, axis_of
from fusermlir.frontend.recording import recorded
from fusermlir.index import ONE, ZERO, Expr, Index, at_least, minimum, product
from fusermlir.index.simplifier import divide_terms

_BELOW_MINUS_ONE = "an extent must be -1 or more, got {}"


def _unless_minus_one(extent: Expr, otherwise: Expr) -> Expr:
    """`extent`, which is -1 or more; but `otherwise` if it is -1."""
    return extent + minimum(extent, 0) * (extent - otherwise)


def _quotient(count: Expr, divisor: Expr) -> Expr:
    if divisor is ZERO:
        return ZERO
    quotient, remainder = divide_terms(count, divisor)
    # With a symbol cancelled, an empty tensor keeps the extent that the definition implies.
    return quotient if remainder is ZERO else count // divisor


class ViewOps(Family):
    @recorded
    def shape(self, arg: Tensor) -> Vector:
        return Vector(map(self._size, self._tensor(arg)._shape))

    tensor_sizes = shape

    @recorded
    def size(self, arg: Tensor, dim: int) -> Scalar:
        x = self._tensor(arg)
        return self._size(x._shape[axis_of(dim, x.ndim)])

    @recorded
    def at(self, arg: Sequence[Extent], index: int) -> Scalar:
        return Vector(map(self._size, self._exprs(arg))).at(index)

    @recorded
    def broadcast(self, arg: Tensor, is_broadcast_dim: Sequence[bool]) -> Tensor:
        """Inserts an axis of extent 1 at each True."""
        x = self._tensor(arg)
        kept = [axis for axis, new in enumerate(is_broadcast_dim) if not new]
        if len(kept) != x.ndim:
            flags = list(is_broadcast_dim)
            raise FusionError(f"a tensor of rank {x.ndim} needs as many Falses, got {flags}")
        return self._wrap(self._graph.unsqueeze(x._value, kept, len(is_broadcast_dim)))

    @recorded
    def broadcast_in_dim(
        self, arg: Tensor, shape: Sequence[Extent], broadcast_dims: Sequence[int]
    ) -> Tensor:
        """Puts `arg`'s axes, in their order, at `broadcast_dims`, and stretches to `shape`."""
        x = self._tensor(arg)
        if len(shape) < x.ndim:
            raise FusionError(f"cannot broadcast rank {x.ndim} to rank {len(shape)}")
        if len(broadcast_dims) != x.ndim:
            dims = list(broadcast_dims)
            raise FusionError(f"a tensor of rank {x.ndim} needs as many broadcast_dims, got {dims}")
        axes = sorted(axes_of(broadcast_dims, len(shape)))
        own = dict(zip(axes, x._shape, strict=True))
        extents = tuple(
            self._or_kept(extent, own.get(axis, ONE))
            for axis, extent in enumerate(self._exprs(shape))
        )
        return self._wrap(self._graph.broadcast(x._value, axes, extents))

    def _or_kept(self, extent: Expr, kept: Expr) -> Expr:
        if extent.constant == -1:
            return kept
        if extent is kept or not self._graph.is_from_integer_inputs(extent):
            return extent
        self._graph.require(at_least(extent, -1), _BELOW_MINUS_ONE, extent)
        return _unless_minus_one(extent, kept)

    @recorded
    def expand(self, arg: Tensor, shape: Sequence[Extent]) -> Tensor:
        """Stretches axes of extent 1, and may add leading ones. -1 keeps an extent."""
        rank = len(shape)
        return self.broadcast_in_dim(arg, shape, range(rank - self._tensor(arg).ndim, rank))

    @recorded
    def squeeze(self, arg: Tensor, dims: Sequence[int], squeeze_expanded: bool = False) -> Tensor:
        """Drops axes of extent 1, and with `squeeze_expanded` axes that were stretched from 1."""
        x, graph = self._tensor(arg), self._graph
        axes = sorted(axes_of(dims, max(x.ndim, 1)))
        value = x._value
        if not axes or not x.ndim:
            return self._wrap(value)
        if squeeze_expanded:
            repeats = [axis for axis in axes if graph.is_expanded(value, axis)]
            first = tuple(ONE if axis in repeats else n for axis, n in enumerate(x._shape))
            value = graph.corner(value, first)
        return self._wrap(graph.squeeze(value, axes))

    @recorded
    def permute(self, arg: Tensor, dims: Sequence[int]) -> Tensor:
        """Axis `i` of the result is axis `dims[i]` of `arg`."""
        x = self._tensor(arg)
        if len(dims) != x.ndim:
            raise FusionError(f"a tensor of rank {x.ndim} needs as many dims, got {list(dims)}")
        return self._wrap(self._graph.permute(x._value, axes_of(dims, x.ndim)))

    @recorded
    def reshape(self, arg: Tensor, new_shape: Sequence[Extent]) -> Tensor:
        """Row-major. One extent may be -1, and is then inferred."""
        x = self._tensor(arg)
        shape = self._inferred(self._exprs(new_shape), product(x._shape))
        return self._wrap(self._graph.make(ft.ReshapeOp, (x._value,), shape))

    def _inferred(self, given: Index, count: Expr) -> Index:
        graph = self._graph
        for extent in given:
            graph.require(at_least(extent, -1), _BELOW_MINUS_ONE, extent)
        known = [extent for extent in given if extent.constant != -1]
        if len(known) < len(given) - 1:
            raise FusionError(f"only one extent may be -1, got {list(given)}")
        if len(known) < len(given):
            missing = _quotient(count, product(known))
            return tuple(missing if extent.constant == -1 else extent for extent in given)
        # An integer input may turn out to be the -1. Then the product is minus the other extents'.
        missing = count // -product(given)
        return tuple(
            _unless_minus_one(n, missing) if graph.is_from_integer_inputs(n) else n for n in given
        )

    @recorded
    def stride_order(self, arg: Tensor, stride_order: Sequence[int]) -> Tensor:
        """A copy. As an output it is dense, with axis `i` at place `stride_order[i]`, 0 inmost."""
        x = self._tensor(arg)
        result = self._wrap(self._graph.copy(x._value))
        if len(stride_order):
            result._order = memory_order(stride_order, x.ndim)
        return result
