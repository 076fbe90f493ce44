"""Statements on whole tiles and on tensor cores, shared by `floop` and `fgpu`.

A *ring* is shared memory `[slots, elements]`, on a boundary of 1024 bytes, that holds the tiles of
several steps of a loop. A slot is rows of 128 bytes. In row `r`, the 16-byte piece `p` lies at
`p xor (r mod 8)`, so that a column meets every bank. A tile's rows run along the summed axis. Those
of a *turned* tile run across it: 64 of them hold 64 rows or columns of the product.
"""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    var_operand_def,
)

from fusermlir.dialects.atoms import ATOMS, WIDEST_ATOM, MatrixAtom
from fusermlir.dialects.attributes import Conditions, Flag, Int, Name, Value, Values
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import Access, Effect, Effects, updates
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import program_of
from fusermlir.dialects.target import LINE, WIDEST_ACCESS
from fusermlir.dialects.types import BufferType, buffer_of, dtype_of, shape_of
from fusermlir.index import ONE, Expr, call
from fusermlir.scalars.dtypes import DType

RING_BOUNDARY = 8 * LINE
PIECES = LINE // WIDEST_ACCESS  # in a row of a tile
MOST_AXES = 5  # of a buffer that tiles are copied from


def row_length(dtype: DType) -> int:
    """The elements in a row of a tile."""
    return LINE // dtype.itemsize


