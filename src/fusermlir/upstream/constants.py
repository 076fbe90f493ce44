"""Tensors given element by element.

`ftensor` holds no data. So a small one selects among scalars, and a large one becomes an input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.tensor import CutOp, InputOp, coordinate
from fusermlir.dialects.types import dtype_of
from fusermlir.index import Expr, Index, const
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.upstream.scope import Converter, Scope, Value
from fusermlir.upstream.types import MAX_RANK, Unsupported, dtype_for, extents_of

MAX_ELEMENTS = 1024  # of a tensor that is put together from scalars
_MOST_INLINED = 8  # a larger table is written once, and not searched by each thread that reads it


def _constant(scope: Scope, op: Operation) -> list[Value]:
    attribute, type = op.properties["value"], op.results[0].type
    dtype = dtype_for(type)
    if isinstance(attribute, FloatAttr | IntegerAttr):
        number = _number(attribute.value.data, dtype)
        return [Value(scope.build.full(number, dtype), _size(number))]
    if not isinstance(attribute, DenseIntOrFPElementsAttr):
        raise Unsupported("the data of this constant is not in the file")
    shape, data = _static_shape(op), attribute.data.data
    element: Any = attribute.get_element_type()
    first = data[: element.compile_time_size]
    count = math.prod(extent.offset for extent in shape)
    if len(data) != count * element.compile_time_size:
        raise Unsupported(f"{len(data)} bytes are no {type}")
    if count > MAX_RANK:  # a smaller one may be a shape, whose elements must be known
        if data != first * count:
            return [Value(_held(scope, attribute, shape, dtype))]
        return [Value(scope.build.full(_number(element.unpack(first, 1)[0], dtype), dtype, shape))]
    numbers = [_number(each, dtype) for each in attribute.iter_values()]
    distinct = {repr(each): scope.build.full(each, dtype) for each in numbers}
    table = _table(scope, [distinct[repr(each)] for each in numbers], shape, dtype)
    return [Value(table, elements=tuple(map(_size, numbers)))]


def _held(scope: Scope, data: DenseIntOrFPElementsAttr, shape: Index, dtype: DType) -> SSAValue:
    if data not in scope.held:
        position = scope.arity + len(scope.held)
        scope.held[data] = scope.build.make(InputOp, (), shape, dtype, position=position)
    return scope.held[data]


def _from_elements(scope: Scope, op: Operation) -> list[Value]:
    shape, values = _static_shape(op), [scope[operand] for operand in op.operands]
    if len(values) != (count := math.prod(extent.offset for extent in shape)):
        raise Unsupported(f"expected {count} elements, got {len(values)}")
    if count > MAX_ELEMENTS:
        raise Unsupported(f"{count} elements are above the limit of {MAX_ELEMENTS}")
    table = _table(scope, [each.tensor for each in values], shape, dtype_for(op.results[0].type))
    return [Value(table, elements=tuple(each.size for each in values))]


def _static_shape(op: Operation) -> Index:
    extents = extents_of(op.results[0].type)
    if None in extents:
        raise Unsupported("needs a static shape")
    return tuple(const(extent or 0) for extent in extents)


def _number(value: Any, dtype: DType) -> Number:
    """A signless integer may be written as either of the numbers that its bits stand for."""
    if dtype.kind is Kind.INTEGER:
        least, count = int(dtype.limits[0]), 1 << 8 * dtype.itemsize
        return int((value - least) % count + least)
    if dtype.kind is Kind.COMPLEX:
        return complex(*value)
    return bool(value) if dtype is DType.BOOL else float(value)


def _size(number: Number) -> Expr | None:
    return const(int(number)) if isinstance(number, int) else None


def _table(scope: Scope, elements: Sequence[SSAValue], shape: Index, dtype: DType) -> SSAValue:
    """Each bit of the position halves the candidates."""
    build = scope.build
    if len(set(elements)) <= 1:
        return build.stretch(elements[0], shape) if elements else build.full(0, dtype, shape)
    line = (const(len(elements)),)
    position, bit, left = build.index(coordinate(0), line), 1, list(elements)
    while len(left) > 1:
        is_set = build.cast(build("bitwise_and", position, scope.integer(bit).tensor), DType.BOOL)
        pairs = zip(left[::2], left[1::2], strict=False)
        chosen = [even if even is odd else build("where", is_set, odd, even) for even, odd in pairs]
        left, bit = chosen + left[2 * len(chosen) :], 2 * bit
    table = left[0]
    if len(elements) > _MOST_INLINED:
        table = build.make(CutOp, [table], line, dtype_of(table))
    return scope.reshape(table, shape)


CONVERTERS: dict[str, Converter] = {
    "arith.constant": _constant,
    "tensor.from_elements": _from_elements,
}
