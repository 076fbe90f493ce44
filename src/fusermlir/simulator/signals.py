"""Signals, and the order that they give to accesses which no thread makes itself.

Each copy of a tile and each warpgroup's atom is an *event*: one bit. A role *knows* the events that
are over before its next statement. It learns of its own by waiting, and of others' from a signal.
An access races unless its role knows all earlier ones that it meets. The blocks of a batch run in
step, so one record of events serves them all.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from xdsl.ir import Operation

from fusermlir.dialects.tiles import RING_BOUNDARY
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.report import Violation, cite


class Signal:
    """One in each block of the batch."""

    def __init__(self, blocks: int, count: int) -> None:
        self._count = count
        self._arrivals = np.full(blocks, count)
        self._bytes = np.zeros(blocks, np.int64)
        self.phases = np.zeros(blocks, np.int64)  # that have ended
        self._gathered = 0
        self.tells = 0  # the events that were over when the last phase ended

    def arrive(self, blocks: Array, knowing: int, expected: int = 0) -> None:
        np.add.at(self._bytes, blocks, expected)
        np.subtract.at(self._arrivals, blocks, 1)
        if (self._arrivals < 0).any():
            raise Violation(f"more arrive at a signal than the {self._count} that it expects")
        self._advance(knowing)

    def land(self, blocks: Array, size: int, event: int) -> None:
        np.subtract.at(self._bytes, blocks, size)
        self._advance(event)

    def _advance(self, events: int) -> None:
        self._gathered |= events
        if (ended := (self._arrivals == 0) & (self._bytes == 0)).any():
            self.phases += ended
            self._arrivals[ended], self.tells = self._count, self._gathered


class Events:
    """Of one batch. Shared memory is watched in units of eight rows of a tile."""

    def __init__(self) -> None:
        self.signals: dict[int, Signal] = {}  # by their byte in shared memory
        self._ops: list[Operation] = []
        self._written: dict[int, int] = {}
        self._read: defaultdict[int, int] = defaultdict(int)

    def new(self, op: Operation) -> int:
        self._ops.append(op)
        return 1 << len(self._ops) - 1

    def _require(self, events: int, knowing: int, complaint: str) -> None:
        if unknown := events & ~knowing:
            raise Violation(
                f"race in a ring: {complaint} {cite(self._ops[unknown.bit_length() - 1])}"
            )

    def read(self, places: Array, event: int, knowing: int) -> None:
        for unit in np.unique(places // RING_BOUNDARY).tolist():
            if unit not in self._written:
                raise Violation("reads unwritten memory: no tile was copied there")
            self._require(
                self._written[unit], knowing, "no signal says that the tile has landed from"
            )
            self._read[unit] |= event

    def write(self, places: Array, event: int, knowing: int) -> None:
        for unit in np.unique(places // RING_BOUNDARY).tolist():
            earlier = self._read.pop(unit, 0) | self._written.get(unit, 0)
            self._require(earlier, knowing, "no signal says that the slot is free of")
            self._written[unit] = event
