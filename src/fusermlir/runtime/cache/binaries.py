"""CUDA text to binaries: from memory, from disk, or from NVRTC."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

from fusermlir.backend_nvptx import Binary, compile_cuda
from fusermlir.forking import Lock
from fusermlir.runtime.cache import disk, versions
from fusermlir.runtime.cache.bounded import BoundedCache


class Source(NamedTuple):
    text: str
    arch: int
    line_info: bool = False


_built: BoundedCache[Source, Binary] = BoundedCache(1024)
_building: WeakValueDictionary[Source, Lock] = WeakValueDictionary()
_asking = Lock()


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


def build(source: Source) -> Binary:
    """Of threads that ask for one source, the first builds it and the others wait."""
    with _asking:
        building = _building.setdefault(source, Lock())
    with building:
        return _cached(source) or _compile(source)


@contextmanager
def assemblers() -> Iterator[ThreadPoolExecutor]:
    """Threads for NVRTC, which releases the GIL. None outlives its compile, to die in a fork."""
    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fusermlir-nvrtc")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
