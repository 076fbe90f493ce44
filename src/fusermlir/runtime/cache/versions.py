"""Cheap stamps of the tools that made a cache entry: the sizes and times of their files."""

from __future__ import annotations

import importlib.util
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from fusermlir.backend_nvptx import nvrtc_version
from fusermlir.runtime.cache.disk import digest

_NVRTC_FOLDERS = ("cu13/lib", "cuda_nvrtc/lib")


def _stamp(entry: os.DirEntry[str]) -> tuple[str, int, int]:
    status = entry.stat()
    return entry.name, status.st_size, status.st_mtime_ns


@cache
def compiler() -> str:
    stamps, folders = [], [str(Path(__file__).parents[2])]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.name.endswith(".py"):
                stamps.append(_stamp(entry))
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    return digest(sorted(stamps))


@cache
def nvrtc() -> str:
    """Loading NVRTC to ask would take as long as all the rest of a call from the cache."""
    wheels = importlib.util.find_spec("nvidia")
    stamps: list[tuple[str, int, int]] = []
    for root in (wheels and wheels.submodule_search_locations) or ():
        for folder in _NVRTC_FOLDERS:
            with suppress(OSError):
                entries = os.scandir(os.path.join(root, folder))
                stamps += [_stamp(e) for e in entries if e.name.startswith("libnvrtc.so")]
    return digest(sorted(stamps) or nvrtc_version())
