"""CUDA text to a binary, through NVRTC. It needs no GPU, and threads may compile at once."""

import ctypes
import importlib
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from fusermlir.backend_nvptx import driver
from fusermlir.errors import FusionError
from fusermlir.forking import Lock, forks_delayed

_loading = Lock()
# Where NVIDIA's wheel for each major version of CUDA keeps the library.
_WHEELS = {12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 13: "nvidia/cu13/lib/libnvrtc.so.13"}


@dataclass(frozen=True)
class Binary:
    """One compiled source. Where it holds several kernels, the figures are the largest."""

    cubin: bytes  # empty for a GPU that is newer than NVRTC
    ptx: str
    registers: int  # of each thread
    spill_bytes: int  # stored by each thread for lack of registers
    log: str

    @property
    def image(self) -> bytes:
        """What the driver loads. From PTX it compiles for its own GPU."""
        return self.cubin or self.ptx.encode() + b"\0"

    @property
    def stack_bytes(self) -> int:
        """Each thread's local memory: spills, and arrays that could not stay in registers."""
        return _figure(r"(\d+) bytes stack frame", self.log)


def nvrtc_version() -> tuple[int, int]:
    with forks_delayed(), _loading:
        return _load()[1]


@forks_delayed()
def compile_cuda(source: str, arch: int, *, line_info: bool = False) -> Binary:
    """Compile for `sm_<arch>`. `line_info` lets profilers follow the source's `#line`s.

    If NVRTC does not know that GPU, the PTX and the figures are for the latest before it.
    """
    with _loading:
        nvrtc, version = _load()
    (known,) = _call(nvrtc, "GetSupportedArchs")
    wanted, arch = arch, max((each for each in known if each <= arch), default=arch)
    # Contraction would let one SSA value have two values; the IR spells out each safe fma.
    own = "a" * (arch == 90 and "wgmma." in source)  # code that only this architecture runs
    options = [
        f"--gpu-architecture=sm_{arch}{own}",
        "--fmad=false",
        "--minimal",
        "--ptxas-options=-v",
    ]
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
    spilled = _figure(r"(\d+) bytes spill stores", log)
    return Binary(cubin if arch == wanted else b"", ptx, registers, spilled, log)


@cache
def library() -> str:
    """The NVRTC that suits this machine: a wheel's file, or a name for the system to find.

    A driver runs no code from a later major version of CUDA. Of the rest, the bindings' is best.
    """
    bindings, supported = driver.major_versions()
    wheels = {
        major: path
        for folder in reversed(sys.path)
        for major, file in _WHEELS.items()
        if major <= (supported or major) and os.path.exists(path := os.path.join(folder, file))
    }
    best = min(bindings, supported or bindings)
    return wheels.get(best) or (wheels[max(wheels)] if wheels else f"libnvrtc.so.{best}")


@cache
def _load() -> tuple[Any, tuple[int, int]]:
    with suppress(OSError):  # the bindings take what is loaded, and else the latest that they find
        ctypes.CDLL(library())
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        major, minor = _call(nvrtc, "Version")
    except (ImportError, OSError, RuntimeError) as error:
        raise FusionError(
            "NVRTC, which compiles the kernels, could not be loaded. On Linux or Windows, install "
            f"it with: pip install cuda-bindings 'cuda-toolkit[nvrtc]'. The cause: {error}"
        ) from error
    if major > (supported := driver.major_versions()[1] or major):
        raise FusionError(
            f"the NVIDIA driver supports CUDA {supported}, but NVRTC is from CUDA {major}.{minor}."
            f" Update the driver, or: pip install nvidia-cuda-nvrtc-cu{supported}"
        )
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
