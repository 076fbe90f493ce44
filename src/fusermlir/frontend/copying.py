"""Copies and pickles of a definition: its calls as plain data, which are made again.

So a copy holds no IR and no compiled code. A handle is copied as a result of one of those calls.
"""

from __future__ import annotations

import copyreg
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from fusermlir.frontend.handles import Scalar, Tensor, Vector
from fusermlir.frontend.ops import Operators
from fusermlir.frontend.recording import Entry, Recorder
from fusermlir.frontend.scheduling.calls import SchedulingCalls
from fusermlir.frontend.scheduling.methods import Intermediate

_HANDLES = (Tensor, Scalar, Intermediate)
_OWNERS = {Operators: "ops", SchedulingCalls: "sched"}  # any other is the definition itself


class _Result(NamedTuple):
    """Stands for a handle."""

    entry: int
    place: int


class Recording(NamedTuple):
    entries: list[Entry]  # with attribute names for owners, `_Result`s for handles and no result
    closed: bool


def _results(entry: Entry) -> list[Any]:
    return entry.result if isinstance(entry.result, list) else [entry.result]


def _origins(recorder: Recorder) -> dict[int, _Result]:
    """By the id of each handle, the call that first gave it."""
    found: dict[int, _Result] = {}
    for number, entry in enumerate(recorder.journal):
        for place, result in enumerate(_results(entry)):
            found.setdefault(id(result), _Result(number, place))
    return found


def _handle(definition: Any, result: _Result) -> Any:
    return _results(definition._recorder.journal[result.entry])[result.place]


def _replaced(value: Any, kinds: tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """`value`, with whatever it holds of these kinds replaced. If it holds none it is kept."""
    if isinstance(value, kinds):
        return replace(value)
    if type(value) in (list, tuple, Vector):
        items = [_replaced(item, kinds, replace) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if type(value) is dict:
        items = _replaced(before := list(value.values()), kinds, replace)
        return value if items is before else dict(zip(value, items, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # such as a tensor's axis
        held = {
            name: x for name, x in getattr(value, "__dict__", {}).items() if isinstance(x, kinds)
        }
        return dataclasses.replace(value, **_replaced(held, kinds, replace)) if held else value
    return value


def moved(value: Any, recorder: Recorder, copy: Any) -> Any:
    """`value`, with `recorder`'s handles replaced by those of its definition's `copy`."""
    theirs = {own: _handle(copy, result) for own, result in _origins(recorder).items()}
    return _replaced(value, _HANDLES, lambda handle: theirs.get(id(handle), handle))


def detached(recorder: Recorder) -> Recording:
    known = _origins(recorder)
    entries = []
    for owner, name, args, kwargs, line, _ in recorder.journal:
        args, kwargs = _replaced((args, kwargs), _HANDLES, lambda handle: known[id(handle)])
        entries.append(Entry(_OWNERS.get(type(owner)), name, args, kwargs, line, None))
    return Recording(entries, recorder.closed)


def replay(recording: Recording, recorder: Recorder) -> None:
    definition = recorder.definition
    for attribute, name, args, kwargs, recorder.replayed_line, _ in recording.entries:
        owner = getattr(definition, attribute) if isinstance(attribute, str) else definition
        args, kwargs = _replaced((args, kwargs), (_Result,), lambda r: _handle(definition, r))
        # A subclass's override has had its say: what it passed on is what was entered.
        ours = next(kind for kind in reversed(type(owner).__mro__) if name in vars(kind))
        getattr(type(owner) if attribute else ours, name)(owner, *args, **kwargs)
    recorder.replayed_line, recorder.closed = None, recording.closed


def _reduce_handle(handle: Any) -> tuple[Any, ...]:
    recorder = handle._ops._recorder
    return _handle, (recorder.definition, _origins(recorder)[id(handle)])


def _reduce_owner(owner: Any) -> tuple[Any, ...]:
    ops = owner if isinstance(owner, Operators) else owner._ops
    return getattr, (ops._recorder.definition, _OWNERS[type(owner)])


for _kind in (*_HANDLES, *_OWNERS):
    copyreg.pickle(_kind, _reduce_owner if _kind in _OWNERS else _reduce_handle)
