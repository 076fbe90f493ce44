"""Writes reductions and scans across threads out as shuffles and slots in memory.

Each is a generator that builds its code, and yields where its threads must meet. Neighbours are
advanced in turn, so `insert-syncs` finds that one barrier serves them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.loop.scopes import around
from fusermlir.analysis.names import Names, names_in_use
from fusermlir.dialects import host, loop
from fusermlir.dialects.base import describe, named
from fusermlir.dialects.hardware import GRID, Binding, Shuffle, Space
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.target import WARP
from fusermlir.dialects.types import buffer_of, buffer_type, dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import (
    ONE,
    ZERO,
    Expr,
    Facts,
    Guard,
    Index,
    at_least,
    below,
    call,
    ceil_div,
    const,
    equal,
    maximum,
    var,
)
from fusermlir.passes.base import LoopPass
from fusermlir.passes.loop.expand_collectives.sorting import sort_network
from fusermlir.passes.loop.expand_collectives.thread_groups import (
    Digit,
    ThreadGroups,
    hardware_digit,
    joined,
    only_first_thread_uses,
)
from fusermlir.scalars.combiners import COMBINERS, Combiner

State = Sequence[SSAValue]
_ALONE = Digit(ZERO, ONE)
# Up to this many partial results, every warp sends its own to all blocks of a cluster. Beyond, a
# block merges its warps' first, which costs a barrier and saves shared memory.
_MOST_PUBLISHED = 512
_READ_IN_TURN = 4  # partial sums that a thread reads faster than lanes could share them out
_SCANNED_IN_TURN = 8  # the same for a scan, whose threads read half of them on average


class _Expansion:
    def __init__(
        self, op: loop.Collective, kernel: loop.KernelOp, facts: Facts, block: Block
    ) -> None:
        self._op, self._kernel, self._state = op, kernel, list(op.state)
        self._combiner = COMBINERS[op.combiner.data]
        self._joined = (*op.dimensions.data, *op.alike.data)
        self._threads = ThreadGroups.of(kernel, self._joined, facts)
        self._block, self._team = (
            joined(hardware_digit(kernel, d) for d in GRID if (d in self._joined) is merged)
            for merged in (True, False)
        )
        self._build = Builder(block, op.location)
        names = Names(names_in_use(op))
        self._level, self._turn = names.fresh("level"), names.fresh("turn")
        self._elements = [(names.fresh("element"), n) for n in shape_of(self._state[0])]

    def steps(self) -> Iterator[None]:
        if isinstance(self._op, loop.SortOp):
            return self._sort()
        if isinstance(self._op, loop.ScanOp):
            return self._across_the_grid() if self._op.joins_the_grid else self._scan()
        return chain(() if self._op.alike.data else self._reduce(), self._across_the_grid())

    def _reduce(self) -> Iterator[None]:
        lane, _, warp, group = self._threads
        across = Binding.CLUSTER_X in self._op.dimensions.data
        rank = hardware_digit(self._kernel, Binding.CLUSTER_X) if across else _ALONE
        with self._each_element() as at:
            self._butterfly(self._combiner, self._state, at, lane.extent.offset)
        published = group.extent * warp.extent * rank.extent * buffer_of(self._state[0]).numel
        if rank.extent is not ONE and not published.terms and published.offset <= _MOST_PUBLISHED:
            yield from self._exchange(joined([warp, rank]), lane, rank.extent)
            return
        yield from self._exchange(warp, lane, ONE, last=rank.extent * self._block.extent is ONE)
        yield from self._exchange(rank, joined([lane, warp]), rank.extent)

    def _across_the_grid(self) -> Iterator[None]:
        """Each block publishes its result, and merges all, or the earlier, in the same order."""
        block, scans = self._block, isinstance(self._op, loop.ScanOp)
        if block.extent is ONE and not scans:
            return
        slots, (lane, _, warp, _) = self._slots(block.extent, Space.GLOBAL), self._threads
        first = (equal(joined([lane, warp]).at, 0),)
        with self._each_element() as at:
            slot = self._slot(slots, at, block.at)
            self._store(self._load(self._state, at), slots, slot, first)
        yield
        with self._each_element() as at:
            self._merge_slots(slots, self._state, at, block, "grid", earlier=scans)

    @contextmanager
    def _each_element(self) -> Iterator[Index]:
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self._build.unrolled(*pair)) for pair in self._elements)

    def _load(self, buffers: State, at: Index) -> State:
        return [self._build.load(buffer, at) for buffer in buffers]

    def _store(self, values: State, buffers: State, at: Index, guard: Guard = ()) -> None:
        for value, buffer in zip(values, buffers, strict=True):
            self._build.store(value, buffer, at, guard)

    def _shuffle(self, values: State, mode: Shuffle, lane: Expr) -> State:
        moved = (self._build.add(loop.ShuffleOp, [v], mode=mode, lane=lane).result for v in values)
        return [named(value, "other") for value in moved]

    def _butterfly(
        self, combiner: Combiner, buffers: State, at: Index, lanes: int, level: str = "warp"
    ) -> None:
        """Leave the merge of `lanes` neighbours in each of them, the same to the bit."""
        build = self._build
        if lanes == 1:
            return
        if combiner.two_pass is not None:

            def reduce(name: str, state: State, role: str) -> SSAValue:
                if name == "sample":  # lanes fill up from the first
                    return self._of_first_lane(state[:1], lanes)[0]
                held = build.alloc(f"{level}_{role}", dtype_of(state[0]), (), Space.REGISTER)
                build.store(state[0], held, ())
                self._butterfly(COMBINERS[name], [held], (), lanes)
                return build.load(held, ())

            merged = combiner.two_pass(build, reduce, self._load(buffers, at))
            for value, role in zip(merged, combiner.state, strict=True):
                named(value, None if isinstance(value.owner, loop.LoadOp) else f"{level}_{role}")
            self._store(merged, buffers, at)
            return
        with build.unrolled(self._level, lanes.bit_length() - 1) as bit:
            mine = self._load(buffers, at)
            theirs = self._shuffle(mine, Shuffle.XOR, call("pow2", bit) * self._threads.stride)
            self._store(combiner.merge(build, mine, theirs), buffers, at)
        if not combiner.symmetric:
            self._store(self._of_first_lane(self._load(buffers, at), lanes), buffers, at)

    def _of_first_lane(self, values: State, lanes: int) -> State:
        own = self._threads.lane.at % lanes
        return self._shuffle(values, Shuffle.XOR, own * self._threads.stride)

    def _slots(self, parts: Expr, space: Space = Space.SHARED) -> State:
        """Memory for `parts` results of each group. A loop's steps take turns with two."""
        on_host = space is Space.GLOBAL
        first = self._kernel if on_host else next(iter(self._kernel.block.ops))
        top = Builder(first, self._op.location)
        shape = [self._team.extent] * on_host + [const(2)] * len(self._parity())
        shape += [
            *(n for _, n in self._elements),
            *self._ordered(parts, self._threads.group.extent),
        ]
        kind = host.AllocOp if on_host else loop.AllocOp
        return [
            named(
                top.add(kind, (), [buffer_type(dtype_of(part), shape, space)]).results[0],
                f"{part.name_hint or role}_parts",
            )
            for part, role in zip(self._state, self._combiner.state, strict=True)
        ]

    def _parity(self) -> Index:
        loops = [outer for outer in around(self._op) if isinstance(outer, loop.ForOp)]
        return tuple(var(outer.variable.data) % 2 for outer in loops[:1])

    def _ordered(self, part: Expr, group: Expr) -> Index:
        """Whichever runs along `block.x` goes last, so that a warp meets no bank twice."""
        return (group, part) if Binding.BLOCK_X in self._joined else (part, group)

    def _slot(self, slots: State, at: Index, part: Expr) -> Index:
        team = [self._team.at] * (buffer_of(slots[0]).space is Space.GLOBAL)
        return (*team, *self._parity(), *at, *self._ordered(part, self._threads.group.at))

    def _exchange(
        self, part: Digit, twin: Digit, peers: Expr, *, last: bool = True
    ) -> Iterator[None]:
        """Merge the `part`s through shared memory. `twin` counts the threads that hold each."""
        if part.extent is ONE:
            return
        build, slots = self._build, self._slots(part.extent)
        twin = twin if not twin.extent.terms else Digit(twin.at * peers, ONE)
        with (
            self._each_element() as at,
            build.unrolled(self._turn, ceil_div(peers, twin.extent)) as turn,
        ):
            peer = turn * twin.extent + twin.at
            for value, slot in zip(self._load(self._state, at), slots, strict=True):
                if peers is ONE:
                    build.store(value, slot, self._slot(slots, at, part.at), (equal(twin.at, 0),))
                else:
                    build.store(
                        value,
                        slot,
                        self._slot(slots, at, part.at),
                        (below(peer, peers),),
                        peer=peer,
                    )
        yield
        outer, threads = build.block, self._threads
        alone = self._readers(part.extent) == 1
        whole_warps = alone or threads.stride * threads.lane.extent.offset == WARP
        if (
            last
            and whole_warps
            and threads.warp.extent is not ONE
            and only_first_thread_uses(self._op)
        ):
            build.block = build.add(loop.IfOp, guard=(equal(threads.warp.at, 0),)).then.block
        with self._each_element() as at:
            self._merge_slots(slots, self._state, at, part, "block" if peers is ONE else "cluster")
        build.block = outer

    def _readers(self, parts: Expr, in_turn: int = _READ_IN_TURN) -> int:
        """How many lanes share out the reading of so many slots."""
        count = parts.constant
        if not count or (count <= in_turn and len(self._state) == 1):
            return 1
        return min(self._threads.lane.extent.offset, 1 << (count - 1).bit_length())

    def _merge_slots(
        self, slots: State, into: State, at: Index, own: Digit, level: str, *, earlier: bool = False
    ) -> None:
        """Merge them all, or only those that are `earlier` than the thread's `own`."""
        count = maximum(own.extent - 1, 1) if earlier else own.extent
        lanes = self._readers(count, _SCANNED_IN_TURN if earlier else _READ_IN_TURN)
        end = own.at if earlier else count
        self._gather(slots, into, at, self._threads.lane.at % lanes, lanes, count, end)
        self._butterfly(self._combiner, into, at, lanes, level)

    def _gather(
        self, slots: State, into: State, at: Index, first: Expr, step: int, count: Expr, end: Expr
    ) -> None:
        """Merge every `step`th of `count` slots from `first` on, as far as `end`."""
        build = self._build

        def read(part: Expr) -> State:
            guard = (below(part, end),)
            values = [build.load(slot, self._slot(slots, at, part), guard) for slot in slots]
            return self._or_identity(values, guard, zeroed=True)

        self._store(read(first), into, at)
        with build.unrolled(self._turn, ceil_div(count, step) - 1) as turn:
            merged = self._combiner.merge(
                build, self._load(into, at), read(first + (turn + 1) * step)
            )
            self._store(merged, into, at)

    def _or_identity(self, values: State, guard: Guard, *, zeroed: bool = False) -> State:
        build, identity = self._build, self._combiner.identity(dtype_of(values[0]))
        return [
            value
            if zeroed and neutral == 0
            else build("where", build.test(guard), value, build.constant(neutral, value))
            for value, neutral in zip(values, identity, strict=True)
        ]

    def _sort(self) -> Iterator[None]:
        sort_network(self._build, self._state[0], self._threads, Names(names_in_use(self._op)))
        yield

    def _scan(self) -> Iterator[None]:
        build, state, merge = self._build, self._state, self._combiner.merge
        lane, stride, warp, _ = self._threads
        slots = self._slots(warp.extent) if warp.extent is not ONE else ()
        with self._each_element() as at:
            with build.unrolled(self._level, lane.extent.offset.bit_length() - 1) as level:
                mine, distance = self._load(state, at), call("pow2", level)
                merged = merge(build, self._shuffle(mine, Shuffle.UP, distance * stride), mine)
                self._store(merged, state, at, (at_least(lane.at, distance),))
            inclusive = self._load(state, at)
            if slots:
                self._store(
                    inclusive,
                    slots,
                    self._slot(slots, at, warp.at),
                    (equal(lane.at, lane.extent - 1),),
                )
            before = (
                self._shuffle(inclusive, Shuffle.UP, const(stride))
                if lane.extent is not ONE
                else inclusive
            )
            if self._op.combiner.data == "sum":  # from zero, as a loop: -0.0 sums to 0.0
                before = [build("add", before[0], build.constant(0, before[0]))]
            self._store(self._or_identity(before, (at_least(lane.at, 1),)), state, at)
        if slots:
            yield
            earlier = [
                build.alloc("earlier", dtype_of(v), shape_of(v), Space.REGISTER) for v in state
            ]
            with self._each_element() as at:
                self._merge_slots(slots, earlier, at, warp, "block", earlier=True)
                self._store(merge(build, self._load(earlier, at), self._load(state, at)), state, at)


