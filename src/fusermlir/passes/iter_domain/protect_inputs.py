"""Keeps an in-place update from reaching a read that should see the old value."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.iter_domain.ownership import idle_axes, reads_own_element
from fusermlir.analysis.names import Names
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.iter_domain import name_of
from fusermlir.dialects.types import buffer_of, buffer_type
from fusermlir.graphs import reachable
from fusermlir.index import ONE, ZERO, dense_strides, equal, var
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.iter_domain.max_inline_position import inline_most
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise


def _readers(buffer: SSAValue) -> list[Operation]:
    found: list[Operation] = []
    for use in buffer.uses:
        if isinstance(use.operation, host.ViewOp):
            found += _readers(use.operation.result)
        elif isinstance(use.operation, fiter.LoadOp | host.CallOp):
            found.append(use.operation)
    return found


def _users(stage: fiter.Stage) -> list[fiter.Stage]:
    users = (use.operation for result in stage.results for use in result.uses)
    return [user for user in users if isinstance(user, fiter.Stage)]


def _leave_to_the_writer(
    kernel: fiter.KernelOp, stages: list[fiter.Stage], idle: list[SSAValue]
) -> None:
    """Run `stages`, which share one nest, in the first thread along the `idle` axes only."""
    nest = fiter.NestOp.make([*idle, *stages[0].axes]).put_before(kernel.stages()[0])
    first = tuple(equal(var(name_of(axis)), 0) for axis in idle)
    for stage in stages:
        stage.move_to(named(nest.result, "nest"))
        if isinstance(stage, fiter.LoadOp | fiter.StoreOp):
            stage.set(guard=(*stage.guard.data, *first))


def _sees_the_old_value(reader: Operation, store: fiter.StoreOp, kernel: fiter.KernelOp) -> bool:
    """Whether `reader` comes before `store`, if threads that do not write skip it."""
    step = reader if isinstance(reader, host.CallOp) else reader.parent_op()
    assert step is not None
    if step is not kernel:
        return step.is_before_in_block(kernel)
    return (
        isinstance(reader, fiter.LoadOp)
        and reads_own_element(reader, store)
        and reader.is_before_in_block(store)
    )


def _keep_in_place(store: fiter.StoreOp, kernel: fiter.KernelOp) -> bool:
    """Whether every read sees the old value, if need be once only the writing thread does it."""
    readers = _readers(host.storage_of(store.buffer))
    if not all(_sees_the_old_value(reader, store, kernel) for reader in readers):
        return False
    loads = [r for r in readers if isinstance(r, fiter.LoadOp) and r.parent_op() is kernel]
    idle = idle_axes(store, kernel)
    if not loads or not idle:
        return True
    users = list(reachable(list[fiter.Stage](loads), _users))
    private = fiter.LoadOp | fiter.MapOp | fiter.StoreOp
    if not all(isinstance(stage, private) and stage.axes == store.axes for stage in users):
        return False
    _leave_to_the_writer(kernel, users, idle)
    return True


def _workspace_like(store: fiter.StoreOp, sizes: Sizes) -> host.AllocOp:
    dtype, shape, strides, _, _ = buffer_of(store.buffer)
    order = sorted(range(len(shape)), key=lambda axis: -abs(sizes.peek(strides[axis])))
    kind = buffer_type(dtype, shape, strides=dense_strides(shape, order))
    return host.AllocOp.make((), [kind], location=store.location)


def _copy_kernel(
    source: SSAValue, target: SSAValue, program: host.ProgramOp, store: fiter.StoreOp
) -> fiter.KernelOp:
    cut = "an in-place update must wait until the old value has been read"
    kernel = fiter.KernelOp.make(
        location=store.location, title=program.title.data, cut=cut, disjoint=True
    )
    names, shape = Names(program.example()), buffer_of(source).shape
    index = tuple(ZERO if n is ONE else var(names.fresh("i")) for n in shape)
    roots = {
        i.name: fiter.AxisOp.make(extent=n) for i, n in zip(index, shape, strict=True) if i.name
    }
    nest = fiter.NestOp.make([named(root.result, name) for name, root in roots.items()])
    load = fiter.LoadOp.make([source, nest.result], location=store.location, index=index)
    copy = fiter.StoreOp.make(
        [load.result, target, nest.result], location=store.location, index=index
    )
    kernel.block.add_ops([*roots.values(), nest, load, copy])
    return kernel


class ProtectInputs(ProgramPass):
    """Send an in-place update through a workspace unless every read provably comes before it.

    It stays in place where earlier kernels read the input, or the writing thread reads its own
    element first. Otherwise a last kernel copies it back. A scatter stays too: `segment` sends one
    to an input only if nothing needs the old value.
    """

    name = "protect-inputs"
    level = "iter"

    def run(self, program: host.ProgramOp) -> None:
        copies = []
        for kernel in kernels(program, fiter.KernelOp):
            for store in kernel.stages() if kernel.scheduler is not None else ():
                if not isinstance(store, fiter.StoreOp) or store.lookups:
                    continue
                target = store.buffer
                updates = isinstance(host.storage_of(target).owner, host.InputOp)
                if updates and not _keep_in_place(store, kernel):
                    workspace = _workspace_like(store, Sizes(program)).put_before(kernel)
                    store.operands[1] = named(workspace.result, "updated")
                    copies.append(_copy_kernel(workspace.result, target, program, store))
        for copy in copies:
            assert program.block.last_op is not None
            program.block.insert_op_before(copy, program.block.last_op)
        if copies:
            SchedulePointwise().run(program)
            for copy in copies:
                inline_most(copy, program.facts())
