"""A tensor's element at each point of the loops: a view if the index allows, or else a gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from fusermlir.dialects.tensor import GatherOp, coordinate
from fusermlir.dialects.tensor.builder import Builder, joint_shape
from fusermlir.dialects.types import shape_of
from fusermlir.index import ONE, ZERO, Expr
from fusermlir.upstream.scope import Scope, Value
from fusermlir.upstream.types import Unsupported


class _Line(NamedTuple):
    """The index `start + step * coordinate(loop)`, or just `start`."""

    start: Expr
    step: Expr = ONE
    loop: int | None = None


def read(scope: Scope, source: SSAValue, index: Sequence[Value]) -> SSAValue:
    build, loops, shape = scope.build, scope.loops or (), shape_of(source)
    if len(index) != len(shape):
        raise Unsupported(f"expected {len(shape)} indices, got {len(index)}")
    lines: dict[int, _Line] = {}
    for axis, each in enumerate(index):
        line = _line(scope, each.size)
        if line and (line.loop is None or all(line.loop != o.loop for o in lines.values())):
            lines[axis] = line
    along = {axis: line.loop for axis, line in lines.items() if line.loop is not None}
    cuts = [lines.get(axis, _Line(ZERO)) for axis in range(len(shape))]
    extents = tuple(
        loops[along[axis]] if axis in along else ONE if axis in lines else extent
        for axis, extent in enumerate(shape)
    )
    if extents != shape or any(cut[:2] != (ZERO, ONE) for cut in cuts):
        source = build.slice(source, (c.start for c in cuts), extents, tuple(c.step for c in cuts))
    spread = tuple(n if loop in along.values() else ONE for loop, n in enumerate(loops))
    looked_up = [each.tensor for axis, each in enumerate(index) if axis not in lines]
    if not looked_up and extents == spread and all(a == loop for a, loop in along.items()):
        return source
    fixed = [axis for axis in lines if axis not in along]
    source = build.squeeze(source, fixed)
    if not looked_up:
        order = list(along.values())
        source = permuted(build, source, sorted(range(len(order)), key=order.__getitem__))
        return build.broadcast(source, sorted(order), spread) if order else source
    varying = joint_shape(looked_up) or spread
    domain = tuple(
        ONE if a is b is ONE else n for a, b, n in zip(spread, varying, loops, strict=True)
    )
    axes = tuple(along.get(axis, -1) for axis in range(len(shape)) if axis not in fixed)
    return build.make(GatherOp, [source, *looked_up], domain, axes=axes)


def _line(scope: Scope, size: Expr | None) -> _Line | None:
    if size is None:
        return None
    moving, start = size.split_by(scope.coordinates())
    if moving is ZERO:
        return _Line(start)
    for loop in range(len(scope.loops or ())):
        step = moving.substitute({str(coordinate(loop)): ONE})
        if not step.variables & scope.coordinates() and moving is step * coordinate(loop):
            return _Line(start, step, loop)
    return None


def permuted(build: Builder, value: SSAValue, order: Sequence[int]) -> SSAValue:
    return value if list(order) == sorted(order) else build.permute(value, order)


_OPS = {
    AffineBinaryOpKind.Add: "arith.addi",
    AffineBinaryOpKind.Mul: "arith.muli",
    AffineBinaryOpKind.FloorDiv: "arith.floordivsi",
    AffineBinaryOpKind.CeilDiv: "arith.ceildivsi",
}


def affine(
    scope: Scope, expr: AffineExpr, dims: Sequence[Value], symbols: Sequence[Value] = ()
) -> Value:
    if isinstance(expr, AffineConstantExpr):
        return scope.integer(expr.value)
    if isinstance(expr, AffineDimExpr | AffineSymExpr):
        return (dims if isinstance(expr, AffineDimExpr) else symbols)[expr.position]
    assert isinstance(expr, AffineBinaryOpExpr)
    a, b = (affine(scope, side, dims, symbols) for side in (expr.lhs, expr.rhs))
    if expr.kind is not AffineBinaryOpKind.Mod:
        return scope.apply(_OPS[expr.kind], a, b)
    multiple = scope.apply("arith.muli", scope.apply("arith.floordivsi", a, b), b)
    return scope.apply("arith.subi", a, multiple)
