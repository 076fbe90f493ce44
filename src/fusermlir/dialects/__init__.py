"""The dialects: ops, types and verifiers.

`ftensor`, `fiter`, `floop` and `fgpu` are the four levels. `fuser` holds what they share: the
program and its host side (`host`), scalar arithmetic (`scalar`), and statements on tensor cores
(`tiles`). `fschedule` spells a hand schedule.
"""

from xdsl.dialects.builtin import Builtin
from xdsl.ir import Dialect

from fusermlir.dialects import (
    attributes,
    gpu,
    host,
    iter_domain,
    loop,
    scalar,
    schedule,
    tensor,
    tiles,
    types,
)

FUSER = Dialect(
    "fuser",
    [*host.OPS, *scalar.OPS, *tiles.OPS],
    [*attributes.ATTRIBUTES, types.ScalarType, types.BufferType],
)

DIALECTS = (
    Builtin,
    FUSER,
    tensor.FTENSOR,
    schedule.FSCHEDULE,
    iter_domain.FITER,
    loop.FLOOP,
    gpu.FGPU,
)
