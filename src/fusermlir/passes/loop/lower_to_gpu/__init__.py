"""Turns a kernel's loop nest into one thread's program."""

from __future__ import annotations

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from fusermlir.analysis.loop.scopes import indexing
from fusermlir.analysis.names import names_in_use
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import gpu, host, loop
from fusermlir.dialects.base import Op, describe
from fusermlir.dialects.hardware import GRID, HARDWARE_IDS, Scope, Space
from fusermlir.dialects.scalar import ApplyOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.tiles import TileCopyOp
from fusermlir.dialects.types import ScalarType, buffer_of
from fusermlir.errors import FusionError
from fusermlir.index import delinearize, product, var
from fusermlir.passes.base import ProgramPass, kernels, refuse_foreign
from fusermlir.passes.loop.lower_to_gpu.device_indices import DeviceIndices, Magnitudes
from fusermlir.passes.loop.lower_to_gpu.overlap import overlap_launches
from fusermlir.scalars.functions import FUNCTIONS

_COUNTERPARTS: dict[type[Operation], type[Op]] = {
    kind: getattr(gpu, kind.__name__)
    for kind in loop.FLOOP.operations
    if hasattr(gpu, kind.__name__)
}
_MOST_BLOCKS = 65535  # along grid.y and grid.z


def _missing_pass(op: Operation) -> str | None:
    if isinstance(op, loop.ForOp) and op.binding.data.is_hardware:
        return "mask-thread-extents"
    if isinstance(op, loop.Collective):
        return "expand-collectives"
    if isinstance(op, TileCopyOp) and op.signals is None:
        return "pipeline-loops and specialize-warps"
    if isinstance(op, ApplyOp) and FUNCTIONS[op.function.data].expand is not None:
        return "expand-composites"
    if op.results and isinstance(kind := op.results[0].type, ScalarType) and kind.data.is_narrow:
        return "widen-floats"
    if isinstance(op, MemoryOp) and not op.is_flat:
        return "flatten-indices"
    if (
        isinstance(op, loop.AllocOp)
        and op.offset is None
        and buffer_of(op.result).space is Space.SHARED
    ):
        return "reuse-buffers"
    return None


def _fold_tall_grid(kernel: loop.KernelOp, sizes: Sizes) -> None:
    """Only `grid.x` can be long, so it stands in for all three where another is."""
    if not any(
        sizes.at_least(kernel.extent(dimension), _MOST_BLOCKS + 1) for dimension in GRID[1:]
    ):
        return
    extents = [kernel.extent(dimension) for dimension in reversed(GRID)]
    names = [HARDWARE_IDS[dimension] for dimension in reversed(GRID)]
    kernel.substitute(dict(zip(names, delinearize(var(names[-1]), extents), strict=True)))
    others = [pair for pair in kernel.launch.data if pair[0] not in GRID]
    kernel.set(launch=((GRID[0], product(extents)), *others))


def _prove_resident(kernel: loop.KernelOp, sizes: Sizes) -> None:
    """A block that can be launched at all fits a multiprocessor of its own."""
    blocks, sms = product(map(kernel.extent, GRID)), host.program_of(kernel).target.data.sms
    if sizes.at_least(blocks, sms + 1):
        complaint = (
            f"kernel {kernel.title.data} is cooperative, but its {sizes.peek(blocks)} blocks are "
            f"more than the target's {sms} multiprocessors"
        )
        raise FusionError(describe(kernel, complaint))


def _await_peers(kernel: gpu.KernelOp) -> None:
    """A block's shared memory exists only once it runs. The wait is late, to cost nothing."""
    for statement in kernel.block.ops:
        if isinstance(statement, gpu.BarrierOp) and statement.scope.data is Scope.CLUSTER:
            return
        if any(
            (isinstance(op, gpu.StoreOp) and op.peer is not None)
            or (isinstance(op, gpu.BarrierOp) and op.scope.data is Scope.CLUSTER)
            for op in statement.walk()
        ):
            gpu.ClusterWaitOp.make(location=statement.location).put_before(statement)
            _prepend(gpu.ClusterArriveOp, kernel)
            return


def _prepend(kind: type[Op], kernel: gpu.KernelOp) -> None:
    if (first := kernel.block.first_op) is not None:
        kernel.block.insert_op_before(kind.make(location=kernel.location), first)


def _lower(kernel: loop.KernelOp, sizes: Sizes) -> gpu.KernelOp:
    ops = list(kernel.body.walk())
    refuse_foreign(ops, LowerToGpu.name)
    for op in ops:
        if (missing := _missing_pass(op)) is not None:
            raise FusionError(
                describe(op, f"lower-to-gpu cannot take this {op.name}: run {missing} first")
            )
    (_prove_resident if kernel.cooperative.data else _fold_tall_grid)(kernel, sizes)
    statements = list(indexing(kernel, sizes.facts))
    magnitudes = Magnitudes(sizes)
    for op, facts, lets in statements:
        for expr in op.expressions():
            magnitudes.note(expr.substitute(lets), facts, lets)
        if isinstance(op, loop.ForOp) and not op.counts:  # the last step may overshoot
            magnitudes.note((op.extent.data + op.step.data).substitute(lets), facts, lets)
    narrow = magnitudes.fit_32_bits()
    indices = DeviceIndices(sizes.symbols, names_in_use(kernel), narrow=narrow)
    for op, facts, lets in statements:
        op.rewrite_expressions(lambda expr: indices.rewrite(expr, facts, lets))  # noqa: B023
    for op in ops:
        if isinstance(op, Op) and (kind := _COUNTERPARTS.get(type(op))) is not None:
            if isinstance(op, MemoryOp):
                op.set(flat=False)  # it goes without saying there
            op.become(kind)
    lowered = gpu.KernelOp.make(
        location=kernel.location,
        launch=kernel.launch.data,
        arguments=indices.arguments,
        index_bits=32 if narrow else 64,
        **kernel.header(),
    )
    lowered.detach_region(0)
    lowered.add_region(kernel.detach_region(0))
    _await_peers(lowered)
    return lowered


class LowerToGpu(ProgramPass):
    """Turn each `floop.kernel` into an `fgpu.kernel`, with 32-bit indices where all values fit.

    The host takes over the arithmetic on sizes, and the divisions by them become multiplications. A
    kernel that follows another is launched while that ends, where the target can. Its first loads
    do not wait, if they are of buffers that the other does not write.
    """

    name = "lower-to-gpu"
    level = "loop"

    def run(self, program: host.ProgramOp) -> None:
        sizes = Sizes(program)
        lowered = set()
        for kernel in kernels(program, loop.KernelOp):
            lowered.add(made := _lower(kernel, sizes))
            Rewriter.replace_op(kernel, made)
        if program.target.data.overlaps_launches:
            overlap_launches(program, lowered, sizes.facts)
