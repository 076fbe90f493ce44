"""Code as HTML: highlighted, and compared."""

from __future__ import annotations

import re
from difflib import SequenceMatcher
from html import escape
from typing import NamedTuple

# Comparing is quadratic at worst, and a browser is slow with more.
MOST_LINES = 3000

_TOKEN = re.compile(
    r'(?P<c>//.*)|(?P<s>"(?:[^"\\]|\\.)*")|(?P<v>%[\w.$#]+)'
    r"|(?P<w>\b(?:f(?:user|tensor|iter|loop|gpu)\.\w+|for|if|else|return|const|extern|asm"
    r"|__(?:global|device|shared)__|__syncthreads)\b|#pragma)"
    r"|(?P<n>\b\d[\w.]*)"
)


def highlighted(line: str) -> str:
    parts, done = [], 0
    for token in _TOKEN.finditer(line):
        parts += [escape(line[done : token.start()], quote=False)]
        parts += [f'<b class="{token.lastgroup}">{escape(token[0], quote=False)}</b>']
        done = token.end()
    return "".join(parts) + escape(line[done:], quote=False)


def listing(text: str) -> str:
    lines = text.splitlines()
    shown = map(highlighted, lines[:MOST_LINES])
    return "<pre>" + "\n".join(shown) + omission(len(lines)) + "</pre>"


def omission(count: int) -> str:
    if count <= MOST_LINES:
        return ""
    return f'<div class="quiet">… {count - MOST_LINES} more lines: see FUSERMLIR_DUMP</div>'


class Diff(NamedTuple):
    html: str
    added: int
    removed: int


def compare(before: str, after: str) -> Diff | None:
    """None where the texts are too long. Values that were only renumbered are no change."""
    old, new = before.splitlines(), after.splitlines()
    if max(len(old), len(new)) > MOST_LINES:
        return None
    keys = [[re.sub(r"%\d+", "%", line).strip() for line in side] for side in (old, new)]
    if keys[0] == keys[1]:
        keys = [old, new]
    rows, added, removed = [], 0, 0
    for hunk in SequenceMatcher(None, keys[0], keys[1]).get_grouped_opcodes(3):
        rows.append(f'<div class="hunk">line {hunk[0][3] + 1}</div>')
        for change, old_start, old_end, start, end in hunk:
            if change == "equal":
                rows += [_row("same", " ", line) for line in new[start:end]]
            else:
                rows += [_row("removed", "-", line) for line in old[old_start:old_end]]
                rows += [_row("added", "+", line) for line in new[start:end]]
                added, removed = added + end - start, removed + old_end - old_start
    return Diff(f"<pre>{''.join(rows)}</pre>", added, removed)


def _row(kind: str, sign: str, line: str) -> str:
    return f'<div class="row {kind}"><i>{sign}</i>{highlighted(line)}</div>'
