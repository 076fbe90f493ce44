"""What the backend did with each graph: what was fused, and what stayed with torch and why."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from fusermlir.runtime.specialise.plan import Plan
from fusermlir.torch.dynamo_graph import example_of, user_line
from fusermlir.torch.graph import Node, Role, op_name
from fusermlir.torch.lower.conversion import Region

_APART = "generated alone: what lies between the products has their scores stored"


class Unfused(NamedTuple):
    op: str
    reason: str
    line: str | None  # `file:line` in the user's code


@dataclass(frozen=True)
class GraphReport:
    kind: str  # "inference", "forward" or "backward"
    regions: tuple[tuple[str, ...], ...]  # the ops of each, without views
    distinct: int  # fusions, among the regions
    unfused: tuple[Unfused, ...]
    notes: tuple[str, ...] = ()
    cache: str | None = None  # that it came from the disk cache, or why it cannot go there
    products: tuple[str, ...] = ()  # why each matrix product is generated, or why not

    def __str__(self) -> str:
        lines = [
            f"{self.kind} graph: {sum(map(len, self.regions))} ops fused in {len(self.regions)}"
            f" regions ({self.distinct} distinct), {len(self.unfused)} left to torch"
        ]
        for ops, count in Counter(self.regions).items():
            listed = (op if n == 1 else f"{op} x{n}" for op, n in Counter(ops).items())
            lines.append(f"  fused {count:4}x  {', '.join(listed)}")
        places = {entry[:2]: entry.line for entry in reversed(self.unfused)}
        for (op, reason), count in Counter(entry[:2] for entry in self.unfused).items():
            place = f" (first at {places[op, reason]})" if places[op, reason] else ""
            lines.append(f"  torch {count:4}x  {op}: {reason}{place}")
        lines += (f"  why   {n:4}x  {verdict}" for verdict, n in Counter(self.products).items())
        return "\n".join([*lines, *(f"  {note}" for note in (*self.notes, self.cache) if note)])


# Each in a list of its own, so that a graph can replace its report.
_recent: deque[list[GraphReport]] = deque(maxlen=1024)


def reports(*, clear: bool = False) -> list[GraphReport]:
    """A report for each graph compiled in this process, oldest first. `clear` forgets them."""
    found = [report for (report,) in _recent]
    if clear:
        _recent.clear()
    return found


class Recorder:
    """Keeps a graph's report, which still changes if a later call gives something up."""

    def __init__(
        self, kind: str, steps: Sequence[Node | Region], prints: bool, cache: str | None
    ) -> None:
        self.kind, self._steps, self._prints, self._cache = kind, steps, prints, cache
        self.refused: dict[Region, str] = {}
        self._notes: tuple[str, ...] = ()
        self._distinct, self._unchained = 0, set[Region]()
        self._published: list[GraphReport] = []

    def refuse(self, region: Region, reason: str) -> None:
        self.refused[region] = reason
        self._revise()

    def note(self, note: str) -> None:
        """It replaces the one before."""
        self._notes = (note,)
        self._revise()

    def publish(self, distinct: int, plans: Mapping[Region, Plan]) -> None:
        """Only a region's plan shows whether the passes made attention of its products."""
        self._distinct = distinct
        self._unchained = {
            region
            for region, plan in plans.items()
            if all(launch.scheduler != "chains" for launch in plan.launches)
        }
        self._published = _publish(self._report(), self._prints)

    def _revise(self) -> None:
        if self._published and (report := self._report()) != self._published[0]:
            self._published[0] = report
            if self._prints:
                print(report, file=sys.stderr)

    def _report(self) -> GraphReport:
        regions, unfused = list[tuple[str, ...]](), list[Unfused]()
        for step in self._steps:
            if isinstance(step, Node):
                unfused += [_unfused(step.op, step.reason, step.line)] if step.reason else []
                continue
            ops = [node for node in step.nodes if node.role not in (Role.VIEW, Role.PART)]
            if step in self.refused:
                unfused += [_unfused(node.op, self.refused[step], node.line) for node in ops]
            else:
                regions.append(tuple(node.op for node in ops))
        distinct = min(self._distinct, len(regions))
        products = tuple(each for step in self._steps for each in self._verdicts(step))
        return GraphReport(
            self.kind, tuple(regions), distinct, tuple(unfused), self._notes, self._cache, products
        )

    def _verdicts(self, step: Node | Region) -> Iterator[str]:
        for node in [step] if isinstance(step, Node) else step.nodes:
            if node.verdict and step in self.refused:
                yield f"{node.op} is left to torch, with its region"
            elif node.verdict:
                is_apart = node.team and step in self._unchained
                yield f"{node.op} is {_APART if is_apart else node.verdict}"


def record_untraced(module: fx.GraphModule, reason: str, prints: bool) -> None:
    """For one of Dynamo's graphs that torch runs as it is, with its own backward pass."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    trains = any(getattr(example_of(node), "requires_grad", False) for node in calls)
    unfused = tuple(_unfused(op_name(node.target), reason, user_line(node)) for node in calls)
    _publish(GraphReport("forward" if trains else "inference", (), 0, unfused), prints)


def _unfused(op: str, reason: str, line: tuple[str, int] | None) -> Unfused:
    return Unfused(op, reason, "{}:{}".format(*line) if line else None)


def _publish(report: GraphReport, prints: bool) -> list[GraphReport]:
    if prints:
        print(report, file=sys.stderr)
    _recent.append(entry := [report])
    return entry
