"""Reads a pipeline as `mlir-opt` spells it, `builtin.module(a, func.func(b{x=1}))`, or bare."""

from __future__ import annotations

import re
from collections.abc import Iterator

from xdsl.utils.arg_spec import ArgSpec, parse_spec
from xdsl.utils.exceptions import ArgSpecParseError

# Every pass finds its own programs and kernels, so what it is nested under changes nothing.
_ANCHORS = (
    *("builtin.module", "func.func", "fuser.program", "any"),
    *("ftensor.segment", "fiter.kernel", "floop.kernel", "fgpu.kernel"),
)
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


def read_pipeline(text: str) -> list[ArgSpec]:
    """Each pass's name and options. A `ValueError` says what is wrong."""
    try:
        return [parse_spec(item) for item in _items(text) if item]
    except ArgSpecParseError as error:
        raise ValueError(str(error).strip().splitlines()[-1].strip()) from None


def _items(text: str) -> Iterator[str]:
    """The passes between the commas and anchors, each in xDSL's spelling."""
    item, anchors, brackets = "", 0, 0
    for token in _TOKEN.findall(text):
        if token in ("{", "["):
            brackets += 1
            item = item.rstrip() + token * (brackets == 1)  # MLIR puts a list in braces too
        elif token in ("}", "]") and brackets:
            brackets -= 1
            item = item.rstrip() + token * (brackets == 0)
        elif brackets and token.isspace():
            item += " " * (item[-1] not in " {,=")
        elif brackets:
            item += f'"{token[1:-1]}"' if len(token) > 1 else token
        elif token == "(":
            if item.strip() not in _ANCHORS:
                raise ValueError(f"passes nest under {', '.join(_ANCHORS)}, not {item.strip()!r}")
            item, anchors = "", anchors + 1
        elif token in (",", ")"):
            if token == ")" and (anchors := anchors - 1) < 0:
                raise ValueError("a ) closes nothing")
            yield item.strip()
            item = ""
        elif item[-1:] in ("}", "]") and not token.isspace():
            raise ValueError(f"expected a comma after {item}")
        elif item[-1:] not in ("}", "]"):
            item += token
    if anchors or brackets:
        raise ValueError(f"a {'{' if brackets else '('} is not closed")
    yield item.strip()
