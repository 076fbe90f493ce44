"""Compiles the statements on tiles and tensor cores, for one role. It reads the table of atoms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import tiles
from fusermlir.dialects.atoms import ATOMS, MatrixAtom
from fusermlir.dialects.effects import Effect
from fusermlir.dialects.target import LINE, WARP, WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import Index, dot
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator.indices import Indices
from fusermlir.simulator.memories import Addressed, Global, Registers, Shared, SharedBytes, Site
from fusermlir.simulator.report import Violation
from fusermlir.simulator.roles import Roles
from fusermlir.simulator.signals import Events, Signal
from fusermlir.simulator.threads import Integers, Mask, Threads, both, first_lane, settled

Step: TypeAlias = Callable[[Mask], None]
_TF32 = np.uint32(0xFFFFE000)


@dataclass
class _Group:
    """Asynchronous work that one wait ends."""

    events: int = 0
    registers: set[Registers] = field(default_factory=set)
    endings: list[Callable[[], None]] = field(default_factory=list)


def _swizzle(places: Array) -> Array:
    """Where the hardware keeps the byte that would lie at each place."""
    return np.asarray(places ^ (places >> 3 & 0x70))


def _as_read(values: Array, dtype: DType) -> Array:
    if dtype is DType.F32:
        values = (values.view(np.uint32) & _TF32).view(np.float32)
    return values.astype(np.float64)


class TileCompiler:
    def __init__(
        self,
        threads: Threads,
        indices: Indices,
        memories: Mapping[SSAValue, Addressed | Registers],
        shared: SharedBytes,
        roles: Roles,
    ) -> None:
        self._threads, self._indices, self._memories = threads, indices, memories
        self._shared, self._roles = shared, roles

    def begin(self, events: Events) -> None:
        """A batch."""
        self._events, self._knowing, self._has_begun = events, 0, False
        self._atoms, self._copies = [_Group()], [_Group()]

    def statement(self, op: Operation) -> Step:
        match op:
            case tiles.MmaOp():
                return self._mma(op)
            case tiles.MmaBeginOp():
                return lambda mask: setattr(self, "_has_begun", True)
            case tiles.MmaWaitOp():
                return lambda mask: self._wait(self._atoms, op.leaving.data)
            case tiles.AsyncGroupOp():
                return lambda mask: self._wait(self._copies, op.leaving.data)
            case tiles.AsyncFillOp():
                return self._fill(op)
            case tiles.LoadMatricesOp():
                return self._load_matrices(op)
            case tiles.RoundPairsOp():
                return self._round_pairs(op)
            case tiles.TileCopyOp():
                return self._tile_copy(op)
            case tiles.SignalStatement():
                return self._signal(op)
        return lambda mask: None  # registers are not scarce here

    def _wait(self, groups: list[_Group], leaving: int) -> None:
        while len(groups) > leaving:
            group = groups.pop(0)
            self._knowing |= group.events
            for ending in group.endings:
                ending()
            for registers in group.registers:
                registers.is_lent = any(registers in later.registers for later in groups)
        groups.append(_Group())
        self._has_begun &= groups is not self._atoms

    def _lanes(self, mask: Mask) -> Array:
        return self._threads.lanes if mask is True else np.flatnonzero(mask)

    def _together(self, mask: Mask, size: int) -> Array:
        """The running lanes, a row for each warp or warpgroup."""
        lanes = self._lanes(mask)
        starts = lanes[::size] % self._threads.per_block
        if (
            lanes.size % size
            or (starts % size).any()
            or (lanes[size - 1 :: size] - lanes[::size] >= size).any()
        ):
            raise Violation(f"divergent: only some of {size} threads reach it", first_lane(mask))
        return lanes.reshape(-1, size)

    def _each(self, values: Integers, lanes: Array) -> Array:
        return np.broadcast_to(values, self._threads.lanes.shape)[lanes]

    def _shared_buffer(self, buffer: SSAValue) -> Shared:
        memory = self._memories[buffer]
        assert isinstance(memory, Shared)
        return memory

    def _registers(self, buffer: SSAValue) -> Registers:
        memory = self._memories[buffer]
        assert isinstance(memory, Registers)
        return memory

    def _offset(self, ring: SSAValue, place: Index) -> Callable[[Mask], Integers]:
        return self._indices.value(dot(place, buffer_of(ring).strides))

    def _fill(self, op: tiles.AsyncFillOp) -> Step:
        source, target = self._memories[op.source], self._shared_buffer(op.target)
        start, place, count = (self._indices.value(p.data) for p in (op.start, op.place, op.count))
        guard, width = self._indices.guard(op.guard.data), WIDEST_ACCESS // source.dtype.itemsize
        site = Site(op, width, Effect.WRITE)
        zero = np.zeros(1, numpy_types.storage(source.dtype.widened))

        def run(mask: Mask) -> None:
            rows, at = [zero] * width, place(mask)
            if (valid := guard(mask)) is not False:
                offset, length = start(valid), count(valid)
                if both(valid, settled(offset % width != 0)) is not False:
                    raise Violation(f"misaligned: 16 bytes of {source.name}", first_lane(valid))
                for i in range(width):
                    if (inside := both(valid, settled(length > i))) is not False:
                        rows[i] = source.read(Site(op), offset + i, inside)[0]
            target.write(site._replace(finished=False), at, mask, rows)
            self._copies[-1].endings.append(lambda: target.write(site, at, mask, rows))

        return run

    def _load_matrices(self, op: tiles.LoadMatricesOp) -> Step:
        ring, target = self._shared_buffer(op.ring), self._registers(op.target)
        offset, start = self._offset(op.ring, op.place.data), self._indices.value(op.start.data)
        width = WIDEST_ACCESS // ring.dtype.itemsize

        def run(mask: Mask) -> None:
            self._together(mask, WARP)
            pieces, lanes = (
                np.stack(ring.read(Site(op, width), offset(mask), mask)),
                self._threads.lanes,
            )
            group, rows = lanes % WARP // 4, []
            for matrix, element in np.ndindex(4, width // 4):
                first, along = lanes - lanes % WARP + 8 * matrix, lanes % 4 * (width // 4) + element
                rows.append(
                    pieces[group, first + along] if op.turned.data else pieces[along, first + group]
                )
            target.write(Site(op, width, Effect.WRITE), start(mask), mask, rows)

        return run

    def _round_pairs(self, op: tiles.RoundPairsOp) -> Step:
        source, target = map(self._registers, op.operands)
        count = buffer_of(op.source).numel.offset

        def run(mask: Mask) -> None:
            rows = source.read(Site(op, count), 0, mask)
            rounded = [numpy_types.convert(row, source.dtype, target.dtype) for row in rows]
            target.write(Site(op, count, Effect.WRITE), 0, mask, rounded)

        return run

    def _operand(
        self, op: tiles.MmaOp, number: int, atom: MatrixAtom
    ) -> Callable[[Mask, Array, int], Array]:
        """Gives, for each warp or warpgroup, a matrix whose rows run along the summed axis."""
        buffer, dtype = op.operands[number], (atom.a, atom.b)[number]
        place, turned = ((op.a_place, op.a_turned), (op.b_place, op.b_turned))[number]
        length, memory = (atom.rows, op.columns.data)[number], self._memories[buffer]
        if isinstance(memory, Registers):
            offsets = [self._indices.value(offset) for offset in place.data]
            where, thread = (atom.a_place, atom.b_place)[number], np.arange(atom.threads)

            def elements(offset: Integers, mask: Mask, lanes: Array) -> list[Array]:
                if memory.dtype is DType.I32:  # pairs
                    words = self._each(memory.read(Site(op), offset, mask)[0], lanes)
                    halves = ((words >> shift).astype(np.uint16) for shift in (0, 16))
                    return [
                        numpy_types.decode(x.view(numpy_types.storage(dtype)), dtype)
                        for x in halves
                    ]
                rows = memory.read(Site(op, atom.per_word), offset, mask)
                return [
                    numpy_types.convert(self._each(x, lanes), memory.dtype, dtype) for x in rows
                ]

            def held(mask: Mask, lanes: Array, event: int) -> Array:
                matrices = np.zeros((len(lanes), length, atom.depth))
                for register, offset in enumerate(offsets):
                    for element, values in enumerate(elements(offset(mask), mask, lanes)):
                        matrices[(slice(None), *where(thread, register, element))] = _as_read(
                            values, dtype
                        )
                return matrices

            return held
        ring, start = self._shared_buffer(buffer), self._offset(buffer, place.data)
        side, depth = np.ogrid[:length, : atom.depth]
        steps = side * LINE + depth * dtype.itemsize
        if turned.data:
            steps = (side // 64 * 64 + depth) * LINE + side % 64 * dtype.itemsize

        def in_ring(mask: Mask, lanes: Array, event: int) -> Array:
            firsts = self._each(start(mask), lanes)
            if (firsts != firsts[:, :1]).any():
                raise Violation("the threads of a warpgroup name different tiles", first_lane(mask))
            if (firsts * dtype.itemsize % tiles.RING_BOUNDARY >= LINE).any():
                raise Violation("misaligned: a tile starts inside 8 rows", first_lane(mask))
            places = ring.bytes_at(firsts[:, 0, None, None] * dtype.itemsize + steps)
            self._events.read(places, event, self._knowing)
            blocks = self._threads.block[lanes[:, 0], None, None]
            cells = (blocks * self._shared.pitch + _swizzle(places)) // dtype.itemsize
            stored = self._shared.bytes.view(numpy_types.storage(dtype))[cells]
            return _as_read(numpy_types.decode(stored, dtype), dtype)

        return in_ring

    def _mma(self, op: tiles.MmaOp) -> Step:
        atom, start = ATOMS[op.atom.data], self._indices.value(op.start.data)
        a, b = (self._operand(op, number, atom) for number in (0, 1))
        sums = list(map(self._registers, op.sums))
        places = atom.sum_place(np.arange(atom.threads), np.arange(op.columns.data // 2)[:, None])
        lent = [m for m in map(self._memories.get, op.operands) if isinstance(m, Registers)]

        def run(mask: Mask) -> None:
            lanes, event = self._together(mask, atom.threads), 0
            if atom.reads_tiles:
                if not self._has_begun:
                    raise Violation("no mma_begin comes before this atom", first_lane(mask))
                event = self._events.new(op)
            for registers in lent:
                registers.is_lent = False
            products = a(mask, lanes, event) @ b(mask, lanes, event).swapaxes(1, 2)
            added = np.zeros((op.columns.data // 2, self._threads.count))
            added[:, lanes] = products[(slice(None), *places)].swapaxes(0, 1)
            for registers, own in zip(sums, np.split(added, len(sums)), strict=True):
                for at, row in enumerate(own, int(np.max(start(mask)))):
                    (old,) = registers.read(Site(op), at, mask)
                    new = old + (row if atom.sums is DType.F32 else row.astype(np.int64))
                    registers.write(Site(op), at, mask, [new.astype(old.dtype)])
            for registers in lent if atom.reads_tiles else ():
                registers.is_lent = True
                self._atoms[-1].registers.add(registers)
            self._atoms[-1].events |= event

        return run

    def _signal_at(self, buffer: SSAValue, index: Integers, lanes: Array) -> int:
        places = self._shared_buffer(buffer).bytes_at(self._each(index, lanes) * DType.U64.itemsize)
        if (places != places[0]).any():
            raise Violation("the threads of a role name different signals", lanes[0])
        return int(places[0])

    def _made(self, place: int) -> Signal:
        if place not in self._events.signals:
            raise Violation("the signal was never made: no signal_init comes before")
        return self._events.signals[place]

    def _signal(self, op: tiles.SignalStatement) -> Step:
        index, threads = self._indices.value(op.index.data), self._threads
        guard = self._indices.guard(op.guard.data if isinstance(op, tiles.SignalOp) else ())
        more = getattr(op, "peer", None) or getattr(op, "parity", None)
        given = None if more is None else self._indices.value(more.data)

        def run(mask: Mask) -> None:
            if (mask := guard(mask)) is False:
                return
            lanes = self._lanes(mask)
            place, blocks = self._signal_at(op.signals, index(mask), lanes), threads.block[lanes]
            number = None if given is None else self._each(given(mask), lanes)
            if isinstance(op, tiles.SignalInitOp):
                self._events.signals[place] = Signal(threads.blocks, op.count.data)
            elif isinstance(op, tiles.SignalOp):
                blocks = blocks if number is None else threads.visit(lanes, number)
                self._made(place).arrive(blocks, self._knowing, op.expects.data)
            else:
                signal = self._made(place)
                over = lambda: bool((signal.phases[blocks] % 2 != number).all())  # noqa: E731
                self._roles.wait_until(over, "a phase of that parity to end", lanes[0])
                self._knowing |= signal.tells

        return run

    def _tile_copy(self, op: tiles.TileCopyOp) -> Step:
        source, ring, dtype = (
            self._memories[op.source],
            self._shared_buffer(op.ring),
            dtype_of(op.ring),
        )
        assert isinstance(source, Global) and op.signals is not None and op.signal is not None
        signals, index = op.signals, self._indices.value(op.signal.data)
        origin = [self._indices.value(each) for each in op.origin.data]
        start, guard = self._offset(op.ring, op.place.data), self._indices.guard(op.guard.data)
        row, column = np.ogrid[: op.rows.data, : tiles.row_length(dtype)]
        size = self._threads.blocks_per_cluster

        def run(mask: Mask) -> None:
            if (mask := guard(mask)) is False:
                return
            lanes, event = self._lanes(mask), self._events.new(op)
            *outer, first_row, first = (self._each(i(mask), lanes)[:, None, None] for i in origin)
            firsts = self._each(start(mask), lanes)[:, None, None] * dtype.itemsize
            if (first * dtype.itemsize % WIDEST_ACCESS).any() or (
                ring.bytes_at(firsts) % tiles.RING_BOUNDARY
            ).any():
                raise Violation("misaligned: a tile's start, in its buffer or its ring", lanes[0])
            box = source.box([*outer, first_row + row, first + column], lanes[0])
            places = ring.bytes_at(firsts + row * LINE + column * dtype.itemsize)
            self._events.write(places, event, self._knowing)
            signal = self._made(self._signal_at(signals, index(mask), lanes))
            for peer in range(size) if op.multicast.data else [None]:
                blocks = (
                    self._threads.block[lanes] if peer is None else self._threads.visit(lanes, peer)
                )
                cells = (
                    blocks[:, None, None] * self._shared.pitch + _swizzle(places)
                ) // dtype.itemsize
                self._shared.bytes.view(box.dtype)[cells] = box
                signal.land(blocks, op.rows.data * LINE, event)

        return run
