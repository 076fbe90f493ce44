"""Keeps an in-place update from reaching a read that should see the old value."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.types import buffer_of, buffer_type
from fusermlir.index import ONE, ZERO, dense_strides, equal, var
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.max_inline_position import inline_most
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.names import Names
from fusermlir.passes.sizes import Sizes


def _readers(buffer: SSAValue) -> list[Operation]:
    found: list[Operation] = []
    for use in buffer.uses:
        if isinstance(use.operation, host.ViewOp):
            found += _readers(use.operation.result)
        elif isinstance(use.operation, fiter.LoadOp | host.CallOp):
            found.append(use.operation)
    return found


def _flows_only_to_stores_like(load: fiter.Stage, store: fiter.StoreOp) -> bool:
    """Whether only the threads that run `store` make any use of what `load` gives them."""
    waiting, seen = [load], {load}
    while waiting:
        stage = waiting.pop()
        if stage.axes != store.axes or isinstance(stage, fiter.CopyOp | fiter.LookupOp):
            return False
        for use in (use for result in stage.results for use in result.uses):
            if isinstance(use.operation, fiter.Stage) and use.operation not in seen:
                seen.add(use.operation)
                waiting.append(use.operation)
    return True


def _make_safe(reader: Operation, store: fiter.StoreOp, kernel: fiter.KernelOp) -> bool:
    """Whether `reader` sees the old value, if need be once other threads than the writer skip it."""
    step = reader if isinstance(reader, host.CallOp) else reader.parent_op()
    assert step is not None
    if step is not kernel:
        return step.is_before_in_block(kernel)
    assert isinstance(reader, fiter.LoadOp)
    same = (
        reader.buffer is store.buffer and reader.index == store.index and reader.axes == store.axes
    )
    if not same or not reader.is_before_in_block(store):
        return False
    bound = {binding_of(axis) for axis in store.axes}
    idle = {
        binding_of(a): a
        for s in kernel.stages()
        for a in s.axes
        if binding_of(a).is_hardware and binding_of(a) not in bound
    }
    if not idle and set(store.guard.data) <= set(reader.guard.data):
        return True
    if not _flows_only_to_stores_like(reader, store) or store.guard.data:
        return False
    reader.set(
        guard=(*reader.guard.data, *(equal(var(name_of(axis)), 0) for axis in idle.values()))
    )
    return True


def _copy_kernel(
    source: SSAValue, target: SSAValue, program: host.ProgramOp, store: fiter.StoreOp
) -> fiter.KernelOp:
    cut = "an in-place update must wait until the old value has been read"
    kernel = fiter.KernelOp.make(location=store.location, title=program.title.data, cut=cut)
    names, shape = Names(program.example()), buffer_of(source).shape
    index = tuple(ZERO if n is ONE else var(names.fresh("i")) for n in shape)
    axes = [
        named(fiter.AxisOp.make(extent=n).result, i.name)
        for i, n in zip(index, shape, strict=True)
        if i.name
    ]
    nest = fiter.NestOp.make(axes)
    load = fiter.LoadOp.make([source, nest.result], location=store.location, index=index)
    copy = fiter.StoreOp.make(
        [load.result, target, nest.result], location=store.location, index=index
    )
    kernel.block.add_ops([*(axis.owner for axis in axes), nest, load, copy])  # type: ignore[list-item]
    return kernel


@dataclass(frozen=True)
class ProtectInputs(ProgramPass):
    """Send an in-place update through a workspace unless every read provably comes before it.

    It stays in place where earlier kernels read the input, or the writing thread reads its own
    element first. Otherwise a last kernel copies it back.
    """

    name = "protect-inputs"
    level = "iter"

    def run(self, program: host.ProgramOp) -> None:
        copies = []
        for kernel in kernels(program, fiter.KernelOp):
            for store in kernel.stages():
                if not isinstance(store, fiter.StoreOp) or not isinstance(
                    store.buffer.owner, host.InputOp
                ):
                    continue
                target = store.buffer
                if kernel.scheduler is not None and not all(
                    _make_safe(r, store, kernel) for r in _readers(target)
                ):
                    dtype, shape, strides, _, _ = buffer_of(target)
                    order = sorted(
                        range(len(shape)), key=lambda axis: -abs(Sizes(program).peek(strides[axis]))
                    )
                    kind = buffer_type(dtype, shape, strides=dense_strides(shape, order))
                    alloc = host.AllocOp.make((), [kind], location=store.location)
                    program.block.insert_op_before(alloc, kernel)
                    store.operands[1] = named(alloc.result, "updated")
                    copies.append(_copy_kernel(alloc.result, target, program, store))
        for copy in copies:
            assert program.block.last_op is not None
            program.block.insert_op_before(copy, program.block.last_op)
        if copies:
            SchedulePointwise().run(program)
            for copy in copies:
                inline_most(copy, program.facts())
