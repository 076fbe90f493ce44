"""The ops of the `tensor` dialect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.tensor import CatOp, PadOp, ScatterOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import ONE, ZERO, Expr, Index, at_least, const, product, total
from fusermlir.scalars.dtypes import DType
from fusermlir.upstream.reading import read
from fusermlir.upstream.scope import Converter, Scope, Value
from fusermlir.upstream.types import Unsupported, dtype_for, extents_of


def _numbers(op: Operation, name: str) -> list[int]:
    array: Any = op.properties[name]
    return list(array.get_values())


def _mixed(scope: Scope, stated: Sequence[int | None], operands: Sequence[SSAValue]) -> list[Value]:
    """Numbers, with the next of `operands` in each place that is dynamic."""
    gaps = sum(each in (None, DYNAMIC_INDEX) for each in stated)
    if gaps != len(operands):
        raise Unsupported(f"expected {gaps} dynamic values, got {len(operands)}")
    rest = iter(operands)
    return [
        scope[next(rest)] if n is None or n == DYNAMIC_INDEX else scope.integer(n) for n in stated
    ]


def _lists(scope: Scope, op: Operation, rank: int, skip: int, *names: str) -> list[list[Value]]:
    """Lists of `rank` values each, whose dynamic ones are the operands after the first `skip`."""
    stated = [_numbers(op, f"static_{name}") for name in names]
    if any(len(each) != rank for each in stated):
        raise Unsupported(f"expected {rank} each of {', '.join(names)}")
    values = _mixed(scope, [n for each in stated for n in each], op.operands[skip:])
    return [values[n * rank : (n + 1) * rank] for n in range(len(names))]


def _extents(scope: Scope, values: Sequence[Value]) -> Index:
    shape = tuple(value.extent() for value in values)
    for extent in shape:
        scope.require(at_least(extent, 0), "an extent would be {}", extent)
    return shape


def _new_shape(scope: Scope, op: Operation, operands: Sequence[SSAValue]) -> Index:
    return _extents(scope, _mixed(scope, extents_of(op.results[0].type), operands))


def _empty(scope: Scope, op: Operation) -> list[Value]:
    shape = _new_shape(scope, op, op.operands)
    return [Value(scope.build.full(0, dtype_for(op.results[0].type), shape))]


def _splat(scope: Scope, op: Operation) -> list[Value]:
    shape = _new_shape(scope, op, op.operands[1:])
    return [Value(scope.build.stretch(scope[op.operands[0]].tensor, shape))]


def _generate(scope: Scope, op: Operation) -> list[Value]:
    shape = _new_shape(scope, op, op.operands)
    return [Value(scope.build.stretch(_yielded(scope, op, shape), shape))]


def _yielded(scope: Scope, op: Operation, shape: Index) -> SSAValue:
    """What the op's region gives for each coordinate of `shape`."""
    block = op.regions[0].block
    *body, end = block.ops or [op]
    if len(block.args) != len(shape) or end.name != "tensor.yield" or len(end.operands) != 1:
        raise Unsupported(f"its region must take {len(shape)} indices and yield one element")
    with scope.inside(shape):
        for loop, argument in enumerate(block.args):
            scope.define(argument, scope.coordinate(loop))
        scope.convert(body)
        return scope.checked(scope[end.operands[0]].tensor, scope.checks)


def _dim(scope: Scope, op: Operation) -> list[Value]:
    shape, axis = scope[op.operands[0]].shape, scope[op.operands[1]].size
    if axis is None or axis.constant not in range(len(shape)):
        raise Unsupported(f"the axis must be a constant below {len(shape)}")
    return [scope.integer(shape[axis.offset])]


def _cast(scope: Scope, op: Operation) -> list[Value]:
    return [scope[op.operands[0]]]


def _groups(op: Operation, wide: int, narrow: int) -> list[list[int]]:
    attribute: Any = op.properties["reassociation"]
    groups = [[axis.value.data for axis in group] for group in attribute]
    axes = [axis for group in groups for axis in group]
    if len(groups) != narrow or not all(groups) or (narrow and axes != list(range(wide))):
        raise Unsupported(f"expected {wide} axes in {narrow} groups, got {groups}")
    return groups


