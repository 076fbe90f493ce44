"""Padding that reflects or repeats an edge. Its gradient folds the margins back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fusermlir.dialects import tensor as ft
from fusermlir.index import ZERO, Expr, ExprLike, const, maximum, minimum
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value, replaced
from fusermlir.torch.lower.windows import total_of

_WIDEST_WRITTEN_OUT = 4  # a wider margin is summed by a reduction


def _widths(rank: int, padding: Sequence[ExprLike]) -> Iterator[tuple[int, Expr, Expr]]:
    """Each axis that changes, with what is added before and after. Less than nothing crops."""
    for back, pair in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        before, after = map(const, pair)
        if before is not ZERO or after is not ZERO:
            yield rank - back, before, after


def _moved(x: Value, axis: int, by: Expr, extent: Expr) -> Value:
    """With zeros wherever `x` does not reach."""
    return x.pad(replaced((ZERO,) * x.rank, axis, by), replaced(x.shape, axis, extent))


def _reflected(at: Expr, last: Expr) -> Expr:
    distance = maximum(at, -at)
    return minimum(distance, last * 2 - distance)


def _mirror(margin: Value, axis: int, leading: bool, extent: Expr) -> Value:
    width = margin.shape[axis]
    flipped = margin.slice(axis, width - 1, width, -1)
    return _moved(flipped, axis, const(1) if leading else extent - 1 - width, extent)


def _heap(margin: Value, axis: int, leading: bool, extent: Expr) -> Value:
    width = margin.shape[axis].constant
    if width and width <= _WIDEST_WRITTEN_OUT:
        edge = total_of(margin.slice(axis, at, 1) for at in range(width))
    else:
        edge = margin.reduce("sum", [axis])[0].reshape(replaced(margin.shape, axis, 1))
    return _moved(edge, axis, ZERO if leading else extent - 1, extent)


def _add_mode(
    mode: str, source: Callable[[Expr, Expr], Expr], fold: Callable[[Value, int, bool, Expr], Value]
) -> None:
    names = [f"{mode}_pad{dims}d" for dims in (1, 2, 3)]

    @lowers(*names)
    def pad(out: Result, x: Value, padding: Sequence[ExprLike]) -> Value:
        indices = {}
        for axis, before, _ in _widths(x.rank, padding):
            last = x.shape[axis] - 1
            place = source(ft.coordinate(axis) - before, last)
            indices[axis] = out.evaluated(maximum(minimum(place, last), 0))
        return x.gather(indices, out.shape)

    @lowers(*(f"{name}_backward" for name in names), role=Role.COSTLY)
    def backward(out: Result, grad: Value, x: Value, padding: Sequence[ExprLike]) -> Value:
        grad = out.operand(grad)
        for axis, before, after in _widths(x.rank, padding):
            extent = out.shape[axis]
            terms = [_moved(grad, axis, -before, extent)]
            for leading, start, width in ((True, ZERO, before), (False, before + extent, after)):
                if (width := maximum(width, 0)) is not ZERO:
                    terms.append(fold(_moved(grad, axis, -start, width), axis, leading, extent))
            grad = sum(terms[1:], terms[0])
        return total_of([grad])


_add_mode("reflection", _reflected, _mirror)
_add_mode("replication", lambda at, last: at, _heap)
