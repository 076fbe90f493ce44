"""Lay out shared memory, so that buffers that are never alive together use the same bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.ir import Operation

from fusermlir.analysis.loop.divergence import diverges
from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.scopes import around
from fusermlir.analysis.loop.storage import bytes_spanned
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects.base import describe
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import Scope, Space
from fusermlir.dialects.host import program_of
from fusermlir.dialects.loop import AllocOp, ForOp, KernelOp
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.tiles import TileCopyOp
from fusermlir.dialects.types import buffer_of
from fusermlir.errors import ScheduleRefused
from fusermlir.index import ZERO, Expr, Facts, at_least, ceil_div, maximum, total
from fusermlir.passes.base import LoopPass
from fusermlir.passes.loop.insert_syncs import synchronize

# Handing bytes from one buffer to the next costs a barrier, which a smaller saving does not repay.
_LEAST_SAVING = 1024

_ALWAYS = (-math.inf, math.inf)


@dataclass(eq=False)
class _Tenant:
    alloc: AllocOp
    size: Expr
    lifetime: tuple[float, float] = _ALWAYS
    start: Expr = ZERO

    @property
    def end(self) -> Expr:
        return self.start + self.size

    def meets(self, other: _Tenant) -> bool:
        return self.lifetime[0] <= other.lifetime[1] and other.lifetime[0] <= self.lifetime[1]


class _Lifetimes:
    """From a buffer's first use to its last, as positions in the kernel's text."""

    def __init__(self, kernel: KernelOp, facts: Facts) -> None:
        self._shape = LaunchShape(kernel, facts)
        self._position = {op: position for position, op in enumerate(kernel.walk())}
        self._opaque = any(effects_of(op).unknown for op in kernel.body.walk())

    def of(self, alloc: AllocOp) -> tuple[float, float]:
        users = [use.operation for use in alloc.result.uses]
        accesses = (access for user in users for access in effects_of(user).accesses)
        # A peer may be anywhere in the program when it writes, and so may a copy when it ends.
        if self._opaque or any(a.peer is not None or not a.finished for a in accesses):
            return _ALWAYS
        statements = [self._outermost(user, alloc) for user in users] or [alloc]
        first = min(self._position[statement] for statement in statements)
        return first, max(self._position[_last_inside(statement)] for statement in statements)

    def _outermost(self, user: Operation, alloc: AllocOp) -> Operation:
        """The statement throughout which the buffer is alive on account of `user`."""
        statement = user
        for outer in around(user):
            repeats = isinstance(outer, ForOp) and not outer.binding.data.is_hardware
            # What one iteration writes the next may read; and no barrier can stand in divergence.
            carried = repeats and not outer.is_ancestor(alloc)
            if carried or diverges(outer, Scope.BLOCK, self._shape):
                statement = outer
        return statement


def _last_inside(op: Operation) -> Operation:
    last = [region.block.last_op for region in op.regions if region.block.last_op is not None]
    return _last_inside(last[-1]) if last else op


def _aligned(size: Expr, facts: Facts) -> Expr:
    return facts.simplify(ceil_div(size, WIDEST_ACCESS) * WIDEST_ACCESS)


def _top(ends: Sequence[Expr], facts: Facts) -> Expr:
    return facts.simplify(reduce(maximum, ends)) if ends else ZERO


def _pack(tenants: Sequence[_Tenant], floor: Expr, facts: Facts) -> None:
    """Give each in turn the first place that is sure to be free for all its life."""
    for count, tenant in enumerate(tenants):
        others = [other for other in tenants[:count] if tenant.meets(other)]
        gaps = (
            start
            for start in (floor, *(other.end for other in others))
            if all(
                facts.nonnegative(start - other.end)
                or facts.nonnegative(other.start - start - tenant.size)
                for other in others
            )
        )
        tenant.start = next(gaps, None) or _top([other.end for other in others], facts)


def _lay_out(kernel: KernelOp, allocs: Sequence[AllocOp]) -> None:
    sizes = Sizes(program := program_of(kernel))
    facts = sizes.facts
    tenants: list[_Tenant] = []
    taken: list[Expr] = []
    for alloc in allocs:
        size = bytes_spanned(alloc.result, facts)
        if alloc.offset is None:
            tenants.append(_Tenant(alloc, _aligned(size, facts)))
        else:
            taken.append(_aligned(alloc.offset.data + size, facts))
    floor = _top(taken, facts)
    large = [tenant for tenant in tenants if sizes.peek(tenant.size) >= _LEAST_SAVING]
    reused = False
    # Around a ring, each warp goes its own way, and so cannot wait to be handed another's bytes.
    if len(large) > 1 and not any(isinstance(op, TileCopyOp) for op in kernel.body.walk()):
        lifetimes = _Lifetimes(kernel, facts)
        for tenant in large:
            tenant.lifetime = lifetimes.of(tenant.alloc)
        large.sort(key=lambda tenant: -sizes.peek(tenant.size))
        _pack(large, floor, facts)
        top = _top([tenant.end for tenant in large], facts)
        reused = sizes.peek(floor + total(t.size for t in large) - top) >= _LEAST_SAVING
        floor = top if reused else floor
    for tenant in tenants:
        if not (reused and tenant in large):
            tenant.start, floor = floor, floor + tenant.size
        tenant.alloc.set(offset=tenant.start)
    most = program.target.data.shared_per_block
    if not sizes.holds(at_least(most, floor)):
        largest = max(allocs, key=lambda op: sizes.peek(bytes_spanned(op.result, facts)))
        complaint = (
            f"kernel {kernel.title.data} needs {sizes.peek(floor)} bytes of shared memory, but a "
            f"block has {most}; the largest buffer is %{largest.result.name_hint or 'unnamed'}"
        )
        raise ScheduleRefused(describe(largest, complaint))
    if reused:
        synchronize(kernel)  # the next tenant must wait for the last one's readers


class ReuseBuffers(LoopPass):
    """Give each shared buffer an offset; those with disjoint lifetimes share their bytes."""

    name = "reuse-buffers"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        allocs = [op for op in kernel.body.walk() if isinstance(op, AllocOp)]
        shared = [op for op in allocs if buffer_of(op.result).space is Space.SHARED]
        if any(op.offset is None for op in shared):
            _lay_out(kernel, shared)
