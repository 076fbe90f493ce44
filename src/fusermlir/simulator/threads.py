"""The threads that run together, and the ways in which they meet.

A batch is whole clusters, or all of a cooperative grid, laid along one array axis whose positions
are *lanes*. A value that all lanes share stays one number. A `Mask` says which lanes run the
statement at hand.
"""

from typing import TypeAlias

import numpy as np

from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, Scope, Shuffle
from fusermlir.dialects.target import WARP
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.report import Violation

Mask: TypeAlias = "bool | Array"  # an array only where the lanes differ
Integers: TypeAlias = "int | Array"

# From the id that changes fastest along the lanes to the slowest.
_ORDER = (
    *(Binding.BLOCK_X, Binding.BLOCK_Y, Binding.BLOCK_Z, Binding.CLUSTER_X),
    *(Binding.GRID_X, Binding.GRID_Y, Binding.GRID_Z),
)


def settled(mask: Mask) -> Mask:
    """`mask` as one truth value, if the lanes agree."""
    if not isinstance(mask, np.ndarray):
        return bool(mask)
    count = np.count_nonzero(mask)
    return mask if 0 < count < mask.size else bool(count)


def both(a: Mask, b: Mask) -> Mask:
    if a is True or b is False:
        return b
    if b is True or a is False:
        return a
    return settled(a & b)


def inverse(mask: Mask) -> Mask:
    return not mask if isinstance(mask, bool) else ~mask


def first_lane(mask: Mask) -> int:
    return int(np.argmax(mask))


