"""The facts about each kernel of a compiled program, and the table that shows them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from xdsl.ir import SSAValue

from fusermlir.dialects import gpu, host
from fusermlir.dialects.hardware import BLOCK, GRID, Binding, Space
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.types import buffer_of
from fusermlir.errors import FusionError


class Assembled(Protocol):
    @property
    def registers(self) -> int: ...
    @property
    def spill_bytes(self) -> int: ...


# Given a kernel and its number among the program's.
Assemble = Callable[[gpu.KernelOp, int], Assembled]

COLUMNS = ("scheduler", "grid", "block", "loads", "stores", "registers", "shared", "moved")


@dataclass(frozen=True)
class Step:
    """A kernel or a library call, as text."""

    op: gpu.KernelOp | host.CallOp
    title: str
    figures: Mapping[str, str]  # by column
    notes: Mapping[str, str]


def steps_of(program: host.ProgramOp, assemble: Assemble, sizes: Mapping[str, int]) -> list[Step]:
    steps, launched = [], 0
    for op in program.block.ops:
        if isinstance(op, gpu.KernelOp):
            steps.append(_kernel_step(op, launched, sizes, assemble))
            launched += 1
        elif isinstance(op, host.CallOp):
            moved = sum(_bytes_of(value, sizes) for value in (*op.operands, *op.results))
            figures = {"scheduler": "library", "moved": byte_count(moved)}
            steps.append(Step(op, op.function.data, figures, {}))
    return steps


def summarize(program: host.ProgramOp, assemble: Assemble, sizes: Mapping[str, int]) -> str:
    steps = steps_of(program, assemble, sizes)
    lines = [f"{program.title.data}: {headline(program, steps, sizes)}"]
    if steps:
        rows: list[tuple[str, ...]] = [("kernel", *COLUMNS)]
        rows += [(step.title, *(step.figures.get(c, "-") for c in COLUMNS)) for step in steps]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        notes: list[Mapping[str, str]] = [{}, *(step.notes for step in steps)]
        for row, said in zip(rows, notes, strict=True):
            lines.append("  ".join(map(str.ljust, row, widths)).rstrip())
            lines += [f"  {kind}: {note}" for kind, note in said.items()]
    return "\n".join(lines)


def headline(program: host.ProgramOp, steps: Sequence[Step], sizes: Mapping[str, int]) -> str:
    calls = sum(isinstance(step.op, host.CallOp) for step in steps)
    text = counted(len(steps) - calls, "kernel")
    text += f" and {counted(calls, 'library call')}" if calls else ""
    values = ", ".join(f"{name} = {value}" for name, value in sizes.items())
    return f"{text} for {program.target.data.name}" + (f", with {values}" if values else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def byte_count(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"


def global_accesses(kernel: gpu.KernelOp, *, writes: bool) -> dict[SSAValue, int]:
    """Each global buffer that the kernel reads, or writes, with its widest access in bytes."""
    widest: dict[SSAValue, int] = {}
    for op in kernel.body.walk():
        for access in op.accesses() if isinstance(op, MemoryOp) else ():
            buffer = buffer_of(access.buffer)
            if buffer.space is Space.GLOBAL and access.writes == writes:
                size = access.width * buffer.dtype.itemsize
                widest[access.buffer] = max(size, widest.get(access.buffer, 0))
    return widest


def _kernel_step(
    kernel: gpu.KernelOp, number: int, sizes: Mapping[str, int], assemble: Assemble
) -> Step:
    def shape(dimensions: Iterable[Binding]) -> str:
        extents = [int(kernel.extent(dimension).evaluate(sizes)) for dimension in dimensions]
        while len(extents) > 1 and extents[-1] == 1:
            extents.pop()
        return "x".join(map(str, extents))

    def widths(accesses: Mapping[SSAValue, int]) -> str:
        distinct = sorted(dict.fromkeys(accesses.values()), reverse=True)
        return f"{','.join(map(str, distinct))} B" if distinct else "-"

    notes = {
        kind: note.data for kind, note in (("why", kernel.reason), ("cut", kernel.cut)) if note
    }
    try:
        binary = assemble(kernel, number)
        spilled = f" (+{byte_count(binary.spill_bytes)} spilled)" if binary.spill_bytes else ""
        registers = f"{binary.registers}{spilled}"
    except FusionError as error:
        registers, notes["not assembled"] = "?", str(error).partition("\n")[0]
    loads, stores = (global_accesses(kernel, writes=writes) for writes in (False, True))
    cluster = shape([Binding.CLUSTER_X])
    figures = {
        "scheduler": kernel.scheduler.data if kernel.scheduler else "-",
        "grid": shape(GRID) + ("" if cluster == "1" else f" clusters of {cluster}"),
        "block": shape(BLOCK),
        "loads": widths(loads),
        "stores": widths(stores),
        "registers": registers,
        "shared": byte_count(int(kernel.shared_bytes().evaluate(sizes))),
        "moved": byte_count(sum(_bytes_of(buffer, sizes) for buffer in (*loads, *stores))),
    }
    return Step(kernel, kernel.title.data, figures, notes)


def _bytes_of(value: SSAValue, sizes: Mapping[str, int]) -> int:
    """Of all the buffer's distinct elements, though a slice or a gather may touch fewer."""
    buffer = buffer_of(value)
    axes = zip(buffer.shape, buffer.strides, strict=True)
    extents = [(int(n.evaluate(sizes)), stride.evaluate(sizes)) for n, stride in axes]
    count = math.prod(n if stride else min(n, 1) for n, stride in extents)
    return count * buffer.dtype.itemsize if buffer.space is Space.GLOBAL else 0
