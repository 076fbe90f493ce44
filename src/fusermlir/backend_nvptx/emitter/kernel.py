"""A whole kernel: its prelude, signature, hardware ids and body."""

from fusermlir.backend_nvptx.emitter.body import Body, Line, hint_of
from fusermlir.backend_nvptx.emitter.buffers import Buffers
from fusermlir.backend_nvptx.emitter.indices import Indices
from fusermlir.backend_nvptx.emitter.names import Names, comment, entry_point
from fusermlir.backend_nvptx.emitter.prelude import prelude
from fusermlir.backend_nvptx.emitter.tiles import Tiles
from fusermlir.dialects.gpu import AllocOp, KernelOp
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding
from fusermlir.dialects.host import program_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.tiles import RING_BOUNDARY, tensor_maps
from fusermlir.index import ONE, product

_BUILT_IN_IDS = {
    Binding.GRID_X: "blockIdx.x",
    Binding.GRID_Y: "blockIdx.y",
    Binding.GRID_Z: "blockIdx.z",
    Binding.CLUSTER_X: "0",
    Binding.BLOCK_X: "threadIdx.x",
    Binding.BLOCK_Y: "threadIdx.y",
    Binding.BLOCK_Z: "threadIdx.z",
}
_CLUSTER_IDS = {
    **_BUILT_IN_IDS,
    Binding.GRID_X: "cluster_id()",
    Binding.CLUSTER_X: "cluster_rank()",
}


def kernel_lines(kernel: KernelOp) -> list[Line]:
    names, indices = Names(), Indices(kernel.index_bits.data)
    buffers = Buffers(kernel, indices)
    arguments = [name for name, _ in kernel.arguments.data]
    for variable in (*(name for name, _ in kernel.hardware_ranges()), *arguments):
        indices.identifiers[variable] = names.claim(variable)
    parameters = []
    for buffer in kernel.captured():
        buffers.identifiers[buffer] = names.claim(hint_of(buffer, "buffer"))
        parameters.append(buffers.parameter(buffer))
    parameters += [f"const {indices.type} {indices.identifiers[name]}" for name in arguments]

    tiled = Tiles(kernel, names.claim("tensor_maps"), indices, buffers)
    body = Body(names, indices, buffers, tiled)
    body.print_block(kernel.block)
    if body.faults:
        parameters.append(f"volatile int* {body.fault_flag}")
    parameters += tiled.parameters()

    head = [*_notes(kernel), *_signature(kernel, parameters), *_hardware_ids(kernel, indices)]

    if any(isinstance(op, AllocOp) and op.offset is not None for op in kernel.body.walk()):
        boundary = RING_BOUNDARY if tiled.parameters() else WIDEST_ACCESS
        head.append(f"  extern __shared__ __align__({boundary}) u8 {body.shared_memory}[];")
    lines = [*map(Line, head), *body.lines, Line("}")]
    return [*map(Line, prelude("\n".join(line.text for line in lines), buffers.helpers)), *lines]


def _notes(kernel: KernelOp) -> list[str]:
    why = ": ".join(note.data for note in (kernel.scheduler, kernel.reason) if note is not None)
    launch = ", ".join(f"{dimension} = {extent}" for dimension, extent in kernel.launch.data)
    return [comment(note) for note in (why, launch) if note]


def _signature(kernel: KernelOp, parameters: list[str]) -> list[str]:
    title = entry_point(kernel.title.data)
    attributes = f"__launch_bounds__({_launch_bounds(kernel)})"
    cluster = kernel.extent(Binding.CLUSTER_X).constant
    if cluster is not None and cluster > 1:
        attributes += f" __cluster_dims__({cluster}, 1, 1)"
    listed = ",".join(f"\n    {parameter}" for parameter in parameters)
    return f'extern "C" __global__ void {attributes} {title}({listed}) {{'.split("\n")


def most_threads(kernel: KernelOp) -> int:
    """Without a bound the assembler could take more registers than a large block may have."""
    threads = product(kernel.extent(dimension) for dimension in BLOCK)
    if not threads.terms:
        return max(threads.offset, 1)
    program = program_of(kernel)
    most = min(program.facts().bounds(threads)[1], program.target.data.threads_per_block)
    return max(int(most), 1)


def _launch_bounds(kernel: KernelOp) -> str:
    return f"{most_threads(kernel)}" + (f", {kernel.occupancy.data}" if kernel.occupancy else "")


def _hardware_ids(kernel: KernelOp, indices: Indices) -> list[str]:
    sources = _BUILT_IN_IDS if kernel.extent(Binding.CLUSTER_X) is ONE else _CLUSTER_IDS
    if tensor_maps(kernel):  # the assembler must see that a warp never parts over its role
        sources = sources | {Binding.BLOCK_Z: "__shfl_sync(0xffffffff, threadIdx.z, 0)"}
    return [
        f"  const {indices.type} {indices.identifiers[variable]} = {sources[dimension]};"
        for dimension, _ in kernel.launch.data
        if (variable := HARDWARE_IDS[dimension]) in indices.mentioned
    ]
