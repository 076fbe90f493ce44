"""A program as lines of Python, with the operands of each call of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fusermlir.fuzz.torch_programs.operands import Operand

NAME = re.compile(r"\b[xv]\d+\b")  # of an input, or of a value

_IMPORTS = """import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
"""


@dataclass(frozen=True)
class Program:
    inputs: tuple[tuple[str, tuple[Operand, ...]], ...] = ()  # a name, and an operand for each call
    lines: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    dynamic: bool | None = None  # as `torch.compile` takes it
    as_if_large: bool = False
    products: str = "auto"

    @property
    def calls(self) -> list[list[Operand]]:
        return list(map(list, zip(*(operands for _, operands in self.inputs), strict=True)))

    @property
    def values(self) -> list[str]:
        return [found[1] for line in self.lines if (found := re.match(r"(v\d+) = ", line))]

    def without_unused_inputs(self) -> "Program":
        used = set(NAME.findall(" ".join((*self.lines, *self.outputs))))
        return replace(self, inputs=tuple(given for given in self.inputs if given[0] in used))

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {}
        exec(compile(_IMPORTS + self._definition(), "<program>", "exec"), scope)
        return scope["program"]  # type: ignore[no-any-return]

    def script(self, device: str) -> str:
        calls = "".join(f"    {call},\n" for call in self.calls)
        settings = f'device="{device}", dynamic={self.dynamic}, as_if_large={self.as_if_large}'
        settings += f', products="{self.products}"' * (self.products != "auto")
        return (
            f"{_IMPORTS}\nfrom fusermlir.fuzz.torch_programs import Operand, check\n\n\n"
            f"{self._definition()}\n\ncalls = [\n{calls}]\ncheck(program, calls, {settings})\n"
        )

    def _definition(self) -> str:
        body = "".join(f"    {line}\n" for line in self.lines)
        parameters = ", ".join(name for name, _ in self.inputs)
        return f"def program({parameters}):\n{body}    return [{', '.join(self.outputs)}]\n"
