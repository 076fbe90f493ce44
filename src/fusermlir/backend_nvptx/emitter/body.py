"""A kernel's statements: about one to an op."""

import re
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.backend_nvptx.emitter.buffers import Buffers
from fusermlir.backend_nvptx.emitter.elements import c_type, fill, literal, spelling, tight
from fusermlir.backend_nvptx.emitter.indices import Indices
from fusermlir.backend_nvptx.emitter.names import Names, comment
from fusermlir.backend_nvptx.emitter.tiles import Tiles
from fusermlir.dialects import gpu, scalar, tiles
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import Scope, Shuffle, Space
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.errors import FusionError

_LONGEST_FOLDED = 48  # characters
_NUMBERING = re.compile(r"(_\d+)+$")
_RESULTS = {
    **{"add": "total", "sub": "difference", "mul": "product", "div": "ratio", "fma": "total"},
    **{"where": "chosen", "maximum": "larger", "minimum": "smaller"},
}
_SHUFFLES = {
    Shuffle.XOR: "__shfl_xor_sync",
    Shuffle.UP: "__shfl_up_sync",
    Shuffle.LANE: "__shfl_sync",
}
_BARRIERS = {
    Scope.WARP: "__syncwarp();",
    Scope.BLOCK: "__syncthreads();",
    Scope.CLUSTER: "cluster_sync();",
    Scope.GRID: "grid_sync();",
}
_CALLS: dict[type[Operation], str] = {
    gpu.AsyncWaitOp: "async_wait();",
    gpu.ClusterArriveOp: "cluster_arrive();",
    gpu.ClusterWaitOp: "cluster_wait();",
    gpu.AwaitPreviousOp: "await_previous();",
}


class Line(NamedTuple):
    text: str
    op: Operation | None = None


def hint_of(value: SSAValue, default: str) -> str:
    # The IR's printer numbers equal hints, and its parser strips the numbers again.
    return (value.name_hint and _NUMBERING.sub("", value.name_hint)) or default


