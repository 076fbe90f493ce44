"""What happens around each of the user's calls: its line, its name, its errors and its record."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.utils.exceptions import VerifyException

from fusermlir.errors import FusionError
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.legacy.arguments import respell

MAX_OPS = 100_000

R = TypeVar("R")

_FRONTEND = os.path.dirname(__file__) + os.sep


class Call(NamedTuple):
    """One of the user's calls, in today's spelling. `method` is unbound."""

    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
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
    return list(argument) if isinstance(argument, list | tuple | range | Iterator) else argument


class Recorder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.calls: list[Call] = []
        self.closed = False
        self.busy = False  # within a call, whose own calls are not the user's

    def record(
        self, method: Callable[..., R], owner: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        filename, line = users_line()
        self.graph.location = _location(filename, line)
        self.graph.call = method.__name__
        self.busy = True
        try:
            if self.closed:
                raise FusionError("the definition is complete; ops go inside its `with` block")
            if len(self.calls) == MAX_OPS:
                raise FusionError(f"a fusion may have at most {MAX_OPS} ops")
            name = kwargs.pop("name", None)
            kwargs = {keyword: _snapshot(argument) for keyword, argument in kwargs.items()}
            args, kwargs = respell(method.__name__, tuple(map(_snapshot, args)), kwargs)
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
        self.calls.append(Call(method, args, kwargs, _snapshot(result)))
        return result


def recorded(method: Callable[..., R]) -> Callable[..., R]:
    """Makes a method part of the definition language. Each such method also takes `name=`."""

    @functools.wraps(method)
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> R:
        recorder: Recorder = owner._recorder
        if recorder.busy:
            return method(owner, *args, **kwargs)
        return recorder.record(method, owner, args, kwargs)

    return call
