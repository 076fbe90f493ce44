"""What a GPU can do, as data. Heuristics read these figures and no others."""

import re
from dataclasses import dataclass, replace

from fusermlir.errors import FusionError

OLDEST_ARCH = 80
WARP = 32
WIDEST_ACCESS = 16  # bytes
SECTOR = 32  # bytes that memory moves at least
MOST_REGISTERS = 255  # of a thread
MOST_RESIDENT_BLOCKS = 32  # on a multiprocessor
LINE = 128  # bytes: a cache line, and all the banks of shared memory


# Tensor cores' rates. Only sm_90's are measured: the others are from their data sheets.
_OF_WARPGROUPS, _OF_OTHER_WARPS = 4650, 1200
_OF_WARPS = {80: 2400, 90: 2800, 100: 2800, 103: 2800}
_REGISTER_UNIT = 8  # a thread gets a multiple of this
_QUARTERS = 4  # of a multiprocessor, each with its own warps and registers


@dataclass(frozen=True)
class Speeds:
    """The cost model's figures for one multiprocessor, in cycles. `bench.cost_model` fits them.

    They are an H100's. Other GPUs borrow them, since a choice depends only on their ratios.
    """

    cycles_per_us: float = 1755.0
    launch: float = 2580.0
    next_launch: float = 1000.0  # of a kernel that is set up while the one before it ends
    dram_byte: float = 0.076  # when all multiprocessors ask
    l2_sector: float = 0.219
    l2_line: float = 2.14
    torn_sector: float = 0.379  # more, of memory's time, where a store fills only part of one
    torn_line: float = 1.52
    shared_access: float = 0.56  # more than another instruction
    l1_pass: float = 0.896  # one line of L1, or all the banks of shared memory
    instruction: float = 0.201  # of a warp
    logic: float = 0.0748  # more, if it works on integers or conditions
    dependent_instruction: float = 2.46  # the same, with no other warp to fill the gaps
    long_code: float = 3580.0  # instructions in a row at which fetching them doubles their cost
    block_issue: float = 148.0  # between the starts of two blocks
    block_start: float = 103.0
    round_trip: float = 897.0  # to memory
    shuffle: float = 1.05
    barrier: float = 3.5
    cluster_barrier: float = 1580.0
    grid_barrier: float = 5670.0
    gathered_word: float = 0.0974
    in_step: float = 0.117  # the share of a cooperative grid's arithmetic that hides no traffic
    in_cluster: float = 0.3  # the same, of a cluster's
    spill: float = 3.0  # passes through L1, for each register too many
    # How far different limits hide each other: the time is this norm of theirs.
    overlap: float = 3.82
    # Of tensor-core kernels, fitted to `bench.products`.
    tile_start: float = 5100.0
    tile_peers: float = 2500.0  # more, for a cluster
    tile_margin: float = 56.0  # columns' time that an atom loses
    tile_margin_of_warps: float = 20.0
    tile_byte: float = 0.0204  # from L2, when all multiprocessors ask
    tile_sharing: float = 0.22  # the power of a cluster's size by which multicast spares L2
    tile_round_trip: float = 1190.0
    tile_overlap: float = 7.7  # the norm of a step's limits
    tile_memory: float = 3.0  # the norm of the tiles' time and memory's
    epilogue_start: float = 64.0
    epilogue_instruction: float = 0.276  # of a warp
    epilogue_byte: float = 0.0254
    lone_team: float = 2.1  # times as long over an epilogue as two teams together


