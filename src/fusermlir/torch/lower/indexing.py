"""Reads and writes at indices held in tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.graph import common_shape
from fusermlir.index import ONE, Index, product
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Operand, Result, Value, replaced, wrap

_MOST_FACTORS = (
    8  # for each element, on average. With more, threads mostly undo each other's tries.
)


class Pairing(NamedTuple):
    """As `ftensor.gather` and `ftensor.scatter` take it."""

    domain: Index
    axes: tuple[int, ...]
    indices: list[Value]


def _subscripts(x: Value, subscripts: Sequence[Value | None]) -> Pairing:
    """`x[subscripts]`: the indexed axes give way to the indices' shape, in front if apart."""
    given = {axis: index for axis, index in enumerate(subscripts) if index is not None}
    if not given or any(index.dtype not in (DType.I32, DType.I64) for index in given.values()):
        raise FusionError("it indexes with a mask")
    block = common_shape([index.shape for index in given.values()])
    start = min(given) if max(given) - min(given) < len(given) else 0
    end = start + len(block)
    kept = [axis for axis in range(x.rank) if axis not in given]
    extents = [x.shape[axis] for axis in kept]
    domain = (*extents[:start], *block, *extents[start:])
    places = dict(zip(kept, (*range(start), *range(end, len(domain))), strict=True))
    indices = [index.placed(range(end - index.rank, end), len(domain)) for index in given.values()]
    return Pairing(domain, tuple(places.get(axis, -1) for axis in range(x.rank)), indices)


def _unwrapped(index: Value, x: Value, dim: int) -> Value:
    """Only subscripts count from the end. Elsewhere, as in a label of -1, that is out of range."""
    index = index.to(DType.I64)
    return (index < 0).select(x.shape[x.axis(dim)], index)


def _along(x: Value, dim: int, index: Value) -> Pairing:
    if not x.rank or index.rank != x.rank:
        raise FusionError("its tensor or its index has rank 0")
    axes = tuple(-1 if axis == x.axis(dim) else axis for axis in range(x.rank))
    return Pairing(index.shape, axes, [_unwrapped(index, x, dim)])


def _read(x: Value, at: Pairing) -> Value:
    operands = [x.ssa, *(index.ssa for index in at.indices)]
    return wrap(x.builder, x.builder.make(ft.GatherOp, operands, at.domain, axes=at.axes))


def write(
    out: Result, base: Value, at: Pairing, updates: Operand, accumulate: bool, by: str | None = None
) -> Value:
    if torch.are_deterministic_algorithms_enabled() and by in (None, "mul"):
        raise FusionError("deterministic algorithms are asked for")
    if accumulate and out.dtype.kind < Kind.FLOAT and out.dtype.itemsize < 4:
        raise FusionError("it adds integers of under 32 bits")
    base, new = map(out.operand, (base, updates)) if accumulate else out.alike(base, updates)
    operands = [new.expand(at.domain).ssa, base.ssa, *(index.ssa for index in at.indices)]
    ssa = out.builder.make(
        ft.ScatterOp, operands, out.shape, axes=at.axes, accumulate=accumulate, by=by
    )
    return wrap(out.builder, ssa)


@lowers("index.Tensor", "_unsafe_index")
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    return _read(x, _subscripts(x, indices))


@lowers("embedding")
def _embedding(out: Result, weight: Value, indices: Value, *_: Any, **__: Any) -> Value:
    return _index(out, weight, [_unwrapped(indices, weight, 0)])


@lowers("index_select")
def _index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    if not x.rank:
        raise FusionError("its tensor has rank 0")
    return _index(out, x, [*[None] * x.axis(dim), _unwrapped(index, x, dim)]).reshape(out.shape)


@lowers("gather")
def _gather(out: Result, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return _read(x, _along(x, dim, index))


@lowers("index_put", "_unsafe_index_put", role=Role.COSTLY)
def _index_put(
    out: Result, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype is DType.BOOL and all(n is ONE for n in values.shape):
        values = values.reshape(())
        new, old = out.alike(out.operand(x) + out.operand(values) if accumulate else values, x)
        return mask.placed(range(mask.rank), x.rank).select(new, old)
    at = _subscripts(x, indices)
    values = values.reshape(values.shape[max(values.rank - len(at.domain), 0) :])
    return write(out, x, at, values, accumulate)


def _clamped(x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    pairs = zip(indices, x.shape, strict=False)
    return [index and index.apply("clamp", -extent, extent - 1) for index, extent in pairs]


@lowers("_unsafe_masked_index")
def _masked_index(out: Result, x: Value, mask: Value, indices: Any, fill: Operand) -> Value:
    return mask.select(*out.alike(_index(out, x, _clamped(x, indices)), fill))


@lowers("_unsafe_masked_index_put_accumulate", role=Role.COSTLY)
def _masked_index_add(out: Result, x: Value, mask: Value, indices: Any, values: Value) -> Value:
    return _index_put(out, x, _clamped(x, indices), mask.select(values, 0), accumulate=True)


def _cropped(source: Operand, index: Value) -> Operand:
    for axis, extent in enumerate(index.shape):
        if isinstance(source, Value) and source.rank and source.shape[axis] is not extent:
            source = source.slice(axis, 0, extent)
    return source


def _scatter(out: Result, x: Value, dim: int, index: Value, source: Operand, add: bool) -> Value:
    at, source = _along(x, dim, index), _cropped(source, index)
    if index.shape != replaced(x.shape, x.axis(dim), 1):
        return write(out, x, at, source, add)
    # One index a row, as in a loss's gradient: a select, which needs no memory of its own.
    # Looking the index up among the positions faults on a bad one.
    positions = out.positions(dim)
    line = positions.reshape((x.shape[x.axis(dim)],))
    hit = positions.equals(_read(line, Pairing(index.shape, (-1,), at.indices)))
    if add:
        return hit.select(out.operand(x) + out.operand(source), out.operand(x))
    return hit.select(*out.alike(source, x))


@lowers("scatter.src", "scatter.value", role=Role.COSTLY)
def _overwrite(out: Result, x: Value, dim: int, index: Value, source: Operand) -> Value:
    return _scatter(out, x, dim, index, source, add=False)


@lowers("scatter_add", role=Role.COSTLY)
def _scatter_add(out: Result, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(out, x, dim, index, source, add=True)


@lowers("scatter_reduce.two", role=Role.COSTLY)
def _scatter_reduce(
    out: Result,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    """Sums and means are decomposed, and so is leaving out what was there."""
    by = {"amax": "maximum", "amin": "minimum", "prod": "mul"}.get(reduce)
    if by is None or not include_self:
        raise FusionError(f"no atomic operation gives its {reduce}")
    updates, places = (product(value.shape).constant for value in (index, x))
    if by == "mul" and updates and places and updates > _MOST_FACTORS * places:
        raise FusionError("a library does this best")
    return write(out, x, _along(x, dim, index), _cropped(source, index), True, by)
