"""Holds every narrow float value as an f32, and rounds only where a reader could tell.

A cast to a narrow float becomes a `round_to_*`. That is left out where the value already has the
narrow type's precision, or where it only goes to memory of that type, since the store rounds.
"""

from xdsl.ir import Operation, SSAValue, Use
from xdsl.rewriter import Rewriter

from fusermlir.dialects import loop
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import ApplyOp, ConstantOp
from fusermlir.dialects.tiles import MmaOp
from fusermlir.dialects.types import BufferType, ScalarType, buffer_of, dtype_of, scalar_type
from fusermlir.index import Facts
from fusermlir.passes.base import LoopPass
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import convert

_F32 = scalar_type(DType.F32)
_MOST_UNPACKED = 32  # elements
_ROUNDINGS = {f"round_to_{dtype}": dtype for dtype in DType if dtype.is_narrow}
# Functions whose result is one of their operands, but perhaps for its sign.
_CHOICES = frozenset(("where", "maximum", "minimum", "abs", "neg"))


def _function(op: Operation) -> str:
    return op.function.data if isinstance(op, ApplyOp) else ""


def _replace(op: Operation, value: SSAValue) -> None:
    Rewriter.replace_op(op, (), [value])


def _widen_buffer(buffer: SSAValue) -> SSAValue:
    wide = BufferType(buffer_of(buffer)._replace(dtype=DType.F32))
    return Rewriter.replace_value_with_new_type(buffer, wide)


def _is_loaded_singly(buffer: SSAValue) -> bool:
    """Each element then arrives in a register of its own, and packing it is work for nothing."""
    kind, users = buffer_of(buffer), [use.operation for use in buffer.uses]
    few = kind.space is Space.REGISTER and kind.numel.offset <= _MOST_UNPACKED
    return few and all(isinstance(op, loop.LoadOp) or _stores_a_fresh_load(op) for op in users)


def _stores_a_fresh_load(op: Operation) -> bool:
    if not isinstance(op, loop.StoreOp) or not isinstance(load := op.value.owner, loop.LoadOp):
        return False
    source = buffer_of(load.buffer)
    return not (source.space is Space.REGISTER and source.dtype.is_narrow)


class _Values:
    """Widens ops in program order."""

    def __init__(self) -> None:
        # The narrow type that holds a value, or all of a widened buffer's, without loss.
        self._exact: dict[SSAValue, DType] = {}

    def widen(self, op: Operation) -> None:
        if isinstance(op, loop.AllocOp):
            buffer = buffer_of(op.result)
            # Packing a lone element would save no register.
            lone = buffer.is_single_register and not any(
                isinstance(use.operation, loop.CopyOp) for use in op.result.uses
            )
            if buffer.dtype.is_narrow and (lone or _is_loaded_singly(op.result)):
                self._exact[_widen_buffer(op.result)] = buffer.dtype
        elif isinstance(op, loop.StoreOp) and op.buffer in self._exact:
            op.operands[0] = self._rounded(op.value, self._exact[op.buffer], op)
        elif isinstance(op, loop.IfOp):
            for result in op.results:
                if (dtype := dtype_of(result)).is_narrow:
                    self._exact[Rewriter.replace_value_with_new_type(result, _F32)] = dtype
        elif op.results and isinstance(op.results[0].type, ScalarType):
            self._widen_value(op, dtype_of(op.results[0]))

    def _widen_value(self, op: Operation, dtype: DType) -> None:
        function = _function(op)
        if function in _ROUNDINGS or (function == "cast" and dtype.is_narrow):
            _replace(op, self._rounded(op.operands[0], _ROUNDINGS.get(function, dtype), op))
        elif function == "cast" and dtype is dtype_of(op.operands[0]):
            _replace(op, op.operands[0])
        elif dtype.is_narrow:
            if isinstance(op, ConstantOp):
                op.set(value=float(convert(float(op.value.data.real), DType.F64, dtype)))
            self._exact[Rewriter.replace_value_with_new_type(op.results[0], _F32)] = dtype
        elif isinstance(op, loop.LoadOp):
            stored = self._exact.get(op.buffer, dtype_of(op.buffer))
            if stored.is_narrow:
                self._exact[op.result] = stored
        elif function in _CHOICES:
            values = op.operands[function == "where" :]
            for narrow in filter(None, map(self._exact.get, values)):
                signed = narrow is not DType.F8E8M0
                if signed and all(self._holds(narrow, value) for value in values):
                    self._exact[op.results[0]] = narrow

    def _holds(self, narrow: DType, value: SSAValue) -> bool:
        if isinstance(value.owner, ConstantOp):
            number = float(value.owner.value.data.real)
            return float(convert(number, DType.F64, narrow)) == number
        return self._exact.get(value) is narrow

    def _rounded(self, value: SSAValue, narrow: DType, before: Operation) -> SSAValue:
        if dtype_of(value) is not DType.F32:
            value = Builder(before).apply("cast", [value], DType.F32)
        if not self._holds(narrow, value):
            value = Builder(before).apply(f"round_to_{narrow}", [value], DType.F32)
            self._exact[value] = narrow
        return value


def _defer_rounding(ops: list[Operation]) -> None:
    """Leaves rounding to the stores that round anyway, and as late as a wide one."""
    # The values that nothing reads before they are stored as one narrow type.
    stored_as: dict[SSAValue, DType] = {}

    def rounds(use: Use) -> DType | None:
        op = use.operation
        if isinstance(op, loop.StoreOp):
            return dtype_of(op.buffer)
        return stored_as.get(op.results[0]) if _function(op) == "where" else None

    def drains(use: Use, narrow: DType) -> bool:
        op = use.operation
        if isinstance(op, loop.LoadOp):
            return stored_as.get(op.result) is narrow
        if isinstance(op, MmaOp):
            return narrow.itemsize == 2
        return isinstance(op, loop.StoreOp) or (isinstance(op, loop.CopyOp) and not op.loads)

    buffers = []
    for op in reversed(ops):
        if isinstance(op, loop.AllocOp):
            buffers.append(op.result)
        elif op.results and op.results[0].type == _F32:
            first, *others = [rounds(use) for use in op.results[0].uses] or [None]
            if first is not None and first.is_narrow and all(t is first for t in others):
                stored_as[op.results[0]] = first
                if _ROUNDINGS.get(_function(op)) is first:
                    _replace(op, op.operands[0])
    # Results on their way to a wide store wait as f32, so that it converts them in pairs.
    for buffer in buffers:
        narrow, uses = dtype_of(buffer), list(buffer.uses)
        staging = narrow.is_narrow and buffer_of(buffer).space is Space.REGISTER
        copied = any(isinstance(use.operation, loop.CopyOp | MmaOp) for use in uses)
        if staging and copied and all(drains(use, narrow) for use in uses):
            _widen_buffer(buffer)


class WidenFloats(LoopPass):
    """Turns narrow float values into f32. Registers that a wide load fills stay narrow."""

    name = "widen-floats"

    def run_on(self, kernel: loop.KernelOp, facts: Facts) -> None:
        values = _Values()
        for op in list(kernel.body.walk()):
            values.widen(op)
        _defer_rounding(list(kernel.body.walk()))
