"""A program as a graph of ops, or of whole kernels, and the buffers between them."""

from __future__ import annotations

from dataclasses import dataclass, field

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import host, iter_domain, tensor
from fusermlir.dialects.attributes import Plain
from fusermlir.dialects.base import source_line
from fusermlir.dialects.statements import MemoryOp


@dataclass(eq=False)
class Node:
    label: str
    detail: str = ""
    group: int | None = None  # None for memory and library calls
    line: str | None = None
    sources: list[Node] = field(default_factory=list)
    is_memory: bool = False
    origin: LocationAttr | None = None  # of the op of a segment that this is, or that writes it


def graph_of(program: host.ProgramOp) -> list[Node]:
    """Each node comes after its sources."""
    return _Builder(program).nodes


class _Builder:
    def __init__(self, program: host.ProgramOp) -> None:
        self.nodes: list[Node] = []
        self._holder: dict[SSAValue, Node] = {}  # of a buffer: its latest contents
        self._returned = {
            host.storage_of(value): f"output {number}"
            for op in program.block.ops
            if isinstance(op, host.ReturnOp)
            for number, value in enumerate(op.operands)
        }
        group = 0
        for op in program.block.ops:
            if isinstance(op, host.InputOp):
                label = op.result.name_hint or f"input {op.position.data}"
                self._add(op, Node(label, _type_text(op.result), is_memory=True))
            elif isinstance(op, host.CallOp):
                self._add(op, Node(f"{op.function.data} (library)", _type_text(*op.results)))
            elif isinstance(op, tensor.SegmentOp):
                self._add_segment(op, group)
            elif isinstance(op, host.Kernel):
                self._add_kernel(op, group)
            group += isinstance(op, host.Kernel)

    def _add(self, op: Operation, node: Node, operands: list[SSAValue] | None = None) -> Node:
        node.line = source_line(op)
        node.origin = op.location if isinstance(op.parent_op(), tensor.SegmentOp) else None
        values = map(host.storage_of, op.operands if operands is None else operands)
        node.sources += dict.fromkeys(self._holder[v] for v in values if v in self._holder)
        self._holder.update(dict.fromkeys(op.results, node))
        self.nodes.append(node)
        return node

    def _add_segment(self, segment: tensor.SegmentOp, group: int) -> None:
        for op in segment.block.ops:
            if isinstance(op, tensor.ReadOp):
                if holder := self._holder.get(host.storage_of(op.buffer)):
                    self._holder[op.result] = holder
            elif isinstance(op, tensor.WriteOp):
                values = [op.value, *op.indices]
                sources = [self._holder[value] for value in values if value in self._holder]
                if all(source.group != group for source in sources):  # a copy or a fill
                    sources = [self._add(op, Node("write", _type_text(op.value), group), values)]
                self._write(op.buffer, sources).origin = op.location
            elif not isinstance(op, tensor.ConstantOp):
                what = op.properties.get("function") or op.properties.get("combiner")
                label = op.name.partition(".")[2]
                if isinstance(what, Plain):
                    label = (
                        what.text() if isinstance(op, tensor.MapOp) else f"{label} {what.text()}"
                    )
                self._add(op, Node(label, _type_text(*op.results), group))

    def _add_kernel(self, kernel: host.Kernel, group: int) -> None:
        written, captured = written_by(kernel), kernel.captured()
        read = [buffer for buffer in captured if buffer not in written]
        node = self._add(kernel, Node(kernel.title.data, kernel.name, group), read)
        for buffer in captured:
            if buffer in written:
                self._write(buffer, [node])

    def _write(self, buffer: SSAValue, sources: list[Node]) -> Node:
        storage = host.storage_of(buffer)
        label = self._returned.get(storage) or storage.name_hint or "buffer"
        if isinstance(storage.owner, host.InputOp):
            label = f"{storage.name_hint or f'input {storage.owner.position.data}'} (updated)"
        elif storage in self._holder:
            sources = [*sources, self._holder[storage]]
        node = Node(label, _type_text(storage), sources=sources, is_memory=True)
        self._holder[storage] = node
        self.nodes.append(node)
        return node


def written_by(kernel: host.Kernel) -> frozenset[SSAValue]:
    """The host's buffers that a kernel of any level writes."""
    written = {buffer for op in kernel.body.walk() for buffer in _buffers_written(op)}
    return frozenset(written.intersection(kernel.captured()))


def _buffers_written(op: Operation) -> list[SSAValue]:
    if isinstance(op, MemoryOp):
        return [access.buffer for access in op.accesses() if access.writes]
    return [op.buffer] if isinstance(op, tensor.WriteOp | iter_domain.StoreOp) else []


def _type_text(*values: SSAValue) -> str:
    """The first value's dtype and shape."""
    texts = (value.type.text() for value in values if isinstance(value.type, Plain))
    return next(texts, "").partition("]")[0] + "]"
