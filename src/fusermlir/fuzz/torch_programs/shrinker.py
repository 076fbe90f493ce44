"""Makes a failing program smaller for as long as it is valid, and fails in the same way."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace
from typing import Any

from fusermlir.fuzz.torch_programs.generator import is_valid, values_of
from fusermlir.fuzz.torch_programs.operands import Operand
from fusermlir.fuzz.torch_programs.program import NAME, Program


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    tried = {program}
    progress = True
    while progress:
        progress = False
        for candidates in (_simpler_calls, _fewer_outputs, _fewer_lines, _plainer_inputs):
            pending = candidates(program)
            while (candidate := next(pending, None)) is not None:
                candidate = candidate.without_unused_inputs()
                if candidate not in tried:
                    tried.add(candidate)
                    if is_valid(candidate) and fails(candidate):
                        program, pending, progress = candidate, candidates(candidate), True
    return program


def _simpler_calls(program: Program) -> Iterator[Program]:
    for call in range(len(program.calls)):
        yield replace(program, inputs=tuple((name, (x[call],)) for name, x in program.inputs))
    yield replace(program, dynamic=None)
    yield replace(program, as_if_large=False)


def _fewer_outputs(program: Program) -> Iterator[Program]:
    yield from (replace(program, outputs=(name,)) for name in program.values)
    for name in program.outputs:
        yield replace(program, outputs=tuple(x for x in program.outputs if x != name))


def _fewer_lines(program: Program) -> Iterator[Program]:
    """A line's value gives way to one of its operands, or to a new input."""
    values = values_of(program) or {}
    for at, line in reversed(list(enumerate(program.lines))):
        rest = replace(program, lines=program.lines[:at] + program.lines[at + 1 :])
        yield rest
        name, *operands = NAME.findall(line)
        if line.startswith(f"{name} = "):
            yield from (_renamed(rest, name, operand) for operand in dict.fromkeys(operands))
            number = 100 + int(name[1:])
            given = tuple(
                Operand(
                    number,
                    tuple(x.shape),
                    x.dtype,
                    "computed" if x.requires_grad else "plain",
                    tuple(sorted(range(x.ndim), key=x.stride, reverse=True)),
                )
                for x in values[name]
            )
            rest = replace(rest, inputs=(*rest.inputs, (f"x{number}", given)))
            yield _renamed(rest, name, f"x{number}")


def _renamed(program: Program, old: str, new: str) -> Program:
    def rename(text: str) -> str:
        return NAME.sub(lambda name: new if name[0] == old else name[0], text)

    lines, outputs = (tuple(map(rename, texts)) for texts in (program.lines, program.outputs))
    return replace(program, lines=lines, outputs=outputs)


def _plainer_inputs(program: Program) -> Iterator[Program]:
    defaults = {f.name: f.default for f in fields(Operand) if f.default is not MISSING}
    for at, (name, operands) in enumerate(program.inputs):
        plainest: dict[str, Any] = defaults | {"storage": int(name[1:])}
        for field, plain in plainest.items():
            changed = (name, tuple(replace(x, **{field: plain}) for x in operands))
            yield replace(
                program, inputs=(*program.inputs[:at], changed, *program.inputs[at + 1 :])
            )
