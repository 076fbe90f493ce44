"""A bitonic sort of the registers of some threads.

Element `e` of thread `t` has the position `t*count + e`. Sorted runs are merged in pairs: each
position meets its mirror image in the pair, and then those that differ from it in one bit, from the
highest down. The lower position always keeps the lesser key.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from fusermlir.analysis.names import Names
from fusermlir.dialects import loop
from fusermlir.dialects.hardware import Shuffle, Space
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import Expr, ExprLike, call, const, equal
from fusermlir.passes.loop.expand_collectives.thread_groups import ThreadGroups, joined


def sort_network(build: Builder, keys: SSAValue, threads: ThreadGroups, names: Names) -> None:
    _Network(build, keys, threads, names).run()


def _bits(count: Expr) -> int:
    return count.offset.bit_length() - 1


class _Network:
    def __init__(self, build: Builder, keys: SSAValue, threads: ThreadGroups, names: Names) -> None:
        self._build, self._keys, self._group = build, keys, threads.group
        self._count, self._thread = buffer_of(keys).numel, joined([threads.lane, threads.warp])
        self._lane_bits = _bits(threads.lane.extent)
        self._level, self._element = names.fresh("level"), names.fresh("element")
        self._shared: SSAValue | None = None

    def run(self) -> None:
        own, lanes = _bits(self._count), self._lane_bits
        for bits in range(1, own + 1):
            self._within(const(1 << bits - 1), mirrored=True)
            self._halve_within(bits - 1)
        for bits in range(1, _bits(self._thread.extent) + 1):
            self._across(const(1 << bits - 1), bits > lanes, mirrored=True)
            for top, bottom in ((bits - 1, lanes), (min(bits - 1, lanes), 0)):
                if top > bottom:
                    with self._build.unrolled(self._level, top - bottom) as level:
                        self._across(call("pow2", top - 1 - level), top > lanes)
            self._halve_within(own)

    def _halve_within(self, bits: int) -> None:
        if bits:
            with self._build.unrolled(self._level, bits) as level:
                self._within(call("pow2", bits - 1 - level))

    def _load(self, buffer: SSAValue, at: Expr) -> SSAValue:
        return self._build.load(buffer, (at,), flat=True)

    def _store(self, value: SSAValue, buffer: SSAValue, at: Expr) -> None:
        self._build.store(value, buffer, (at,), flat=True)

    def _within(self, half: Expr, *, mirrored: bool = False) -> None:
        """Order the pairs of a thread's elements that lie in the two halves of a run."""
        with self._build.unrolled(self._element, self._count // 2) as pair:
            low = pair + pair // half * half
            ends = low, call("xor", low, _mask(half, mirrored))
            keys = [self._load(self._keys, at) for at in ends]
            for function, at in zip(("lesser_key", "greater_key"), ends, strict=True):
                self._store(self._build(function, *keys), self._keys, at)

    def _across(self, half: Expr, through_memory: bool, *, mirrored: bool = False) -> None:
        """The same, where the halves are `half` threads long."""
        build, mask, thread = self._build, _mask(half, mirrored), self._thread.at
        theirs = build.alloc("theirs", dtype_of(self._keys), [self._count], Space.REGISTER)
        if through_memory:
            with build.unrolled(self._element, self._count) as at:
                self._store(self._load(self._keys, at), self._slots(), self._slot(at, thread))
        with build.unrolled(self._element, self._count) as at:
            wanted = self._count - 1 - at if mirrored else at
            if through_memory:
                key = self._load(self._slots(), self._slot(wanted, call("xor", thread, mask)))
            else:
                mine = self._load(self._keys, wanted)
                key = build.add(loop.ShuffleOp, [mine], mode=Shuffle.XOR, lane=mask).result
            self._store(key, theirs, at)
        is_low = build.test((equal(thread // half % 2, 0),))
        with build.unrolled(self._element, self._count) as at:
            mine, other = self._load(self._keys, at), self._load(theirs, at)
            takes = build("eq", build("lt", other, mine), is_low)
            self._store(build("where", takes, other, mine), self._keys, at)

    def _slots(self) -> SSAValue:
        if self._shared is None:
            size = self._count * self._group.extent * self._thread.extent
            top = Builder(self._keys.owner, self._build.location)
            self._shared = top.alloc("exchange", dtype_of(self._keys), [size], Space.SHARED)
        return self._shared

    def _slot(self, element: ExprLike, thread: Expr) -> Expr:
        return (self._group.extent * element + self._group.at) * self._thread.extent + thread


def _mask(half: Expr, mirrored: bool) -> Expr:
    return half * 2 - 1 if mirrored else half
