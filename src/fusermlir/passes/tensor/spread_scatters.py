"""Gives a scatter that piles many updates on few elements several copies of them to work on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.matching import constant_of
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import ScatterOp, coordinate
from fusermlir.dialects.tensor.builder import Builder, joint_shape
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.index import ONE, ZERO, const, dense_strides, dot, product
from fusermlir.passes.editing.rules import Replacement, Rules, TensorPass, sweep
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import Kind

_COMBINERS = {"add": "sum", "maximum": "max", "minimum": "min", "mul": "prod"}
_WORTH_IT = 1 << 18  # updates, which then take longer than the kernel that merges the copies
_FEWEST_COPIES = 8
_PILE = 8  # updates for each element of a copy, at least
_RUN = 256  # neighbouring updates that share a copy, so that a warp's can share a sector


def _copy_of_each_update(op: ScatterOp, copies: int, sizes: Sizes, build: Builder) -> SSAValue:
    shape = joint_shape(op.indices) if any(map(shape_of, op.indices)) else ()
    at = tuple(ZERO if n is ONE else coordinate(axis) for axis, n in enumerate(shape))
    row = sizes.peek(tensor_of(op.updates).numel) // sizes.peek(product(shape))
    return build.index(dot(at, dense_strides(shape)) // max(_RUN // row, 1) % copies, shape)


def _signed(total: SSAValue, parts: SSAValue, build: Builder) -> SSAValue:
    """Negative zeros add up to one, which a reduction, starting from +0, would lose."""
    signs = build("copysign", build.constant(1, parts), parts)
    (sign,) = build.reduce("max", [signs], [0])
    is_negative = build("lt", sign, build.constant(0, sign))
    return build("where", is_negative, build("copysign", total, sign), total)


def _spread(sizes: Sizes, room: int, op: ScatterOp, build: Builder) -> Replacement:
    dtype, shape = dtype_of(op.result), shape_of(op.result)
    updates, elements = (sizes.peek(tensor_of(x).numel) for x in (op.updates, op.result))
    if not op.accumulate.data or dtype.kind is Kind.COMPLEX or updates < _WORTH_IT or not elements:
        return None
    most = min(room // dtype.itemsize, updates // _PILE) // elements
    if most < _FEWEST_COPIES:
        return None
    copies, function = 1 << most.bit_length() - 1, op.by.data if op.by else "add"
    (start,) = COMBINERS[_COMBINERS[function]].identity(dtype)
    keeps_signs = (
        function == "add" and dtype.kind is Kind.FLOAT and repr(constant_of(op.base)) != "0.0"
    )
    empty = build.full(-0.0 if keeps_signs else start, dtype, (const(copies), *shape))
    operands = [op.updates, empty, _copy_of_each_update(op, copies, sizes, build), *op.indices]
    axes, by = (-1, *op.axes.data), op.by and op.by.data
    parts = build.make(ScatterOp, operands, shape_of(empty), axes=axes, accumulate=True, by=by)
    (total,) = build.reduce(_COMBINERS[function], [parts], [0])
    return build(function, op.base, _signed(total, parts, build) if keeps_signs else total)


@dataclass(frozen=True)
class SpreadScatters(TensorPass):
    """Accumulate into copies of a small tensor, as for a histogram, and then merge those.

    Atomics on one cache line wait for each other. The copies take up to `room` bytes.
    """

    name = "spread-scatters"
    room: int = 1 << 20

    def __post_init__(self) -> None:
        self.expect(self.room >= 0, "room", "at least 0")

    def run_on(self, program: ProgramOp) -> None:
        if any(isinstance(op, ScatterOp) for op in program.block.ops):
            rules = Rules(program, {ScatterOp: [partial(_spread, Sizes(program), self.room)]})
            sweep(program, rules, revisit=False)
