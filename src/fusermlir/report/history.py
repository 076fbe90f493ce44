"""Compiles a module again, keeping what each pass left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fusermlir.dialects import gpu, host, iter_domain, loop, tensor
from fusermlir.dialects.text import print_module
from fusermlir.errors import FusionError
from fusermlir.passes.base import kernels, level_of
from fusermlir.passes.runner import run_passes
from fusermlir.report.graph import Node, graph_of
from fusermlir.report.summary import global_accesses


class Snapshot(NamedTuple):
    name: str  # of the pass
    level: str
    text: str
    seconds: float


@dataclass
class History:
    program: host.ProgramOp
    snapshots: list[Snapshot] = field(default_factory=list)
    graph: list[Node] = field(default_factory=list)
    # Each kernel's text: its last schedule, and its first loop nest.
    schedules: list[str] = field(default_factory=list)
    nests: list[str] = field(default_factory=list)
    _written: list[set[SSAValue]] = field(default_factory=list)  # by each segment

    def record(self, name: str, seconds: float) -> None:
        program = self.program
        self.snapshots.append(
            Snapshot(name, level_of(program) or "gpu", print_module(program), seconds)
        )
        if segments := list(kernels(program, tensor.SegmentOp)):
            self._written = [
                {op.buffer for op in segment.block.ops if isinstance(op, tensor.WriteOp)}
                for segment in segments
            ]
        if segments or not self.graph:
            self.graph = graph_of(program)
        self.schedules = _kernel_texts(program, iter_domain.KernelOp) or self.schedules
        self.nests = self.nests or _kernel_texts(program, loop.KernelOp)

    def groups(self) -> Iterator[int]:
        """For each final kernel, its group in the graph: a scheduler may cut a segment further."""
        pending = [set(buffers) for buffers in self._written]
        group = 0
        for kernel in kernels(self.program, gpu.KernelOp):
            yield group
            if group < len(pending):
                pending[group] -= global_accesses(kernel, writes=True).keys()
            if group >= len(pending) or not pending[group]:
                group += 1


def _kernel_texts(program: host.ProgramOp, kind: type[host.Kernel]) -> list[str]:
    """Cut from the whole program's text, where the host's buffers have their names."""
    if not any(kernels(program, kind)):
        return []
    texts: list[str] = []
    inside = False
    for line in print_module(program).splitlines(keepends=True):
        if line.startswith(f"  {kind.name} "):
            texts.append("")
            inside = True
        if inside:
            texts[-1] += line[2:]
            inside = line != "  }\n"
    return texts


def replay(
    source: ModuleOp, passes: Sequence[ModulePass], finish: bool, context: Context | None
) -> History:
    """With `finish`, the default pipeline goes on from where `passes` end."""
    module = source.clone()
    found = list(host.programs(module))
    if len(found) != 1:
        raise FusionError(f"a report is about one fuser.program, got {len(found)}")
    history = History(found[0])
    history.record("input", 0.0)
    timings: list[tuple[str, float]] = []

    def steps() -> Iterator[ModulePass]:
        yield from passes
        if finish and level_of(history.program) not in (None, "gpu"):
            from fusermlir.pipeline import passes_for

            yield from passes_for(module)

    def after(step: ModulePass) -> None:
        history.program = next(host.programs(module))
        history.record(*timings[-1])

    run_passes(module, steps(), timings=timings, rebuild=source.clone, after=after, context=context)
    return history
