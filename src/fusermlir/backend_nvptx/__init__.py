"""From `fgpu` to a GPU binary: the CUDA emitter, NVRTC and the driver's calls."""

from fusermlir.backend_nvptx.emitter import emit_cuda, emit_cuda_lines, emit_program
from fusermlir.backend_nvptx.nvrtc import Binary, compile_cuda, nvrtc_version

__all__ = [
    "Binary",
    "compile_cuda",
    "emit_cuda",
    "emit_cuda_lines",
    "emit_program",
    "nvrtc_version",
]
