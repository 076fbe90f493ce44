"""The one cost model: how long a GPU takes over some work.

Blocks run in waves. A wave ends when the busiest unit has served all its blocks, or when one block
has had its own chain of waits, whichever is later. Arithmetic that no other block's loads can
overlap comes on top.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fusermlir.dialects.target import MOST_REGISTERS, WARP, Speeds, Target

_SPILLS_IN_L1, _THRASHING = 28_000, 10  # registers of a block; beyond, each costs this much more
_FEW_ROUND_TRIPS = 2  # an index, and what it points at


@dataclass
class Work:
    """One launch. `dram` is the whole grid's, and the counts after it are one warp's."""

    blocks: int
    threads: int
    cluster: int = 1
    registers: float = 0
    shared: int = 0  # bytes of a block
    dram: float = 0  # bytes
    sectors: float = 0  # between L1 and L2
    lines: float = 0  # that those lie in
    repeated_lines: float = 0  # that a load wants of L1 after another has fetched them
    footprint: float = 0  # bytes of L1 that the loads of one step need for that
    torn_sectors: float = 0  # of which a store fills only a part
    torn_lines: float = 0  # that stores touch beyond those that their sectors would fill
    shared_accesses: float = 0
    passes: float = 0  # through L1 or shared memory
    instructions: float = 0
    logic: float = 0  # of those: integers, tests and selections, whose unit is half as wide
    round_trips: float = 0  # one after another, as are the next four
    shuffles: float = 0
    barriers: float = 0
    cluster_barriers: float = 0
    grid_barriers: float = 0
    gathered: float = 0  # words that a whole block reads from the others after those


def _slowest(speeds: Speeds, *times: float) -> float:
    return float(sum(time**speeds.overlap for time in times) ** (1 / speeds.overlap))


def _cycles(work: Work, target: Target, speeds: Speeds) -> float:
    slowest = partial(_slowest, speeds)
    warps = -(-work.threads // WARP)
    resident = target.resident_blocks(work.threads, work.registers, work.shared)
    spilled = max(work.registers - min(target.registers_per_sm / work.threads, MOST_REGISTERS), 0)
    spilled *= min(1 + (spilled * work.threads / _SPILLS_IN_L1) ** 2, _THRASHING)
    straight = work.instructions / max(work.round_trips, 1)  # the length of its code, roughly
    issuing = work.instructions * speeds.instruction + work.logic * speeds.logic
    issuing += work.shared_accesses * speeds.shared_access
    tearing = work.torn_sectors * speeds.torn_sector + work.torn_lines * speeds.torn_line
    wanted = work.footprint * warps * min(resident, -(-work.blocks // target.sms))
    evicted = max(1 - (target.shared_per_sm - resident * work.shared) / max(wanted, 1), 0)
    own_units = warps * slowest(
        work.sectors * speeds.l2_sector
        + (work.lines + min(evicted, 1) * work.repeated_lines) * speeds.l2_line,
        (work.passes + spilled * speeds.spill) * speeds.l1_pass,
        issuing * (1 + straight / speeds.long_code),
    )
    waits = (
        speeds.block_start
        + work.round_trips * speeds.round_trip
        + work.shuffles * speeds.shuffle
        + work.barriers * speeds.barrier
        + work.cluster_barriers * speeds.cluster_barrier
        + slowest(own_units, work.instructions * speeds.dependent_instruction)
    )

    # A block that loads all and then computes needs others beside it, and out of step with it.
    loads_once = work.round_trips <= _FEW_ROUND_TRIPS and not work.grid_barriers
    is_alone = resident == 1 and work.barriers > 0 and loads_once
    bare = is_alone + (work.cluster > 1) * speeds.in_cluster * resident / max(work.round_trips, 1)

    def wave(blocks: int) -> float:
        memory = (
            (work.dram / work.blocks * speeds.dram_byte + warps * tearing) * blocks / target.sms
        )
        each = slowest(own_units, speeds.block_issue)
        return slowest(memory, each * -(-blocks // target.sms), waits) + bare * warps * issuing

    at_once = target.resident_clusters(work.cluster) * work.cluster * resident
    whole, rest = divmod(work.blocks, at_once)
    # Blocks that wait for the whole grid go in step, and none loads while the others compute.
    idle = work.grid_barriers * speeds.grid_barrier + work.gathered * speeds.gathered_word
    idle += warps * issuing * speeds.in_step * bool(work.grid_barriers)
    return whole * wave(at_once) + (wave(rest) if rest else 0) + idle


def price(launches: Sequence[Work], target: Target, speeds: Speeds | None = None) -> float:
    """In microseconds, for launches that follow each other."""
    speeds = speeds or target.speeds
    starts = speeds.launch + speeds.next_launch * (len(launches) - 1)
    running = sum(_cycles(work, target, speeds) for work in launches if work.blocks)
    return (starts + running) / speeds.cycles_per_us


def streamed(count: float, instructions: float, target: Target) -> float:
    """The price of moving `count` bytes and running so many threads' instructions, at best."""
    speeds = target.speeds
    limits = count * speeds.dram_byte, instructions / WARP * (speeds.instruction + speeds.logic)
    return _slowest(speeds, *limits) / target.sms / speeds.cycles_per_us


def floor(count: float, target: Target) -> float:
    """The price of a launch that only streams `count` bytes."""
    return target.speeds.launch / target.speeds.cycles_per_us + streamed(count, 0, target)
