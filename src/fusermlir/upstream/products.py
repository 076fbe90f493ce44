"""A sum of products that is a matrix product goes to the array library, as `ops.matmul` does."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fusermlir.dialects.tensor import LibraryOp, MapOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import ONE, Expr, product
from fusermlir.scalars.dtypes import DType
from fusermlir.upstream.outputs import Output
from fusermlir.upstream.reading import permuted
from fusermlir.upstream.scope import Scope

_HALVES = (DType.F16, DType.BF16)


def matrix_product(scope: Scope, output: Output, factors: Sequence[SSAValue]) -> SSAValue | None:
    """The sum, laid out as the output is. With a vector, a fused reduction is the faster."""
    left, right = ({n for n, e in enumerate(shape_of(each)) if e is not ONE} for each in factors)
    summed = {loop for loop in output.reduced if output.loops[loop] is not ONE}
    groups = [sorted(g) for g in (left & right - summed, left - right, summed, right - left)]
    if (
        not (summed <= left & right and groups[1] and groups[3])
        or dtype_of(factors[0]).itemsize < 2
    ):
        return None
    result = _multiplied(scope, output, factors, *groups)
    # Where halves were widened and the sum is rounded to one, tensor cores can do it all.
    halves = [each for each in map(_half_of, factors) if each is not None]
    if len(halves) == 2 and dtype_of(halves[0]) is dtype_of(halves[1]):
        scope.narrower[result] = _multiplied(scope, output, halves, *groups)
    return result


def _half_of(factor: SSAValue) -> SSAValue | None:
    op = factor.owner
    if dtype_of(factor) is DType.F32 and isinstance(op, MapOp) and op.function.data == "cast":
        return op.operands[0] if dtype_of(op.operands[0]) in _HALVES else None
    return None


def _multiplied(
    scope: Scope,
    output: Output,
    factors: Sequence[SSAValue],
    batch: list[int],
    rows: list[int],
    summed: list[int],
    columns: list[int],
) -> SSAValue:
    build, loops = scope.build, output.loops

    def shape(*groups: list[int]) -> tuple[Expr, ...]:
        return (*(loops[loop] for loop in batch), *(product(loops[n] for n in g) for g in groups))

    def matrices(factor: SSAValue, *groups: list[int]) -> SSAValue:
        order = [*batch, *groups[0], *groups[1]]
        factor = build.squeeze(factor, [loop for loop in range(len(loops)) if loop not in order])
        factor = permuted(build, factor, [sorted(order).index(loop) for loop in order])
        return scope.reshape(factor, shape(*groups))

    operands = matrices(factors[0], rows, summed), matrices(factors[1], summed, columns)
    result = build.make(LibraryOp, operands, shape(rows, columns), function="matmul")
    order = [*batch, *rows, *columns]
    result = scope.reshape(result, (loops[loop] for loop in order))
    result = permuted(build, result, [order.index(loop) for loop in sorted(order)])
    axes = [output.kept.index(loop) for loop in sorted(order)]
    return output.placed(build.broadcast(result, axes, tuple(loops[n] for n in output.kept)))
