"""Errors and remarks as a compiler prints them, and `--verify-diagnostics`, which checks them.

%y = ... // expected-error {{part of the message}}
// expected-remark @+2 {{...}}            also @-2, @below, @above and @unknown
// expected-error-re {{of {{[0-9]+}} elements}}
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation
from xdsl.utils.lexer import Location

from fusermlir.dialects.text import InvalidIR, location_of
from fusermlir.errors import FusionError
from fusermlir.opt.source import Chunk
from fusermlir.passes.runner import CompilerBug

_COMMENT = re.compile(r"//\s*expected-(error|warning|remark|note)(-re)?\b")
_EXPECTATION = re.compile(r"\s*(?:@([+-]\d{1,9}|below|above|unknown))?\s*\{\{(.*)\}\}\s*$")


class Diagnostic(NamedTuple):
    severity: str
    message: str
    location: Location | None = None
    excusable: bool = True  # no comment can announce a compiler bug

    def __str__(self) -> str:
        return f"{self.location or 'fuser-opt'}: {self.severity}: {self.message}"


def from_error(error: FusionError, chunk: Chunk | None = None) -> Diagnostic:
    if isinstance(error, InvalidIR):
        return Diagnostic("error", error.complaint, error.location)
    message, location = str(error), None
    # Passes name the line through `describe`.
    if chunk and (found := re.search(rf" \(at {re.escape(chunk.filename)}:(\d+)\)", message)):
        number = int(found[1])
        if (text := chunk.lines().get(number)) is not None:
            location = Location(chunk.filename, number, len(text) - len(text.lstrip()) + 1)
            message = message.removesuffix(found[0])
    return Diagnostic("error", message, location, not isinstance(error, CompilerBug))


def from_remark(op: Operation, text: str) -> Diagnostic:
    """An op that a pass made may have no position. Then one inside it, or around it, serves."""
    nearby = (*op.walk(), *filter(None, [op.parent_op()]))
    return Diagnostic("remark", text, next(filter(None, map(location_of, nearby)), None))


@dataclass
class _Expectation:
    severity: str
    written_at: int
    line: int | None
    text: str
    pattern: re.Pattern[str]
    met: bool = False

    def fits(self, diagnostic: Diagnostic, chunk: Chunk) -> bool:
        """A diagnostic with no position in this file fits any line."""
        where = diagnostic.location
        placed = where is None or where.file != chunk.filename or where.line == self.line
        alike = diagnostic.excusable and diagnostic.severity == self.severity
        return placed and alike and self.pattern.search(diagnostic.message) is not None


def check(chunk: Chunk, diagnostics: Sequence[Diagnostic], strict: Sequence[str]) -> list[str]:
    """What is wrong. A diagnostic whose severity is in `strict` must have been announced."""
    expected, complaints = _expectations(chunk)
    for diagnostic in diagnostics:
        if fitting := [each for each in expected if each.fits(diagnostic, chunk)]:
            min(fitting, key=lambda each: each.met).met = True
        elif diagnostic.severity in strict or not diagnostic.excusable:
            unexpected = f"error: unexpected {diagnostic.severity}"
            complaints.append(str(diagnostic._replace(severity=unexpected)))
    return complaints + [
        f'{chunk.filename}:{each.written_at}:1: error: expected {each.severity} "{each.text}" '
        f"was not produced{f' on line {each.line}' if each.line else ''}"
        for each in expected
        if not each.met
    ]


def _expectations(chunk: Chunk) -> tuple[list[_Expectation], list[str]]:
    lines = chunk.lines()
    code = [number for number, line in lines.items() if line.lstrip()[:2] not in ("", "//")]
    expected, complaints = [], []
    for number, line in lines.items():
        if not (comment := _COMMENT.search(line)):
            continue
        severity, here = comment[1], f"{chunk.filename}:{number}:{comment.start() + 1}: error:"
        if not (found := _EXPECTATION.match(line, comment.end())):
            form = f"expected-{severity} [@+N | @-N | @below | @above] {{{{text}}}}"
            complaints.append(f"{here} write this as {form}")
            continue
        try:
            pattern = re.compile(_mixed(found[2]) if comment[2] else re.escape(found[2]))
        except re.error as error:
            complaints.append(f"{here} invalid regex: {error.msg}")
            continue
        target = _target(found[1], number, code)
        expected.append(_Expectation(severity, number, target, found[2], pattern))
    return expected, complaints


def _mixed(text: str) -> str:
    """Plain text with regular expressions in double braces, as one expression."""
    parts = re.split(r"\{\{(.*?)\}\}(?!\})", text)
    return "".join(f"(?:{part})" if n % 2 else re.escape(part) for n, part in enumerate(parts))


def _target(position: str | None, number: int, code: Sequence[int]) -> int | None:
    if position == "below":
        return min((each for each in code if each > number), default=number + 1)
    if position == "above":
        return max((each for each in code if each < number), default=number - 1)
    return None if position == "unknown" else number + int(position or 0)
