"""How a kernel's buffers are declared, read and written."""

from collections import Counter
from typing import Protocol

from xdsl.ir import SSAValue

from fusermlir.backend_nvptx.emitter.elements import c_type, fill, from_bits, literal, tight
from fusermlir.backend_nvptx.emitter.indices import Indices
from fusermlir.backend_nvptx.emitter.memory import AsyncCopy, Move, PackedElement, Transfer
from fusermlir.dialects import gpu, tiles
from fusermlir.dialects.hardware import CacheHint, Space
from fusermlir.dialects.host import storage_of
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.types import buffer_of
from fusermlir.index import Expr, Facts
from fusermlir.scalars.dtypes import DType, Kind


class Helper(Protocol):
    """A small function that is defined where a kernel first calls it."""

    @property
    def name(self) -> str: ...
    def definition(self) -> str: ...


class Buffers:
    def __init__(self, kernel: gpu.KernelOp, indices: Indices) -> None:
        self.identifiers: dict[SSAValue, str] = {}
        self.helpers: dict[str, str] = {}
        self._indices = indices
        # The assembler moves non-coherent loads across waits: above the wait for the kernel before,
        # which still writes, or a prefetch below its step's barrier (layer_norm_backward_4096).
        self._ordered = kernel.starts_early
        self._written: set[SSAValue] = set()
        self._copied: set[SSAValue] = set()
        self._reads: Counter[SSAValue] = Counter()
        for op in kernel.body.walk():
            if isinstance(op, MemoryOp):
                self._written.update(storage_of(a.buffer) for a in op.accesses() if a.writes)
            self._ordered |= isinstance(op, gpu.BarrierOp) and isinstance(op.parent_op(), gpu.ForOp)
            if isinstance(op, gpu.CopyOp | tiles.MmaOp | tiles.LoadMatricesOp):
                self._copied.update(op.operands)

    def _read_only(self, value: SSAValue) -> bool:
        unwritten = storage_of(value) not in self._written and not self._ordered
        return unwritten and buffer_of(value).space is Space.GLOBAL

    def _packed(self, value: SSAValue) -> bool:
        buffer = buffer_of(value)
        small = buffer.space is Space.REGISTER and buffer.dtype.itemsize < 4
        return small and (buffer.dtype.is_narrow or value in self._copied)

    def call(self, helper: Helper, *arguments: str | None) -> str:
        name = helper.name
        if name not in self.helpers:
            self.helpers[name] = helper.definition()
        return f"{name}({', '.join(filter(None, arguments))})"

    def is_variable(self, value: SSAValue) -> bool:
        return buffer_of(value).is_single_register and not self._packed(value)

    def _element(self, value: SSAValue, offset: Expr) -> str:
        if self.is_variable(value):
            return self.identifiers[value]
        return f"{self.identifiers[value]}[{self._indices.text(offset)}]"

    def word(self, value: SSAValue, offset: Expr) -> str:
        """The register that holds an element, with its neighbours if they are packed."""
        each = 4 // buffer_of(value).dtype.itemsize if self._packed(value) else 1
        return self._element(value, Facts().simplify(offset // each))

    def _guard(self, op: MemoryOp) -> str | None:
        return self._indices.guard(op.guard.data) if op.guard.data else None

    def parameter(self, value: SSAValue) -> str:
        buffer, name = buffer_of(value), self.identifiers[value]
        if buffer.space is Space.PARAM:
            return f"const {c_type(buffer.dtype)} {name}"
        const = "const " * (storage_of(value) not in self._written)
        return f"{const}{c_type(buffer.dtype)}*{' __restrict__' * self._read_only(value)} {name}"

    def declaration(self, op: gpu.AllocOp, shared_memory: str) -> str:
        buffer, name = buffer_of(op.result), self.identifiers[op.result]
        element, count = c_type(buffer.dtype), max(buffer.numel.offset, 1)
        if op.offset is not None:
            offset = tight(self._indices.text(op.offset.data))
            return f"{element}* const {name} = ({element}*)({shared_memory} + {offset});"
        if self._packed(op.result):
            words = -(-count * buffer.dtype.itemsize // 4)
            return f"u32 {name}[{words}] = {{}};  // {count} x {buffer.dtype}"
        return (
            f"{element} {name};" if self.is_variable(op.result) else f"{element} {name}[{count}];"
        )

    def load(self, op: gpu.LoadOp) -> str:
        """An expression."""
        value, (offset,), guard = op.operands[0], op.index.data, self._guard(op)
        dtype, space, name = buffer_of(value).dtype, buffer_of(value).space, self.identifiers[value]
        if self._packed(value):
            site = str(self._reads[value]) if self._reads[value] else None
            self._reads[value] += buffer_of(value).numel.offset > 8  # one vector is soon gone
            text = self.call(PackedElement(True, dtype), name, self._indices.text(offset), site)
        else:
            text = name if space is Space.PARAM else self._element(value, offset)
            if guard and space in (Space.GLOBAL, Space.SHARED):
                load = Transfer(True, dtype, space, guarded=True, read_only=self._read_only(value))
                return self.call(load, f"&{text}", guard)
            text = from_bits(text, dtype) if dtype.is_narrow else text
        return f"{guard} ? {text} : {literal(0, dtype.widened)}" if guard else text

    def store(self, op: gpu.StoreOp, value: str) -> str:
        """A statement."""
        target, (offset,), guard = op.operands[1], op.index.data, self._guard(op)
        dtype, element = buffer_of(target).dtype, self._element(target, offset)
        if self._packed(target):
            place = self.identifiers[target], self._indices.text(offset)
            text = self.call(PackedElement(False, dtype), *place, value)
        elif op.peer is not None:
            store = Transfer(False, dtype, Space.SHARED, remote=True)
            text = self.call(store, f"&{element}", value, self._indices.text(op.peer.data))
        elif op.by is not None:
            name = op.by.data[:3]
            atomic = f"atomic_{name}_nan" if dtype.kind is Kind.FLOAT else f"atomic{name.title()}"
            text = f"{'atomic_mul' if name == 'mul' else atomic}(&{element}, {value})"
        elif op.accumulate.data and dtype is DType.I64:
            text = fill("atomicAdd((u64*){0}, (u64){1})", (f"&{element}", value))
        elif op.accumulate.data:
            text = f"atomicAdd(&{element}, {value})"
        else:
            text = f"{element} = " + (f"f32_to_{dtype}({value})" if dtype.is_narrow else value)
        return f"if ({guard}) {text};" if guard else f"{text};"

    def copy(self, op: gpu.CopyOp) -> str:
        """A statement."""
        memory, registers = op.accesses()[:: 1 if op.loads else -1]
        buffer, guard = buffer_of(memory.buffer), self._guard(op)
        if buffer.space is Space.REGISTER:
            packed, width = self._packed(memory.buffer), op.width.data
            window = packed and buffer.numel.constant == 2 * width
            move = Move(
                buffer.dtype, width, packed, window and Facts().divisor(memory.offset) % width != 0
            )
            ends = [
                (self.identifiers[a.buffer], self._indices.text(a.offset))
                for a in (registers, memory)
            ]
            return f"{self.call(move, *ends[0], *ends[1])};"
        transfer = Transfer(
            op.loads,
            buffer.dtype,
            buffer.space,
            op.width.data,
            packed=self._packed(registers.buffer),
            guarded=guard is not None,
            read_only=self._read_only(memory.buffer),
            hint=op.hint.data if buffer.space is Space.GLOBAL else CacheHint.NONE,
            adds=op.accumulate.data,
        )
        address = f"&{self._element(memory.buffer, memory.offset)}"
        lanes = f"{self.identifiers[registers.buffer]}, {self._indices.text(registers.offset)}"
        return f"{self.call(transfer, *(lanes, address)[:: 1 if op.loads else -1], guard)};"

    def async_copy(self, op: gpu.AsyncCopyOp) -> str:
        """A statement."""
        source, target = (f"&{self._element(a.buffer, a.offset)}" for a in op.accesses())
        size, guard = op.width.data * buffer_of(op.source).dtype.itemsize, self._guard(op)
        text = self.call(AsyncCopy(size), target, source)
        return f"if ({guard}) {text};" if guard else f"{text};"
