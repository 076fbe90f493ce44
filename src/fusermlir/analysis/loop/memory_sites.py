"""A kernel as its barriers see it: who touches which bytes, inside which loops and branches."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.analysis.loop.launch_shape import LaunchShape
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, Space
from fusermlir.dialects.host import ViewOp, storage_of
from fusermlir.dialects.loop import (
    AllocOp,
    BarrierOp,
    BindOp,
    CopyOp,
    ForOp,
    IfOp,
    KernelOp,
    LetOp,
    LoadOp,
    StoreOp,
)
from fusermlir.dialects.statements import Access, MemoryOp
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ZERO, Expr, Facts, Guard, dense_strides, dot, maximum, product, var
from fusermlir.index.condition import opposite

Ranges: TypeAlias = tuple[tuple[str, Expr], ...]


class Effect(enum.Enum):
    READ = "reads"
    WRITE = "writes"
    ACCUMULATE = "accumulates into"
    OVERLAP = "overwrites"


class Site(NamedTuple):
    """What one statement does to shared or global memory, with every `let` spelled out."""

    buffer: SSAValue
    storage: SSAValue | None  # None: the shared memory that `at` offsets count from
    effect: Effect
    start: Expr  # in bytes from the start of the storage
    size: int  # in bytes
    peer: Expr | None
    guard: Guard
    ranges: Ranges  # of the serial loops and the binds around it
    gathered: frozenset[str]  # the variables that binds define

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
    op: Operation
    site: Site


class Fence(NamedTuple):
    op: BarrierOp


class Loop(NamedTuple):
    op: ForOp
    variable: str
    extent: Expr
    body: list[Node]


class Branch(NamedTuple):
    op: IfOp
    then: list[Node]
    otherwise: list[Node]


# A hardware loop is no node: every thread passes through its body once.
Node: TypeAlias = Touch | Fence | Loop | Branch


class _Scope(NamedTuple):
    values: dict[str, Expr]
    guard: Guard = ()
    ranges: Ranges = ()
    gathered: frozenset[str] = frozenset()
    bound: tuple[Binding, ...] = ()


def effect_of(op: Operation, access: Access) -> Effect:
    if not access.writes:
        return Effect.READ
    if isinstance(op, StoreOp) and op.accumulate.data:
        return Effect.ACCUMULATE
    return Effect.OVERLAP if isinstance(op, StoreOp) and op.overlapping.data else Effect.WRITE


def first_byte(buffer: SSAValue) -> Expr:
    """Where a view, or a shared buffer with an `at`, starts in its storage."""
    start = ZERO
    while isinstance(view := buffer.owner, ViewOp):
        start += view.offset.data * buffer_of(buffer).dtype.itemsize
        buffer = view.source
    owner = buffer.owner
    return owner.offset.data if isinstance(owner, AllocOp) and owner.offset is not None else start


def bytes_spanned(buffer: SSAValue, facts: Facts) -> Expr:
    """From a buffer's first element to the end of its last."""
    dtype, shape, strides, *_ = buffer_of(buffer)
    if strides == dense_strides(shape):
        return product(shape) * dtype.itemsize
    rising = tuple(facts.simplify(maximum(stride, 0)) for stride in strides)
    return (dot(tuple(extent - 1 for extent in shape), rising) + 1) * dtype.itemsize


def storage_key(buffer: SSAValue) -> SSAValue | None:
    """The same for any two buffers that may alias."""
    owner = buffer.owner
    return None if isinstance(owner, AllocOp) and owner.offset is not None else storage_of(buffer)


def memory_effects(kernel: KernelOp) -> dict[SSAValue | None, set[Effect]]:
    """What the kernel does to each storage in shared or global memory."""
    effects: dict[SSAValue | None, set[Effect]] = {}
    for op in kernel.body.walk():
        if isinstance(op, LoadOp | StoreOp | CopyOp):
            for access in op.accesses():
                if buffer_of(access.buffer).space in (Space.SHARED, Space.GLOBAL):
                    effects.setdefault(storage_key(access.buffer), set()).add(effect_of(op, access))
    return effects