@dataclass(frozen=True)
class Target:
    arch: int  # 90 for sm_90
    sms: int
    shared_per_block: int  # bytes, opted in
    shared_per_sm: int
    l2: int  # bytes
    threads_per_sm: int = 2048
    registers_per_sm: int = 65536
    threads_per_block: int = 1024
    cluster: int = 1  # the most blocks in a portable cluster; 1 without clusters

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def speeds(self) -> Speeds:
        return _SPEEDS

    @property
    def cluster_sizes(self) -> list[int]:
        return [1 << k for k in range(self.cluster.bit_length())]

    def resident_blocks(self, threads: int, registers: float, shared: int) -> int:
        """How many fit a multiprocessor, given a thread's registers and a block's shared bytes."""
        threads = -(-threads // WARP) * WARP
        taken = -(-min(max(registers, 1), MOST_REGISTERS) // _REGISTER_UNIT) * _REGISTER_UNIT
        fitting = min(
            MOST_RESIDENT_BLOCKS,
            self.threads_per_sm // threads,
            self.registers_per_sm // (_QUARTERS * WARP * taken) * _QUARTERS * WARP // threads,
            self.shared_per_sm // max(shared, 1),
        )
        return max(int(fitting), 1)

    def resident_clusters(self, size: int) -> int:
        """How many fit at one block to a multiprocessor. None spans two groups of 16 to 18."""
        return self.sms // size if size <= 2 else max(self.sms // 18 * (16 // size), 1)

    @property
    def held_bytes(self) -> int:
        """The data that a multiprocessor's registers hold, with room left to compute."""
        return self.registers_per_sm * 5 // 2

    @property
    def tile_bytes(self) -> int:
        """The shared memory that leaves room for a second block."""
        return self.shared_per_sm * 7 // 16

    @property
    def has_wide_atomics(self) -> bool:
        """Whether one instruction adds to several float32."""
        return self.arch >= 90

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps can multiply tiles where they lie. No later GPU runs such code."""
        return self.arch == 90

    def products_a_cycle(self, warpgroups: bool) -> float:
        """A multiprocessor's multiplications, times the bytes of an operand."""
        return _OF_WARPGROUPS if warpgroups else _OF_WARPS.get(self.arch, _OF_OTHER_WARPS)

    @property
    def library_share(self) -> float:
        """Of our time for a bare product, what a library's takes. It has atoms that we lack."""
        return 1.0 if self.has_warpgroups else 0.3 if self.arch in (100, 103, 110) else 0.85

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be set up while the one before it ends."""
        return self.arch >= 90


_SPEEDS = Speeds()
_KB, _MB = 1 << 10, 1 << 20
_A100 = Target(80, 108, 163 * _KB, 164 * _KB, 40 * _MB)
_H100 = Target(90, 132, 227 * _KB, 228 * _KB, 50 * _MB, cluster=8)
_SMALL = Target(86, 84, 99 * _KB, 100 * _KB, 6 * _MB, threads_per_sm=1536)

# A well-known card of each architecture. A live device's own figures replace these.
TARGETS = {
    target.name: target
    for target in (
        _A100,
        _SMALL,
        replace(_A100, arch=87, sms=16, l2=4 * _MB, threads_per_sm=1536),
        replace(_SMALL, arch=88),
        replace(_SMALL, arch=89, sms=128, l2=72 * _MB),
        _H100,
        replace(_H100, arch=100, sms=148, l2=126 * _MB),
        replace(_H100, arch=103, sms=148, l2=126 * _MB),
        replace(_H100, arch=110, sms=20, l2=32 * _MB, threads_per_sm=1536),
        replace(_SMALL, arch=120, sms=170, l2=96 * _MB, cluster=8),
        replace(_SMALL, arch=121, sms=48, l2=24 * _MB, cluster=8),
    )
}
DEFAULT_TARGET = _H100


def target_named(target: object) -> Target:
    """Any `sm_N` from sm_80 on. One that is not in `TARGETS` is like the latest before it."""
    if isinstance(target, Target):
        return target
    match = re.fullmatch(r"sm_([0-9]{2,9})", target) if isinstance(target, str) else None
    if match is None or (arch := int(match[1])) < OLDEST_ARCH:
        raise FusionError(
            f"target must be one of {', '.join(TARGETS)} or a later sm_N, got {target!r}"
        )
    return replace([known for known in TARGETS.values() if known.arch <= arch][-1], arch=arch)
