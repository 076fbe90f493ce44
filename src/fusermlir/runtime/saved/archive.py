"""The container: a ZIP file with a manifest. ZIP's own checksums tell of damage."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from fusermlir.errors import FusionError

FilePath: TypeAlias = str | os.PathLike[str]

VERSION = 1
SUFFIX = ".fuser"
_MANIFEST = "fusermlir.json"
_MAGIC = b"PK\x03\x04"
_LOADERS = {"program": "fusermlir.load", "model": "fusermlir.torch.load"}
_CHUNK = 1 << 22
# What zipfile raises for bytes that make no sense, and our readers for a manifest that makes none.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    NotImplementedError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    RecursionError,
)


def is_saved(path: FilePath) -> bool:
    """Whether it is meant to be one of our files, though it may be missing or damaged."""
    if os.fspath(path).endswith(SUFFIX):
        return True
    with suppress(OSError, ValueError):
        if os.path.isfile(path):  # looking into a pipe would empty it
            with open(path, "rb") as file:
                return file.read(len(_MAGIC)) == _MAGIC
    return False


class Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.manifest: dict[str, Any] = {}

    def add(self, name: str, data: str | bytes | memoryview, *, compress: bool = True) -> None:
        """With no date, so that the same program makes the same file."""
        entry = zipfile.ZipInfo(name)
        entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
        self._archive.writestr(entry, data)


@contextmanager
def writing(path: FilePath, kind: str) -> Iterator[Writer]:
    """The file appears whole or not at all, and until then an older one stays."""
    shown = _checked(path)
    final = os.path.realpath(shown)
    if os.path.exists(final) and not os.path.isfile(final):
        raise FusionError(f"cannot write {shown}: it is no regular file")
    draft = os.path.join(os.path.dirname(final), f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                yield (writer := Writer(archive))
                manifest = {"version": VERSION, "kind": kind, **writer.manifest}
                writer.add(_MANIFEST, json.dumps(manifest, allow_nan=False))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, final)
    except OSError as error:
        raise FusionError(f"cannot write {shown}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


class Reader:
    def __init__(self, archive: zipfile.ZipFile, path: str) -> None:
        self._archive, self.path = archive, path
        self.manifest: dict[str, Any] = json.loads(self.read(_MANIFEST))

    def _open(self, name: str) -> Any:
        try:
            return self._archive.open(name)
        except RuntimeError as error:  # such as a flag that asks for a password
            raise ValueError(error) from None

    def read(self, name: str) -> bytes:
        with self._open(name) as member:
            return member.read()  # type: ignore[no-any-return]

    def size_of(self, name: str) -> int:
        return self._archive.getinfo(name).file_size

    def read_into(self, name: str, memory: memoryview) -> None:
        """Without a second copy of all of it."""
        with self._open(name) as member:
            chunks = (memory[start : start + _CHUNK] for start in range(0, len(memory), _CHUNK))
            if sum(map(member.readinto, chunks)) != len(memory) or member.read(1):
                raise ValueError(f"{name} has not {len(memory)} bytes")


@contextmanager
def reading(path: FilePath, kind: str) -> Iterator[Reader]:
    """Whatever goes wrong inside, for want of a field or of sense in one, is called damage."""
    shown = _checked(path)
    try:
        file = open(shown, "rb")  # noqa: SIM115  # only its opening fails for another reason
    except (OSError, ValueError) as error:
        raise FusionError(f"cannot read {shown}: {getattr(error, 'strerror', error)}") from None
    try:
        with file:
            start = file.read(len(_MAGIC))
            if not zipfile.is_zipfile(file):
                fault = "is cut short" if _MAGIC.startswith(start) else "was not saved by fusermlir"
                raise FusionError(f"{shown} {fault}")
            with zipfile.ZipFile(file) as archive:
                if _MANIFEST not in archive.namelist():
                    raise FusionError(f"{shown} is damaged, or was not saved by fusermlir")
                reader = Reader(archive, shown)
                _check_header(reader, kind)
                yield reader
    except _DAMAGE as error:
        raise FusionError(f"{shown} is damaged: {type(error).__name__}: {error}") from error


def _check_header(reader: Reader, kind: str) -> None:
    if (version := reader.manifest["version"]) > VERSION:
        raise FusionError(
            f"{reader.path} is too new: it has format {version}, and this fusermlir reads up to"
            f" {VERSION}. Update fusermlir."
        )
    if (found := reader.manifest["kind"]) != kind:
        raise FusionError(f"{reader.path} holds a {found}: open it with {_LOADERS[found]}")


def _checked(path: object) -> str:
    if isinstance(path, str | os.PathLike) and isinstance(text := os.fspath(path), str):
        return text
    raise FusionError(f"the path must be a string or a Path, got {type(path).__name__}")
