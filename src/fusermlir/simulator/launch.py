"""One launch of a kernel: the target's limits, then the threads in batches of whole clusters."""

from collections.abc import Mapping
from functools import partial

from xdsl.ir import SSAValue

from fusermlir.dialects import gpu
from fusermlir.dialects.atoms import WARPGROUP
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.host import program_of
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.tiles import SignalStatement
from fusermlir.dialects.types import buffer_of
from fusermlir.errors import FusionError
from fusermlir.simulator.indices import Indices
from fusermlir.simulator.memories import Global, SharedBytes
from fusermlir.simulator.races import RaceDetector
from fusermlir.simulator.report import SimulationError, Violation, cite
from fusermlir.simulator.roles import Roles
from fusermlir.simulator.signals import Events
from fusermlir.simulator.statements import Compiler, buffer_name
from fusermlir.simulator.storage import Storage, Window
from fusermlir.simulator.threads import Threads, settled

# Rows of this many lanes amortise Python, and still stay in cache.
BATCH_THREADS = 1 << 14
# What a batch may hold, counted in values, registers and cells of shared memory.
_BATCH_ELEMENTS = 1 << 24


def launch(
    kernel: gpu.KernelOp, windows: Mapping[SSAValue, Window], sizes: Mapping[str, int]
) -> None:
    extents = {dimension: int(n.evaluate(sizes)) for dimension, n in kernel.launch.data}
    if 0 in extents.values():
        return
    if min(extents.values(), default=1) < 0:
        raise SimulationError(f"kernel {kernel.title.data} cannot be launched: a negative extent")
    threads = Threads(extents)
    shared, batch = _plan_batches(kernel, threads, int(kernel.shared_bytes().evaluate(sizes)))
    _check_limits(kernel, extents, threads, shared.size)

    arguments = {name: int(value.evaluate(sizes)) for name, value in kernel.arguments.data}
    memories, roles = _global_memories(kernel, windows, threads), Roles(threads)
    signals = any(isinstance(op, SignalStatement) for op in kernel.body.walk())
    compiled = []
    for _ in range(-(-threads.per_block // WARPGROUP) if signals else 1):
        indices = Indices(kernel.index_bits.data)
        for name, value in arguments.items():
            indices.declare(name).bind(value)
        ids = {name: indices.declare(name) for name, _ in kernel.hardware_ranges()}
        compiler = Compiler(threads, indices, memories, shared, {**sizes, **arguments}, roles)
        compiled.append((compiler, ids, compiler.block(kernel.block)))
    try:
        for first in range(0, threads.total, batch):
            own, events = threads.begin(first, min(batch, threads.total - first)), Events()
            shared.begin()
            bodies = []
            for role, (compiler, ids, body) in enumerate(compiled):
                for name, variable in ids.items():
                    variable.bind(own[name])
                compiler.under_way.clear()
                compiler.tiles.begin(events)
                members = not signals or threads.lanes % threads.per_block // WARPGROUP == role
                bodies.append(partial(body, settled(members)))
            roles.run(bodies)
            threads.end()
    except Violation as violation:
        raise SimulationError(_explain(kernel, threads, violation)) from None
    # As on a GPU, the kernel has run on after its fault, and had to stay within bounds.
    for fault in (fault for compiler, _, _ in compiled for fault in compiler.faults):
        raise FusionError(describe(fault, fault.complaint.data))


def _explain(kernel: gpu.KernelOp, threads: Threads, violation: Violation) -> str:
    lines = [violation.complaint, f"  in kernel {kernel.title.data}"]
    if violation.lane is not None:
        lines[-1] += f", {threads.name(threads.first + int(violation.lane))}"
    if violation.op is not None:
        lines.append(f"  in {cite(violation.op)}")
    return "\n".join(lines)


def _plan_batches(kernel: gpu.KernelOp, threads: Threads, size: int) -> tuple[SharedBytes, int]:
    per_thread, cell = 1, 8
    for op in kernel.body.walk():
        per_thread += len(op.results)
        if isinstance(op, gpu.AllocOp):
            buffer = buffer_of(op.result)
            if buffer.space is Space.SHARED:
                cell = min(cell, buffer.dtype.itemsize)
            else:
                per_thread += buffer.numel.offset
    # The race detector keeps about eight numbers for a cell.
    per_cluster = per_thread * threads.per_cluster + 8 * size // cell * threads.blocks_per_cluster
    clusters = min(BATCH_THREADS // threads.per_cluster, _BATCH_ELEMENTS // per_cluster)
    batch = threads.total if kernel.cooperative.data else max(clusters, 1) * threads.per_cluster
    return SharedBytes(size, cell, threads), batch


def _check_limits(
    kernel: gpu.KernelOp, extents: dict[Binding, int], threads: Threads, shared: int
) -> None:
    target = program_of(kernel).target.data
    cluster = threads.blocks_per_cluster
    parameters = 8 * len(kernel.captured()) + kernel.index_bits.data // 8 * len(
        kernel.arguments.data
    )
    together = threads.total // threads.per_block * kernel.cooperative.data
    limits = (
        ("threads in a block", threads.per_block, target.threads_per_block),
        ("threads along block.z", extents.get(Binding.BLOCK_Z, 1), 64),
        ("bytes of shared memory", shared, target.shared_per_block),
        ("blocks in a cluster", cluster, target.cluster),
        ("blocks along grid.x", extents.get(Binding.GRID_X, 1) * cluster, 2**31 - 1),
        ("blocks along grid.y", extents.get(Binding.GRID_Y, 1), 65535),
        ("blocks along grid.z", extents.get(Binding.GRID_Z, 1), 65535),
        ("blocks that wait for each other", together, target.sms),
        ("bytes of parameters", parameters, 32764),
    )
    for what, count, limit in limits:
        if count > limit:
            raise SimulationError(
                f"kernel {kernel.title.data} cannot be launched: "
                f"it has {count} {what}, and {target.name} allows {limit}"
            )


def _global_memories(
    kernel: gpu.KernelOp, windows: Mapping[SSAValue, Window], threads: Threads
) -> dict[SSAValue, Global]:
    races: dict[Storage, RaceDetector] = {}
    for op in kernel.body.walk():
        for access in op.accesses() if isinstance(op, MemoryOp) else ():
            if access.writes and access.buffer in windows:
                storage = windows[access.buffer].storage
                if not storage.bytes.flags.writeable:
                    raise FusionError(describe(op, "an input that is updated is read-only"))
                races.setdefault(storage, RaceDetector(storage.cells, threads))
    return {
        buffer: Global(
            buffer_name(buffer), windows[buffer], threads, races.get(windows[buffer].storage)
        )
        for buffer in kernel.captured()
    }
