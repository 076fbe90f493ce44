"""The ops of `arith`, `math`, `affine` and `cf`, on scalars or elementwise on tensors."""

from __future__ import annotations

from functools import partial, reduce

from xdsl.dialects.builtin import AffineMapAttr, IntegerAttr, StringAttr, TensorType
from xdsl.ir import Operation

from fusermlir.dialects.types import dtype_of
from fusermlir.dialects.upstream.elementwise import ROUNDINGS, predicate_of
from fusermlir.index import ONE, equal
from fusermlir.scalars.dtypes import Kind
from fusermlir.upstream import arithmetic
from fusermlir.upstream.reading import affine
from fusermlir.upstream.scope import Converter, Scope, Value
from fusermlir.upstream.types import Unsupported, dtype_for


def _elementwise(scope: Scope, op: Operation) -> list[Value]:
    rounding = op.properties.get("roundingmode")
    if isinstance(rounding, IntegerAttr) and rounding.value.data:
        raise Unsupported(f"only the rounding {ROUNDINGS[0]} is supported")
    values, dtype = [scope[operand] for operand in op.operands], dtype_for(op.results[0].type)
    shapes = [
        v.shape for v, t in zip(values, op.operand_types, strict=True) if isinstance(t, TensorType)
    ]
    if shapes:
        values = [
            Value(scope.respelled(each.tensor, shapes[0], "another operand"))
            if each.shape
            else each
            for each in values
        ]
    cheaper = scope.narrower.get(values[0].tensor) if op.name == "arith.truncf" else None
    if cheaper is not None and dtype_of(cheaper) is dtype:
        return [Value(cheaper)]
    predicate = predicate_of(op) if op.name in ("arith.cmpi", "arith.cmpf") else ""
    result = scope.apply(op.name, *values, dtype=dtype, predicate=predicate)
    return [Value(scope.build.stretch(result.tensor, shapes[0])) if shapes else result]


def _same_bits(scope: Scope, op: Operation) -> list[Value]:
    """Between integers that differ only in whether they have a sign."""
    if len(op.operands) != 1 or len(op.results) != 1:
        raise Unsupported("must have one operand and one result")
    value, new = scope[op.operands[0]], dtype_for(op.results[0].type)
    old = dtype_of(value.tensor)
    if old is not new and not (
        old.kind is new.kind is Kind.INTEGER and old.itemsize == new.itemsize
    ):
        raise Unsupported(f"the bits of {old} cannot be read as {new}")
    return [Value(scope.build.cast(value.tensor, new))]


def _affine(scope: Scope, op: Operation) -> list[Value]:
    attribute, values = op.properties["map"], [scope[operand] for operand in op.operands]
    assert isinstance(attribute, AffineMapAttr)
    dims, symbols = values[: attribute.data.num_dims], values[attribute.data.num_dims :]
    if not (results := [affine(scope, each, dims, symbols) for each in attribute.data.results]):
        raise Unsupported("its map has no results")
    extremum = "arith.minsi" if op.name == "affine.min" else "arith.maxsi"
    return [reduce(partial(scope.apply, extremum), results)]


def _assert(scope: Scope, op: Operation) -> list[Value]:
    holds, message = scope[op.operands[0]], op.properties["msg"]
    assert isinstance(message, StringAttr)
    if holds.size is None or (scope.loops is not None and holds.size is not ONE):
        scope.check(holds.tensor)  # in a region, it fails only if the loops run
    elif holds.size is not ONE:
        text = message.data.replace("{", "(").replace("}", ")")  # braces would stand for figures
        condition = holds.condition or equal(holds.size, 1)
        left, relation, right = condition.sides()
        if holds.condition and condition.variables:
            scope.require(condition, f"{text}: expected {{}} {relation} {{}}", left, right)
        else:
            scope.require(condition, text)
    return []


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(arithmetic.NAMES, _elementwise),
    **dict.fromkeys(("arith.bitcast", "builtin.unrealized_conversion_cast"), _same_bits),
    **dict.fromkeys(("affine.apply", "affine.min", "affine.max"), _affine),
    "cf.assert": _assert,
}