def _collapse_shape(scope: Scope, op: Operation) -> list[Value]:
    source = scope[op.operands[0]]
    groups = _groups(op, len(source.shape), len(extents_of(op.results[0].type)))
    shape = (product(source.shape[axis] for axis in group) for group in groups)
    return [Value(scope.reshape(source.tensor, shape))]


def _expand_shape(scope: Scope, op: Operation) -> list[Value]:
    source, stated = scope[op.operands[0]], _numbers(op, "static_output_shape")
    groups = _groups(op, len(stated), len(source.shape))
    if len(op.operands) > 1:
        shape = list(_extents(scope, _mixed(scope, stated, op.operands[1:])))
    else:
        shape = [const(extent) for extent in stated]
        for whole, group in zip(source.shape, groups, strict=True):
            unknown = [axis for axis in group if stated[axis] == DYNAMIC_INDEX]
            if len(unknown) > 1:
                raise Unsupported("needs an output_shape")
            for axis in unknown:
                shape[axis] = whole // product(shape[other] for other in group if other != axis)
    grouped = tuple(product(shape[axis] for axis in group) for group in groups)
    scope.respelled(source.tensor, grouped, "the expanded shape")
    return [Value(scope.reshape(source.tensor, shape))]


def _reshape(scope: Scope, op: Operation) -> list[Value]:
    source, shape = (scope[operand] for operand in op.operands)
    sizes = shape.elements or [None] * len(extents_of(op.results[0].type))
    extents = _extents(scope, [Value(shape.tensor, size) for size in sizes])
    return [Value(scope.reshape(source.tensor, extents))]


def _concat(scope: Scope, op: Operation) -> list[Value]:
    attribute: Any = op.properties["dim"]
    pieces, axis = [scope[operand] for operand in op.operands], attribute.value.data
    if axis < 0:
        raise Unsupported(f"there is no axis {axis}")
    shape = list(pieces[0].shape)
    shape[axis] = total(piece.shape[axis] for piece in pieces)
    return [Value(scope.build.make(CatOp, [piece.tensor for piece in pieces], shape, axis=axis))]


def _pad(scope: Scope, op: Operation) -> list[Value]:
    source = scope[op.operands[0]]
    lists = _lists(scope, op, len(source.shape), 1, "low", "high")
    low, high = (tuple(value.extent() for value in each) for each in lists)
    shape = tuple(map(total, zip(low, source.shape, high, strict=True)))
    fill = _yielded(scope, op, shape)
    if dtype_of(fill) is not dtype_of(source.tensor):
        raise Unsupported(f"its region must yield {dtype_of(source.tensor)}")
    if not shape_of(fill):
        return [Value(scope.build.make(PadOp, [source.tensor, fill], shape, before=low))]
    steps = (ONE,) * len(shape)
    return [Value(_overlaid(scope, source.tensor, scope.build.stretch(fill, shape), low, steps))]


def _extract(scope: Scope, op: Operation) -> list[Value]:
    source, *index = (scope[operand] for operand in op.operands)
    size = None
    if len(index) == len(source.shape) == 1 and (at := index[0].size) is not None:
        size = source.elements[at.offset] if at.constant in range(len(source.elements)) else None
    return [Value(read(scope, source.tensor, index), size)]


def _window(scope: Scope, offsets: Sequence[Value], steps: Sequence[Value]) -> list[Value]:
    """Within loops over a slice, where each element is in the whole."""
    return [
        scope.apply("arith.addi", offset, scope.apply("arith.muli", scope.coordinate(loop), step))
        for loop, (offset, step) in enumerate(zip(offsets, steps, strict=True))
    ]


def _without_units(op: Operation, shape: Index, part: SSAValue) -> Index:
    """A slice's type may leave out axes of extent 1."""
    wanted, kept = list(extents_of(part.type)), []
    for stated, extent in zip(_numbers(op, "static_sizes"), shape, strict=True):
        if stated != 1 or wanted[:1] == [1]:
            kept.append(extent)
            del wanted[:1]
    return shape if len(extents_of(part.type)) == len(shape) else tuple(kept)


