"""What goes above a kernel: the types and functions that it mentions, and no others."""

import re
from collections.abc import Mapping

from fusermlir.backend_nvptx.emitter.indices import INDEX_HELPERS
from fusermlir.backend_nvptx.emitter.tiles import TILE_HELPERS
from fusermlir.scalars.cuda_helpers import HELPERS, device_function


def _ordering(name: str, ptx: str) -> str:
    return device_function(f"void {name}()", f'asm volatile("{ptx}" ::: "memory");')


def _special_register(name: str, register: str) -> str:
    body = f'int id;\nasm("mov.u32 %0, %%{register};" : "=r"(id));\nreturn id;'
    return device_function(f"int {name}()", body)


# The driver gives each cooperative launch a counter, so launches in flight share no state. The
# blocks' steps add up to its top bit, which flips with the last and leaves the others as they were.
_GRID_SYNC = """
__syncthreads();
if ((threadIdx.x | threadIdx.y | threadIdx.z) == 0) {
  u64 workspace;
  asm("{ .reg .u32 l, h; mov.u32 l, %%envreg2; mov.u32 h, %%envreg1; mov.b64 %0, {l, h}; }"
      : "=l"(workspace));
  const u32 others = gridDim.x * gridDim.y * gridDim.z - 1;
  const u32 step = blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000000u - others;
  u32 before, now;
  asm volatile("atom.add.release.gpu.u32 %0, [%1+4], %2;"
      : "=r"(before) : "l"(workspace), "r"(step) : "memory");
  do asm volatile("ld.acquire.gpu.u32 %0, [%1+4];" : "=r"(now) : "l"(workspace) : "memory");
  while ((int)(before ^ now) >= 0);
}
__syncthreads();
"""

_HARDWARE = {
    "grid_sync": device_function("void grid_sync()", _GRID_SYNC),
    "async_wait": _ordering("async_wait", "cp.async.wait_all;"),
    "cluster_id": _special_register("cluster_id", "clusterid.x"),
    "cluster_rank": _special_register("cluster_rank", "cluster_ctarank"),
    "cluster_arrive": _ordering("cluster_arrive", "barrier.cluster.arrive.relaxed;"),
    "cluster_wait": _ordering("cluster_wait", "barrier.cluster.wait;"),
    "cluster_sync": _ordering(
        "cluster_sync", "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"
    ),
    "await_previous": _ordering(
        "await_previous", "griddepcontrol.wait; griddepcontrol.launch_dependents;"
    ),
}

# Strings and comments are matched only to be skipped.
_IDENTIFIER = re.compile(r'"[^"\n]*"|//.*|\b([A-Za-z_]\w*)')


def prelude(code: str, generated: Mapping[str, str]) -> list[str]:
    """The lines that define what `code` mentions, each definition after those that it needs."""
    known = {**HELPERS, **INDEX_HELPERS, **_HARDWARE, **TILE_HELPERS, **generated}
    seen: set[str] = set()
    aliases: list[str] = []
    functions: list[str] = []

    def define_mentions(text: str) -> None:
        for name in _IDENTIFIER.findall(text):
            if name in known and name not in seen:
                seen.add(name)
                define_mentions(known[name])
                (functions if "\n" in known[name] else aliases).append(known[name])

    define_mentions(code)
    paragraphs = filter(None, ["\n".join(sorted(aliases)), *functions])
    return [line for paragraph in paragraphs for line in (*paragraph.split("\n"), "")]
