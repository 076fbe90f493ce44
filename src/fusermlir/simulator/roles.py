"""Runs the warpgroups of a kernel with signals as coroutines: each goes on until it has to wait."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from fusermlir.dialects.hardware import Scope
from fusermlir.simulator.report import Violation
from fusermlir.simulator.threads import Mask, Threads, settled


class _Abandoned(Exception):
    """Another role has failed."""


class _Coroutine:
    """A thread that runs only while its resumer waits, since the ops are plain nested calls."""

    def __init__(self, body: Callable[[], None]) -> None:
        self._body = body
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.ready: Callable[[], bool] = lambda: True
        self.done = False
        self.failure: BaseException | None = None
        self.interruption: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._sleep()
            with np.errstate(all="ignore"):
                self._body()
        except BaseException as failure:
            self.failure = failure
        self.done = True
        self._paused.release()

    def _sleep(self) -> None:
        self._go.acquire()
        if self.interruption is not None:
            raise self.interruption

    def pause(self, until: Callable[[], bool]) -> None:
        self.ready = until
        self._paused.release()
        self._sleep()

    def resume(self) -> None:
        self._go.release()
        self._paused.acquire()
        if self.done:
            self._thread.join()


class Roles:
    """With one role, as most kernels have, a wait that is not over at once never will be."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._running: _Coroutine | None = None
        self._count = 1
        self._arrived: list[Mask] = []
        self._meetings = 0
        self._complaints: dict[_Coroutine, Violation] = {}

    def run(self, bodies: Sequence[Callable[[], None]]) -> None:
        self._count, self._arrived = len(bodies), []
        if len(bodies) == 1:
            return bodies[0]()
        roles = [_Coroutine(body) for body in bodies]
        try:
            while waiting := [role for role in roles if not role.done]:
                self._running = next((role for role in waiting if role.ready()), None)
                if self._running is None:
                    self._running = waiting[0]
                    self._running.interruption = self._complaints[self._running]
                self._running.resume()
                if self._running.failure is not None:
                    raise self._running.failure
        finally:
            self._running = None
            for role in (role for role in roles if not role.done):
                role.interruption = _Abandoned()
                role.resume()

    def wait_until(self, ready: Callable[[], bool], what: str, lane: int) -> None:
        if not ready():
            complaint = Violation(f"deadlock: waits for ever for {what}", lane)
            if self._running is None:
                raise complaint
            self._complaints[self._running] = complaint
            self._running.pause(ready)

    def barrier(self, scope: Scope, mask: Mask) -> None:
        if self._count == 1 or scope is Scope.WARP:
            return self._threads.barrier(scope, mask)
        self._arrived.append(mask)
        meeting = self._meetings
        if len(self._arrived) == self._count:
            self._threads.barrier(scope, settled(reduce(np.logical_or, self._arrived)))
            self._arrived, self._meetings = [], meeting + 1
        others = f"the rest of its {scope} at a barrier"
        return self.wait_until(lambda: self._meetings > meeting, others, int(np.argmax(mask)))
