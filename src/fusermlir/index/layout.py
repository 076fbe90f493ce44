"""Between coordinates and flat offsets."""

from collections.abc import Sequence
from functools import lru_cache

from fusermlir.index.expr import ONE, Expr, Index, total


def dense_strides(shape: Sequence[Expr], order: Sequence[int] | None = None) -> Index:
    """Strides without gaps. `order` lists the axes from outermost in memory to innermost."""
    strides = [ONE] * len(shape)
    step = ONE
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def dot(index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return _dot(tuple(index), tuple(strides))


@lru_cache(maxsize=1 << 10)
def _dot(index: Index, strides: Index) -> Expr:
    return total(coordinate * stride for coordinate, stride in zip(index, strides, strict=True))


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The least offset of an element, and one more than the greatest."""
    if min(shape, default=1) < 1:
        return 0, 0
    ends = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1


def delinearize(offset: Expr, shape: Sequence[Expr]) -> Index:
    """The coordinates of a row-major offset. The outermost is not wrapped."""
    strides = dense_strides(shape)
    return tuple(
        offset // stride % extent if axis else offset // stride
        for axis, (stride, extent) in enumerate(zip(strides, shape, strict=True))
    )


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether elements may share memory: an axis steps within the span of the finer ones."""
    reach = 0
    for stride, extent in sorted((abs(s), n) for n, s in zip(shape, strides, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (extent - 1)
    return False