def _neighbours(ops: list[loop.Collective]) -> list[list[loop.Collective]]:
    runs: list[list[loop.Collective]] = []
    for op in ops:
        follows = runs and runs[-1][-1] is op.prev_op
        if follows and all(set(op.state).isdisjoint(other.state) for other in runs[-1]):
            runs[-1].append(op)
        else:
            runs.append([op])
    return runs


class ExpandCollectives(LoopPass):
    """Replace each collective by shuffles within a warp and shared slots between warps and blocks.

    The blocks of a cooperative grid meet in a workspace. It places no barrier: `insert-syncs` does.
    """

    name = "expand-collectives"

    def run_on(self, kernel: loop.KernelOp, facts: Facts) -> None:
        ops = list(kernel.body.walk())
        collectives = [op for op in ops if isinstance(op, loop.Collective)]
        if collectives and any(
            isinstance(op, loop.ForOp) and op.binding.data.is_hardware for op in ops
        ):
            complaint = "expand-collectives needs a launch shape: run mask-thread-extents first"
            raise FusionError(describe(kernel, complaint))
        facts = facts.with_ranges(kernel.hardware_ranges())
        for run in _neighbours(collectives):
            code = Block()
            list(zip_longest(*(_Expansion(op, kernel, facts, code).steps() for op in run)))
            Builder(code).insert_before(run[0])
            for op in run:
                Rewriter.erase_op(op)
