"""The input of `fuser-opt`: read as people save it, and cut into chunks."""

from __future__ import annotations

import codecs
import re
import sys
from typing import NamedTuple

from xdsl.utils.lexer import Location

from fusermlir.dialects.text import InvalidIR
from fusermlir.errors import FusionError

MAX_FILE_BYTES = 64 << 20
SEPARATOR = "// -----"


class Chunk(NamedTuple):
    text: str
    filename: str
    first_line: int = 1

    def lines(self) -> dict[int, str]:
        return dict(enumerate(self.text.split("\n"), self.first_line))

    def split(self, marker: str = SEPARATOR) -> list[Chunk]:
        chunks, line = [], self.first_line
        for text in re.split(rf"(?m)^[ \t]*{re.escape(marker)}-*[ \t]*$", self.text):
            chunks.append(Chunk(text, self.filename, line))
            line += text.count("\n")
        return chunks

    def is_blank(self) -> bool:
        return all(line.lstrip()[:2] in ("", "//") for line in self.text.split("\n"))


def read_source(path: str | None) -> Chunk:
    """The file at `path`, or standard input."""
    name = "<stdin>" if path in (None, "-") else str(path)
    try:
        if path is None or path == "-":
            raw = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with open(path, "rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FusionError(f"cannot read {name}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise FusionError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    # A path need not be valid Unicode, but a location in the IR must be.
    name = name.encode("utf-8", "replace").decode()
    return Chunk(_decode(raw, name).replace("\r\n", "\n").replace("\r", "\n"), name)


def _decode(raw: bytes, name: str) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        return raw.decode("utf-16" if wide else "utf-8")
    except UnicodeDecodeError as error:
        before = raw[: error.start]
        where = Location(name, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
        raise InvalidIR(f"not {error.encoding.upper()} text: save it as UTF-8", where) from None
