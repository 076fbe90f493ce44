"""Sizes that pass through floats, or come from inputs that are no integers.

They are worked out only for a scalar that is used as a size, since each input on the way then
counts among a call's sizes.
"""

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.types import dtype_of
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import label
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.ops import pointwise_rules as rules
from fusermlir.index import Expr, call, const, maximum, minimum
from fusermlir.index.floats import to_index
from fusermlir.index.functions import FUNCTIONS
from fusermlir.scalars.dtypes import DType, Kind

_LONGEST = 4000  # characters. Each step that uses an earlier one twice doubles the text.


def host_size(scalar: SSAValue, graph: Graph) -> Expr:
    known: dict[SSAValue, Expr] = {}
    waiting = [scalar]
    while waiting:
        op = waiting[-1].owner
        assert isinstance(op, Operation)
        if missing := [operand for operand in op.operands if operand not in known]:
            waiting += missing
            continue
        if (dtype := dtype_of(op.results[0])).kind is Kind.COMPLEX:
            raise FusionError(f"a size cannot pass through a {label(dtype)}")
        expr = _index_form(op, [known[operand] for operand in op.operands], graph)
        if expr is None:
            assert isinstance(op, ft.MapOp)
            operands = label(dtype_of(op.operands[-1]))
            raise FusionError(f"a size cannot pass through {op.function.data} of {operands}")
        if len(repr(expr)) > _LONGEST:
            raise FusionError("this size takes too many steps: compute it in Python, as an input")
        known[waiting.pop()] = expr
    return known[scalar]


def _index_form(op: Operation, operands: list[Expr], graph: Graph) -> Expr | None:
    result = dtype_of(op.results[0])
    if isinstance(op, ft.ConstantOp):
        return const(to_index(op.value.data, result))
    if isinstance(op, ft.IndexOp):
        return op.value.data
    if isinstance(op, ft.InputOp):
        if op.equals is None:
            op.set(equals=graph.symbol(signed=result is not DType.BOOL))
        assert op.equals is not None
        return op.equals.data
    assert isinstance(op, ft.MapOp)
    function, dtype = op.function.data, dtype_of(op.operands[-1])
    if function == "where":
        holds, first, second = operands
        return second + holds * (first - second)
    if function == "cast":
        return _cast(operands[0], dtype, result, graph)
    if dtype.kind is Kind.FLOAT:
        return call(name, *operands) if (name := f"{dtype}_{function}") in FUNCTIONS else None
    if dtype is DType.BOOL:
        return rules.truth_form(function, operands)
    expr = rules.index_form(function, operands, graph.nonnegative)
    return rules.wrapped(expr, result, graph.nonnegative)


def _cast(expr: Expr, source: DType, target: DType, graph: Graph) -> Expr | None:
    if source.kind is Kind.FLOAT:
        return call(f"{target}_of_float", expr)
    if target.kind is Kind.FLOAT:
        return None if source is DType.U64 else call(f"{target}_of_integer", expr)
    if target is DType.BOOL:
        return minimum(maximum(expr, -expr), 1)
    return rules.wrapped(expr, target, graph.nonnegative)
