"""What the backend did with each graph: what was fused, and what stayed with torch and why."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusermlir.torch.graph import Node, Role
from fusermlir.torch.lower.conversion import Region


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
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


_recent: deque[GraphReport] = deque(maxlen=1024)


def reports(*, clear: bool = False) -> list[GraphReport]:
    """A report for each graph compiled in this process, oldest first. `clear` forgets them."""
    found = list(_recent)
    if clear:
        _recent.clear()
    return found


def record(
    kind: str, steps: Sequence[Node | Region], distinct: int, notes: Sequence[str]
) -> GraphReport:
    regions = tuple(
        tuple(node.op for node in step.nodes if node.role not in (Role.VIEW, Role.PART))
        for step in steps
        if isinstance(step, Region)
    )
    unfused = tuple(
        Unfused(step.op, step.reason, "{}:{}".format(*step.line) if step.line else None)
        for step in steps
        if isinstance(step, Node) and step.reason
    )
    _recent.append(GraphReport(kind, regions, distinct, unfused, tuple(notes)))
    return _recent[-1]
