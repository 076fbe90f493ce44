"""What all families of ops share: reading their arguments."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import converted, label, type_of_number
from fusermlir.frontend.handles import Extent, Handle, Scalar, Tensor
from fusermlir.frontend.ops.host_sizes import host_size
from fusermlir.frontend.promotion import promote
from fusermlir.frontend.recording import Recorder
from fusermlir.index import Expr, Index, at_least, const, equal
from fusermlir.scalars.dtypes import DType, Kind, Number

ORDERED = (Kind.BOOL, Kind.INTEGER, Kind.FLOAT)


def axis_of(dim: int, rank: int) -> int:
    """A negative `dim` counts from the end."""
    if not -rank <= operator.index(dim) < rank:
        raise FusionError(f"dim {dim} is out of range for a tensor of rank {rank}")
    return operator.index(dim) % rank


def axes_of(dims: Iterable[int], rank: int) -> list[int]:
    given = list(dims)
    axes = [axis_of(dim, rank) for dim in given]
    if len(set(axes)) != len(axes):
        raise FusionError(f"dims must be distinct, got {given}")
    return axes


def promoted(*operands: Handle) -> DType:
    return promote((operand._tier, operand._dtype) for operand in operands)


def expect_kind(what: str, dtype: DType, *kinds: Kind) -> None:
    if dtype.kind not in kinds:
        wanted = " or ".join(kind.name.lower() for kind in kinds)
        raise FusionError(f"{what} must be of {wanted} type, got {label(dtype)}")


def expect_rank(what: str, x: Tensor, rank: int) -> None:
    if x.ndim != rank:
        raise FusionError(f"{what} must have rank {rank}, got {x}")


class Family:
    """One that builds on the ops of another inherits from it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._graph = recorder.graph

    def _operand(self, argument: object) -> Handle:
        if isinstance(argument, Handle):
            if argument._ops is not self:
                raise FusionError(f"{argument} belongs to another fusion")
            return argument
        number = argument.item() if isinstance(argument, np.generic) else argument
        if not isinstance(number, Number):
            raise TypeError(f"expected a Tensor, a Scalar or a number, got {_type_name(argument)}")
        return self._constant(number, type_of_number(number))

    def _tensor(self, argument: object) -> Tensor:
        if not isinstance(argument, Tensor):
            raise TypeError(f"expected a Tensor of this fusion, got {_type_name(argument)}")
        self._operand(argument)
        return argument

    def _scalar(self, argument: object) -> Scalar:
        scalar = self._operand(argument)
        if not isinstance(scalar, Scalar):
            raise TypeError(f"expected a Scalar or a number, got {scalar}")
        return scalar

    def _constant(self, number: Number, dtype: DType) -> Scalar:
        number = converted(number, dtype)
        expr = const(int(number.real)) if dtype.kind is Kind.INTEGER else None
        return Scalar(self, dtype, constant=number, expr=expr)

    def _convert_number(self, number: object, dtype: DType | None) -> Scalar:
        given = self._scalar(number)
        if given._constant is None:
            raise TypeError(f"expected a number, got {number!r}")
        return self._constant(given._constant, dtype or given._dtype)

    def _size(self, expr: Expr) -> Scalar:
        return Scalar(self, DType.I64, expr=expr)

    def _wrap(self, value: SSAValue) -> Tensor:
        return Tensor(self, value)

    def _expr(self, argument: Extent) -> Expr:
        """An extent, a width or an offset: an integer that the host can work out."""
        scalar = self._scalar(argument)
        expect_kind("a size", scalar._dtype, Kind.INTEGER)
        if scalar._expr is not None:
            return scalar._expr
        return host_size(scalar._as(scalar._dtype), self._graph)

    def _exprs(self, arguments: Sequence[Extent]) -> Index:
        return tuple(self._expr(argument) for argument in arguments)

    def _new_shape(self, arguments: Sequence[Extent]) -> Index:
        shape = self._exprs(arguments)
        for axis, extent in enumerate(shape):
            self._graph.require(at_least(extent, 0), f"axis {axis} would have extent {{}}", extent)
        return shape

    def _expect_shape(self, what: str, found: Index, wanted: Index) -> None:
        if len(found) != len(wanted):
            raise FusionError(f"{what} must have shape {list(wanted)}, got {list(found)}")
        for have, need in zip(found, wanted, strict=True):
            self._graph.require(equal(have, need), f"{what} has extent {{}}, not {{}}", have, need)


def _type_name(argument: object) -> str:
    kind = type(argument)
    ours = kind.__module__.startswith(("builtins", "fusermlir"))
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__name__}"