def outline(
    kernel: KernelOp, shape: LaunchShape, storages: Collection[SSAValue | None]
) -> list[Node]:
    """The kernel's barriers and its accesses to `storages`, and the control flow around them."""
    ids = {name for name, _ in shape.ranges}

    def local(name: str, scope: _Scope) -> str:
        # Before masking, a variable may have the name that an id is going to have.
        if name in ids:
            scope.values[name] = var(name + "_")
            return name + "_"
        return name

    def resolved(guard: Guard, scope: _Scope) -> Guard:
        return tuple(c.substitute(scope.values) for c in guard) if scope.values else guard

    def touches(op: MemoryOp, scope: _Scope) -> Iterator[Touch]:
        for access in op.accesses():
            storage = storage_key(access.buffer)
            if storage in storages:
                itemsize = buffer_of(access.buffer).dtype.itemsize
                start = access.offset.substitute(scope.values) * itemsize
                guard = scope.guard + resolved(op.guard.data, scope)
                site = Site(
                    access.buffer,
                    storage,
                    effect_of(op, access),
                    first_byte(access.buffer) + start,
                    access.width * itemsize,
                    None if access.peer is None else access.peer.substitute(scope.values),
                    guard + shape.writers(access, scope.bound),
                    scope.ranges,
                    scope.gathered,
                )
                yield Touch(op, site)

    def loop(op: ForOp, scope: _Scope) -> list[Node]:
        extent, dimension = op.extent.data.substitute(scope.values), op.binding.data
        scope = scope._replace(values=dict(scope.values))
        if dimension.is_hardware:
            scope.values[op.variable.data] = var(HARDWARE_IDS[dimension])
            guard = scope.guard + shape.inside(dimension, extent)
            return nodes(op.block, scope._replace(guard=guard, bound=(*scope.bound, dimension)))
        name = local(op.variable.data, scope)
        body = nodes(op.block, scope._replace(ranges=(*scope.ranges, (name, extent))))
        return [Loop(op, name, extent, body)] if body else []

    def branch(op: IfOp, scope: _Scope) -> list[Node]:
        guard = resolved(op.guard.data, scope)
        then = nodes(op.then.block, scope._replace(guard=scope.guard + guard))
        otherwise = nodes(op.otherwise.block, scope._replace(guard=scope.guard + opposite(guard)))
        return [Branch(op, then, otherwise)] if then or otherwise else []

    def nodes(block: Block, scope: _Scope) -> list[Node]:
        scope = scope._replace(values=dict(scope.values))
        found: list[Node] = []
        for op in block.ops:
            if isinstance(op, LoadOp | StoreOp | CopyOp):
                found += touches(op, scope)
            elif isinstance(op, ForOp):
                found += loop(op, scope)
            elif isinstance(op, IfOp):
                found += branch(op, scope)
            elif isinstance(op, BarrierOp):
                found.append(Fence(op))
            elif isinstance(op, LetOp):
                scope.values[op.variable.data] = op.value.data.substitute(scope.values)
            elif isinstance(op, BindOp):
                extent = op.extent.data.substitute(scope.values)
                name = local(op.variable.data, scope)
                ranges = (*scope.ranges, (name, extent))
                scope = scope._replace(ranges=ranges, gathered=scope.gathered | {name})
        return found

    masks = (shape.inside(d, extent) for d, extent in shape.declared.items())
    return nodes(kernel.block, _Scope({}, tuple(c for mask in masks for c in mask)))


def all_touches(nodes: list[Node]) -> Iterator[Touch]:
    for node in nodes:
        if isinstance(node, Touch):
            yield node
        elif isinstance(node, Loop):
            yield from all_touches(node.body)
        elif isinstance(node, Branch):
            yield from all_touches(node.then + node.otherwise)
