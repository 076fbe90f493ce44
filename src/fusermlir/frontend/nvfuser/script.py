"""A definition as Python source, alone or as a script that runs it."""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.frontend.data_types import type_of_number
from fusermlir.frontend.functions import DefinedFunction
from fusermlir.frontend.handles import Handle, Scalar, Tensor
from fusermlir.frontend.recording import Call
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import HOST, row_major
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.functions import FUNCTIONS

_OF_THE_DEFINITION = (
    "define_tensor",
    "define_scalar",
    "define_vector",
    "add_input",
    "add_output",
    "set_stride_order",
)
_OPERANDS = ("arg", "lhs", "rhs", "condition")


def _number(number: Number) -> str:
    if isinstance(number, complex):
        return f"complex({_number(number.real)}, {_number(number.imag)})"
    return repr(number) if math.isfinite(number) else f'float("{number}")'


class _Printer:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # by id: a handle's == is an op
        self._count = 0

    def statement(self, call: Call) -> str | None:
        name, result = call.method.__name__, call.result
        if name == "define_scalar" and _is_plain_number(result):
            self._names[id(result)] = _number(result._constant)
            return None
        # Leading operands go by position, and the rest by keyword, as people write them.
        parameters = list(inspect.signature(call.method).parameters.values())[1:]
        given = dict(zip((p.name for p in parameters), call.args, strict=False)) | call.kwargs
        by_position = {p.name for p in parameters if p.kind is not p.KEYWORD_ONLY}
        arguments, leading = [], True
        for keyword in dict.fromkeys((*(p.name for p in parameters), *given)):
            argument = given.get(keyword)
            is_operand = isinstance(argument, Handle) or keyword in _OPERANDS
            leading = leading and is_operand and keyword in by_position
            if keyword in given:
                arguments.append(("" if leading else f"{keyword}=") + self._text(argument))
        text = f"fd.{'' if name in _OF_THE_DEFINITION else 'ops.'}{name}({', '.join(arguments)})"
        if result is None or (isinstance(result, list) and not result):
            return text
        if isinstance(result, Handle):
            return f"{self._bind(result)} = {text}"
        return f"{', '.join(map(self._bind, result))}{',' * (len(result) == 1)} = {text}"

    def _bind(self, handle: Handle | None) -> str:
        if handle is None:
            return "_"
        self._names[id(handle)] = f"{'tv' if isinstance(handle, Tensor) else 'c'}{self._count}"
        self._count += 1
        return self._names[id(handle)]

    def _text(self, argument: Any) -> str:
        if isinstance(argument, Handle):
            return self._names[id(argument)]
        if isinstance(argument, DefinedFunction):
            return repr(argument.name)
        if isinstance(argument, type):  # a plugin's op
            return f"{argument.__module__}.{argument.__qualname__}"
        if isinstance(argument, enum.Enum | str | None):
            return repr(argument)
        if isinstance(argument, np.generic):
            return self._text(argument.item())
        if isinstance(argument, Number):
            return _number(argument)
        if hasattr(argument, "__len__"):
            return f"[{', '.join(map(self._text, argument))}]"
        return repr(int(argument))


def _is_plain_number(scalar: Scalar) -> bool:
    """Whether the bare Python number means the same."""
    return scalar._constant is not None and type_of_number(scalar._constant) is scalar._dtype


def definition_source(calls: Sequence[Call]) -> str:
    printer = _Printer()
    statements = [text for call in calls if (text := printer.statement(call)) is not None]
    body = "".join(f"    {statement}\n" for statement in statements or ["pass"])
    return f"def nvfuser_fusion(fd : FusionDefinition) -> None :\n{body}"


def _input_source(value: Any) -> str:
    """Random values in the same layout. Integers are 0 or 1, so that most indices are valid."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Number):
        return _number(value)
    argument = arrays.describe(value)
    dtype, shape, strides = argument.layout
    device = "cpu" if argument.device == HOST else f"cuda:{argument.device}"
    where = f"dtype=torch.{dtype.long_name}, device='{device}'"
    # Code is compiled for the alignment too.
    offset = argument.align // dtype.itemsize if argument.align < WIDEST_ACCESS and shape else 0
    # `make_tensor` lacks these types.
    is_rare = dtype is DType.U64 or (dtype.kind is Kind.FLOAT and dtype.itemsize == 1)
    if not offset and not is_rare and argument.layout.has_strides(row_major(shape)):
        bounds = ", low=0, high=2" if dtype.kind is Kind.INTEGER else ""
        return f"torch.testing.make_tensor({tuple(shape)}, {where}{bounds})"
    strides = tuple(map(abs, strides))  # torch has no negative ones
    span = 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    if dtype.kind <= Kind.INTEGER:
        values = f"torch.randint(0, 2, ({offset + span},), {where})"
    elif is_rare:
        values = f"torch.randn({offset + span}).to({where})"
    else:
        values = f"torch.randn({offset + span}, {where})"
    return f"{values}.as_strided({tuple(shape)}, {strides}{f', {offset}' if offset else ''})"


def _function_definitions(calls: Sequence[Call]) -> list[str]:
    """Of the user's own functions. Their NumPy has no source to print."""
    applied = (call for call in calls if call.method.__name__ == "apply")
    functions = (call.args[0] if call.args else call.kwargs["function"] for call in applied)
    names = dict.fromkeys(getattr(function, "name", function) for function in functions)
    lines = [f"define_function({name!r}, cuda={FUNCTIONS[name].template!r})" for name in names]
    remark = "# Add `numpy=` to run these without a GPU."
    return ["from fusermlir import define_function", "", remark, *lines, ""] if lines else []


def _plugin_imports(calls: Sequence[Call]) -> list[str]:
    arguments = (x for call in calls for x in (*call.args, *call.kwargs.values()))
    return sorted({f"import {x.__module__}" for x in arguments if isinstance(x, type)})


def repro_script(calls: Sequence[Call], inputs: Sequence[Any] | None) -> str:
    lines = [
        "import torch",
        *_plugin_imports(calls),
        "from fusermlir import FusionDefinition, DataType",
        "",
        *_function_definitions(calls),
        definition_source(calls),
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if inputs is not None:
        made = (f"    {_input_source(value)}," for value in inputs)
        lines += ["", "inputs = [", *made, "]", "fd.execute(inputs)"]
    return "\n".join(lines) + "\n"
