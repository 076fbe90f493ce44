"""The user's lines that ops come from."""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from html import escape
from pathlib import PurePath


class SourceLines:
    """Numbers each `file:line`, so that the page can light up everything that comes from one."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def attribute(self, line: str | None) -> str:
        if line is None:
            return ""
        return f' data-line="{self._numbers.setdefault(line, len(self._numbers))}"'

    def listing(self, lines: Iterable[str]) -> str:
        places = {line: line.rpartition(":") for line in lines}
        rows, shown = [], None
        for line in sorted(places, key=lambda line: (places[line][0], int(places[line][2]))):
            path, _, number = places[line]
            if path != shown:
                rows.append(f'<div class="file">{escape(PurePath(path).name)}</div>')
                shown = path
            text = escape(_text_at(path, int(number)))
            rows.append(f'<div class="row"{self.attribute(line)}><i>{number}</i>{text}</div>')
        return "".join(rows)


def _text_at(path: str, number: int) -> str:
    # IR can name any file as a location, and a report gets passed around: quote only programs.
    if not path.endswith((".py", ".mlir", ">")):
        return ""
    try:
        return linecache.getline(path, number).strip()[:300]
    except ValueError:
        return ""
