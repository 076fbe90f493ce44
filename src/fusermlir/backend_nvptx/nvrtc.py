"""CUDA text to a CUBIN, through NVRTC. It needs no GPU, and threads may compile at once."""

import importlib
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from fusermlir.errors import FusionError
from fusermlir.forking import Lock, forks_delayed

_loading = Lock()


_FEW_BYTES = 64
_REGISTERS = 1 << 16  # of a multiprocessor, from sm_80 on


@dataclass(frozen=True)
class Binary:
    """One compiled source. Where it holds several kernels, the figures are the largest."""

    cubin: bytes
    ptx: str
    registers: int  # of each thread
    spill_bytes: int  # stored by each thread for lack of registers
    log: str

    @property
    def stack_bytes(self) -> int:
        """Each thread's local memory: spills, and arrays that could not stay in registers."""
        return _figure(r"(\d+) bytes stack frame", self.log)


def nvrtc_version() -> tuple[int, int]:
    with forks_delayed(), _loading:
        return _load()[1]


def compile_cuda(source: str, arch: int, *, line_info: bool = False) -> Binary:
    """Compile for `sm_<arch>`. `line_info` lets profilers follow the source's `#line`s."""
    binary = _compile(source, arch, line_info)
    bounds = re.search(r"__launch_bounds__\((\d+)(, \d+)?\)", source)
    # Blocks that loop may be just as many as fit at once, and one fewer would cost a second wave.
    resident = bounds and bounds[2] and "#pragma unroll 1\n" in source
    if bounds and binary.spill_bytes > (_FEW_BYTES if resident else 0):
        # Left to itself, the assembler spills to fit one more block. Ask for one fewer.
        blocks = _REGISTERS // (max(int(bounds[1]), 32) * (binary.registers + 16))
        looser = source.replace(
            bounds[0], f"__launch_bounds__({bounds[1]}, {min(max(blocks, 1), 16)})"
        )
        return min(binary, _compile(looser, arch, line_info), key=lambda b: b.spill_bytes)
    return binary


@forks_delayed()
def _compile(source: str, arch: int, line_info: bool) -> Binary:
    with _loading:
        nvrtc, version = _load()
    # Contraction would let one SSA value have two values; the IR spells out each safe fma.
    options = [f"--gpu-architecture=sm_{arch}", "--fmad=false", "--minimal", "--ptxas-options=-v"]
    if version >= (12, 9):
        options.append("--no-cache")  # its own cache would initialise the driver
    if line_info:
        options.append("--generate-line-info")
    (program,) = _call(nvrtc, "CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _text(_fetch(nvrtc, "ProgramLog", program))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise FusionError(
                f"NVRTC {version[0]}.{version[1]} could not compile for sm_{arch} "
                f"({status.name}):\n{log}"
            )
        cubin, ptx = _fetch(nvrtc, "CUBIN", program), _text(_fetch(nvrtc, "PTX", program))
    finally:
        _call(nvrtc, "DestroyProgram", program)
    registers = _figure(r"Used (\d+) registers", log)
    return Binary(cubin, ptx, registers, _figure(r"(\d+) bytes spill stores", log), log)


@cache
def _load() -> tuple[Any, tuple[int, int]]:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        major, minor = _call(nvrtc, "Version")
    except (ImportError, OSError, RuntimeError) as error:
        raise FusionError(
            "NVRTC, which compiles the kernels, could not be loaded. On Linux or Windows, install "
            "it with: pip install cuda-python 'cuda-toolkit[nvrtc]' (beside a CUDA 12 build of "
            f"torch: pip install 'cuda-python<13' 'cuda-toolkit[nvrtc]<13'). "
            f"The cause: {error}"
        ) from error
    return nvrtc, (major, minor)


def _call(nvrtc: Any, function: str, *arguments: object) -> list[Any]:
    status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise FusionError(f"nvrtc{function} failed with {status.name}")
    return list(results)


def _fetch(nvrtc: Any, what: str, program: object) -> bytes:
    (size,) = _call(nvrtc, f"Get{what}Size", program)
    data = bytearray(size)
    _call(nvrtc, f"Get{what}", program, data)
    return bytes(data)


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def _figure(pattern: str, log: str) -> int:
    return max(map(int, re.findall(pattern, log)), default=0)
