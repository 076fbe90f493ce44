"""The table of lowerings.

A lowering takes the op's `Result` and then torch's own arguments, with a `Value` for each tensor.
It may return a value that is wider than the result, or that has yet to be stretched to its shape.
It raises `FusionError` for arguments that it cannot take, and then the op stays with torch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from fusermlir.torch.graph import Role, op_name

F = TypeVar("F", bound=Callable[..., Any])


class Lowering(NamedTuple):
    build: Callable[..., Any]
    role: Role
    random: bool  # takes `state`, a seed and a stream


_TABLE: dict[object, Lowering] = {}
REGISTERED: dict[object, Lowering] = {}  # users' own, by overload; they come first


def lowers(*ops: object, role: Role = Role.CHEAP, random: bool = False) -> Callable[[F], F]:
    """`ops` are names such as `max`, which covers all overloads, or `max.dim`; or functions."""

    def add(build: F) -> F:
        _TABLE.update(dict.fromkeys(ops, Lowering(build, role, random)))
        return build

    return add


def lowering_of(target: Any) -> Lowering | None:
    registered = REGISTERED.get(target) if isinstance(target, torch._ops.OpOverload) else None
    return registered or built_in_lowering(target)


def built_in_lowering(target: Any) -> Lowering | None:
    if not isinstance(target, torch._ops.OpOverload):
        return _TABLE.get(target) if callable(target) else None
    name = op_name(target)
    return _TABLE.get(f"{name}.{target._overloadname}") or _TABLE.get(name)


def lowered_overloads() -> list[Any]:
    """Those of `aten`'s ops that have a lowering, and the ops that users gave one."""
    names = {op.partition(".")[0] for op in _TABLE if isinstance(op, str)}
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return [*filter(built_in_lowering, overloads), *REGISTERED]
