"""What a GPU can do, as data. Heuristics read these figures and no others."""

import re
from dataclasses import dataclass, replace

from fusermlir.errors import FusionError

OLDEST_ARCH = 80
WARP = 32
WIDEST_ACCESS = 16  # bytes
SECTOR = 32  # bytes that memory moves at least
LINE = 128  # bytes: a cache line, and all the banks of shared memory


@dataclass(frozen=True)
class Target:
    arch: int  # 90 for sm_90
    sms: int
    shared_per_block: int  # bytes, opted in
    shared_per_sm: int
    l2: int  # bytes
    threads_per_sm: int = 2048
    registers_per_sm: int = 65536
    threads_per_block: int = 1024
    cluster: int = 1  # the most blocks in a portable cluster; 1 without clusters

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def cluster_sizes(self) -> list[int]:
        return [1 << k for k in range(self.cluster.bit_length())]

    def resident_clusters(self, size: int) -> int:
        """How many fit at one block to a multiprocessor. None spans two groups of 16 to 18."""
        return self.sms // size if size <= 2 else max(self.sms // 18 * (16 // size), 1)

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be set up while the one before it ends."""
        return self.arch >= 90


_KB, _MB = 1 << 10, 1 << 20
_A100 = Target(80, 108, 163 * _KB, 164 * _KB, 40 * _MB)
_H100 = Target(90, 132, 227 * _KB, 228 * _KB, 50 * _MB, cluster=8)
_SMALL = Target(86, 84, 99 * _KB, 100 * _KB, 6 * _MB, threads_per_sm=1536)

# A well-known card of each architecture. A live device's own figures replace these.
TARGETS = {
    target.name: target
    for target in (
        _A100,
        _SMALL,
        replace(_A100, arch=87, sms=16, l2=4 * _MB, threads_per_sm=1536),
        replace(_SMALL, arch=88),
        replace(_SMALL, arch=89, sms=128, l2=72 * _MB),
        _H100,
        replace(_H100, arch=100, sms=148, l2=126 * _MB),
        replace(_H100, arch=103, sms=148, l2=126 * _MB),
        replace(_H100, arch=110, sms=20, l2=32 * _MB, threads_per_sm=1536),
        replace(_SMALL, arch=120, sms=170, l2=96 * _MB, cluster=8),
        replace(_SMALL, arch=121, sms=48, l2=24 * _MB, cluster=8),
    )
}
DEFAULT_TARGET = _H100


def target_named(target: object) -> Target:
    """Any `sm_N` from sm_80 on. One that is not in `TARGETS` is like the latest before it."""
    if isinstance(target, Target):
        return target
    match = re.fullmatch(r"sm_([0-9]{2,9})", target) if isinstance(target, str) else None
    if match is None or (arch := int(match[1])) < OLDEST_ARCH:
        raise FusionError(
            f"target must be one of {', '.join(TARGETS)} or a later sm_N, got {target!r}"
        )
    return replace([known for known in TARGETS.values() if known.arch <= arch][-1], arch=arch)
