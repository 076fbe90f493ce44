"""Pointwise ops. Most are one row: a name, a dtype rule and the function that computes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.types import dtype_of
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType, element_type, label, literal
from fusermlir.frontend.handles import Handle, Operand, Scalar, ScalarLike, Tensor
from fusermlir.frontend.ops import pointwise_rules as rules
from fusermlir.frontend.ops.family import ORDERED, Family, expect_kind, promoted
from fusermlir.frontend.recording import recorded
from fusermlir.index import Expr, const
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS


def _unary(name: str, rule: rules.Rule, function: str | None = None) -> Callable[..., Any]:
    def op(self: PointwiseOps, arg: Operand) -> Handle:
        return self._apply(function or name, rule, arg)

    op.__name__ = op.__qualname__ = name
    return recorded(op)


def _binary(name: str, rule: rules.Rule, function: str | None = None) -> Callable[..., Any]:
    def op(self: PointwiseOps, lhs: Operand, rhs: Operand) -> Handle:
        return self._apply(function or name, rule, lhs, rhs)

    op.__name__ = op.__qualname__ = name
    return recorded(op)


def _index_forms(operands: Sequence[Handle]) -> list[Expr]:
    """The operands as the host works them out; none, unless it can work out all."""
    exprs = []
    for x in operands:
        if not isinstance(x, Scalar) or (x._expr is None and not isinstance(x._constant, bool)):
            return []
        exprs.append(const(int(bool(x._constant))) if x._expr is None else x._expr)
    return exprs


class PointwiseOps(Family):
    """Each gives a Scalar if all its operands are scalars, and a Tensor otherwise."""

    # Unary, with a floating result.
    acos = _unary("acos", rules.FRACTIONAL)
    acosh = _unary("acosh", rules.FRACTIONAL)
    asin = _unary("asin", rules.FRACTIONAL)
    asinh = _unary("asinh", rules.FRACTIONAL)
    atan = _unary("atan", rules.FRACTIONAL)
    atanh = _unary("atanh", rules.FRACTIONAL)
    cos = _unary("cos", rules.FRACTIONAL)
    cosh = _unary("cosh", rules.FRACTIONAL)
    exp = _unary("exp", rules.FRACTIONAL)
    exp2 = _unary("exp2", rules.FRACTIONAL)
    expm1 = _unary("expm1", rules.FRACTIONAL)
    log = _unary("log", rules.FRACTIONAL)
    log10 = _unary("log10", rules.FRACTIONAL)
    log1p = _unary("log1p", rules.FRACTIONAL)
    log2 = _unary("log2", rules.FRACTIONAL)
    reciprocal = _unary("reciprocal", rules.FRACTIONAL)
    rsqrt = _unary("rsqrt", rules.FRACTIONAL)
    sigmoid = _unary("sigmoid", rules.FRACTIONAL)
    sin = _unary("sin", rules.FRACTIONAL)
    sinh = _unary("sinh", rules.FRACTIONAL)
    sqrt = _unary("sqrt", rules.FRACTIONAL)
    tan = _unary("tan", rules.FRACTIONAL)
    tanh = _unary("tanh", rules.FRACTIONAL)
    erf = _unary("erf", rules.FRACTIONAL)
    erfc = _unary("erfc", rules.FRACTIONAL)
    erfcinv = _unary("erfcinv", rules.FRACTIONAL)
    erfinv = _unary("erfinv", rules.FRACTIONAL)
    lgamma = _unary("lgamma", rules.FRACTIONAL)

    # Unary, with the operand's dtype; but `abs`, `real` and `imag` are never complex.
    abs = _unary("abs", rules.KEEPING)
    real = _unary("real", rules.KEEPING)
    imag = _unary("imag", rules.KEEPING)
    sign = _unary("sign", rules.KEEPING)
    relu = _unary("relu", rules.KEEPING)
    silu = _unary("silu", rules.ACTIVATION)
    ceil = _unary("ceil", rules.KEEPING)
    floor = _unary("floor", rules.KEEPING)
    round = _unary("round", rules.KEEPING)
    trunc = _unary("trunc", rules.KEEPING)
    frac = _unary("frac", rules.KEEPING)
    bitwise_not = _unary("bitwise_not", rules.BITWISE)

    # Tests.
    isfinite = _unary("isfinite", rules.ARITHMETIC)
    isinf = _unary("isinf", rules.ARITHMETIC)
    isnan = _unary("isnan", rules.ARITHMETIC)
    isneginf = _unary("isneginf", rules.ARITHMETIC)
    isposinf = _unary("isposinf", rules.ARITHMETIC)
    isreal = _unary("isreal", rules.ARITHMETIC)
    signbit = _unary("signbit", rules.ARITHMETIC)
    eq = _binary("eq", rules.ARITHMETIC)
    ne = _binary("ne", rules.ARITHMETIC)
    lt = _binary("lt", rules.ARITHMETIC)
    le = _binary("le", rules.ARITHMETIC)
    gt = _binary("gt", rules.ARITHMETIC)
    ge = _binary("ge", rules.ARITHMETIC)

    # Arithmetic. On integers `div`, `mod` and `fmod` truncate, and `remainder` floors.
    neg = _unary("neg", rules.ARITHMETIC)
    add = _binary("add", rules.ARITHMETIC)
    sub = _binary("sub", rules.ARITHMETIC)
    mul = _binary("mul", rules.ARITHMETIC)
    div = _binary("div", rules.ARITHMETIC)
    pow = _binary("pow", rules.ARITHMETIC)
    truediv = _binary("truediv", rules.FRACTIONAL, "div")
    mod = _binary("mod", rules.ARITHMETIC)
    fmod = _binary("fmod", rules.ARITHMETIC)
    remainder = _binary("remainder", rules.ARITHMETIC)
    minimum = _binary("minimum", rules.ARITHMETIC)
    maximum = _binary("maximum", rules.ARITHMETIC)
    atan2 = _binary("atan2", rules.FRACTIONAL)

    # Logic and bits.
    logical_not = _unary("logical_not", rules.LOGICAL, "bitwise_not")
    logical_and = _binary("logical_and", rules.LOGICAL, "bitwise_and")
    logical_or = _binary("logical_or", rules.LOGICAL, "bitwise_or")
    bitwise_and = _binary("bitwise_and", rules.BITWISE)
    bitwise_or = _binary("bitwise_or", rules.BITWISE)
    bitwise_xor = _binary("bitwise_xor", rules.BITWISE)
    bitwise_left_shift = _binary("bitwise_left_shift", rules.INTEGRAL)
    bitwise_right_shift = _binary("bitwise_right_shift", rules.INTEGRAL)
    logical_right_shift = _binary("logical_right_shift", rules.INTEGRAL)
    gcd = _binary("gcd", rules.INTEGRAL)

    def _apply(self, function: str, rule: rules.Rule, *arguments: Operand) -> Handle:
        graph = self._graph
        operands = [self._operand(argument) for argument in arguments]
        common = promoted(*operands)
        expect_kind("the operands", common, *rule.kinds)
        dtype = rule.computes_in(common)
        expr = None
        if exprs := _index_forms(operands):
            if dtype.kind is Kind.INTEGER:
                expr = self._index_form(function, operands, exprs, dtype)
            elif common is DType.BOOL:
                expr = rules.truth_form(function, exprs)
        if expr is not None and not expr.terms:
            return self._constant(
                expr.offset, FUNCTIONS[function].result_dtype([dtype] * len(exprs))
            )
        # Few functions take Bool; the others see it as 0 and 1.
        takes = FUNCTIONS[function].takes
        as_number = dtype is DType.BOOL and dtype not in takes and DType.I32 in takes
        value = graph.apply(function, *(x._as(DType.I32 if as_number else dtype) for x in operands))
        if as_number or (rule.keeps_dtype and common.kind is not Kind.COMPLEX):
            value = graph.cast(value, common)
        if expr is not None:
            return Scalar(self, dtype_of(value), value=value, expr=expr)
        return self._like(operands, value)

    def _held(self, expr: Expr, source: DType, target: DType) -> Expr | None:
        """The index form of a cast."""
        (low, high), (least, most) = source.limits, target.limits
        if not expr.terms:
            return const(int(literal(expr.offset, target).real))
        if least <= low and high <= most:
            return expr
        return rules.wrapped(expr, target, self._graph.nonnegative)

    def _index_form(
        self, function: str, operands: Sequence[Handle], exprs: Sequence[Expr], dtype: DType
    ) -> Expr | None:
        nonnegative = self._graph.nonnegative
        held = [self._held(e, x._dtype, dtype) for x, e in zip(operands, exprs, strict=True)]
        if any(expr is None for expr in held):
            return None
        expr = rules.index_form(function, [e for e in held if e is not None], nonnegative)
        return rules.wrapped(expr, FUNCTIONS[function].result_dtype([dtype]), nonnegative)

    def _like(self, operands: Sequence[Handle], value: SSAValue) -> Handle:
        if any(isinstance(operand, Tensor) for operand in operands):
            return self._wrap(value)
        return Scalar(self, dtype_of(value), value=value)

    def _copy(self, x: Handle) -> Handle:
        if isinstance(x, Tensor):
            return self._wrap(self._graph.copy(x._value))
        return self._convert(x, x._dtype)

    def _bound(self, argument: ScalarLike, dtype: DType) -> Handle:
        """A constant that is beyond an integer type's range stands for the end of that range."""
        bound = self._scalar(argument)
        if dtype.kind is Kind.INTEGER and bound._constant is not None:
            low, high = dtype.limits
            return self._constant(min(max(bound._constant.real, low), high), dtype)
        return self._convert(bound, dtype)

    def _convert(self, x: Handle, dtype: DType) -> Handle:
        if isinstance(x, Scalar) and x._constant is not None:
            return self._constant(x._constant, dtype)
        if isinstance(x, Scalar) and x._expr is not None and dtype.kind is Kind.INTEGER:
            expr = self._held(x._expr, x._dtype, dtype)
            return Scalar(self, dtype, value=x._as(dtype), expr=expr)
        return self._like([x], x._as(dtype))

    @recorded
    def apply(self, function: Any, operands: Sequence[Operand]) -> Any:
        """A function from `define_function`, or its name. It promotes as `atan2` does."""
        name = getattr(function, "name", function)
        row = FUNCTIONS.get(name) if isinstance(name, str) else None
        if row is None or not row.template:
            raise FusionError(f"{name!r} is no function that define_function has defined")
        if len(operands) != row.arity:
            wanted = f"{row.arity} operand{'s' * (row.arity > 1)}"
            raise FusionError(f"{name} takes {wanted}, got {len(operands)}")
        given = [self._operand(operand) for operand in operands]
        expect_kind(f"the operands of {name}", promoted(*given), *ORDERED)
        return self._apply(name, rules.FRACTIONAL, *given)

    @recorded
    def cast(self, arg: Operand, dtype: DataType) -> Any:
        """Always rounds, even if the result is cast straight back."""
        return self._convert(self._operand(arg), element_type(dtype))

    @recorded
    def set(self, arg: Operand) -> Any:
        """A copy."""
        return self._copy(self._operand(arg))

    @recorded
    def segment_set(self, arg: Operand) -> Any:
        """The same values, by way of global memory: it forces a kernel boundary."""
        x = self._operand(arg)
        if not isinstance(x, Tensor):
            return self._copy(x)
        return self._wrap(self._graph.make(ft.CutOp, (x._value,), x._shape))

    @recorded
    def complex(self, real: Operand, imag: Operand) -> Any:
        parts = self._operand(real), self._operand(imag)
        if parts[0]._dtype is not parts[1]._dtype:
            found = " and ".join(label(part._dtype) for part in parts)
            raise FusionError(f"the parts must have one dtype, got {found}")
        return self._apply("complex", rules.ARITHMETIC, *parts)

    @recorded
    def nextafter(self, lhs: Operand, rhs: Operand) -> Any:
        common = promoted(self._operand(lhs), self._operand(rhs))
        if common.is_narrow:
            raise FusionError(f"needs Float or Double, got {label(common)}")
        return self._apply("nextafter", rules.ARITHMETIC, lhs, rhs)

    @recorded
    def where(self, condition: Operand, lhs: Operand, rhs: Operand) -> Any:
        test, a, b = map(self._operand, (condition, lhs, rhs))
        expect_kind("the condition", test._dtype, Kind.BOOL)
        dtype = promoted(a, b)
        value = self._graph.apply("where", test._as(DType.BOOL), a._as(dtype), b._as(dtype))
        if dtype.kind is Kind.INTEGER and (exprs := _index_forms([test, a, b])):
            holds, first, second = exprs
            return Scalar(self, dtype, value=value, expr=second + holds * (first - second))
        return self._like([test, a, b], value)

    @recorded
    def clamp(
        self, arg: Operand, min_val: ScalarLike | None = None, max_val: ScalarLike | None = None
    ) -> Any:
        """`minimum(maximum(arg, min_val), max_val)` in `arg`'s dtype. A bound of None is open."""
        x = self._operand(arg)
        dtype = x._dtype
        for bound, limit in ((min_val, self.maximum), (max_val, self.minimum)):
            if bound is not None:
                x = limit(x, self._bound(bound, dtype))
        return self._convert(x, dtype)

    @recorded
    def threshold(self, arg: Operand, threshold: ScalarLike, value: ScalarLike) -> Any:
        """`value` where `arg <= threshold`, in `arg`'s dtype."""
        x = self._operand(arg)
        limit, fill = (self._convert(self._scalar(s), x._dtype) for s in (threshold, value))
        return self.where(x <= limit, fill, x)

    def _in_common(self, *arguments: Operand) -> list[Handle]:
        """A composite promotes once, over all its operands."""
        operands = [self._operand(argument) for argument in arguments]
        dtype = promoted(*operands).widened
        return [self._convert(operand, dtype) for operand in operands]

    @recorded
    def lerp(self, start: Operand, end: Operand, weight: Operand) -> Any:
        """`start + weight * (end - start)`, exact at both ends."""
        a, b, w = self._in_common(start, end, weight)
        if a._dtype.kind < Kind.FLOAT:
            return a + w * (b - a)
        return self._apply("lerp", rules.ARITHMETIC, a, b, w)

    @recorded
    def addcmul(self, arg: Operand, tensor1: Operand, tensor2: Operand, value: ScalarLike) -> Any:
        """`arg + tensor1 * tensor2 * value`."""
        return self._apply("addcmul", rules.ARITHMETIC, arg, tensor1, tensor2, self._scalar(value))

    @recorded
    def add_alpha(self, lhs: Operand, rhs: Operand, alpha: ScalarLike) -> Any:
        """`lhs + rhs * alpha`."""
        a, b, scale = self._in_common(lhs, rhs, self._scalar(alpha))
        return a + b * scale

    @recorded
    def sub_alpha(self, lhs: Operand, rhs: Operand, alpha: ScalarLike) -> Any:
        """`lhs - rhs * alpha`."""
        a, b, scale = self._in_common(lhs, rhs, self._scalar(alpha))
        return a - b * scale
