"""Names for the parts of a GPU that loops, buffers and barriers refer to."""

import enum
from functools import cached_property


class Binding(enum.StrEnum):
    """How a loop runs. `grid.*` counts clusters in a kernel that has `cluster.x`, else blocks."""

    SERIAL = "serial"
    UNROLL = "unroll"
    LANES = "lanes"  # unrolled, and a load or store along it may be one wide access
    GRID_X = "grid.x"
    GRID_Y = "grid.y"
    GRID_Z = "grid.z"
    CLUSTER_X = "cluster.x"
    BLOCK_X = "block.x"
    BLOCK_Y = "block.y"
    BLOCK_Z = "block.z"

    @cached_property
    def is_hardware(self) -> bool:
        return self in HARDWARE_IDS

    @cached_property
    def is_unrolled(self) -> bool:
        return self is Binding.UNROLL or self is Binding.LANES


# The index variable that holds each hardware id in a kernel with a launch shape.
HARDWARE_IDS = {
    Binding.GRID_X: "bx",
    Binding.GRID_Y: "by",
    Binding.GRID_Z: "bz",
    Binding.CLUSTER_X: "cx",
    Binding.BLOCK_X: "tx",
    Binding.BLOCK_Y: "ty",
    Binding.BLOCK_Z: "tz",
}
GRID = (Binding.GRID_X, Binding.GRID_Y, Binding.GRID_Z)
BLOCK = (Binding.BLOCK_X, Binding.BLOCK_Y, Binding.BLOCK_Z)


class Space(enum.StrEnum):
    REGISTER = "register"
    SHARED = "shared"
    GLOBAL = "global"
    PARAM = "param"  # a scalar that the host passes by value


class Scope(enum.StrEnum):
    """Which threads a barrier waits for."""

    WARP = "warp"
    BLOCK = "block"
    CLUSTER = "cluster"
    GRID = "grid"  # of a cooperative kernel

    @cached_property
    def dimensions(self) -> tuple[Binding, ...]:
        """Along which the blocks of a cluster or grid differ, or else the threads."""
        return {Scope.CLUSTER: (Binding.CLUSTER_X,), Scope.GRID: GRID}.get(self, BLOCK)

    @cached_property
    def spanned(self) -> tuple[Binding, ...]:
        """All along which its threads differ."""
        included = filter(self.includes, Scope)
        return tuple(dict.fromkeys(d for scope in included for d in scope.dimensions))

    def includes(self, other: "Scope") -> bool:
        return _SCOPES.index(self) >= _SCOPES.index(other)


_SCOPES = list(Scope)


class CacheHint(enum.StrEnum):
    NONE = "none"
    STREAM = "stream"  # touched once: keep it out of L1
    LAST_USE = "last_use"  # touched once, and better evicted from L2 than what is there
    AHEAD = "ahead"  # as `stream`, and a load brings the 256 bytes around it into L2


class Shuffle(enum.StrEnum):
    XOR = "xor"  # from the lane whose number differs by this mask
    UP = "up"  # from the lane this far below; a lane with none keeps its own value
    LANE = "lane"  # from the lane of this number
