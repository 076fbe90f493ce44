"""The statements on tiles and tensor cores. Each kind in a kernel becomes a small function."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusermlir.backend_nvptx.emitter.buffers import Buffers
from fusermlir.backend_nvptx.emitter.elements import c_type, tight
from fusermlir.backend_nvptx.emitter.indices import Indices
from fusermlir.dialects import tiles
from fusermlir.dialects.atoms import ATOMS, MatrixAtom
from fusermlir.dialects.base import describe
from fusermlir.dialects.gpu import ForOp, KernelOp
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.errors import FusionError
from fusermlir.index import ZERO, Expr, Guard, Index, dot
from fusermlir.scalars.cuda_helpers import device_function
from fusermlir.scalars.dtypes import DType


def _volatile(signature: str, ptx: str, *inputs: str, template: str = "") -> str:
    body = f'asm volatile("{ptx}"\n    : : {", ".join(inputs)} : "memory");'
    return device_function(signature, body, template)


def _slots(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{slot}" for slot in range(first, first + count)) + "}"


def _shared(pointer: str) -> str:
    return f'"r"(shared_address({pointer}))'


_UNIT = 16  # bytes, in which a descriptor counts
_DESCRIBE = """
// In units of 16 bytes: the start, the way to the next 64 rows or columns and to the next 8 rows.
// Then the swizzle.
u32 low = (shared_address(ring) & 0x3ffff) >> 4 | (turned ? 8192 >> 4 : 1) << 16;
return (low + offset) | (u64)(1024 >> 4) << 32 | 1ull << 62;
"""
_SIGNAL = _shared("signal")
TILE_HELPERS = {
    "TensorMap": "struct __align__(64) TensorMap { unsigned long long opaque[16]; };",
    "TensorMaps": "template <int count>\nstruct TensorMaps { TensorMap of[count]; };",
    "shared_address": device_function(
        "u32 shared_address(const void* pointer)", "return (u32)__cvta_generic_to_shared(pointer);"
    ),
    "describe_tile": device_function(
        "u64 describe_tile(const void* ring, int offset, bool turned)", _DESCRIBE
    ),
    "async_fill": _volatile(
        "void async_fill(void* target, const void* source, int bytes)",
        "cp.async.cg.shared.global [%0], [%1], 16, %2;",
        *(_shared("target"), '"l"(source)', '"r"(bytes)'),
    ),
    "async_group": _volatile(
        "void async_group()",
        "cp.async.commit_group; cp.async.wait_group %0;",
        '"n"(leaving)',
        template="int leaving",
    ),
    **{
        f"round_pairs_{dtype}": device_function(
            f"void round_pairs_{dtype}(u32 (&pairs)[count], const float* floats)",
            "#pragma unroll\n"
            "for (int i = 0; i < count; ++i)\n"
            f"  pairs[i] = pack_{dtype}(floats[2 * i], floats[2 * i + 1]);",
            "int count",
        )
        for dtype in (DType.F16, DType.BF16)
    },
    "mma_begin": _volatile("void mma_begin()", "wgmma.fence.sync.aligned;"),
    "mma_wait": _volatile(
        "void mma_wait()",
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;",
        '"n"(leaving)',
        template="int leaving",
    ),
    # The compiler knows nothing of the waits, and would move a sum's readers across them.
    "pin": "\n".join(
        device_function(
            f"void pin({kind} (&sums)[count])",
            "#pragma unroll\n"
            f'for (int i = 0; i < count; ++i) asm volatile("" : "+{code}"(sums[i]) : : "memory");',
            "int count",
        )
        for kind, code in (("float", "f"), ("int", "r"), ("u32", "r"))
    ),
    "signal_init": _volatile(
        "void signal_init(u64* signal, int count)",
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;",
        *(_SIGNAL, '"r"(count)'),
    ),
    "arrive": _volatile(
        "void arrive(u64* signal)", "mbarrier.arrive.shared::cta.b64 _, [%0];", _SIGNAL
    ),
    "arrive_expecting": _volatile(
        "void arrive_expecting(u64* signal, int bytes)",
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
        *(_SIGNAL, '"r"(bytes)'),
    ),
    "arrive_at_peer": _volatile(
        "void arrive_at_peer(u64* signal, int peer)",
        "{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [a]; }",
        *(_SIGNAL, '"r"(peer)'),
    ),
    "await_signal": _volatile(
        "void await_signal(u64* signal, int parity)",
        "{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L; }",
        *(_SIGNAL, '"r"(parity)'),
    ),
    **{
        name: _volatile(
            f"void {name}()",
            f"setmaxnreg.{way}.sync.aligned.u32 %0;",
            '"n"(count)',
            template="int count",
        )
        for name, way in (("give_up_registers", "dec"), ("take_registers", "inc"))
    },
    **{
        name: device_function(
            f"void {name}(u32* r, const void* row)",
            f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {_slots(0, 4)}, [%4];"\n'
            f'    : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : {_shared("row")} : "memory");',
        )
        for name, turn in (("load_matrices", ""), ("load_turned_matrices", ".trans"))
    },
}


class _TileCopy(NamedTuple):
    axes: int
    peers: int  # the blocks that it goes to

    @property
    def name(self) -> str:
        return f"{'multicast' if self.peers > 1 else 'copy'}_tile_{self.axes}d"

    def definition(self) -> str:
        places = [f"i{axis}" for axis in range(self.axes)]
        ptx = (
            f"cp.async.bulk.tensor.{self.axes}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        )
        ptx += (
            ".multicast::cluster" * (self.peers > 1) + f" [%0], [%1, {_slots(3, self.axes)}], [%2]"
        )
        inputs = [_shared("tile"), '"l"(&map)', _SIGNAL, *(f'"r"({i})' for i in places[::-1])]
        if self.peers > 1:
            ptx += f", %{len(inputs)}"
            inputs.append(f'"h"((unsigned short){(1 << self.peers) - 1})')
        listed = ", ".join(f"int {place}" for place in places)
        signature = f"void {self.name}(void* tile, const TensorMap& map, u64* signal, {listed})"
        return _volatile(signature, f"{ptx};", *inputs)


class _Mma(NamedTuple):
    atom: MatrixAtom
    columns: int
    arrays: int  # that hold the sums
    a_in_registers: bool
    turned: tuple[bool, bool]

    @property
    def name(self) -> str:
        parts = [self.atom.name.replace(".", "_")]
        if self.atom.reads_tiles:
            parts += [f"{self.arrays}x" * (self.arrays > 1) + str(self.columns // self.arrays)]
            parts += ["held"] * self.a_in_registers
            parts += [f"{side}t" for side, turned in zip("ab", self.turned, strict=True) if turned]
        return "_".join(parts)

    def definition(self) -> str:
        atom, count = self.atom, self.columns // 2
        kind, code = ("f32", "f") if atom.sums is DType.F32 else ("s32", "r")
        arrays = [f"sums{number or ''}" for number in range(self.arrays)]
        outputs = [
            f'"+{code}"({array}[{i}])' for array in arrays for i in range(count // self.arrays)
        ]
        a = [("u32", f"a{i}") for i in range(4)] if self.a_in_registers else [("u64", "a")]
        b = [("u64", "b")] if atom.reads_tiles else [("u32", "b0"), ("u32", "b1")]
        a_slots = _slots(count, 4) if self.a_in_registers else f"%{count}"
        shape, types = f"m{atom.rows}n{self.columns}k{atom.depth}", ".".join((kind, *atom.types))
        if atom.reads_tiles:
            turns = self.turned[self.a_in_registers :] if atom.can_turn else ()
            flags = "".join(f", {int(flag)}" for flag in (*[1, 1] * (kind == "f32"), *turns))
            ptx = f"wgmma.mma_async.sync.aligned.{shape}.{types} {_slots(0, count)}, {a_slots}"
            ptx += f", %{count + len(a)}, 1{flags};"
        else:
            ptx = f"mma.sync.aligned.{shape}.row.col.{types}.{kind} {_slots(0, 4)}, {a_slots}"
            ptx += f", {_slots(8, 2)}, {_slots(0, 4)};"
        inputs = ", ".join(f'"{"l" if word == "u64" else "r"}"({name})' for word, name in (*a, *b))
        rows = (", ".join(outputs[first : first + 6]) for first in range(0, count, 6))
        listed = ",\n      ".join(rows)
        body = f'asm{" volatile" * atom.reads_tiles}("{ptx}"\n    : {listed}\n    : {inputs});'
        parameters = [*(f"{c_type(atom.sums)}* {array}" for array in arrays), *map(" ".join, a + b)]
        return device_function(f"void {self.name}({', '.join(parameters)})", body)


class Tiles:
    def __init__(self, kernel: KernelOp, maps: str, indices: Indices, buffers: Buffers) -> None:
        self._maps, self._indices, self._buffers = tiles.tensor_maps(kernel), indices, buffers
        self._maps_name, self._cluster = maps, kernel.extent(Binding.CLUSTER_X).offset
        loops = (op for op in kernel.body.walk() if isinstance(op, ForOp))
        self._unrolled = {op.variable.data for op in loops if op.binding.data.is_unrolled}

    def parameters(self) -> list[str]:
        count = len(self._maps)
        return [f"const __grid_constant__ TensorMaps<{count}> {self._maps_name}"] * bool(count)

    def _address(self, buffer: SSAValue, offset: Expr) -> str:
        return f"&{self._buffers.identifiers[buffer]}[{self._indices.text(offset)}]"

    def _stepped(self, buffer: SSAValue, offset: Expr) -> str:
        """An address whose constant part stands apart, so that the instruction can hold it."""
        varying, constant = offset.split_by(offset.variables - self._unrolled)
        if constant is ZERO or varying is ZERO:
            return self._address(buffer, offset)
        return f"{self._address(buffer, varying)} + {tight(self._indices.text(constant))}"

    def _in_ring(self, ring: SSAValue, place: Index) -> str:
        return self._address(ring, dot(place, buffer_of(ring).strides))

    def _guarded(self, guard: Guard, text: str) -> str:
        return f"if ({self._indices.guard(guard)}) {text}" if guard else text

    def statement(self, op: Operation) -> str:
        text, names = self._indices.text, self._buffers.identifiers
        match op:
            case tiles.MmaOp():
                return self._mma(op)
            case tiles.TileCopyOp():
                return self._guarded(op.guard.data, self._tile_copy(op))
            case tiles.LoadMatricesOp():
                name = "load_turned_matrices" if op.turned.data else "load_matrices"
                words = self._buffers.word(op.target, op.start.data)
                cast = "(u32*)" * (dtype_of(op.target).itemsize == 4)
                row = self._stepped(op.ring, dot(op.place.data, buffer_of(op.ring).strides))
                return f"{name}({cast}&{words}, {row});"
            case tiles.AsyncFillOp():
                size = text(op.count.data * dtype_of(op.source).itemsize)
                size = (
                    f"{self._indices.guard(op.guard.data)} ? {size} : 0" if op.guard.data else size
                )
                ends = (
                    self._stepped(op.target, op.place.data),
                    self._stepped(op.source, op.start.data),
                )
                return f"async_fill({', '.join(ends)}, {size});"
            case tiles.RoundPairsOp():
                return f"round_pairs_{dtype_of(op.target)}({names[op.target]}, {names[op.source]});"
            case tiles.AsyncGroupOp():
                return f"async_group<{op.leaving.data}>();"
            case tiles.MmaBeginOp():
                return " ".join([*(f"pin({names[sums]});" for sums in op.sums), "mma_begin();"])
            case tiles.MmaWaitOp():
                pins = (f"pin({names[sums]});" for sums in op.sums)
                return " ".join([f"mma_wait<{op.leaving.data}>();", *pins])
            case tiles.KeepRegistersOp():
                return f"{'take' if op.more.data else 'give_up'}_registers<{op.count.data}>();"
        assert isinstance(op, tiles.SignalStatement)
        return self._signal(op, self._address(op.signals, op.index.data))

    def _signal(self, op: tiles.SignalStatement, signal: str) -> str:
        if isinstance(op, tiles.SignalInitOp):
            return f"signal_init({signal}, {op.count.data});"
        if isinstance(op, tiles.AwaitSignalOp):
            return f"await_signal({signal}, {self._indices.text(op.parity.data)});"
        assert isinstance(op, tiles.SignalOp)
        text = f"arrive({signal});"
        if op.peer is not None:
            text = f"arrive_at_peer({signal}, {self._indices.text(op.peer.data)});"
        elif op.expects.data:
            text = f"arrive_expecting({signal}, {op.expects.data});"
        return self._guarded(op.guard.data, text)

    def _tile_copy(self, op: tiles.TileCopyOp) -> str:
        if op.signals is None or op.signal is None:
            complaint = f"{op.name} has no way to travel: run pipeline-loops and specialize-warps"
            raise FusionError(describe(op, complaint))
        number = self._maps.index(tiles.TensorMap(op.source, op.rows.data))
        call = self._buffers.call(
            _TileCopy(len(op.origin.data), self._cluster if op.multicast.data else 1),
            self._in_ring(op.ring, op.place.data),
            f"{self._maps_name}.of[{number}]",
            self._address(op.signals, op.signal.data),
            *map(self._indices.text, op.origin.data),
        )
        return f"{call};"

    def _descriptor(self, ring: SSAValue, place: Index, turned: bool) -> str:
        """The ring stands apart, so that each atom only adds to a part that loops never change."""
        offset, unit = dot(place, buffer_of(ring).strides), _UNIT // dtype_of(ring).itemsize
        units = offset // unit if offset.content % unit else offset.scaled_down(unit)
        name, text = self._buffers.identifiers[ring], self._indices.text(units)
        return f"describe_tile({name}, {text}, {str(turned).lower()})"

    def _operand(self, buffer: SSAValue, place: Index, dtype: DType, turned: bool) -> list[str]:
        if buffer_of(buffer).space is Space.SHARED:
            return [self._descriptor(buffer, place, turned)]
        word = self._buffers.word
        if dtype_of(buffer) not in (dtype, DType.I32):
            return [f"pack_{dtype}({word(buffer, at)}, {word(buffer, at + 1)})" for at in place]
        bits = "__float_as_uint({})" if dtype is DType.F32 else "{}"
        return [bits.format(word(buffer, at)) for at in place]

    def _mma(self, op: tiles.MmaOp) -> str:
        atom, turned = ATOMS[op.atom.data], (op.a_turned.data, op.b_turned.data)
        held = buffer_of(op.a).space is Space.REGISTER
        call = self._buffers.call(
            _Mma(atom, op.columns.data, len(op.sums), held, turned),
            *(self._address(sums, op.start.data) for sums in op.sums),
            *self._operand(op.a, op.a_place.data, atom.a, turned[0]),
            *self._operand(op.b, op.b_place.data, atom.b, turned[1]),
        )
        return f"{call};"
