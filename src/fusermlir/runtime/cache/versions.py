"""Cheap stamps of the tools that made a cache entry: the sizes and times of their files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fusermlir.backend_nvptx import nvrtc_version
from fusermlir.backend_nvptx.nvrtc import library
from fusermlir.runtime.cache.disk import digest


def _stamp(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return os.path.basename(path), status.st_size, status.st_mtime_ns


def _files() -> Iterator[str]:
    folders = [str(Path(__file__).parents[2])]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.name.endswith(".py"):
                yield entry.path
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)


@cache
def compiler() -> str:
    return digest(sorted(map(_stamp, _files())))


@cache
def source() -> str:
    """Slower than `compiler`, but the same for each installation of one version."""
    return digest(sorted(hashlib.sha256(Path(path).read_bytes()).digest() for path in _files()))


@cache
def nvrtc() -> str:
    """Loading NVRTC to ask would take as long as all the rest of a call from the cache."""
    return digest(_stamp(library()) if os.path.exists(library()) else nvrtc_version())
