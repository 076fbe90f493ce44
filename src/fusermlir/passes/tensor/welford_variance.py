"""Finds a mean and the squared deviations from it in one pass over the data, not two.

The one-pass mean may differ in its last bit, and be NaN where the plain one is infinite. So only
the deviations come to use it, and only if all that becomes of them is to be squared and summed, or
scaled by that sum, which is NaN there too. Whatever else reads the mean keeps the plain sum.
"""

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from fusermlir.analysis.tensor.matching import (
    arguments_of,
    constant_of,
    is_per_row,
    reduction_of,
    row_axes,
    without_unit_views,
)
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import IndexOp, InputOp, MapOp, ReduceOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import ONE, Expr, const, product
from fusermlir.passes.editing.rules import TensorPass, erase_unused, sweep
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.numpy_types import storage

_FLOATS = (DType.F32, DType.F64)
_DEEPEST = 8  # ops that are looked through, as between a size and its use
_PRODUCTS = ("mul", "div")
_KEEP_NAN = (*_PRODUCTS, "add", "cast", "maximum", "reciprocal", "rsqrt", "sqrt")


def _as_size(value: SSAValue, depth: int = _DEEPEST) -> Expr | None:
    """The size that a scalar stands for."""
    op = value.owner
    if shape_of(value) or not depth or dtype_of(value) not in (DType.I64, *_FLOATS):
        return None
    if isinstance(op, IndexOp):
        return op.value.data
    if isinstance(op, InputOp) and op.equals is not None and dtype_of(value) is DType.I64:
        return op.equals.data
    if (element := constant_of(value)) is not None:
        return const(int(element.real)) if float(element.real).is_integer() else None
    operands = arguments_of(value, "cast") or arguments_of(value, "mul")
    factors = [size for operand in operands if (size := _as_size(operand, depth - 1))]
    return product(factors) if operands and len(factors) == len(operands) else None


def _is_reciprocal(value: SSAValue, count: Expr) -> bool:
    if (element := constant_of(value)) is not None:
        nearest = storage(dtype_of(value)).type
        with np.errstate(over="ignore"):
            return bool(count.constant and nearest(element) == nearest(1 / count.offset))
    match arguments_of(value, "cast"):
        case (wide,) if dtype_of(wide) is DType.F64:
            value = wide
    match arguments_of(value, "div") or arguments_of(value, "reciprocal"):
        case (divisor,):
            return _as_size(divisor) is count
        case (dividend, divisor):
            return _as_size(dividend) is ONE and _as_size(divisor) is count
    return False


def _sum_behind(mean: SSAValue, x: SSAValue, like: ReduceOp) -> ReduceOp | None:
    """The sum of `x` that `mean` is the exact average of."""
    mean = without_unit_views(mean)
    count = product(like.domain[axis] for axis in like.axes.data)
    if (quotient := arguments_of(mean, "div")) and _as_size(quotient[1]) is count:
        return reduction_of(quotient[0], "sum", x, like)
    factors = arguments_of(mean, "mul")
    for total, share in (factors, factors[::-1]) if factors else ():
        if _is_reciprocal(share, count):
            return reduction_of(total, "sum", x, like)
    return None


def _long_axes(value: SSAValue) -> list[int]:
    return [axis for axis, extent in enumerate(shape_of(value)) if extent is not ONE]


def _follows_from(
    value: SSAValue, axes: list[int], spread: ReduceOp, depth: int = _DEEPEST
) -> bool:
    """Whether it is NaN in each row where `spread` is. Its long axes lie along `axes`."""
    value = without_unit_views(value)
    if value is spread.results[0]:
        return axes == row_axes(spread)
    if not depth or dtype_of(value).kind is not Kind.FLOAT:
        return False
    placed = dict(zip(_long_axes(value), axes, strict=True))
    operands = [x for function in _KEEP_NAN for x in arguments_of(value, function)]
    if (power := arguments_of(value, "pow")) and constant_of(power[1]):  # NaN ** 0 is 1
        operands.append(power[0])
    return any(
        _follows_from(x, [placed[axis] for axis in _long_axes(x)], spread, depth - 1)
        for x in operands
    )


def _is_only_normalised(value: SSAValue, spread: ReduceOp, depth: int = _DEEPEST) -> bool:
    """Whether all that reads `value` is `spread`, or a product that comes to be scaled by it."""
    for reader in {use.operation for use in value.uses} - {spread}:
        if not depth or not isinstance(reader, MapOp) or reader.function.data not in _PRODUCTS:
            return False
        scaled = any(_follows_from(x, _long_axes(x), spread) for x in reader.operands)
        if not scaled and not _is_only_normalised(reader.results[0], spread, depth - 1):
            return False
    return True


class _FuseMeanAndSquares(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, ReduceOp) or op.combiner.data != "sum":
            return
        square = arguments_of(op.operands[0], "mul")
        if not square or square[0] is not square[1] or dtype_of(square[0]) not in _FLOATS:
            return
        if not _is_only_normalised(square[0], op):
            return
        deviation, sides = square[0].owner, arguments_of(square[0], "sub")
        for position, mean in enumerate(sides):
            x = sides[1 - position]
            if is_per_row(mean, op) and (total := _sum_behind(mean, x, op)) is not None:
                assert isinstance(deviation, MapOp)
                build = Builder(total)
                state = [x, build.constant(0, x), build.constant(1, x)]
                center, m2, _ = build.reduce("welford", state, op.axes.data)
                rows = [axis for axis in range(len(op.domain)) if axis not in op.axes.data]
                shape = tuple(n if axis in rows else ONE for axis, n in enumerate(op.domain))
                center.name_hint = without_unit_views(mean).name_hint
                deviation.operands[position] = build.broadcast(center, rows, shape)
                rewriter.notify_op_modified(deviation)
                rewriter.replace(op, (), [m2])
                erase_unused([mean.owner])
                return


class WelfordVariance(TensorPass):
    """Turn `sum(x) / n` and `sum((x - sum(x) / n)^2)` into one `welford` reduction."""

    name = "welford-variance"

    def run_on(self, program: ProgramOp) -> None:
        sweep(program, _FuseMeanAndSquares())
