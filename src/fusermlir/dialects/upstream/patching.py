"""Makes a dialect from xDSL's, with some ops added or replaced."""

from collections.abc import Iterable
from typing import Any, TypeVar

from xdsl.ir import Attribute, Dialect, Operation
from xdsl.irdl import IRDLOperation, irdl_op_definition

T = TypeVar("T", bound=IRDLOperation)


def patched(
    dialect: Dialect, ops: Iterable[type[Operation]], attributes: Iterable[type[Attribute]] = ()
) -> Dialect:
    by_name = {op.name: op for op in (*dialect.operations, *ops)}
    return Dialect(dialect.name, list(by_name.values()), [*dialect.attributes, *attributes])


def defined(name: str, base: type[T], **fields: Any) -> type[T]:
    """One of a family of ops, which differ in their name and a few class variables."""
    made: type[T] = irdl_op_definition(type(base.__name__, (base,), {"name": name}))
    for field, value in fields.items():
        setattr(made, field, value)
    return made
