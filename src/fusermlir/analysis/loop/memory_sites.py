"""A kernel as its barriers see it: who touches which bytes, inside which loops and branches."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.analysis.loop.storage import Storage, first_byte, memory_accesses, storage_key
from fusermlir.dialects.effects import NO_EFFECTS, Access, Effect, effects_of
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, Scope, Space
from fusermlir.dialects.loop import BindOp, ForOp, IfOp, KernelOp, LetOp
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ZERO, Expr, Guard, ceil_div, var
from fusermlir.index.condition import opposite

Ranges: TypeAlias = tuple[tuple[str, Expr], ...]


class Site(NamedTuple):
    """What one statement does to shared or global memory, with every `let` spelled out."""

    buffer: SSAValue
    storage: Storage
    effect: Effect
    start: Expr  # in bytes from the start of the storage
    size: int  # in bytes
    peer: Expr | None
    guard: Guard
    ranges: Ranges  # of the serial loops and the binds around it
    gathered: frozenset[str]  # the variables that binds define
    anywhere: bool = False  # in the buffer: `start` and `size` say nothing
    finished: bool = True

    @property
    def is_shared(self) -> bool:
        return buffer_of(self.buffer).space is Space.SHARED

    def substitute(self, values: Mapping[str, Expr]) -> Site:
        return self._replace(
            start=self.start.substitute(values),
            peer=None if self.peer is None else self.peer.substitute(values),
            guard=tuple(condition.substitute(values) for condition in self.guard),
            ranges=tuple((name, extent.substitute(values)) for name, extent in self.ranges),
        )


class Touch(NamedTuple):
    """One statement. No barrier can stand between its own accesses."""

    op: Operation
    sites: tuple[Site, ...]


class Fence(NamedTuple):
    op: Operation
    scope: Scope


class Finish(NamedTuple):
    """Here the thread's unfinished accesses end, and only from here on can a barrier order them."""

    op: Operation
    sites: tuple[Site, ...]


class Loop(NamedTuple):
    op: ForOp
    variable: str
    trips: Expr
    body: list[Node]


class Branch(NamedTuple):
    op: IfOp
    then: list[Node]
    otherwise: list[Node]


# A hardware loop is no node: every thread passes through its body once.
Node: TypeAlias = Touch | Fence | Finish | Loop | Branch


class _Scope(NamedTuple):
    values: dict[str, Expr]
    guard: Guard = ()
    ranges: Ranges = ()
    gathered: frozenset[str] = frozenset()
    bound: tuple[Binding, ...] = ()


class _Outliner:
    def __init__(self, kernel: KernelOp, shape: LaunchShape, storages: Collection[Storage]) -> None:
        self._kernel, self._shape, self._storages = kernel, shape, storages
        self._ids = {name for name, _ in shape.ranges}

    def nodes(self, block: Block, scope: _Scope) -> list[Node]:
        scope = scope._replace(values=dict(scope.values))
        found: list[Node] = []
        for op in block.ops:
            if isinstance(op, ForOp):
                found += self._loop(op, scope)
            elif isinstance(op, IfOp):
                found += self._branch(op, scope)
            elif isinstance(op, LetOp):
                scope.values[op.variable.data] = op.value.data.substitute(scope.values)
            elif isinstance(op, BindOp):
                extent = op.extent.data.substitute(scope.values)
                name = self._local(op.variable.data, scope)
                ranges = (*scope.ranges, (name, extent))
                scope = scope._replace(ranges=ranges, gathered=scope.gathered | {name})
            elif (effects := effects_of(op)) is not NO_EFFECTS:
                if sites := tuple(self._sites(memory_accesses(op), scope)):
                    found.append(Touch(op, sites))
                if effects.finishes:
                    found.append(Finish(op, tuple(self._sites(self._unfinished(), scope))))
                if effects.orders:
                    found.append(Fence(op, effects.orders))
        return found

    def _local(self, name: str, scope: _Scope) -> str:
        # Before masking, a variable may have the name that an id is going to have.
        if name in self._ids:
            scope.values[name] = var(name + "_")
            return name + "_"
        return name

    def _unfinished(self) -> Iterator[Access]:
        accesses = (a for op in self._kernel.body.walk() for a in memory_accesses(op))
        return (Access(access.buffer, access.effect) for access in accesses if not access.finished)

    def _sites(self, accesses: Iterator[Access], scope: _Scope) -> Iterator[Site]:
        for access in accesses:
            if (storage := storage_key(access.buffer)) in self._storages:
                itemsize, anywhere = buffer_of(access.buffer).dtype.itemsize, access.index is None
                start = ZERO if anywhere else access.offset.substitute(scope.values) * itemsize
                guard = scope.guard + _resolved(access.guard, scope)
                yield Site(
                    access.buffer,
                    storage,
                    access.effect,
                    first_byte(access.buffer) + start,
                    access.width * itemsize,
                    None if access.peer is None else access.peer.substitute(scope.values),
                    guard + self._shape.writers(access, scope.bound),
                    scope.ranges,
                    scope.gathered,
                    anywhere,
                    access.finished,
                )

    def _loop(self, op: ForOp, scope: _Scope) -> list[Node]:
        end, start, step = (
            part.data.substitute(scope.values) for part in (op.extent, op.start, op.step)
        )
        scope, dimension = scope._replace(values=dict(scope.values)), op.binding.data
        if dimension.is_hardware:
            scope.values[op.variable.data] = var(HARDWARE_IDS[dimension])
            guard = scope.guard + self._shape.inside(dimension, end)
            return self.nodes(
                op.block, scope._replace(guard=guard, bound=(*scope.bound, dimension))
            )
        name, trips = self._local(op.variable.data, scope), ceil_div(end - start, step)
        if not op.counts:  # the outline's variable counts the steps
            scope.values[op.variable.data] = start + var(name) * step
        body = self.nodes(op.block, scope._replace(ranges=(*scope.ranges, (name, trips))))
        return [Loop(op, name, trips, body)] if body else []

    def _branch(self, op: IfOp, scope: _Scope) -> list[Node]:
        guard = _resolved(op.guard.data, scope)
        then = self.nodes(op.then.block, scope._replace(guard=scope.guard + guard))
        otherwise = self.nodes(
            op.otherwise.block, scope._replace(guard=scope.guard + opposite(guard))
        )
        return [Branch(op, then, otherwise)] if then or otherwise else []


def _resolved(guard: Guard, scope: _Scope) -> Guard:
    return tuple(c.substitute(scope.values) for c in guard) if scope.values else guard


def outline(kernel: KernelOp, shape: LaunchShape, storages: Collection[Storage]) -> list[Node]:
    """The kernel's barriers and its accesses to `storages`, and the control flow around them."""
    masks = (shape.inside(d, extent) for d, extent in shape.declared.items())
    everywhere = _Scope({}, tuple(c for mask in masks for c in mask))
    return _Outliner(kernel, shape, storages).nodes(kernel.block, everywhere)


def leaves(nodes: list[Node]) -> Iterator[Touch | Fence | Finish]:
    for node in nodes:
        if isinstance(node, Loop):
            yield from leaves(node.body)
        elif isinstance(node, Branch):
            yield from leaves(node.then + node.otherwise)
        else:
            yield node


def all_touches(nodes: list[Node]) -> Iterator[tuple[Operation, Site]]:
    touches = (node for node in leaves(nodes) if isinstance(node, Touch))
    return ((op, site) for op, sites in touches for site in sites)
