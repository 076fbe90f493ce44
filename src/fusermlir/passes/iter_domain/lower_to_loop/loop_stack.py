"""The loops that are open while a kernel's stages are lowered, and a builder for their bodies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from fusermlir.dialects import loop
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.loop_builder import Builder
from fusermlir.index import Expr


@dataclass
class Level:
    """The kernel's body or an open loop's. A loop joins its parent when it closes, so whatever is
    added to the parent until then lands ahead of it."""

    block: Block
    axis: SSAValue | None = None
    op: Operation | None = None
    known: dict[Any, SSAValue] = field(default_factory=dict)  # values already read or bound here
    collectives: list[tuple[Operation, Level | None]] = field(default_factory=list)
    is_open: bool = True

    def flush(self) -> None:
        """Collectives wait until one is needed, so that neighbours share a barrier.

        One whose own loop is still open waits on: it would land ahead of its terms.
        """
        self.block.add_ops(op for op, own in self.collectives if not (own and own.is_open))
        self.collectives = [(op, own) for op, own in self.collectives if own and own.is_open]


class LoopStack:
    def __init__(self, block: Block) -> None:
        self.levels = [Level(block)]
        self.build = Builder(block)

    @property
    def depth(self) -> int:
        return len(self.levels) - 1

    @property
    def axes(self) -> tuple[SSAValue | None, ...]:
        return tuple(level.axis for level in self.levels[1:])

    def open(
        self,
        axis: SSAValue | None,
        name: str,
        extent: Expr,
        binding: Binding,
        location: LocationAttr,
    ) -> None:
        op = loop.ForOp.make(location=location, variable=name, extent=extent, binding=binding)
        self.levels.append(Level(op.block, axis, op))
        self.build.block = op.block

    def close_to(self, depth: int) -> None:
        while self.depth > depth:
            level = self.levels.pop()
            level.is_open = False
            level.flush()
            assert level.op is not None
            self.levels[-1].block.add_op(level.op)
        self.build.block = self.levels[-1].block

    def find(self, key: object) -> SSAValue | None:
        return next((level.known[key] for level in self.levels if key in level.known), None)

    @contextmanager
    def ahead_of(self, depth: int) -> Iterator[None]:
        """Build at `depth`, ahead of the loops that are open below it."""
        inner = self.levels[depth + 1 :]
        del self.levels[depth + 1 :]
        self.build.block = self.levels[-1].block
        yield
        self.close_to(depth)
        self.levels += inner
        self.build.block = self.levels[-1].block

    @contextmanager
    def within(self, block: Block) -> Iterator[None]:
        """Build in a branch of an `if`."""
        depth = self.depth
        self.levels.append(Level(block))
        self.build.block = block
        yield
        self.close_to(depth + 1)
        self.levels.pop().is_open = False
        self.build.block = self.levels[-1].block

    @contextmanager
    def loops(self, loops: Sequence[tuple[str, Expr, Binding]]) -> Iterator[None]:
        """Build in loops of one's own."""
        depth = self.depth
        for name, extent, binding in loops:
            self.open(None, name, extent, binding, self.build.location)
        yield
        self.close_to(depth)
