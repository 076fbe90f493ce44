"""Assembles a kernel, and settles its `occupancy` in the IR by the registers that it took."""

from collections.abc import Callable
from functools import partial

from fusermlir.backend_nvptx.emitter import emit_cuda
from fusermlir.backend_nvptx.emitter.kernel import most_threads
from fusermlir.backend_nvptx.nvrtc import Binary, compile_cuda
from fusermlir.dialects.gpu import ForOp, KernelOp
from fusermlir.dialects.hardware import GRID, Binding
from fusermlir.dialects.host import program_of
from fusermlir.dialects.target import WARP, Target
from fusermlir.dialects.tiles import KeepRegistersOp
from fusermlir.index import product

_FEW_BYTES = 64
_MORE_REGISTERS = 16  # that a second try leaves room for
_MOST_BLOCKS = 16  # that every multiprocessor can hold
_NEEDED = 0.75  # of the registers that the assembler takes when it is free to


def assemble(
    kernel: KernelOp, build: Callable[[str], Binary] | None = None, *, line_info: bool = False
) -> tuple[str, Binary]:
    """The CUDA of `kernel` as this leaves it, and its binary. A second call changes nothing."""
    target = program_of(kernel).target.data
    build = build or partial(compile_cuda, arch=target.arch, line_info=line_info)
    binary = build(cuda := emit_cuda(kernel, line_info=line_info))

    def settles_on(occupancy: int, most_spilled: int) -> bool:
        nonlocal cuda, binary
        kept = kernel.occupancy and kernel.occupancy.data
        kernel.set(occupancy=occupancy)
        try:
            other = build(other_cuda := emit_cuda(kernel, line_info=line_info))
            if other.spill_bytes > most_spilled:
                return False
            cuda, binary, kept = other_cuda, other, occupancy
            return True
        finally:
            kernel.set(occupancy=kept)

    if not binary.spill_bytes and (more := _one_more_block(kernel, binary.registers, target)):
        settles_on(more, _FEW_BYTES)
    # Warpgroups that trade registers have counted on the kernel's own occupancy.
    is_free = not any(isinstance(op, KeepRegistersOp) for op in kernel.body.walk())
    while is_free and binary.spill_bytes and binary.spill_bytes > _tolerated_spill(kernel):
        # Left to itself, the assembler spills to fit one more block. Ask for one fewer.
        registers = max(most_threads(kernel), WARP) * (binary.registers + _MORE_REGISTERS)
        fewer = min(max(target.registers_per_sm // registers, 1), _MOST_BLOCKS)
        is_new = fewer != (kernel.occupancy and kernel.occupancy.data)
        if not (is_new and settles_on(fewer, binary.spill_bytes - 1)):
            break
    return cuda, binary


def _one_more_block(kernel: KernelOp, registers: int, target: Target) -> int | None:
    """The assembler does not know the grid, and may take a few registers that cost it dearly.

    They do where a block that loops is left alone, or a few such are left to a second wave.
    """
    blocks = product(map(kernel.extent, (*GRID, Binding.CLUSTER_X))).constant
    shared = kernel.shared_bytes().constant
    if kernel.occupancy or not blocks or shared is None or not _loops(kernel):
        return None
    fitting, most = (
        target.resident_blocks(most_threads(kernel), count, shared)
        for count in (registers, registers * _NEEDED)
    )
    each = -(-blocks // target.sms)
    pays = each > fitting and (fitting == 1 or each == fitting + 1)
    return fitting + 1 if pays and fitting < most else None


def _loops(kernel: KernelOp) -> bool:
    loops = (op for op in kernel.body.walk() if isinstance(op, ForOp))
    return any(not op.binding.data.is_unrolled for op in loops)


def _tolerated_spill(kernel: KernelOp) -> int:
    """Blocks that loop may be just as many as fit at once: one fewer would cost a second wave.

    And of two blocks, each hides the other's waits.
    """
    are_resident = kernel.occupancy and _loops(kernel)
    is_paired = kernel.occupancy and kernel.occupancy.data == 2
    return _FEW_BYTES if are_resident or is_paired else 0
