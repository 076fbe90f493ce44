"""What a statement does besides giving values. Analyses ask this, and never an op's class.

An op declares its effects in a method `effects`. One that has none, and is not `Pure`, is taken to
read and write all memory: it can cost speed, but never a barrier.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.traits import Pure

from fusermlir.dialects.hardware import Scope, Space
from fusermlir.dialects.types import BufferType, buffer_of
from fusermlir.index import Expr, Guard, Index, dot


class Effect(enum.Enum):
    READ = "reads"
    WRITE = "writes"
    ACCUMULATE = "accumulates into"  # atomically, so in any order
    OVERLAP = "overwrites"  # several threads may, and any one wins

    __hash__ = object.__hash__  # an enum's own is written in Python

    def commutes_with(self, other: Effect) -> bool:
        return self is other and self is not Effect.WRITE


class Access(NamedTuple):
    """`width` consecutive elements of a buffer, where `guard` holds. With no index: any of it."""

    buffer: SSAValue
    effect: Effect
    index: Index | None = None  # type: ignore[assignment]  # hides tuple.index
    flat: bool = False  # the index is one offset, in elements
    width: int = 1
    guard: Guard = ()
    peer: Expr | None = None  # the block of the cluster whose shared memory is meant
    finished: bool = True  # if not, it goes on until the thread runs an op that `finishes`
    in_ring: bool = False  # the pass that pipelines its loop keeps it in order, with no barrier

    @property
    def writes(self) -> bool:
        return self.effect is not Effect.READ

    @property
    def space(self) -> Space:
        return buffer_of(self.buffer).space

    @property
    def in_memory(self) -> bool:
        """Whether other threads can reach the buffer, so that it may need a barrier."""
        return self.space in (Space.SHARED, Space.GLOBAL) and not self.in_ring

    @property
    def offset(self) -> Expr:
        assert self.index is not None
        return self.index[0] if self.flat else dot(self.index, buffer_of(self.buffer).strides)


class Effects(NamedTuple):
    """An op's own. Those of the statements in its regions are theirs."""

    accesses: tuple[Access, ...] = ()
    joins: bool = False  # other threads must run it at the same time
    orders: Scope | None = None  # it is a barrier for the finished accesses of these threads
    finishes: bool = False  # it waits for the thread's unfinished accesses
    signals: bool = False  # the host, or a thread that waits for it, may notice it
    unknown: bool = False  # it may also touch memory that is not among its operands


NO_EFFECTS = Effects()


def effects_of(op: Operation) -> Effects:
    if (declared := getattr(op, "effects", None)) is not None:
        effects: Effects = declared()
        return effects
    if op.has_trait(Pure, value_if_unregistered=False):
        return NO_EFFECTS
    return Effects(
        updates(*(v for v in op.operands if isinstance(v.type, BufferType))), unknown=True
    )


def updates(*buffers: SSAValue) -> tuple[Access, ...]:
    """A read and a write of any element of each."""
    return tuple(Access(b, effect) for b in buffers for effect in (Effect.READ, Effect.WRITE))


class WithoutEffects:
    """For an op that only computes, defines or steers."""

    def effects(self) -> Effects:
        return NO_EFFECTS
