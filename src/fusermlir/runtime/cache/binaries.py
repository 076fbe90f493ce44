"""CUDA text to binaries: from memory, from disk, or from NVRTC in parallel threads."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from fusermlir.backend_nvptx import Binary, compile_cuda
from fusermlir.runtime.cache import disk, versions
from fusermlir.runtime.cache.bounded import BoundedCache


class Source(NamedTuple):
    text: str
    arch: int
    line_info: bool = False


_built: BoundedCache[Source, Binary] = BoundedCache(1024)


def _key(source: Source) -> str:
    return disk.digest("binary", *source, versions.compiler(), versions.nvrtc())


def _cached(source: Source) -> Binary | None:
    if (binary := _built.get(source)) is not None:
        return binary
    if (payload := disk.read(_key(source))) is None:
        return None
    header, _, cubin = payload.partition(b"\n")
    try:
        return _built.put(source, Binary(cubin, *json.loads(header)))
    except (ValueError, TypeError):
        return None


def _compile(source: Source) -> Binary:
    binary = compile_cuda(source.text, source.arch, line_info=source.line_info)
    header = json.dumps([binary.ptx, binary.registers, binary.spill_bytes, binary.log])
    disk.write(_key(source), header.encode() + b"\n" + binary.cubin)
    return _built.put(source, binary)


class Builder:
    """Starts each distinct source as it is given. NVRTC releases the GIL, so passes run on."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fusermlir-nvrtc")
        self._started: dict[Source, Future[Binary]] = {}

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, source: Source) -> Callable[[], Binary]:
        """Gives a function that waits for the binary."""
        if source not in self._started:
            if (binary := _cached(source)) is not None:
                return lambda: binary
            self._started[source] = self._pool.submit(_compile, source)
        return self._started[source].result


def build(sources: Sequence[Source]) -> list[Binary]:
    if len(sources) == 1:
        return [_cached(sources[0]) or _compile(sources[0])]
    with Builder() as builder:
        return [wait() for wait in [builder.start(source) for source in sources]]
