"""The arguments of torch's ops, and the ops themselves, as JSON."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2

from fusermlir.errors import FusionError
from fusermlir.index import Condition, Expr, Relation, call, const, product, total, var
from fusermlir.torch.graph import Node, op_name, op_named
from fusermlir.torch.run.sequence import laid_out

_OPERATORS = """add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow
    rshift sub truediv"""
_SYMBOLIC = "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum"
# All that a file can name, besides torch's ops.
_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(torch, name) for name in _SYMBOLIC.split()},
    **{each.__name__: each for each in (abs, round, math.ceil, math.floor, math.trunc, laid_out)},
    "auto_functionalized_v2": auto_functionalized_v2,
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def name_of_op(op: Any) -> str:
    if isinstance(op, torch._ops.OpOverload):
        return str(op)
    if op not in _NAMES:
        raise FusionError(f"a file cannot hold {op_name(op)}, which is no op of torch's dispatcher")
    return _NAMES[op]


def op_of_name(name: str) -> Any:
    if "." not in name:
        return _FUNCTIONS[name]
    try:
        op = op_named(name)
    except AttributeError:
        op = None
    if not isinstance(op, torch._ops.OpOverload):
        raise FusionError(f"the model needs the op {name}: import what defines it, and load again")
    return op


def encoded_size(size: Expr) -> Any:
    """A number, a symbol, or a list of a function and its arguments."""
    if not size.terms or size.name:
        return size.name or size.offset
    terms = (
        ["*", factor, *([a.name, *map(encoded_size, a.args)] if a.args else a.name for a in atoms)]
        for atoms, factor in size.terms
    )
    return ["+", size.offset, *terms]


def decoded_size(data: Any) -> Expr:
    if not isinstance(data, list):
        return var(data) if isinstance(data, str) else const(operator.index(data))
    name, operands = data[0], list(map(decoded_size, data[1:]))
    if name in ("+", "*"):
        return total(operands) if name == "+" else product(operands)
    return call(name, *operands)


def encoded_conditions(conditions: Iterable[Condition]) -> list[Any]:
    return [(encoded_size(size), relation.value) for size, relation in conditions]


def decoded_conditions(data: Any) -> tuple[Condition, ...]:
    return tuple(Condition(decoded_size(size), Relation(relation)) for size, relation in data)


def encoded(value: Any, number_of: Callable[[Node], int]) -> Any:
    """What JSON has no word for becomes an object with one key, which says its kind."""
    if isinstance(value, Node):
        return {"value": number_of(value)}
    if isinstance(value, list | tuple):
        return [encoded(item, number_of) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, Expr):
        return {"size": encoded_size(value)}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch._ops.OpOverload):
        return {"op": name_of_op(value)}
    raise FusionError(f"a file cannot hold a {type(value).__name__} as an argument")


def decoded(data: Any, values: Sequence[Node]) -> Any:
    if isinstance(data, list):
        return [decoded(item, values) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    return values[content] if kind == "value" else _DECODERS[kind](content)


def constant_named(name: str) -> Any:
    if not isinstance(found := vars(torch)[name], _CONSTANTS):
        raise ValueError(f"torch.{name} is no dtype, layout or memory format")
    return found


def device_of_type(kind: str) -> torch.device:
    """A model goes to the GPU that is current when it is loaded."""
    if kind == "cpu":
        return torch.device(kind)
    if kind != "cuda":
        raise ValueError(f"{kind} is no device of ours")
    if not torch.cuda.is_available():
        raise FusionError("the model was exported on a GPU, and torch finds none here")
    return torch.device(kind, torch.cuda.current_device())


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "size": decoded_size,
    "device": device_of_type,
    "torch": constant_named,
    "op": op_of_name,
}