class Body:
    """Prints blocks, once `names`, `indices` and `buffers` know the kernel's parameters."""

    def __init__(self, names: Names, indices: Indices, buffers: Buffers, tiled: Tiles) -> None:
        self._tiles = tiled
        self.lines: list[Line] = []
        self.shared_memory = names.claim("shared_memory")
        self.fault_flag = names.claim("fault_flag")
        self.faults = 0
        self._names, self._indices, self._buffers = names, indices, buffers
        self._values: dict[SSAValue, str] = {}
        self._declaring: set[Operation] = set()
        self._depth = 0

    def print_block(self, block: Block) -> None:
        foldable = _foldable(block)
        self._depth += 1
        with self._names.scope():
            for op in block.ops:
                if op.results and not isinstance(op, gpu.AllocOp | gpu.IfOp):
                    self._define(op, op.results[0] in foldable)
                else:
                    self._statement(op)
        self._depth -= 1

    def _line(self, text: str, op: Operation | None = None) -> None:
        self.lines.append(Line("  " * self._depth + text, op))

    def _bind(self, variable: str) -> str:
        name = self._indices.identifiers[variable] = self._names.claim(variable)
        return name

    def _let(self, op: gpu.LetOp | gpu.BindOp, value: str) -> None:
        self._line(f"const {self._indices.type} {self._bind(op.variable.data)} = {value};", op)

    def _define(self, op: Operation, foldable: bool) -> None:
        result = op.results[0]
        text = self._expression(op)
        plain = isinstance(op, scalar.ConstantOp) or self._is_alias(op)
        if not plain and not (foldable and len(text) <= _LONGEST_FOLDED):
            name = self._names.claim(hint_of(result, _role(op)))
            self._line(f"{c_type(dtype_of(result))} {name} = {text};", op)
            text = name
        self._values[result] = text

    def _is_alias(self, op: Operation) -> bool:
        """Whether `op` reads a variable that keeps its value until the last use of that."""
        if (
            not isinstance(op, gpu.LoadOp)
            or op.guard.data
            or not self._buffers.is_variable(op.buffer)
        ):
            return False
        assert op.parent is not None
        find = op.parent.find_ancestor_op_in_block
        users = [user for use in op.result.uses if (user := find(use.operation))]
        writers = (
            use.operation for use in op.buffer.uses if not isinstance(use.operation, gpu.LoadOp)
        )
        for writer in filter(None, map(find, writers)):
            late = (writer.is_before_in_block(u) or (u is writer and u.regions) for u in users)
            if op.is_before_in_block(writer) and any(late):
                return False
        return True

    def _first_store(self, alloc: gpu.AllocOp) -> gpu.StoreOp | None:
        """The store that can declare a variable, if nothing touches that before."""
        op = alloc.next_op if self._buffers.is_variable(alloc.result) else None
        while op is not None and not any(alloc.result in inner.operands for inner in op.walk()):
            op = op.next_op
        return op if isinstance(op, gpu.StoreOp) and not op.guard.data else None

    def _expression(self, op: Operation) -> str:
        dtype = dtype_of(op.results[0])
        match op:
            case scalar.ApplyOp():
                return fill(_spelling(op), [self._values[operand] for operand in op.operands])
            case scalar.ConstantOp():
                return literal(op.value.data, dtype)
            case gpu.LoadOp():
                return self._buffers.load(op)
            case scalar.IndexOp():
                text = self._indices.text(op.value.data)
                typed = dtype is self._indices.dtype and op.value.data.terms
                return text if typed else f"({c_type(dtype)}){tight(text)}"
            case scalar.TestOp():
                return self._indices.guard(op.guard.data)
            case gpu.ShuffleOp():
                source, lane = self._values[op.source], self._indices.text(op.lane.data)
                source = f"(int){tight(source)}" if dtype.itemsize < 4 else source
                return f"{_SHUFFLES[op.mode.data]}(0xffffffff, {source}, {lane})"
        raise FusionError(f"CUDA has no spelling for {op.name}")

    def _statement(self, op: Operation) -> None:
        indices = self._indices
        match op:
            case gpu.StoreOp():
                kind = f"{c_type(dtype_of(op.buffer))} " if op in self._declaring else ""
                self._line(kind + self._buffers.store(op, self._values[op.value]), op)
            case gpu.CopyOp():
                self._line(self._buffers.copy(op), op)
            case gpu.AllocOp():
                default = "tile" if buffer_of(op.result).space is Space.SHARED else "r"
                self._buffers.identifiers[op.result] = self._names.claim(
                    hint_of(op.result, default)
                )
                if (store := self._first_store(op)) is not None:
                    self._declaring.add(store)
                else:
                    self._line(self._buffers.declaration(op, self.shared_memory), op)
            case gpu.ForOp():
                self._loop(op)
            case gpu.AsyncCopyOp():
                self._line(self._buffers.async_copy(op), op)
            case gpu.YieldOp():
                branch = op.parent_op()
                assert branch is not None
                for result, value in zip(branch.results, op.operands, strict=True):
                    self._line(f"{self._values[result]} = {self._values[value]};", op)
            case gpu.IfOp():
                for result in op.results:
                    self._values[result] = self._names.claim(hint_of(result, "chosen"))
                    self._line(f"{c_type(dtype_of(result))} {self._values[result]};", op)
                self._line(f"if ({indices.guard(op.guard.data)}) {{", op)
                self.print_block(op.then.block)
                if op.otherwise.block.first_op is not None:
                    self._line("} else {")
                    self.print_block(op.otherwise.block)
                self._line("}")
            case gpu.LetOp():
                self._let(op, indices.text(op.value.data))
            case gpu.BindOp():
                self._let(op, self._values[op.source])
            case gpu.BarrierOp():
                self._line(_BARRIERS[op.scope.data], op)
            case gpu.FaultOp():
                self.faults += 1
                failed = self._values[op.failed]
                if op.guard.data:
                    failed = f"{tight(failed)} && {indices.guard(op.guard.data)}"
                note = comment(op.complaint.data)
                self._line(f"if ({failed}) *{self.fault_flag} = {self.faults};  {note}", op)
            case _ if isinstance(op, tiles.OPS):
                self._line(self._tiles.statement(op), op)
            case _ if type(op) in _CALLS:
                self._line(_CALLS[type(op)], op)
            case _:
                raise FusionError(describe(op, f"CUDA has no spelling for {op.name}"))

    def _loop(self, op: gpu.ForOp) -> None:
        extent = self._indices.text(op.extent.data)
        extent = tight(extent) if op.extent.data.atom else extent
        start, step = (self._indices.text(part.data) for part in (op.start, op.step))
        with self._names.scope():
            i = self._bind(op.variable.data)
            advance = f"++{i}" if step == "1" else f"{i} += {step}"
            self._line("#pragma unroll" if op.binding.data.is_unrolled else "#pragma unroll 1")
            self._line(
                f"for ({self._indices.type} {i} = {start}; {i} < {extent}; {advance}) {{", op
            )
            self.print_block(op.block)
            self._line("}")


def _role(op: Operation) -> str:
    """A name for a value that has none."""
    if isinstance(op, gpu.LoadOp):
        return hint_of(op.buffer, "loaded").removesuffix("_val") + "_val"
    if not isinstance(op, scalar.ApplyOp):
        return "holds" if isinstance(op, scalar.TestOp) else "value"
    function = op.function.data.removesuffix("_approx").removesuffix("_flush")
    return _RESULTS.get(function, f"{function}_val")


def _spelling(op: scalar.ApplyOp) -> str:
    try:
        return spelling(op.function.data, dtype_of(op.operands[-1]), dtype_of(op.result))
    except FusionError as error:
        raise FusionError(describe(op, str(error))) from None


def _foldable(block: Block) -> set[SSAValue]:
    """The nameless values that can be written out at their one use: no write comes between."""
    foldable: set[SSAValue] = set()
    waiting: set[SSAValue] = set()
    for op in block.ops:
        for position, operand in enumerate(op.operands):
            if operand in waiting and not _repeats(op, position):
                foldable.add(operand)
        if op.regions or not (op.results or isinstance(op, gpu.LetOp | gpu.BindOp)):
            waiting.clear()
        elif op.results and _is_temporary(op):
            waiting.add(op.results[0])
    return foldable


def _repeats(op: Operation, position: int) -> bool:
    return isinstance(op, scalar.ApplyOp) and _spelling(op).count(f"{{{position}}}") > 1


def _is_temporary(op: Operation) -> bool:
    if op.results[0].name_hint or not op.results[0].has_one_use():
        return False
    if isinstance(op, gpu.LoadOp):
        return buffer_of(op.buffer).space in (Space.REGISTER, Space.PARAM)
    return isinstance(op, scalar.ApplyOp | scalar.IndexOp | scalar.TestOp)
