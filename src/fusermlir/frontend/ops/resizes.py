"""Ops that cut, extend and join axes."""

from collections.abc import Sequence

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.types import shape_of
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import label
from fusermlir.frontend.handles import Extent, ScalarLike, Tensor
from fusermlir.frontend.ops.family import Family, axis_of
from fusermlir.frontend.recording import recorded
from fusermlir.index import ONE, ZERO, Expr, at_least, ceil_div, equal, maximum, minimum, total


class ResizeOps(Family):
    @recorded
    def slice(
        self,
        arg: Tensor,
        start_indices: Sequence[Extent],
        end_indices: Sequence[Extent],
        strides: Sequence[Extent] | None = None,
        manual_normalization: bool = False,
    ) -> Tensor:
        """`arg[start:end:stride]` on every axis.

        Bounds past the end are clamped, and a negative bound that is no constant counts from the
        end. With `manual_normalization` they are used as they are, and must lie within the axis.
        """
        x, graph = self._tensor(arg), self._graph
        starts, ends = self._exprs(start_indices), self._exprs(end_indices)
        steps = (ONE,) * x.ndim if strides is None else self._exprs(strides)
        if not x.ndim == len(starts) == len(ends) == len(steps):
            counts = f"{len(starts)} starts, {len(ends)} ends and {len(steps)} strides"
            raise FusionError(f"a tensor of rank {x.ndim} needs as many of each, got {counts}")
        first, shape = [], []
        for start, end, step, extent in zip(starts, ends, steps, x._shape, strict=True):
            graph.require(at_least(step, 1), "a stride must be positive, got {}", step)
            if not start.terms and start.offset < 0:
                raise FusionError(f"a constant start cannot be negative, got {list(starts)}")
            if not start.terms and not end.terms and end.offset < start.offset:
                raise FusionError(f"the ends {list(ends)} lie before the starts {list(starts)}")
            if not manual_normalization:
                start = self._at_least_zero(self._from_end(start, extent))
                end = self._within(self._from_end(end, extent), extent)
                end = start + self._at_least_zero(end - start)
            first.append(start)
            shape.append(ceil_div(end - start, step))
        value = graph.slice(x._value, first, tuple(shape), steps)
        return self._wrap(value)

    def _from_end(self, bound: Expr, extent: Expr) -> Expr:
        """`bound`, or `bound + extent` if it is negative."""
        # One before the end is negative only on an empty axis, which adds nothing.
        if bound in (extent, extent - 1) or self._graph.nonnegative(bound):
            return bound
        return self._graph.short(bound + extent * minimum(maximum(-bound, 0), 1))

    def _at_least_zero(self, expr: Expr) -> Expr:
        return expr if self._graph.nonnegative(expr) else maximum(expr, 0)

    def _within(self, end: Expr, extent: Expr) -> Expr:
        # The largest 64-bit integer is how Python and PyTorch spell "to the end".
        if not end.terms and end.offset >= 2**63 - 1:
            return extent
        return end if self._graph.nonnegative(extent - end) else minimum(end, extent)

    @recorded
    def pad(
        self, arg: Tensor, pad_widths: Sequence[Extent], value: ScalarLike | None = None
    ) -> Tensor:
        """Widths come in (before, after) pairs, from the last axis on. Negative ones crop."""
        x, graph = self._tensor(arg), self._graph
        widths = self._exprs(pad_widths)
        if len(widths) % 2 or len(widths) > 2 * x.ndim:
            raise FusionError(f"expected at most {x.ndim} pairs of widths, got {list(widths)}")
        fill = self._scalar(False if value is None else value)
        if fill._dtype.kind > x._dtype.kind:
            raise FusionError(f"cannot fill {label(x._dtype)} with a {label(fill._dtype)} value")
        widths += (ZERO,) * (2 * x.ndim - len(widths))
        before, after = widths[::2][::-1], widths[1::2][::-1]
        shape = map(total, zip(before, x._shape, after, strict=True))
        return self._wrap(
            graph.make(ft.PadOp, (x._value, fill._as(x._dtype)), shape, before=before)
        )

    @recorded
    def cat(self, tensors: Sequence[Tensor], dim: int = 0, manual_padding: bool = False) -> Tensor:
        """With `manual_padding`, each piece is a result of `pad` that has the whole shape."""
        pieces = [self._tensor(tensor) for tensor in tensors]
        if not pieces:
            raise FusionError("needs at least one tensor")
        if len({(piece._dtype, piece.ndim) for piece in pieces}) > 1:
            raise FusionError(f"the pieces must have one dtype and rank, got {pieces}")
        axis = axis_of(dim, pieces[0].ndim)
        values = [piece._value for piece in pieces]
        if manual_padding:
            pads = [value.owner for value in values if isinstance(value.owner, ft.PadOp)]
            if len(pads) != len(values):
                raise FusionError("with manual_padding, every piece must be a result of pad")
            values = [pad.source for pad in pads]
            self._expect_side_by_side(pads, axis)
        shape = [
            total(extents) if at == axis else min(extents, key=lambda n: len(n.variables))
            for at, extents in enumerate(zip(*map(shape_of, values), strict=True))
        ]
        return self._wrap(self._graph.make(ft.CatOp, values, shape, axis=axis))

    def _expect_side_by_side(self, pads: Sequence[ft.PadOp], axis: int) -> None:
        whole, start = total(shape_of(pad.source)[axis] for pad in pads), ZERO
        for number, pad in enumerate(pads):
            shape = shape_of(pad.source)
            wanted = tuple(whole if at == axis else n for at, n in enumerate(shape))
            self._expect_shape(f"padded piece {number}", shape_of(pad.result), wanted)
            for at, before in enumerate(pad.before.data):
                need = start if at == axis else ZERO
                complaint = f"piece {number} starts at {{}} on axis {at}, not {{}}"
                self._graph.require(equal(before, need), complaint, before, need)
            start += shape[axis]
