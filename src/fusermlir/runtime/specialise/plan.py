"""The host side of a compiled program as plain data: all that running it on a GPU takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from fusermlir.backend_nvptx.emitter.names import entry_point
from fusermlir.dialects import gpu, host
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import BLOCK, GRID, Binding, Space
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.tiles import tensor_maps
from fusermlir.dialects.types import buffer_of
from fusermlir.errors import FusionError
from fusermlir.index import ZERO, Condition, Expr, Guard, Index, equal, product
from fusermlir.passes.base import refuse_foreign
from fusermlir.runtime.specialise.signature import Signature, parameter_of
from fusermlir.scalars.dtypes import DType, Number


class Buffer(NamedTuple):
    """An input, an allocation or a call's result, or a view of one. Buffers go by their number."""

    dtype: DType
    shape: Index
    strides: Index
    storage: int  # the buffer whose memory it is: itself, unless it is a view
    offset: Expr  # into that memory, in bytes
    by_value: bool


class Input(NamedTuple):
    buffer: int
    position: int


class Allocate(NamedTuple):
    buffer: int


class Call(NamedTuple):
    function: str
    options: tuple[tuple[str, Number], ...]
    operands: tuple[int, ...]
    results: tuple[int, ...]


class Launch(NamedTuple):
    name: str
    scheduler: str | None
    reason: str | None
    cut: str | None
    grid: Index  # in blocks
    block: Index
    cluster: Expr
    shared_bytes: Expr
    operands: tuple[int, ...]
    arguments: Index
    faults: tuple[str, ...]  # by the number that the kernel stores, less 1
    early: bool  # it begins by waiting for the kernel before it
    maps: tuple[tuple[int, int], ...] = ()  # the buffers that tiles are copied from, and their rows
    cooperative: bool = False


Step: TypeAlias = Input | Allocate | Call | Launch


class Plan(NamedTuple):
    assumed: Guard  # what must hold of the sizes, given arguments that fit the source's signature
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    updated: tuple[int, ...]  # the positions of the inputs that kernels write

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def plan_of(program: host.ProgramOp, source: Signature) -> Plan:
    numbers: dict[SSAValue, int] = {}
    buffers: list[Buffer] = []
    steps: list[Step] = []
    results: tuple[int, ...] = ()

    def numbered(values: Iterable[SSAValue]) -> tuple[int, ...]:
        return tuple(numbers[value] for value in values)

    refuse_foreign(program.walk(), "the runtime")
    for op in program.block.ops:
        if op.dialect_name() not in ("fuser", "fgpu"):
            raise FusionError(f"the passes stopped short of the gpu level: they left {op.name}")
        for result in op.results:
            dtype, shape, strides, space, _ = buffer_of(result)
            storage, offset = len(buffers), ZERO
            if isinstance(op, host.ViewOp):
                base = buffers[numbers[op.source]]
                storage, offset = base.storage, base.offset + op.offset.data * dtype.itemsize
            numbers[result] = len(buffers)
            buffers.append(Buffer(dtype, shape, strides, storage, offset, space is Space.PARAM))
        if isinstance(op, host.InputOp):
            steps.append(Input(numbers[op.result], op.position.data))
        elif isinstance(op, host.AllocOp):
            steps.append(Allocate(numbers[op.result]))
        elif isinstance(op, host.CallOp):
            operands, made = numbered(op.inputs), numbered(op.outputs)
            steps.append(Call(op.function.data, op.options.data, operands, made))
        elif isinstance(op, gpu.KernelOp):
            maps = tuple((numbers[buffer], rows) for buffer, rows in tensor_maps(op))
            steps.append(_launch(op, numbered(op.captured()))._replace(maps=maps))
        elif isinstance(op, host.ReturnOp):
            results = numbered(op.buffers)
    assumed = (*program.assumed.data, *_respellings(program, source))
    return Plan(assumed, tuple(buffers), tuple(steps), results, _updated(program))


def _launch(kernel: gpu.KernelOp, operands: tuple[int, ...]) -> Launch:
    x, y, z = map(kernel.extent, GRID)
    cluster = kernel.extent(Binding.CLUSTER_X)
    notes = (kernel.scheduler, kernel.reason, kernel.cut)
    scheduler, reason, cut = (None if note is None else note.data for note in notes)
    faults = (op for op in kernel.body.walk() if isinstance(op, gpu.FaultOp))
    return Launch(
        entry_point(kernel.title.data),
        scheduler,
        reason,
        cut,
        grid=(x * cluster, y, z),
        block=tuple(map(kernel.extent, BLOCK)),
        cluster=cluster,
        shared_bytes=kernel.shared_bytes(),
        operands=operands,
        arguments=tuple(expr for _, expr in kernel.arguments.data),
        faults=tuple(describe(op, op.complaint.data) for op in faults),
        early=kernel.starts_early,
        cooperative=kernel.cooperative.data,
    )


def _respellings(program: host.ProgramOp, source: Signature) -> Iterator[Condition]:
    """Passes may rewrite an input's type. It must still describe the argument."""
    for final in filter(None, map(parameter_of, program.block.ops)):
        first = source.parameters[final.position]
        pairs = list(zip(final.shape, first.shape, strict=True))
        if final.equals is not None and first.equals is not None:
            pairs.append((final.equals, first.equals))
        yield from (equal(new, old) for new, old in pairs if new is not old)
        for extent, new, old in zip(first.shape, final.strides, first.strides, strict=True):
            if new is not old:  # strides are free where the extent is 1 or the tensor empty
                yield equal((new - old) * (extent - 1) * product(first.shape), 0)


def _updated(program: host.ProgramOp) -> tuple[int, ...]:
    owners = (
        host.storage_of(access.buffer).owner
        for op in program.walk()
        if isinstance(op, MemoryOp)
        for access in op.accesses()
        if access.writes
    )
    return tuple(sorted({op.position.data for op in owners if isinstance(op, host.InputOp)}))
