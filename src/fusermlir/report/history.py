"""Compiles a module again, keeping what each pass left."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import dedent
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fusermlir.dialects import gpu, host, iter_domain, loop, tensor
from fusermlir.dialects.text import print_module
from fusermlir.dialects.upstream import upstream_ops
from fusermlir.errors import FusionError
from fusermlir.passes.base import kernels, level_of
from fusermlir.passes.convert_linalg_to_ftensor import ConvertLinalgToFtensor
from fusermlir.passes.runner import run_passes
from fusermlir.report.colouring import Trace, coloured, mark_origins, traces_of
from fusermlir.report.graph import Node, graph_of, written_by

_MOST_OPS = 200  # in a graph: with more, a whole kernel is one node


class Snapshot(NamedTuple):
    name: str  # of the pass
    level: str
    text: str
    seconds: float


class _Ancestor(NamedTuple):
    """A kernel at a higher level. Kernels are cut and packed, but what they write stays."""

    text: str
    written: frozenset[SSAValue]
    traces: list[Trace]


class Lineage(NamedTuple):
    """Where a final kernel comes from."""

    schedule: str
    nest: str


@dataclass
class History:
    program: host.ProgramOp
    snapshots: list[Snapshot] = field(default_factory=list)
    _ops: list[Node] = field(default_factory=list)  # of the segments, if they are few
    _schedules: list[_Ancestor] = field(default_factory=list)  # as last seen
    _nests: list[_Ancestor] = field(default_factory=list)  # as first seen

    def record(self, name: str, seconds: float) -> None:
        program, text = self.program, print_module(self.program)
        self.snapshots.append(Snapshot(name, level_of(program) or "gpu", text, seconds))
        if segments := list(kernels(program, tensor.SegmentOp)):
            for segment in segments:
                mark_origins(segment)
            self._ops = graph_of(program) if sum(1 for _ in program.walk()) <= _MOST_OPS else []
        self._schedules = _ancestors(program, text, iter_domain.KernelOp) or self._schedules
        self._nests = self._nests or _ancestors(program, text, loop.KernelOp)

    def graph(self) -> list[Node]:
        """The groups of its nodes are the numbers of the final kernels."""
        if not self._ops:
            return graph_of(self.program)
        parts = self._ancestors_of_each(self._schedules)
        return coloured(self._ops, [[t for part in own for t in part.traces] for own in parts])

    def lineages(self) -> list[Lineage]:
        """One for each final kernel."""

        def texts(ancestors: list[_Ancestor]) -> list[str]:
            return ["".join(a.text for a in own) for own in self._ancestors_of_each(ancestors)]

        return list(map(Lineage, texts(self._schedules), texts(self._nests)))

    def _ancestors_of_each(self, ancestors: list[_Ancestor]) -> list[list[_Ancestor]]:
        written = [written_by(kernel) for kernel in kernels(self.program, gpu.KernelOp)]
        return [[ancestors[number] for number in own] for own in _match(written, ancestors)]


def _match(written: list[frozenset[SSAValue]], ancestors: list[_Ancestor]) -> list[list[int]]:
    """For each kernel, the numbers of its ancestors. A buffer's writers keep their order."""
    writers: defaultdict[SSAValue, deque[int]] = defaultdict(deque)
    for number, ancestor in enumerate(ancestors):
        for buffer in ancestor.written:
            writers[buffer].append(number)
    return [sorted({writers[b].popleft() for b in buffers if writers[b]}) for buffers in written]


def _ancestors(program: host.ProgramOp, text: str, kind: type[host.Kernel]) -> list[_Ancestor]:
    """Their texts are cut from the whole program's, where the host's buffers have their names."""
    texts = re.findall(rf"(?ms)^  {re.escape(kind.name)} .*?^  }}.*?\n", text)
    return [
        _Ancestor(dedent(own), written_by(kernel), traces_of(kernel))
        for own, kernel in zip(texts, kernels(program, kind), strict=True)
    ]


def replay(
    source: ModuleOp, passes: Sequence[ModulePass], finish: bool, context: Context | None
) -> History:
    """With `finish`, the default pipeline goes on from where `passes` end."""
    source, passes = source.clone(), list(passes)
    while upstream_ops(source):  # a report begins where there is a program
        first = passes.pop(0) if passes else ConvertLinalgToFtensor()
        run_passes(source, [first], context=context)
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
