"""Why a decision fell as it did, for whoever listens. Nothing that a pass does depends on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from xdsl.ir import Operation

Listener: TypeAlias = Callable[[Operation, str], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Give `listener` the remarks of the passes that this thread runs within."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def remark(op: Operation, text: str) -> None:
    """Explain a decision about `op`, in a phrase with no full stop."""
    if (listener := _listener.get()) is not None:
        listener(op, text)
