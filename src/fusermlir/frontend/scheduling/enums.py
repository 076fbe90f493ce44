"""nvFuser's names for bindings, memories, kinds of copy and schedulers."""

import enum


class ParallelType(enum.Enum):
    """How a loop runs. `grid_*` counts blocks, and `block_*` the threads of one."""

    serial = enum.auto()
    grid_x = enum.auto()
    grid_y = enum.auto()
    grid_z = enum.auto()
    block_x = enum.auto()
    block_y = enum.auto()
    block_z = enum.auto()
    unroll = enum.auto()
    unswitch = enum.auto()
    vectorize = enum.auto()
    mma = enum.auto()
    tma = enum.auto()
    # nvFuser has these too. They are refused.
    stream = enum.auto()
    mesh_x = enum.auto()
    mesh_y = enum.auto()
    mesh_z = enum.auto()


# `global` is a keyword, so it is reached by `getattr` as in nvFuser, or as `global_`.
MemoryType = enum.Enum(
    "MemoryType",
    {"local": 1, "shared": 2, "global": 3, "global_": 3, "tensor": 4, "symmetric": 5},
)


class LoadStoreOpType(enum.Enum):
    """The instruction of a cache's copy."""

    set = enum.auto()
    load_matrix = enum.auto()
    cp_async = enum.auto()
    tma = enum.auto()


CacheOp = enum.Enum(
    "CacheOp", {"unspecified": 1, "all_levels": 2, "streaming": 3, "global": 4, "global_": 4}
)


class SchedulerType(enum.Enum):
    """A kind of automatic schedule. `no_op` and `expr_eval` generate no kernel."""

    none = enum.auto()
    no_op = enum.auto()
    pointwise = enum.auto()
    matmul = enum.auto()
    reduction = enum.auto()
    inner_persistent = enum.auto()
    inner_outer_persistent = enum.auto()
    outer_persistent = enum.auto()
    transpose = enum.auto()
    expr_eval = enum.auto()
    resize = enum.auto()
