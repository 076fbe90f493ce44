"""Prints an `fgpu` kernel as CUDA that needs no header.

The text depends only on what the IR prints, so a kernel that was printed and parsed again gives the
same bytes. Source locations show only under `line_info`.
"""

from xdsl.dialects.builtin import FileLineColLoc

from fusermlir.backend_nvptx.emitter.kernel import kernel_lines
from fusermlir.backend_nvptx.emitter.names import quoted_path
from fusermlir.dialects.base import source_line
from fusermlir.dialects.gpu import KernelOp
from fusermlir.dialects.host import Kernel, ProgramOp
from fusermlir.errors import FusionError


def emit_cuda(kernel: KernelOp, *, line_info: bool = False) -> str:
    """One translation unit, whose entry point is `extern "C"` and named by `entry_point`.

    It takes `kernel.captured()` (pointers, and `param`s by value), then `kernel.arguments`, then,
    if the kernel can fault, an `int*` to which it stores the fault's number, counted from 1. Last
    come its `tensor_maps`, if it has any, as one structure.
    """
    text = []
    for line, op in kernel_lines(kernel):
        if line_info and op is not None and isinstance(op.location, FileLineColLoc):
            filename = quoted_path(op.location.filename.data)
            text.append(f"#line {max(op.location.line.data, 1)} {filename}\n")
        text.append(f"{line}\n")
    return "".join(text)


def emit_cuda_lines(kernel: KernelOp) -> list[tuple[str, str | None]]:
    """The lines of `emit_cuda`, each with the user's `file:line` that it comes from, if any."""
    return [(line, None if op is None else source_line(op)) for line, op in kernel_lines(kernel)]


def emit_program(program: ProgramOp) -> str:
    """Every kernel's translation unit, one after another, for reading."""
    units = []
    for op in program.block.ops:
        if isinstance(op, KernelOp):
            units.append(emit_cuda(op))
        elif isinstance(op, Kernel) or op.dialect_name() != "fuser":
            raise FusionError(f"CUDA is printed from fgpu, not {op.name}: run fuser-pipeline first")
    return "\n".join(units)
