"""Joins kernels that do not depend on each other into one launch, as an optimizer step needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.analysis.names import Names, names_in_use
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import host, loop
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding, Space
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.tiles import TileCopyOp
from fusermlir.dialects.types import buffer_of
from fusermlir.index import ZERO, Expr, below, var
from fusermlir.passes.base import ProgramPass
from fusermlir.scalars.dtypes import DType

_FEWEST = 3  # two launches overlap well enough
_MOST_KERNELS = 24  # run-time block counts make each one's start a longer sum
_MOST_BUFFERS = 256  # half of the 4 KB that a launch can pass
_MOST_OPS = 2000  # NVRTC's time grows faster than a kernel's length, and packs compile in parallel
_EARLY_BYTES = 1 << 20  # the most that a kernel may allocate, if it is to overtake others
_BLOCK_ID = HARDWARE_IDS[Binding.GRID_X]


@dataclass
class _Launch:
    """Kernels that can run at once. A kernel that cannot be packed has no `shape`."""

    shape: object
    kernels: list[loop.KernelOp]
    ops: int = 0
    touched: set[SSAValue] = field(default_factory=set)
    written: set[SSAValue] = field(default_factory=set)

    @staticmethod
    def of(kernel: loop.KernelOp) -> _Launch:
        launch = _Launch(None, [kernel])
        packable = all(d in (Binding.GRID_X, *BLOCK) for d, _ in kernel.launch.data)
        for op in kernel.body.walk():
            launch.ops += 1
            packable &= not (isinstance(op, loop.ForOp) and op.binding.data.is_hardware)
            packable &= not isinstance(op, TileCopyOp)  # its blocks stay, and fill the GPU
            packable &= not (effects := effects_of(op)).unknown
            for access in effects.accesses:
                if access.space in (Space.GLOBAL, Space.PARAM):
                    launch.touched.add(host.storage_of(access.buffer))
                    launch.written.update([host.storage_of(access.buffer)] * access.writes)
        if packable and kernel.scheduler is not None and not kernel.cooperative.data:
            launch.shape = (kernel.scheduler, kernel.occupancy, *map(kernel.extent, BLOCK))
        return launch

    def has_room_for(self, other: _Launch) -> bool:
        few = len(self.touched) + len(other.touched) <= _MOST_BUFFERS
        few &= len(self.kernels) < _MOST_KERNELS
        return self.shape == other.shape and few and self.ops + other.ops <= _MOST_OPS

    def conflicts_with(self, other: _Launch) -> bool:
        return bool(self.written & other.touched or self.touched & other.written)


def _launches(program: host.ProgramOp) -> Iterator[_Launch]:
    peek, planned = Sizes(program).peek, list[_Launch]()
    for op in list(program.block.ops):
        if isinstance(op, host.CallOp | host.ReturnOp):
            yield from planned
            planned = []
        elif isinstance(op, loop.KernelOp):
            new = _Launch.of(op)
            fresh = (buffer_of(b) for b in new.written if isinstance(b.owner, host.AllocOp))
            small = sum(peek(b.numel) * b.dtype.itemsize for b in fresh) <= _EARLY_BYTES
            home = None
            for launch in reversed(planned[0 if small else -1 :] if new.shape else []):
                if launch.conflicts_with(new):
                    break
                home = launch if launch.has_room_for(new) else home
            if home is None:
                planned.append(new)
            else:
                home.kernels.append(op)
                home.ops += new.ops
                home.touched |= new.touched
                home.written |= new.written


def _hoist(op: object, before: Operation, earlier: set[Operation]) -> None:
    """Move `op`, and the buffers that it needs, ahead of `before`."""
    assert isinstance(op, Op)
    if op not in earlier:
        for operand in op.operands:
            _hoist(operand.owner, before, earlier)
        op.put_before(before)
        earlier.add(op)


def _dispatch(block: Block, kernels: Sequence[loop.KernelOp], starts: Sequence[Expr]) -> None:
    """Find a block's kernel by bisection, and give it the block's number there."""
    build = Builder(block, kernels[0].location)
    if (half := len(kernels) // 2) > 0:
        branch = build.add(loop.IfOp, guard=(below(var(_BLOCK_ID), starts[half]),))
        _dispatch(branch.then.block, kernels[:half], starts)
        _dispatch(branch.otherwise.block, kernels[half:], starts[half:])
        return
    (kernel,), name = kernels, Names(names_in_use(kernels[0])).fresh("block")
    number = build.index(var(_BLOCK_ID) - starts[0], DType.I32)
    build.add(loop.BindOp, [number], variable=name, extent=kernel.extent(Binding.GRID_X))
    kernel.substitute({_BLOCK_ID: var(name)})
    block.add_ops([kernel.block.detach_op(op) for op in list(kernel.block.ops)])


def _pack(kernels: Sequence[loop.KernelOp], block: Block) -> None:
    first = kernels[0]
    earlier = set(takewhile(lambda op: op is not first, block.ops))
    for buffer in (
        buffer for kernel in kernels for buffer in (*kernel.captured(), *kernel.private)
    ):
        _hoist(buffer.owner, first, earlier)
    starts = list(accumulate((kernel.extent(Binding.GRID_X) for kernel in kernels), initial=ZERO))
    threads = [pair for pair in first.launch.data if pair[0] in BLOCK]
    packed = loop.KernelOp.make(
        [b for kernel in kernels for b in kernel.private], location=first.location, **first.header()
    )
    packed.set(
        launch=((Binding.GRID_X, starts[-1]), *threads),
        reason=f"{len(kernels)} independent kernels share the launch",
    )
    _dispatch(packed.block, kernels, starts)
    block.insert_op_before(packed, first)
    for kernel in kernels:
        block.erase_op(kernel)


class PackKernels(ProgramPass):
    """Give independent kernels of one scheduler and block shape one grid, a range of it each."""

    name = "pack-kernels"
    level = "loop"

    def run(self, program: host.ProgramOp) -> None:
        if sum(isinstance(op, loop.KernelOp) for op in program.block.ops) < _FEWEST:
            return
        launches = list(_launches(program))
        if any(len(launch.kernels) >= _FEWEST for launch in launches):
            for launch in launches:
                if len(launch.kernels) > 1:
                    _pack(launch.kernels, program.block)