def swizzled(row: Expr, piece: Expr, dtype: DType) -> Expr:
    """Where in its slot a piece of a row starts."""
    return (row * PIECES + call("xor", piece, row % PIECES)) * (WIDEST_ACCESS // dtype.itemsize)


def _of_tiles(buffer: SSAValue, effect: Effect) -> Access:
    filled = any(isinstance(use.operation, TileCopyOp) for use in buffer.uses)
    return Access(buffer, effect, in_ring=filled)


def _verify_ring(op: Op, ring: SSAValue, place: Values) -> None:
    buffer = buffer_of(ring)
    op.expect(buffer.space is Space.SHARED and len(buffer.shape) == 2, "tiles lie in a ring")
    op.expect(len(place.data) == 2, "a place in a ring is a slot and an offset")


@irdl_op_definition
class TileCopyOp(Op):
    """Copies `rows` rows of 128 bytes to a ring, from the last two axes of a global buffer.

    What lies outside the buffer is zero. The whole block runs it, and the step's readers follow it
    in its loop: `specialize-warps` or `pipeline-loops` gives it a way to travel. In `fgpu` it is
    one thread's order to the copy engine, which counts the bytes at `signals`. With `multicast`
    they go to each block of the cluster.

    ```mlir
    %ring = floop.alloc at 0 : f32[4, 2048] shared
    fuser.tile_copy %x[i*64, j*32] to %ring[j mod 4, 0] rows 64
    ```
    """

    name = "fuser.tile_copy"
    SYNTAX: ClassVar = (
        " $source$origin to $ring$place rows $rows <<signals $signals>> <<at $signal>>"
        " <<multicast $multicast>> <<if $guard>>"
    )
    source = operand_def(BufferType)
    ring = operand_def(BufferType)
    signals = opt_operand_def(BufferType)
    origin = prop_def(Values)
    place = prop_def(Values)
    rows = prop_def(Int)
    signal = opt_prop_def(Value)
    multicast = prop_def(Flag, default_value=Flag(False))
    guard = prop_def(Conditions, default_value=Conditions(()))

    def effects(self) -> Effects:
        accesses = Access(self.source, Effect.READ), _of_tiles(self.ring, Effect.WRITE)
        return Effects(accesses, joins=True)

    def verify_(self) -> None:
        _verify_ring(self, self.ring, self.place)
        dtype, shape, strides, space, align = buffer_of(self.source)
        self.expect(space is Space.GLOBAL and dtype is dtype_of(self.ring), "keeps the dtype")
        self.expect(2 <= len(shape) <= MOST_AXES, f"copies from 2 to {MOST_AXES} axes")
        self.expect(len(self.origin.data) == len(shape), f"expected {len(shape)} indices")
        steps = (stride.offset * dtype.itemsize for stride in strides[:-1] if not stride.terms)
        aligned = align >= WIDEST_ACCESS and not any(step % WIDEST_ACCESS for step in steps)
        self.expect(strides[-1] is ONE and aligned, "its rows are contiguous, and aligned")
        self.expect(self.rows.data in range(8, 257, 8), "copies 8, 16, ... or 256 rows")
        self.expect((self.signals is None) == (self.signal is None), "signals at one index")


class TensorMap(NamedTuple):
    """What the copy engine is told of a buffer, once for each launch."""

    buffer: SSAValue
    rows: int


def tensor_maps(kernel: Operation) -> list[TensorMap]:
    copies = (op for op in kernel.walk() if isinstance(op, TileCopyOp))
    return list(dict.fromkeys(TensorMap(op.source, op.rows.data) for op in copies))


@irdl_op_definition
class AsyncFillOp(Op):
    """Starts to fill 16 bytes of shared memory with `count` elements of a buffer, and then zeros.

    Where the guard fails they are all zeros. Offsets are flat.

    ```mlir
    %ring = floop.alloc at 0 : f32[4, 2048] shared
    fuser.async_fill %x offset i*4 to %ring offset j*4 count min(n - i*4, 4) if (i*4 < n)
    ```
    """

    name = "fuser.async_fill"
    SYNTAX: ClassVar = " $source offset $start to $target offset $place count $count <<if $guard>>"
    source = operand_def(BufferType)
    target = operand_def(BufferType)
    start = prop_def(Value)
    place = prop_def(Value)
    count = prop_def(Value)
    guard = prop_def(Conditions, default_value=Conditions(()))

    def effects(self) -> Effects:
        ends = (self.source, Effect.READ), (self.target, Effect.WRITE)
        return Effects(tuple(Access(*end, finished=False) for end in ends), joins=True)

    def verify_(self) -> None:
        source, target = map(buffer_of, self.operands)
        inward = (source.space, target.space) == (Space.GLOBAL, Space.SHARED)
        self.expect(inward and source.dtype is target.dtype, "fills shared memory of its dtype")


@irdl_op_definition
class AsyncGroupOp(Op):
    """Groups the thread's copies since the last, and waits until only `leaving` groups go on.

    ```mlir
    fuser.async_group leaving 2
    ```
    """

    name = "fuser.async_group"
    SYNTAX: ClassVar = " leaving $leaving"
    leaving = prop_def(Int)

    def effects(self) -> Effects:
        return Effects(joins=True, signals=True)


@irdl_op_definition
class LoadMatricesOp(Op):
    """A warp loads four matrices of 8 pieces each, one to a register from `start` on.

    Lane `l` gives the place of piece `l mod 8` of matrix `l div 8`, and gets word `l mod 4` of
    piece `l div 4` of each. A `turned` matrix of 16-bit elements is transposed first.

    ```mlir
    %ring = floop.alloc at 0 : f32[4, 2048] shared
    fuser.load_matrices %ring[0, i*32] to %lanes at 0
    ```
    """

    name = "fuser.load_matrices"
    SYNTAX: ClassVar = " $ring$place to $target at $start <<turned $turned>>"
    ring = operand_def(BufferType)
    target = operand_def(BufferType)
    place = prop_def(Values)
    start = prop_def(Value)
    turned = prop_def(Flag, default_value=Flag(False))

    def effects(self) -> Effects:
        accesses = _of_tiles(self.ring, Effect.READ), Access(self.target, Effect.WRITE)
        return Effects(accesses, joins=True)

    def verify_(self) -> None:
        _verify_ring(self, self.ring, self.place)
        dtype, _, _, space, _ = buffer_of(self.target)
        self.expect(space is Space.REGISTER and dtype is dtype_of(self.ring), "keeps the dtype")
        self.expect(dtype.itemsize == 2 or not self.turned.data, "turns only 16-bit elements")


@irdl_op_definition
class RoundPairsOp(Op):
    """Rounds all of a thread's f32 registers to as many 16-bit floats, two at a time.

    ```mlir
    %rounded = floop.alloc : bf16[4] register
    fuser.round_pairs %lanes to %rounded
    ```
    """

    name = "fuser.round_pairs"
    SYNTAX: ClassVar = " $source to $target"
    source = operand_def(BufferType)
    target = operand_def(BufferType)

    def effects(self) -> Effects:
        return Effects((Access(self.source, Effect.READ), Access(self.target, Effect.WRITE)))

    def verify_(self) -> None:
        source, target = map(buffer_of, self.operands)
        narrows = source.dtype is DType.F32 and target.dtype in (DType.F16, DType.BF16)
        self.expect(narrows and source.space is target.space is Space.REGISTER, "rounds registers")
        self.expect(source.numel is target.numel and not source.numel.offset % 2, "takes pairs")


def verify_atom(op: Op, name: str) -> MatrixAtom:
    op.expect(name in ATOMS, f"unknown atom {name}: choose from {', '.join(ATOMS)}")
    target = program_of(op).target.data
    op.expect(ATOMS[name].runs_on(target), f"{target.name} has no {name}")
    return ATOMS[name]


@irdl_op_definition
class MmaOp(Op):
    """One atom: adds the product of `a` and `b` to registers, from `start` on.

    An operand in registers has an offset for each of the atom's, and may hold 16-bit floats as f32,
    or pairs of them as i32. One in a ring has a slot and an offset. The `columns` are shared out
    among the `sums`. A warpgroup's atom runs from `fuser.mma_begin` on, and is over only after
    `fuser.mma_wait`.

    ```mlir
    fuser.mma mma.tf32 %lanes[0, 1, 2, 3] by %lanes[0, 1] into (%lanes) at 0
    ```
    """

    name = "fuser.mma"
    SYNTAX: ClassVar = (
        " $atom $a$a_place <<turned $a_turned>> by $b$b_place <<turned $b_turned>> into ($sums)"
        " at $start <<columns $columns>>"
    )
    a = operand_def(BufferType)
    b = operand_def(BufferType)
    sums = var_operand_def(BufferType)
    atom = prop_def(Name)
    a_place = prop_def(Values)
    b_place = prop_def(Values)
    a_turned = prop_def(Flag, default_value=Flag(False))
    b_turned = prop_def(Flag, default_value=Flag(False))
    start = prop_def(Value)
    columns = prop_def(Int, default_value=Int(8))

    @property
    def held(self) -> int:
        """How many registers of each of the `sums` it adds to."""
        return self.columns.data // 2 // len(self.sums)

    def effects(self) -> Effects:
        read = (_of_tiles(operand, Effect.READ) for operand in self.operands[:2])
        return Effects((*read, *updates(*self.sums)), joins=True)

    def verify_(self) -> None:
        atom = verify_atom(self, self.atom.data)
        sides = (
            (self.a, self.a_place, self.a_turned, atom.a, 4),
            (self.b, self.b_place, self.b_turned, atom.b, 0 if atom.reads_tiles else 2),
        )
        for operand, place, turned, dtype, registers in sides:
            held = dtype_of(operand)
            if buffer_of(operand).space is Space.REGISTER:
                self.expect(len(place.data) == registers, f"expected {registers} registers")
                held = dtype if held in (DType.F32, DType.I32) and dtype.itemsize == 2 else held
            else:
                self.expect(atom.reads_tiles, f"{atom.name} takes registers")
                _verify_ring(self, operand, place)
            self.expect(held is dtype, f"{atom.name} takes {dtype}, not {held}")
            self.expect(atom.can_turn or not turned.data, f"{atom.name} cannot turn a tile")
        unit, most = 8 * len(self.sums), WIDEST_ATOM if atom.reads_tiles else 8
        columns = self.columns.data
        self.expect(unit and columns in range(unit, most + 1, unit), f"has no {columns} columns")
        for dtype, _, _, space, _ in map(buffer_of, self.sums):
            self.expect((dtype, space) == (atom.sums, Space.REGISTER), f"adds to {atom.sums}")


@irdl_op_definition
class MmaBeginOp(Op):
    """Hands the registers that a warpgroup's next atoms use over to the tensor cores.

    ```mlir
    fuser.mma_begin (%lanes)
    ```
    """

    name = "fuser.mma_begin"
    SYNTAX: ClassVar = " ($sums)"
    sums = var_operand_def(BufferType)

    def effects(self) -> Effects:
        return Effects(updates(*self.operands), joins=True, signals=True)


@irdl_op_definition
class MmaWaitOp(Op):
    """Groups the warpgroup's atoms since the last, and waits until only `leaving` groups go on.

    The `sums` can be read from here on.

    ```mlir
    fuser.mma_wait (%lanes) leaving 0
    ```
    """

    name = "fuser.mma_wait"
    SYNTAX: ClassVar = " ($sums) leaving $leaving"
    sums = var_operand_def(BufferType)
    leaving = prop_def(Int)

    def effects(self) -> Effects:
        return Effects(updates(*self.operands), joins=True, signals=True)


class SignalStatement(Op):
    """A *signal* is a `u64` in shared memory. Its phase ends when all that it expects has come."""

    signals = operand_def(BufferType)
    index = prop_def(Value)

    def effects(self) -> Effects:
        return Effects(joins=True, signals=True)

    def verify_(self) -> None:
        dtype, _, _, space, _ = buffer_of(self.signals)
        listed = len(shape_of(self.signals)) == 1
        self.expect((dtype, space) == (DType.U64, Space.SHARED) and listed, "takes shared u64s")


@irdl_op_definition
class SignalInitOp(SignalStatement):
    """Makes a signal that expects `count` arrivals in each phase. A barrier must follow.

    ```mlir
    %full = floop.alloc at 0 : u64[4] shared
    fuser.signal_init %full at 0 count 1
    ```
    """

    name = "fuser.signal_init"
    SYNTAX: ClassVar = " $signals at $index count $count"
    count = prop_def(Int)

    def verify_(self) -> None:
        super().verify_()
        self.expect(0 < self.count.data < 1 << 20, "expects from 1 to a million arrivals")


@irdl_op_definition
class SignalOp(SignalStatement):
    """Arrives at a signal, perhaps in block `peer`. Its phase then `expects` so many bytes too.

    ```mlir
    %full = floop.alloc at 0 : u64[4] shared
    fuser.signal %full at 0 expects 8192 if (i == 0)
    ```
    """

    name = "fuser.signal"
    SYNTAX: ClassVar = " $signals at $index <<peer $peer>> <<expects $expects>> <<if $guard>>"
    peer = opt_prop_def(Value)
    expects = prop_def(Int, default_value=Int(0))
    guard = prop_def(Conditions, default_value=Conditions(()))

    def verify_(self) -> None:
        super().verify_()
        self.expect(self.peer is None or not self.expects.data, "expects bytes only in its block")


@irdl_op_definition
class AwaitSignalOp(SignalStatement):
    """Waits until the signal's latest phase of this `parity` has ended. At first, that of 1 has.

    ```mlir
    %full = floop.alloc at 0 : u64[4] shared
    fuser.await_signal %full at 0 parity i mod 2
    ```
    """

    name = "fuser.await_signal"
    SYNTAX: ClassVar = " $signals at $index parity $parity"
    parity = prop_def(Value)


@irdl_op_definition
class KeepRegistersOp(Op):
    """Each thread of the warpgroup goes on with `count` registers, giving some up or taking `more`.

    ```mlir
    fuser.keep_registers 232 more
    ```
    """

    name = "fuser.keep_registers"
    SYNTAX: ClassVar = " $count <<more $more>>"
    count = prop_def(Int)
    more = prop_def(Flag, default_value=Flag(False))

    def effects(self) -> Effects:
        return Effects(joins=True, signals=True)

    def verify_(self) -> None:
        self.expect(self.count.data in range(24, 257, 8), "keeps 24, 32, ... or 256 registers")


OPS = (
    *(TileCopyOp, AsyncFillOp, AsyncGroupOp, LoadMatricesOp, RoundPairsOp),
    *(MmaOp, MmaBeginOp, MmaWaitOp),
    *(SignalInitOp, SignalOp, AwaitSignalOp, KeepRegistersOp),
)
