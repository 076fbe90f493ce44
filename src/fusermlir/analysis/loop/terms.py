"""Says what a value is in terms of what was loaded, seeing through the registers in between."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.analysis.loop.scopes import around
from fusermlir.dialects import loop
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.scalar import ApplyOp, ConstantOp, IndexOp, TestOp
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import Expr, Facts, Guard, delinearize, dense_strides, dot, product, var
from fusermlir.scalars.dtypes import DType

Place = tuple[SSAValue, Expr]  # a buffer, and a flat offset


class Opaque(Exception):
    """The value cannot be told."""


@dataclass(frozen=True)
class Term:
    """A `function` of `operands`, or a leaf with a `detail`: "constant", "test" or "read".

    A read's `dtype` is its buffer's. Terms that are equal have one value, wherever they are `held`.
    """

    function: str
    dtype: DType
    operands: tuple[Term, ...] = ()
    detail: Any = None
    held: Place | None = field(default=None, compare=False)

    @property
    def is_in_place(self) -> bool:
        """Whether it is a read of registers that still hold it, and not only of a copy."""
        return self.function == "read" and self.held == self.detail


def writers_of(buffer: SSAValue) -> list[Operation]:
    users = dict.fromkeys(use.operation for use in buffer.uses)
    return [
        op for op in users if any(a.buffer is buffer and a.writes for a in effects_of(op).accesses)
    ]


def _statement_in(block: Block | None, op: Operation) -> Operation | None:
    return next((each for each in (op, *around(op)) if each.parent is block), None)


class Terms:
    """The terms of values as they are at one statement, `here`. Indices must be flat."""

    def __init__(self, here: Operation) -> None:
        self._here = here
        blocks = [op.parent for op in (here, *around(here)) if op.parent]
        # What these stand for differs from turn to turn of a loop, which no index would show.
        self._inner_names = {
            op.variable.data
            for op in blocks[-1].walk()
            if isinstance(op, loop.BindOp | loop.LetOp) and op.parent not in blocks
        }

    def of(self, value: SSAValue, indices: dict[str, Expr], facts: Facts) -> Term:
        """With these values for some index variables."""
        op, dtype = value.owner, dtype_of(value)
        if isinstance(op, TestOp | loop.LoadOp) and self._inner_names & op.variables():
            raise Opaque
        match op:
            case ConstantOp():
                return Term("constant", dtype, detail=op.value.data)
            case IndexOp() if not (
                number := facts.simplify(op.value.data.substitute(indices))
            ).terms:
                return Term("constant", dtype, detail=number.offset)
            case TestOp():
                return _test(tuple(c.substitute(indices) for c in op.guard.data), facts)
            case loop.LoadOp() if op.is_flat:
                return self._loaded(op, indices, facts)
            case ApplyOp() if op.function.data == "where":
                return self._chosen(op, indices, facts)
            case ApplyOp():
                operands = tuple(self.of(each, indices, facts) for each in op.operands)
                return Term(op.function.data, dtype, operands)
        raise Opaque

    def _chosen(self, op: ApplyOp, indices: dict[str, Expr], facts: Facts) -> Term:
        test, (_, first, second) = self.of(op.operands[0], indices, facts), op.operands
        if test.function == "constant":
            return self.of(first if test.detail else second, indices, facts)
        within = facts.assume(*test.detail) if test.function == "test" else facts
        choices = self.of(first, indices, within), self.of(second, indices, facts)
        return Term("where", dtype_of(op.result), (test, *choices))

    def _loaded(self, op: loop.LoadOp, indices: dict[str, Expr], facts: Facts) -> Term:
        buffer, dtype = op.buffer, dtype_of(op.buffer)
        place = buffer, facts.simplify(op.index.data[0].substitute(indices))
        guard = facts.simplify_guard(c.substitute(indices) for c in op.guard.data)
        if buffer_of(buffer).space is not Space.REGISTER:
            return Term("read", dtype, detail=(place, guard))  # it only tells values apart
        if guard is None:
            return Term("constant", dtype.widened, detail=0)
        if not self._is_filled(buffer, op):
            raise Opaque
        try:
            term = self._stored(place, indices, facts.assume(*guard))
        except Opaque:
            if not self._is_filled(buffer, self._here):
                raise  # one place then holds other values in turn
            term = Term("read", dtype, detail=place)
        if guard and term.function == "constant" and term.dtype is DType.BOOL:
            return _test(guard, facts) if term.detail else term
        if guard:
            raise Opaque
        if term.is_in_place or not self._is_filled(buffer, self._here):
            return term
        return replace(term, held=place)

    @staticmethod
    def _is_filled(buffer: SSAValue, reader: Operation) -> bool:
        """Whether all that writes it is over by then, for as long as it lives."""
        block = buffer.owner.parent
        if not isinstance(block, Block) or (last := _statement_in(block, reader)) is None:
            return False
        earlier = set(takewhile(lambda op: op is not last, block.ops))
        return all(_statement_in(block, writer) in earlier for writer in writers_of(buffer))

    def _stored(self, place: Place, indices: dict[str, Expr], facts: Facts) -> Term:
        """By one store, in loops that fill the buffer in order."""
        (buffer, offset), dtype = place, dtype_of(place[0])
        store, *others = writers_of(buffer) or [self._here]
        if others or not isinstance(store, loop.StoreOp) or store.accumulate.data:
            raise Opaque
        nest = list(takewhile(lambda op: op is not buffer.owner.parent_op(), around(store)))[::-1]
        loops = [op for op in nest if isinstance(op, loop.ForOp) and op.counts]
        names, extents = [op.variable.data for op in loops], [op.extent.data for op in loops]
        in_order = store.index.data == (dot(list(map(var, names)), dense_strides(extents)),)
        if loops != nest or not in_order or product(extents) is not buffer_of(buffer).numel:
            raise Opaque
        own = indices | dict(
            zip(names, map(facts.simplify, delinearize(offset, extents)), strict=True)
        )
        if not facts.prove(*(condition.substitute(own) for condition in store.guard.data)):
            raise Opaque
        term = self.of(store.value, own, facts)
        rounds = dtype.is_narrow and term.dtype is not dtype
        return Term(f"round_to_{dtype}", DType.F32, (term,)) if rounds else term


def _test(guard: Guard, facts: Facts) -> Term:
    left = facts.simplify_guard(guard)
    if not left:
        return Term("constant", DType.BOOL, detail=left is not None)
    return Term("test", DType.BOOL, detail=left)
