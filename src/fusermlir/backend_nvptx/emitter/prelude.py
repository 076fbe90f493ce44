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


_HARDWARE = {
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