class Threads:
    """One launch, a batch at a time. A thread's *number* counts through the whole launch."""

    def __init__(self, launch: dict[Binding, int]) -> None:
        self._launch = launch
        self._extents = [launch.get(dimension, 1) for dimension in _ORDER]
        x, y, z, self.blocks_per_cluster, *grid = self._extents
        self.per_block = x * y * z
        self.per_cluster = self.per_block * self.blocks_per_cluster
        self.total = self.per_cluster * grid[0] * grid[1] * grid[2]
        self.per_scope = {
            Scope.BLOCK: self.per_block,
            Scope.CLUSTER: self.per_cluster,
            Scope.GRID: self.total,
        }
        # Barriers advance the clock, and every access is stamped with it.
        self.clock = 0
        self.count = 0

    def begin(self, first: int, count: int) -> dict[str, Integers]:
        """Start on `count` threads from number `first`. Gives the hardware ids."""
        if count != self.count:
            self.lanes = np.arange(count)
            self.block = self.lanes // self.per_block  # of each lane, within the batch
            self._sources: dict[tuple[Shuffle, int], Array] = {}
        self.first, self.count, self.blocks = first, count, count // self.per_block
        # When each block last passed a barrier of each scope.
        self.synced = {scope: np.zeros(self.blocks, np.int32) for scope in Scope}
        self.synced[Scope.WARP] = np.zeros(count, np.int32)  # of each lane
        self._arrived = np.zeros(self.blocks, bool)
        self._has_met_peers = np.zeros(self.blocks, bool)
        self._visited = np.zeros(self.blocks, bool)  # written by a peer since a cluster barrier
        ids: dict[str, Integers] = {}
        step = 1
        for dimension, extent in zip(_ORDER, self._extents, strict=True):
            if extent == 1 or first // step == (first + count - 1) // step:
                ids[HARDWARE_IDS[dimension]] = first // step % extent
            else:
                run = (self.lanes + first) // step
                ids[HARDWARE_IDS[dimension]] = run - run // extent * extent
            step *= extent
        return {HARDWARE_IDS[dimension]: ids[HARDWARE_IDS[dimension]] for dimension in self._launch}

    def name(self, number: int) -> str:
        ids = []
        for dimension, extent in zip(_ORDER, self._extents, strict=True):
            number, own = divmod(number, extent)
            if dimension in self._launch or dimension is Binding.BLOCK_X:
                ids.append(f"{HARDWARE_IDS[dimension]} = {own}")
        return f"thread ({', '.join(ids)})"

    def _whole_blocks(self, mask: Mask, scope: Scope, what: str) -> Array:
        """Which blocks run, given that no block, cluster or grid, by `scope`, may do so in part."""
        if isinstance(mask, bool):
            return np.full(self.blocks, mask)
        groups = mask.reshape(-1, self.per_scope[scope])
        absent = groups.any(axis=1, keepdims=True) & ~groups
        if absent.any():
            complaint = f"divergent {what}: others of its {scope} reach it, but not this thread"
            raise Violation(complaint, first_lane(absent))
        return mask[:: self.per_block]

    def _whole_warps(self, mask: Mask, what: str) -> None:
        if not isinstance(mask, bool):
            leaders = self.lanes - self.lanes % self.per_block % WARP
            if (apart := mask != mask[leaders]).any():
                complaint = f"divergent {what}: only some threads of its warp take part"
                raise Violation(complaint, first_lane(apart))

    def _refuse(self, blocks: Array, complaint: str) -> None:
        if blocks.any():
            raise Violation(complaint, first_lane(blocks) * self.per_block)

    def barrier(self, scope: Scope, mask: Mask) -> None:
        if scope is Scope.WARP:
            self._whole_warps(mask, "barrier")
            self.clock += 1
            self.synced[scope][mask] = self.clock
            return
        blocks = self._whole_blocks(mask, scope, "barrier")
        self.clock += 1
        for included in filter(scope.includes, self.per_scope):
            self.synced[included][blocks] = self.clock
        if scope is Scope.CLUSTER:
            self._refuse(blocks & self._arrived, "a cluster barrier between arriving and waiting")
            self._has_met_peers |= blocks
            self._visited &= ~blocks

    def arrive(self, mask: Mask) -> None:
        blocks = self._whole_blocks(mask, Scope.CLUSTER, "cluster_arrive")
        self._refuse(blocks & self._arrived, "arrives twice without waiting")
        self._arrived |= blocks

    def wait(self, mask: Mask) -> None:
        blocks = self._whole_blocks(mask, Scope.CLUSTER, "cluster_wait")
        self._refuse(blocks & ~self._arrived, "waits for ever: the cluster has not arrived")
        self._arrived &= ~blocks
        self._has_met_peers |= blocks

    def visit(self, lanes: Array, peers: Integers) -> Array:
        """The blocks of the batch whose shared memory `lanes` reach as `peers`."""
        own, size = self.block[lanes], self.blocks_per_cluster
        peers = np.broadcast_to(peers, lanes.shape)
        if (outside := (peers < 0) | (peers >= size)).any():
            complaint = f"out of bounds: peer {peers[outside][0]} of a cluster of {size}"
            raise Violation(complaint, lanes[outside][0])
        blocks: Array = own - own % size + peers
        remote = blocks != own
        if (early := remote & ~self._has_met_peers[own]).any():
            complaint = "the peer may not have started: no cluster_wait or cluster barrier precedes"
            raise Violation(complaint, lanes[early][0])
        self._visited[blocks[remote]] = True
        return blocks

    def end(self) -> None:
        self._refuse(
            self._visited,
            "may exit while a peer writes its shared memory: no cluster barrier follows",
        )

    def shuffle(self, values: Array, mode: Shuffle, operand: Integers, mask: Mask) -> Array:
        if isinstance(operand, np.ndarray):
            sources = self._source_lanes(mode, operand)
        elif (mode, operand) in self._sources:
            sources = self._sources[mode, operand]
        else:
            sources = self._sources[mode, operand] = self._source_lanes(mode, operand)
        self._whole_warps(mask, "shuffle")
        if self.per_block % WARP and (missing := both(mask, settled(sources < 0))) is not False:
            complaint = f"shuffles from a lane that a block of {self.per_block} threads lacks"
            raise Violation(complaint, first_lane(missing))
        return values if values.size == 1 else values[sources]

    def _source_lanes(self, mode: Shuffle, operand: Integers) -> Array:
        """-1 where the block's last warp is too short."""
        thread = self.lanes % self.per_block
        own = thread % WARP
        operand = operand % WARP
        if mode is Shuffle.UP:
            source = np.where(own >= operand, own - operand, own)
        else:
            source = own ^ operand if mode is Shuffle.XOR else np.asarray(operand)
        return np.where(thread - own + source < self.per_block, self.lanes - own + source, -1)
