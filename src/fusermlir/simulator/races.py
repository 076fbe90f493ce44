"""Finds races, which running in lock step would hide.

Two accesses to one cell race if they come from different threads, are not of kinds that commute,
and no barrier that both threads take part in lies between them. For each kind, a cell remembers the
range of threads whose accesses are not yet known to be over, and the time of the last.
"""

import numpy as np
from xdsl.ir import Operation

from fusermlir.dialects.effects import Effect
from fusermlir.dialects.hardware import Scope
from fusermlir.dialects.target import WARP
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.report import Violation, cite
from fusermlir.simulator.threads import Threads

_PAST = {
    Effect.READ: "read",
    Effect.WRITE: "written",
    **dict.fromkeys((Effect.ACCUMULATE, Effect.OVERLAP), "written, atomically or overlapping,"),
}


class _History:
    """Thread numbers count from 1 here, so that untouched cells are the zeros that cost nothing."""

    def __init__(self, cells: int, touch: Effect, threads: int) -> None:
        number = np.int32 if threads < 2**31 - 1 else np.int64
        self.lowest = np.zeros(cells, number)
        self.highest = self.lowest if touch is Effect.WRITE else np.zeros(cells, number)
        self.time = np.zeros(cells, np.int32)
        self.op = np.zeros(cells, np.int32)


class RaceDetector:
    """Watches one memory for the length of one launch."""

    def __init__(self, cells: int, threads: Threads) -> None:
        self._cells = cells
        self._threads = threads
        self._histories: dict[Effect, _History] = {}
        self._ops: dict[Operation, int] = {}

    def touch(self, touch: Effect, op: Operation, cells: Array, lanes: Array, where: str) -> None:
        """Check and record that each of `lanes` touches the matching one of `cells`."""
        numbers = lanes + (self._threads.first + 1)
        for earlier, history in self._histories.items():
            if not earlier.commutes_with(touch):
                racing = self._concurrent(history, cells, lanes, numbers)
                if racing.size:
                    cell, lane = cells[racing[0]], lanes[racing[0]]
                    other = history.lowest[cell]
                    other = history.highest[cell] if other == numbers[racing[0]] else other
                    source = cite(list(self._ops)[history.op[cell]])
                    raise self._race(
                        where, earlier, other, f"{source}, with no barrier since", lane
                    )
        if touch not in self._histories:
            self._histories[touch] = _History(self._cells, touch, self._threads.total)
        history = self._histories[touch]
        if touch is Effect.WRITE:
            history.lowest[cells] = numbers
            winners = history.lowest[cells]
            if (lost := np.flatnonzero(winners != numbers)).size:
                raise self._race(where, touch, winners[lost[0]], "the same op", lanes[lost[0]])
        else:
            self._widen(history, cells, lanes, numbers.astype(history.lowest.dtype))
        history.time[cells] = self._threads.clock
        history.op[cells] = self._ops.setdefault(op, len(self._ops))

    def _race(self, where: str, touch: Effect, other: int, source: str, lane: int) -> Violation:
        thread = self._threads.name(int(other) - 1)
        return Violation(
            f"race in {where}: the element is {_PAST[touch]} by {thread} in {source}", lane
        )

    def _widen(self, history: _History, cells: Array, lanes: Array, numbers: Array) -> None:
        open_ = self._concurrent(history, cells, lanes, numbers)
        kept = cells[open_]
        lowest, highest = history.lowest[kept], history.highest[kept]
        history.lowest[cells] = history.highest[cells] = numbers
        np.minimum.at(history.lowest, cells, numbers)
        np.maximum.at(history.highest, cells, numbers)
        if kept.size:
            np.minimum.at(history.lowest, kept, lowest)
            np.maximum.at(history.highest, kept, highest)

    def _concurrent(self, history: _History, cells: Array, lanes: Array, numbers: Array) -> Array:
        """The positions in `cells` at which another thread's access may still be going on."""
        lowest = history.lowest[cells]
        highest = lowest if history.highest is history.lowest else history.highest[cells]
        found = np.flatnonzero((lowest != 0) & ((lowest != numbers) | (highest != numbers)))
        threads = self._threads
        for scope, size in threads.per_scope.items():
            if not found.size:
                break
            own = lanes[found]
            first = own // size * size + (threads.first + 1)
            together = (lowest[found] >= first) & (highest[found] < first + size)
            waited = history.time[cells[found]] < threads.synced[scope][threads.block[own]]
            found = found[~(together & waited)]
        if found.size and threads.synced[Scope.WARP].any():
            own = lanes[found]
            first = own - own % threads.per_block % WARP + (threads.first + 1)
            together = (lowest[found] >= first) & (highest[found] < first + WARP)
            found = found[
                ~(together & (history.time[cells[found]] < threads.synced[Scope.WARP][own]))
            ]
        return found
