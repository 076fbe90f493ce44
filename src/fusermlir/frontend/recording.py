"""What happens around each of the user's calls: its line, its name, its errors and its record."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.utils.exceptions import VerifyException

from fusermlir.errors import FusionError
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.nvfuser.arguments import respell

MAX_OPS = 100_000

R = TypeVar("R")
C = TypeVar("C", bound=type)

_FRONTEND = os.path.dirname(__file__) + os.sep


class Call(NamedTuple):
    """One of the user's calls, in today's spelling. `method` is unbound."""

    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Entry(NamedTuple):
    """A call on the definition, its `ops` or its `sched`, as it was made. A copy repeats it."""

    owner: object
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: tuple[str, int]
    result: Any


def identifier(text: str) -> str:
    """`text` as a name that is safe in IR, CUDA and Python."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", text)[:64].strip("_")
    return word if word[:1].isalpha() else f"v{word}"


@functools.lru_cache(maxsize=4096)
def _location(filename: str, line: int) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(filename), IntAttr(line), IntAttr(0))


def users_line() -> tuple[str, int]:
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_FRONTEND):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno or 0


def _snapshot(argument: Any) -> Any:
    """The user may change a list after the call, and an iterator can be read only once."""
    if isinstance(argument, dict | set) or (isinstance(argument, np.ndarray) and argument.ndim < 2):
        return argument.copy()
    if isinstance(argument, list | tuple | range | Iterator):
        return [_snapshot(item) if type(item) is list else item for item in argument]
    return argument


def _snapshots(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(_snapshot, args)), {key: _snapshot(value) for key, value in kwargs.items()}


class Recorder:
    def __init__(self, graph: Graph, definition: Any) -> None:
        self.graph = graph
        self.definition = definition
        self.calls: list[Call] = []
        self.journal: list[Entry] = []
        self.replayed_line: tuple[str, int] | None = None
        self.closed = False
        self.busy = False  # within a call, whose own calls are not the user's

    @contextmanager
    def forgotten_on_error(self) -> Iterator[None]:
        """For scheduling calls that are undone together."""
        before = len(self.journal)
        try:
            yield
        except BaseException:
            del self.journal[before:]
            raise

    def record(
        self, method: Callable[..., R], owner: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        # First, since the calls that a generator makes as it is read are the user's own.
        given = args, kwargs = _snapshots(args, kwargs)
        filename, line = where = self.replayed_line or users_line()
        self.graph.location = _location(filename, line)
        self.graph.call = method.__name__
        self.busy = True
        try:
            if self.closed:
                raise FusionError("the definition is complete; ops go inside its `with` block")
            if len(self.calls) == MAX_OPS:
                raise FusionError(f"a fusion may have at most {MAX_OPS} ops")
            name = kwargs.get("name")
            unnamed = {
                keyword: argument for keyword, argument in kwargs.items() if keyword != "name"
            }
            args, kwargs = respell(method.__name__, args, unnamed)
            with self.graph.all_or_nothing():
                result = method(owner, *args, **kwargs)
        except (FusionError, VerifyException) as error:
            complaint = re.sub(r"^ftensor\.\w+: ", "", str(error))
            raise FusionError(f"{method.__name__}: {complaint} (at {filename}:{line})") from None
        finally:
            self.busy = False
        if name is not None:
            kwargs["name"] = name
            value = getattr(result[0] if isinstance(result, tuple) else result, "_value", None)
            if value is not None:
                value.name_hint = identifier(name)
        self.calls.append(Call(method, args, kwargs, made := _snapshot(result)))
        self.journal.append(Entry(owner, method.__name__, *given, where, made))
        return result


class RecordedOps(Protocol):
    """What a handle knows of `fd.ops`. It finds the ops themselves by name."""

    _recorder: Recorder
    _graph: Graph


def recorded(method: Callable[..., R]) -> Callable[..., R]:
    """Makes a method part of the definition language. Each such method also takes `name=`."""

    @functools.wraps(method)
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> R:
        recorder: Recorder = owner._recorder
        if recorder.busy:
            return method(owner, *args, **kwargs)
        return recorder.record(method, owner, args, kwargs)

    return call


def journaled(calls: C) -> C:
    """Enters each call of a public method of the class in the journal of its `_ops`."""

    def entered(method: Callable[..., R]) -> Callable[..., R]:
        @functools.wraps(method)
        def call(owner: Any, /, *args: Any, **kwargs: Any) -> R:
            journal: list[Entry] = owner._ops._recorder.journal
            (args, kwargs), before = _snapshots(args, kwargs), len(journal)
            result = method(owner, *args, **kwargs)
            entry = Entry(owner, method.__name__, args, kwargs, users_line(), _snapshot(result))
            journal[before:] = [entry]  # in place of the calls that it made itself
            return result

        return call

    for name, method in inspect.getmembers(calls, inspect.isfunction):
        if not name.startswith("_"):
            setattr(calls, name, entered(method))
    return calls
