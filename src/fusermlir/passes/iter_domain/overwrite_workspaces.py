"""Lets a kernel write its result over the workspace that it is the last to read."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.iter_domain.ownership import idle_axes
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.types import buffer_of
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.remarks import remark

_WORTH_SAVING = 1 << 20  # elements


def _others(access: fiter.LoadOp | fiter.StoreOp) -> list[Operation]:
    """The steps of the program that use its buffer, apart from this access."""
    users = (use.operation for use in access.buffer.uses if use.operation is not access)
    return [(isinstance(op, fiter.Stage) and op.parent_op()) or op for op in users]


def _is_plain(access: fiter.LoadOp | fiter.StoreOp) -> bool:
    return isinstance(access.buffer.owner, host.AllocOp) and not (
        access.guard.data or access.lookups
    )


def _spent_workspace(store: fiter.StoreOp, kernel: fiter.KernelOp) -> SSAValue | None:
    """One of which each thread has read, for the last time, just what `store` would overwrite."""
    if not _is_plain(store) or store.accumulate.data or idle_axes(store, kernel):
        return None
    if not all(kernel.is_before_in_block(step) for step in _others(store)):
        return None
    for load in kernel.stages():
        if load is store:
            break
        if isinstance(load, fiter.LoadOp) and _is_plain(load):
            own = (load.buffer.type, load.index, load.axes)
            earlier = (
                isinstance(s, fiter.KernelOp) and s.is_before_in_block(kernel)
                for s in _others(load)
            )
            if own == (store.buffer.type, store.index, store.axes) and all(earlier):
                return load.buffer
    return None


class OverwriteWorkspaces(ProgramPass):
    """Store a large result in a workspace of its type, if each thread reads its own element first.

    A scatter and the pointwise work after it then need no memory beyond their result.
    """

    name = "overwrite-workspaces"
    level = "iter"

    def run(self, program: host.ProgramOp) -> None:
        for kernel in list(kernels(program, fiter.KernelOp))[1:]:
            for store in kernel.stages() if kernel.disjoint.data else ():
                if not isinstance(store, fiter.StoreOp):
                    continue
                result, workspace = store.buffer, _spent_workspace(store, kernel)
                if workspace and Sizes(program).peek(buffer_of(result).numel) >= _WORTH_SAVING:
                    remark(store, f"it overwrites {workspace.name_hint}, which is no longer needed")
                    workspace.name_hint = result.name_hint
                    result.replace_all_uses_with(workspace)
                    assert isinstance(result.owner, Operation)
                    program.block.erase_op(result.owner)