def _extract_slice(scope: Scope, op: Operation) -> list[Value]:
    source = scope[op.operands[0]]
    offsets, sizes, steps = _lists(scope, op, len(source.shape), 1, "offsets", "sizes", "strides")
    shape = _extents(scope, sizes)
    with scope.inside(shape):
        part = scope.build.stretch(
            read(scope, source.tensor, _window(scope, offsets, steps)), shape
        )
    return [Value(scope.reshape(part, _without_units(op, shape, op.results[0])))]


def _insert_slice(scope: Scope, op: Operation) -> list[Value]:
    source, whole = (scope[operand].tensor for operand in op.operands[:2])
    offsets, sizes, steps = _lists(
        scope, op, len(shape_of(whole)), 2, "offsets", "sizes", "strides"
    )
    shape = _extents(scope, sizes)
    part = scope.respelled(source, _without_units(op, shape, op.operands[0]), "the slice")
    return [Value(_inserted(scope, scope.reshape(part, shape), whole, offsets, steps))]


def _insert(scope: Scope, op: Operation) -> list[Value]:
    element, whole, *index = (scope[operand] for operand in op.operands)
    if len(index) != len(whole.shape):
        raise Unsupported(f"expected {len(whole.shape)} indices, got {len(index)}")
    part = scope.reshape(element.tensor, [ONE] * len(index))
    return [Value(_inserted(scope, part, whole.tensor, index, [scope.integer(1)] * len(index)))]


def _inserted(
    scope: Scope, part: SSAValue, whole: SSAValue, offsets: Sequence[Value], steps: Sequence[Value]
) -> SSAValue:
    if dtype_of(part) is not dtype_of(whole):
        raise Unsupported(f"cannot insert {dtype_of(part)} into {dtype_of(whole)}")
    known = all(each.size is not None for each in offsets)
    if known and all(each.size is not None and (each.size.constant or 0) > 0 for each in steps):
        starts, strides = (tuple(each.extent() for each in values) for values in (offsets, steps))
        for start, stride, n, room in zip(
            starts, strides, *map(shape_of, (part, whole)), strict=True
        ):
            last = start + (n - 1) * stride
            for margin in (start, room - 1 - last):
                complaint = "a slice from {} to {} is outside an axis of extent {}"
                scope.require(at_least(margin * n, 0), complaint, start, last, room)
        return _overlaid(scope, part, whole, starts, strides)
    with scope.inside(shape_of(part)):
        index = [each.tensor for each in _window(scope, offsets, steps)]
    axes = (-1,) * len(index)
    return scope.build.make(ScatterOp, [part, whole, *index], shape_of(whole), axes=axes)


def _overlaid(
    scope: Scope, part: SSAValue, whole: SSAValue, starts: Index, steps: Index
) -> SSAValue:
    """`part` where it lies, and `whole` elsewhere. Unlike a scatter, this fuses with anything."""
    build = scope.build

    def padded(value: SSAValue, shape: Sequence[Expr], before: Index) -> SSAValue:
        return build.make(PadOp, [value, build.constant(0, value)], shape, before=before)

    def placed(value: SSAValue) -> SSAValue:
        if any(step is not ONE for step in steps):
            pairs = list(zip(shape_of(value), steps, strict=True))
            value = scope.reshape(value, (each for n, _ in pairs for each in (n, ONE)))
            value = padded(
                value, [each for pair in pairs for each in pair], (ZERO, ZERO) * len(pairs)
            )
            value = scope.reshape(value, map(product, pairs))
        return padded(value, shape_of(whole), starts)

    return build("where", placed(build.full(True, DType.BOOL, shape_of(part))), placed(part), whole)


CONVERTERS: dict[str, Converter] = {
    f"tensor.{convert.__name__[1:]}": convert
    for convert in (
        *(_empty, _splat, _generate, _dim, _cast, _collapse_shape, _expand_shape, _reshape),
        *(_concat, _pad, _extract, _extract_slice, _insert, _insert_slice),
    )
}
