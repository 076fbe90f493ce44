"""What lets a process fork while another of its threads compiles.

Only the forking thread lives on in the child, so whatever another held would be held for ever.
Python's side is repaired in the child. Native code cannot be, so a fork waits for it.
"""

from __future__ import annotations

import _thread
import functools
import gc
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Lock] = WeakSet()


class Lock(_thread.RLock):  # type: ignore[misc]
    """Reentrant. It is free in a forked child, and a copy of it is a new lock."""

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


_pausing = Lock()
_is_collector_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """No garbage is collected inside. Of threads that overlap, the first one in resumes it."""
    global _is_collector_paused
    with _pausing:
        if is_mine := gc.isenabled():
            _is_collector_paused = True
            gc.disable()
    try:
        yield
    finally:
        if is_mine:
            _resume_collector()


def _resume_collector() -> None:
    global _is_collector_paused
    with _pausing:
        if _is_collector_paused:
            gc.enable()
            _is_collector_paused = False


_entrance = threading.Lock()  # held from before a fork until after it
_native_calls: dict[int, threading.Event] = {}  # by thread; set when its call has returned


@contextmanager
def forks_delayed() -> Iterator[None]:
    """Around calls of a native library that has locks of its own."""
    if (thread := threading.get_ident()) in _native_calls:
        yield
        return
    with _entrance:
        _native_calls[thread] = threading.Event()
    try:
        yield
    finally:
        _native_calls.pop(thread).set()


def _wait_for_native_calls() -> None:
    _entrance.acquire()
    for returned in _native_calls.copy().values():
        returned.wait()


def _repair_child() -> None:
    _entrance.release()
    locks: list[Any] = [*_locks, *_locks_of_cached_properties()]
    for lock in locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    _resume_collector()
    _abandon_imports()


def _locks_of_cached_properties() -> Iterator[Any]:
    """Python 3.11 holds one for each property, whatever the instance, while it computes."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("fusermlir.", "xdsl.")) and module is not None:
            for owner in [each for each in vars(module).values() if isinstance(each, type)]:
                for member in vars(owner).values():
                    if type(member) is functools.cached_property and hasattr(member, "lock"):
                        yield member.lock


def _abandon_imports() -> None:
    """A first compile imports much. What was half imported is forgotten, as after an exception."""
    importing = getattr(getattr(importlib, "_bootstrap", None), "_module_locks", {})
    for name, reference in list(importing.items()):
        if (lock := reference()) is not None and lock.owner != threading.get_ident():
            del importing[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_native_calls,
        after_in_parent=_entrance.release,
        after_in_child=_repair_child,
    )
