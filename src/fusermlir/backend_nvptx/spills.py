"""Assembles a kernel, and lowers its `occupancy` in the IR if the assembler spilled to reach it."""

from collections.abc import Callable
from functools import partial

from fusermlir.backend_nvptx.emitter import emit_cuda
from fusermlir.backend_nvptx.emitter.kernel import most_threads
from fusermlir.backend_nvptx.nvrtc import Binary, compile_cuda
from fusermlir.dialects.gpu import ForOp, KernelOp
from fusermlir.dialects.host import program_of
from fusermlir.dialects.target import WARP
from fusermlir.dialects.tiles import KeepRegistersOp

_FEW_BYTES = 64
_MORE_REGISTERS = 16  # that a second try leaves room for
_MOST_BLOCKS = 16  # that every multiprocessor can hold


def assemble(
    kernel: KernelOp, build: Callable[[str], Binary] | None = None, *, line_info: bool = False
) -> tuple[str, Binary]:
    """The CUDA of `kernel` as this leaves it, and its binary. A second call changes nothing."""
    target = program_of(kernel).target.data
    build = build or partial(compile_cuda, arch=target.arch, line_info=line_info)
    binary = build(cuda := emit_cuda(kernel, line_info=line_info))
    # Warpgroups that trade registers have counted on the kernel's own occupancy.
    is_free = not any(isinstance(op, KeepRegistersOp) for op in kernel.body.walk())
    while is_free and binary.spill_bytes and binary.spill_bytes > _tolerated_spill(kernel):
        # Left to itself, the assembler spills to fit one more block. Ask for one fewer.
        registers = max(most_threads(kernel), WARP) * (binary.registers + _MORE_REGISTERS)
        fewer = min(max(target.registers_per_sm // registers, 1), _MOST_BLOCKS)
        kept = kernel.occupancy and kernel.occupancy.data
        if fewer == kept:
            break
        kernel.set(occupancy=fewer)
        try:
            looser = build(looser_cuda := emit_cuda(kernel, line_info=line_info))
            if looser.spill_bytes >= binary.spill_bytes:
                break
            cuda, binary, kept = looser_cuda, looser, fewer
        finally:
            kernel.set(occupancy=kept)
    return cuda, binary


def _tolerated_spill(kernel: KernelOp) -> int:
    """Blocks that loop may be just as many as fit at once: one fewer would cost a second wave.

    And of two blocks, each hides the other's waits.
    """
    loops = (op for op in kernel.body.walk() if isinstance(op, ForOp))
    are_resident = kernel.occupancy and any(not op.binding.data.is_unrolled for op in loops)
    is_paired = kernel.occupancy and kernel.occupancy.data == 2
    return _FEW_BYTES if are_resident or is_paired else 0
