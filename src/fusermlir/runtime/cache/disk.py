"""Bytes on disk, by key. Damage, a race or a folder that cannot be written is only ever a miss.

An entry is a checksum and a payload, renamed into place once it is whole. Keys are spread over
shards that each get an equal part of the size cap, so a write tidies one small folder.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress

_FORMAT = "v1"
_SHARDS = 64
_DEFAULT_MEGABYTES = 1024
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OUR_FILES = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?(\.[0-9a-f]{32}\.tmp)?")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def _shard(key: str) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("FUSERMLIR_CACHE_DIR") or os.path.join(home, "fusermlir")
    return os.path.join(root, _FORMAT, f"{int(key[:2], 16) % _SHARDS:02x}")


def _shard_capacity() -> float:
    try:
        megabytes = float(os.environ.get("FUSERMLIR_CACHE_MB", _DEFAULT_MEGABYTES))
    except ValueError:
        megabytes = _DEFAULT_MEGABYTES
    return megabytes * 2**20 / _SHARDS


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def read(name: str) -> bytes | None:
    """`name` is a key, or a key, a hyphen and a variant. Both are digests."""
    path = os.path.join(_shard(name), name)
    try:
        with open(path, "rb") as file:
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, payload):
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    return payload


def variants(key: str) -> Iterator[bytes]:
    try:
        names = sorted(os.listdir(_shard(key)))
    except OSError:
        return
    for name in names:
        if name.startswith(f"{key}-") and (payload := read(name)) is not None:
            yield payload


def write(name: str, payload: bytes) -> None:
    folder, capacity = _shard(name), _shard_capacity()
    if len(payload) + _CHECKSUM_BYTES > capacity:
        return
    draft = os.path.join(folder, f"{name}.{os.urandom(16).hex()}.tmp")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(_checksum(name, payload) + payload)
        os.replace(draft, os.path.join(folder, name))
        _trim(folder, capacity)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)


def _trim(folder: str, capacity: float) -> None:
    entries = []
    for name in filter(_OUR_FILES.fullmatch, os.listdir(folder)):
        with suppress(OSError):  # another process may be trimming too
            status = os.stat(path := os.path.join(folder, name))
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        capacity -= size
        if capacity < 0:
            with suppress(OSError):
                os.unlink(path)
