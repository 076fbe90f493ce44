"""What a program takes, and the checks of a call's arguments against it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from fusermlir.dialects import host, tensor
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.types import buffer_of
from fusermlir.errors import FusionError
from fusermlir.index import Condition, Expr, Guard, Index
from fusermlir.index.floats import to_index
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import HOST, Argument
from fusermlir.runtime.arrays.host_memory import on_host
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.numpy_types import decode

_NUMBERS = {Kind.BOOL: bool, Kind.INTEGER: int, Kind.FLOAT: float, Kind.COMPLEX: complex}


class Parameter(NamedTuple):
    position: int
    name: str | None
    dtype: DType
    shape: Index
    strides: Index
    align: int
    scalar: bool
    equals: Expr | None

    def error(self, complaint: str) -> FusionError:
        name = f" ({self.name})" if self.name else ""
        return FusionError(f"input {self.position}{name} {complaint}")

    def defining(self, name: str, value: Expr) -> Parameter:
        if not any(name in extent.variables for extent in self.shape):
            return self
        shape, strides = (
            tuple(expr.substitute({name: value}) for expr in exprs)
            for exprs in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def accept(self, value: Any) -> Argument | Number:
        """A number for a scalar and an `Argument` for a tensor, of the right dtype and rank."""
        try:
            return self._accept_number(value) if self.scalar else self._accept_array(value)
        except FusionError as error:
            raise self.error(str(error)) from error.__cause__

    def as_size(self, number: Number) -> int:
        """What `equals` is for a scalar of this value."""
        return number if type(number) is int else int(to_index(number, self.dtype))

    def _accept_array(self, value: Any) -> Argument:
        argument = arrays.describe(value, self.dtype)
        dtype, shape, _ = argument.layout
        if dtype is not self.dtype:
            raise FusionError(f"must have dtype {self.dtype.long_name}, got {dtype.long_name}")
        if len(shape) != len(self.shape):
            raise FusionError(
                f"must have rank {len(self.shape)}, got rank {len(shape)} with shape {list(shape)}"
            )
        return argument

    def _accept_number(self, value: Any) -> Number:
        if type(value) not in _NUMBERS.values():
            value = _number_in(value)
        kind = next(kind for kind, cls in _NUMBERS.items() if isinstance(value, cls))
        wanted = self.dtype.long_name
        if kind > self.dtype.kind:
            raise FusionError(
                f"must be a scalar of dtype {wanted}, got the {kind.name.lower()} {value}"
            )
        low, high = self.dtype.limits
        if self.dtype.kind is Kind.INTEGER and not low <= value <= high:
            raise FusionError(f"must fit in {wanted}, got {value}")
        try:
            number: Number = _NUMBERS[self.dtype.kind](value)
        except OverflowError:
            raise FusionError(f"is too large for {wanted}") from None
        return number


def _number_in(value: Any) -> Any:
    if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
        return value
    if not hasattr(value, "shape") and not isinstance(value, Argument):
        if hasattr(value, "__index__"):
            return operator.index(value)
        raise FusionError(f"must be a number, got {type(value).__name__}")
    if isinstance(value, np.number | np.bool_):
        return value.item()
    argument = arrays.describe(value)
    if argument.layout.shape:
        raise FusionError(f"must be a number, got an array of shape {list(argument.layout.shape)}")
    if not argument.has_data:
        return False  # converts to any dtype
    if argument.device != HOST:
        raise FusionError("is passed by value, so it must be on the CPU: define it as a tensor")
    return decode(on_host(argument), argument.layout.dtype).item()


def parameter_of(op: Operation) -> Parameter | None:
    if isinstance(op, tensor.InputOp):
        buffer = op.buffer_type().data
    elif isinstance(op, host.InputOp):
        buffer = buffer_of(op.result)
    else:
        return None
    dtype, shape, strides, space, align = buffer
    equals = None if op.equals is None else op.equals.data
    name = op.result.name_hint
    scalar = space is Space.PARAM
    return Parameter(op.position.data, name, dtype, shape, strides, align, scalar, equals)


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    assumed: Guard
    example: dict[str, int]

    @staticmethod
    def of(program: host.ProgramOp) -> Signature:
        found = sorted(filter(None, map(parameter_of, program.block.ops)), key=lambda p: p.position)
        positions = [parameter.position for parameter in found]
        if positions != list(range(len(found))):
            raise FusionError(f"inputs must be numbered from 0, each once, got {positions}")
        # No argument gives a size that is only a name for others.
        for op in reversed(program.block.ops):
            if isinstance(op, tensor.SizeOp):
                found = [parameter.defining(op.defined_size, op.value.data) for parameter in found]
        return Signature(tuple(found), program.assumed.data, program.example())

    def accept(self, inputs: Sequence[Any]) -> list[Any]:
        if not isinstance(inputs, list | tuple):
            raise FusionError(f"inputs must be a list, got {type(inputs).__name__}")
        if len(inputs) != len(self.parameters):
            count = len(self.parameters)
            raise FusionError(f"expected {count} input{'s' * (count != 1)}, got {len(inputs)}")
        return [p.accept(value) for p, value in zip(self.parameters, inputs, strict=True)]

    def bind(self, arguments: Sequence[Any], *, layouts: bool) -> dict[str, int]:
        """The sizes of a call. With `layouts`, strides and alignment are bound and checked too."""
        demands = list(self._demands(arguments, layouts))
        bound: dict[str, int] = {}
        for _, _, expr, value in demands:
            if expr.name is not None:
                bound.setdefault(expr.name, value)
        sizes = self.example | bound
        for parameter, what, expr, value in demands:
            if (wanted := expr.evaluate(sizes)) != value:
                source = f" ({expr})" if expr.terms else ""
                complaint = f"must have {what.format(wanted)}{source}, got {value}"
                if not parameter.scalar:
                    complaint += (
                        f": its shape is {list(arguments[parameter.position].layout.shape)}"
                    )
                raise parameter.error(complaint)
        for condition in self.assumed:
            if not condition.evaluate(sizes):
                raise unmet(condition, sizes)
        return sizes

    def _demands(
        self, arguments: Sequence[Any], layouts: bool
    ) -> Iterator[tuple[Parameter, str, Expr, int]]:
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            if parameter.scalar:
                if parameter.equals is not None:
                    yield parameter, "the value {}", parameter.equals, parameter.as_size(argument)
                continue
            _, shape, strides = argument.layout
            for axis, extent in enumerate(shape):
                yield parameter, f"extent {{}} on axis {axis}", parameter.shape[axis], extent
            if not layouts or 0 in shape:
                continue
            for axis, stride in enumerate(strides):
                if shape[axis] != 1:
                    yield parameter, f"stride {{}} on axis {axis}", parameter.strides[axis], stride
            if argument.align < parameter.align:
                raise parameter.error(
                    f"must be aligned to {parameter.align} bytes, got {argument.align}"
                )


def unmet(condition: Condition, sizes: dict[str, int]) -> FusionError:
    figures = ", ".join(f"{name} = {sizes[name]}" for name in sorted(condition.variables))
    return FusionError(f"this program assumes {condition}, but the inputs have {figures}")
