"""Slices that no cluster holds go through the chip in turns, each held by a team of blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.target import WARP, Target
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.iter_domain.scheduling.tiles import state_bytes

THREADS = 512  # of a block, which has a multiprocessor to itself
MANY = 1 << 10  # slices; all greater counts are treated alike
_IN_FLIGHT = 128  # bytes of a thread
_MOST_UNROLL = 16
_WARP_SLOTS = 8
_SPARE = 1 << 10  # bytes of shared memory, for aligning its buffers


class Teams(NamedTuple):
    """A cooperative grid of a `number` of teams. A thread loads its vectors in `steps`."""

    number: int
    blocks: int
    steps: int
    space: Space  # where the vectors wait

    def __str__(self) -> str:
        where = f", {self.steps} times over into shared memory" * (self.space is Space.SHARED)
        return f"{self.number} teams of {self.blocks} blocks{where}"

    def bind(
        self, schedule: Schedule, slices: SSAValue | None, depth: SSAValue | None
    ) -> tuple[SSAValue | None, ...]:
        """The team and its turn along `slices`, and a block's share and its step along `depth`."""
        schedule.kernel.set(cooperative=True)
        depth, step = schedule.peel(depth, self.steps, Binding.SERIAL, "step")
        slices, team = schedule.peel(slices, self.number, Binding.GRID_Y, "team")
        turn = schedule.bind(slices, Binding.SERIAL, "turn")
        return team, turn, schedule.bind(depth, Binding.GRID_X, "share"), step


def held_bytes(structure: Structure) -> int:
    """What each element would take of shared memory."""
    return max(sum(access.itemsize for access in structure.heavy if access.loads), 1)


def shared_room(
    stages: Iterable[fiter.CombiningStage], target: Target, slots: int = 0, besides: int = 0
) -> int:
    """The bytes that a thread can put by, beside the slots in which `stages` meet.

    Each warp has a few of those, and each thread `slots` more. The block needs bytes `besides`.
    """
    taken = state_bytes(stages) * THREADS * (slots * WARP + _WARP_SLOTS) // WARP + besides + _SPARE
    return (target.shared_per_block - taken) // THREADS


def in_steps(count: int, most_unroll: int, room: int) -> tuple[int, int]:
    """The fewest steps, and the unroll, that cover `count` vectors in `room` for as many."""
    counts = (math.ceil(count / unroll) for unroll in range(most_unroll, 0, -1))
    shapes = ((steps, math.ceil(count / steps)) for steps in counts)
    return next(shape for shape in shapes if math.prod(shape) <= room)


def teams_for(
    slices: int, depth: int, vector_bytes: int, rooms: dict[Space, int], target: Target
) -> Iterator[tuple[int, Teams]]:
    """The unroll and the teams, if a slice fits. One block alone would need `depth` vectors.

    A thread has `rooms` of so many bytes. Registers serve only for a single turn: they would leave
    no room for loading the next one's first step while the blocks wait.
    """
    for space, room in rooms.items():
        most, in_registers = room // vector_bytes, space is Space.REGISTER
        flight = min(most, _MOST_UNROLL, most if in_registers else _IN_FLIGHT // vector_bytes)
        most = flight if in_registers else most
        if flight < 1 or depth > most * target.sms:
            continue
        turns = math.ceil(slices / (target.sms // math.ceil(depth / most)))
        count = math.ceil(slices / turns)
        steps, unroll = in_steps(math.ceil(depth / (target.sms // count)), flight, most)
        blocks = math.ceil(depth / (steps * unroll))
        if blocks > 1 and (turns == 1 or not in_registers):
            yield unroll, Teams(count, blocks, steps, space)
            return
