"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from fusermlir.errors import FusionError
from fusermlir.index import ONE, Expr, product
from fusermlir.scalars.dtypes import DType
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.arithmetic import divided_by_scalar
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value, make, wrap

Dims: TypeAlias = Sequence[int] | int | None

reduces = partial(lowers, role=Role.COSTLY)


def _axes(x: Value, dim: Dims) -> list[int]:
    """None, and no dims at all, mean every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(map(x.axis, dims)) if x.rank else []


def count_of(x: Value, dim: Dims) -> Expr:
    return product(x.shape[axis] for axis in _axes(x, dim))


def _combined(out: Result, combiner: str, x: Value, dim: Dims) -> Value:
    return x.reduce(combiner, _axes(x, dim))[0].reshape(out.shape)


@reduces("sum", "prims.sum")
def sum_of(
    out: Result, x: Value, dim: Dims = None, keepdim: Any = False, dtype: Any = None
) -> Value:
    return _combined(out, "sum", out.operand(x), dim)


@reduces("prod")
def _prod(
    out: Result, x: Value, dim: Dims = None, keepdim: Any = False, dtype: Any = None
) -> Value:
    return _combined(out, "prod", out.operand(x), dim)


@reduces("mean")
def _mean(
    out: Result, x: Value, dim: Dims = None, keepdim: Any = False, dtype: Any = None
) -> Value:
    return divided_by_scalar(out, sum_of(out, x, dim), count_of(x, dim))


def _position_of_best(out: Result, combiner: str, x: Value, dim: int | None) -> list[Value]:
    x = x.rounded().widened()
    if dim is None or not x.rank:
        x, dim = x.reshape((product(x.shape),)), 0
    positions = replace(out, shape=x.shape).positions(dim)
    return [part.reshape(out.shape) for part in x.reduce(combiner, [x.axis(dim)], positions)]


def _add_extremum(name: str, pointwise: str, test: str) -> None:
    @reduces(f"a{name}", f"{name}.default")
    def value(out: Result, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return _combined(out, name, x.widened(), dim)

    @reduces(f"{name}.dim")
    def both(out: Result, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
        return _position_of_best(out, f"arg{name}", x, dim)

    @reduces(f"arg{name}")
    def position(out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        return _position_of_best(out, f"arg{name}", x, dim)[1]

    @lowers(f"{name}.other")
    def pairwise(out: Result, x: Value, other: Value) -> Value:
        return out.operand(x).apply(pointwise, out.operand(other))

    @reduces(test)
    def truth(out: Result, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        truths = x.rounded().to(DType.BOOL)
        return truths if dim == [] else _combined(out, name, truths, dim)


_add_extremum("max", "maximum", "any")
_add_extremum("min", "minimum", "all")


@reduces("var_mean.correction")
def _var_mean(
    out: Result, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    mean, spread, _ = out.operand(x).reduce("welford", _axes(x, dim), 0, 1)
    count, lost = count_of(x, dim), 1 if correction is None else correction
    variance = spread / (out.coefficient(count) - out.coefficient(lost)).apply("maximum", 0)
    if count.constant == 0:
        mean = mean + math.nan
    return [variance.reshape(out.shape), mean.reshape(out.shape)]


@reduces("var.correction", "prims.var")
def _var(out: Result, x: Value, dim: Dims = None, correction: Any = None, **_: Any) -> Value:
    return _var_mean(out, x, dim, correction)[0]


@reduces("std.correction")
def _std(out: Result, x: Value, dim: Dims = None, correction: Any = None, **_: Any) -> Value:
    return _var(out, x, dim, correction).apply("sqrt")


@reduces("linalg_vector_norm")
def norm(
    out: Result, x: Value, ord: Any = 2, dim: Dims = None, keepdim: Any = False, dtype: Any = None
) -> Value:
    if not isinstance(ord, int | float):
        raise FusionError("its order is not a constant")
    if ord == 0:
        return _combined(out, "sum", out.operand(out.rounded(x).apply("ne", 0)), dim)
    x = out.operand(x)
    if count_of(x, dim) is ONE:  # where a power could overflow for nothing
        return x.apply("abs").reshape(out.shape)
    if ord == 2:
        return _combined(out, "sum", x * x, dim).apply("sqrt")
    if ord == 1 or math.isinf(ord):
        return _combined(
            out, "sum" if ord == 1 else "max" if ord > 0 else "min", x.apply("abs"), dim
        )
    return _combined(out, "sum", x.apply("abs").apply("pow", ord), dim).apply("pow", 1 / ord)


def _add_scan(combiner: str) -> None:
    @reduces(f"cum{combiner}")
    def scan(out: Result, x: Value, dim: int, dtype: Any = None) -> Value:
        x = out.operand(x)
        return wrap(out.builder, *out.builder.scan(combiner, [x.ssa], x.axis(dim))) if x.rank else x


_add_scan("sum")
_add_scan("prod")


def _add_running_extremum(name: str) -> None:
    @reduces(f"cum{name}")
    def scan(out: Result, x: Value, dim: int) -> list[Value]:
        x = x.rounded().widened()
        if not x.rank:
            return [x, make(out.builder, 0, DType.I64)]
        # The combiner keeps the least position among equals, and torch the last.
        state = [x.ssa, out.positions(dim, lambda at: -at).ssa]
        _, place = out.builder.scan(f"arg{name}", state, x.axis(dim))
        # A scan of its own, since the positions are rarely wanted and cost ten times as much.
        (best,) = out.builder.scan(f"last_{name}", state[:1], x.axis(dim))
        return [wrap(out.builder, best), wrap(out.builder, place).apply("neg")]


_add_running_extremum("max")
_add_running_extremum("min")


@reduces("logcumsumexp")
def _logcumsumexp(out: Result, x: Value, dim: int) -> Value:
    x = out.operand(x)
    return wrap(out.builder, *out.builder.scan("logsumexp", [x.ssa], x.axis(dim))) if x.rank else x
