"""Gathers small, lone ops of one kind from many gaps, so that they share a launch.

Autocast has one for each weight, and one for each gradient.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fusermlir.torch.graph import Node

_FEWEST_GAPS = 3  # a batch is one more fusion to compile
_MOST_OPS = 16  # longer ones save little, and a deep model's batches are then alike
_MOST_HELD = 32 << 20  # bytes that a batch keeps alive for longer


class Movable(NamedTuple):
    """An op that can run in any gap from `ready` to `due`."""

    node: Node
    kind: Hashable
    gap: int
    ready: int
    due: int
    held: int  # bytes


def batches(ops: Iterable[Movable]) -> Iterator[Sequence[Movable]]:
    """The members of each have a gap in common."""
    kinds: dict[Hashable, list[list[Movable]]] = defaultdict(lambda: [[]])
    for op in sorted(ops, key=lambda op: op.gap):
        found = kinds[op.kind]
        if not _fit_together([*found[-1], op]):
            found.append([])
        found[-1].append(op)
    for found in kinds.values():
        yield from (batch for batch in found if len({op.gap for op in batch}) >= _FEWEST_GAPS)


def _fit_together(ops: Sequence[Movable]) -> bool:
    small = len(ops) <= _MOST_OPS and sum(op.held for op in ops) <= _MOST_HELD
    return small and max(op.ready for op in ops) <= min(op.due for op in ops)
