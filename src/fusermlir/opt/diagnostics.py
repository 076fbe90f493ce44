"""`--verify-diagnostics`: an error must be announced by a comment, and one announced must come.

%y = ... // expected-error {{part of the message}}
// expected-error @+2 {{...}}        also @-2, @below and @above
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from fusermlir.dialects.text import InvalidIR
from fusermlir.errors import FusionError
from fusermlir.opt.source import Chunk
from fusermlir.passes.runner import CompilerBug

_COMMENT = re.compile(r"//\s*expected-error\b")
_EXPECTATION = re.compile(r"\s*(?:@([+-]\d{1,9}|below|above))?\s*\{\{(.+)\}\}\s*$")


@dataclass(frozen=True)
class _Expectation:
    written_at: int
    line: int
    text: str


def format_error(error: FusionError, chunk: Chunk | None = None) -> str:
    """`error` as a compiler prints it: after its position, where that is known."""
    if isinstance(error, InvalidIR) and error.location:
        return str(error)
    if chunk and (line := _line_of(error, chunk)):
        text = chunk.text.split("\n")[line - chunk.first_line]
        column = len(text) - len(text.lstrip()) + 1
        message = str(error).removesuffix(f" (at {chunk.filename}:{line})")
        return f"{chunk.filename}:{line}:{column}: error: {message}"
    return f"fuser-opt: error: {error}"


def unmet_expectations(chunk: Chunk, error: FusionError | None) -> list[str]:
    """What is wrong, given that `chunk` ended in `error`. One with no position fits any line."""
    expected, complaints = _expectations(chunk)
    if error is not None:
        line = _line_of(error, chunk)
        message = error.complaint if isinstance(error, InvalidIR) else str(error)
        met = [each for each in expected if each.text in message and line in (None, each.line)]
        if met and not isinstance(error, CompilerBug):
            expected.remove(met[0])
        else:
            complaints.append(format_error(error, chunk).replace("error:", "unexpected error:", 1))
    return complaints + [
        f"{chunk.filename}:{each.written_at}:1: error: expected an error {{{{{each.text}}}}} "
        f"on line {each.line}, which did not come"
        for each in expected
    ]


def _line_of(error: FusionError, chunk: Chunk) -> int | None:
    if isinstance(error, InvalidIR) and error.location:
        return error.location.line
    # Passes name the line through `describe`.
    found = re.search(rf"\(at {re.escape(chunk.filename)}:(\d+)\)", str(error))
    if found and 0 <= int(found[1]) - chunk.first_line <= chunk.text.count("\n"):
        return int(found[1])
    return None


def _expectations(chunk: Chunk) -> tuple[list[_Expectation], list[str]]:
    lines = dict(enumerate(chunk.text.split("\n"), chunk.first_line))
    code = [number for number, line in lines.items() if line.lstrip()[:2] not in ("", "//")]
    expected, complaints = [], []
    for number, line in lines.items():
        if not (comment := _COMMENT.search(line)):
            continue
        if not (found := _EXPECTATION.match(line, comment.end())):
            complaints.append(
                f"{chunk.filename}:{number}:{comment.start() + 1}: error: write this as "
                "expected-error [@+N | @-N | @below | @above] {{text}}"
            )
            continue
        if found[1] == "below":
            target = min((each for each in code if each > number), default=number + 1)
        elif found[1] == "above":
            target = max((each for each in code if each < number), default=number - 1)
        else:
            target = number + int(found[1] or 0)
        expected.append(_Expectation(number, target, found[2]))
    return expected, complaints
