"""Which buffers of a kernel share memory, and what the kernel does to each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.effects import Access, Effect, effects_of, updates
from fusermlir.dialects.host import Kernel, ViewOp, storage_of
from fusermlir.dialects.loop import AllocOp
from fusermlir.dialects.types import BufferType, buffer_of
from fusermlir.index import ZERO, Expr, Facts, dense_strides, dot, maximum, product

Storage: TypeAlias = SSAValue | None  # None: the shared memory that `at` offsets count from


def storage_key(buffer: SSAValue) -> Storage:
    """The same for any two buffers that may alias."""
    owner = buffer.owner
    return None if isinstance(owner, AllocOp) and owner.offset is not None else storage_of(buffer)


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


def memory_accesses(op: Operation) -> Iterator[Access]:
    """What `op` does to shared and global memory. An unknown op updates all that its kernel has."""
    effects = effects_of(op)
    accesses = effects.accesses
    if effects.unknown:
        while not isinstance(op, Kernel) and (outer := op.parent_op()) is not None:
            op = outer
        values = dict.fromkeys(value for inner in op.walk() for value in inner.operands)
        accesses = updates(*(value for value in values if isinstance(value.type, BufferType)))
    return (access for access in accesses if access.in_memory)


def written_storages(kernel: Kernel) -> set[Storage]:
    accesses = (access for op in kernel.body.walk() for access in memory_accesses(op))
    return {storage_key(access.buffer) for access in accesses if access.effect is not Effect.READ}
