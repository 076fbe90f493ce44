"""Builds `floop` ops at the end of a block, or in front of an op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fusermlir.dialects import loop, scalar
from fusermlir.dialects.base import Op, named
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.types import buffer_type, dtype_of, scalar_type
from fusermlir.index import ONE, ZERO, Expr, ExprLike, Guard, Index, const, var
from fusermlir.scalars.dtypes import DType, Number
from fusermlir.scalars.functions import FUNCTIONS

T = TypeVar("T", bound=Op)


class Builder:
    """It is also an `Emit`, so a combiner can build its merge with it."""

    def __init__(self, place: Block | Operation, location: LocationAttr | None = None) -> None:
        self._anchor = None if isinstance(place, Block) else place
        self.block = place if isinstance(place, Block) else cast("Block", place.parent)
        self.location: LocationAttr = location or getattr(place, "location", UnknownLoc())

    def add(
        self,
        kind: type[T],
        operands: Sequence[SSAValue] = (),
        types: Sequence[Attribute] | None = None,
        **properties: Any,
    ) -> T:
        op = kind.make(operands, types, location=self.location, **properties)
        if self._anchor is not None and self._anchor.parent is self.block:
            return op.put_before(self._anchor)
        self.block.add_op(op)
        return op

    def insert_before(self, anchor: Operation) -> None:
        """Move all that was built."""
        assert anchor.parent is not None
        anchor.parent.insert_ops_before(
            [self.block.detach_op(op) for op in list(self.block.ops)], anchor
        )

    def __call__(self, function: str, *operands: SSAValue) -> SSAValue:
        dtype = FUNCTIONS[function].result_dtype([dtype_of(operand) for operand in operands])
        return self.apply(function, operands, dtype)

    def apply(self, function: str, operands: Sequence[SSAValue], dtype: DType) -> SSAValue:
        return self.add(scalar.ApplyOp, operands, [scalar_type(dtype)], function=function).result

    def constant(self, value: Number, like: SSAValue) -> SSAValue:
        return self.add(scalar.ConstantOp, (), [scalar_type(dtype_of(like))], value=value).result

    def index(self, value: Expr, dtype: DType = DType.I64) -> SSAValue:
        return self.add(scalar.IndexOp, (), [scalar_type(dtype)], value=value).result

    def test(self, guard: Guard) -> SSAValue:
        return self.add(scalar.TestOp, (), [scalar_type(DType.BOOL)], guard=guard).result

    def alloc(
        self, name: str | None, dtype: DType, shape: Iterable[Expr], space: Space
    ) -> SSAValue:
        return named(self.add(loop.AllocOp, (), [buffer_type(dtype, shape, space)]).result, name)

    def load(self, buffer: SSAValue, index: Index, guard: Guard = (), **more: Any) -> SSAValue:
        return self.add(loop.LoadOp, [buffer], index=index, guard=guard, **more).result

    def store(
        self, value: SSAValue, buffer: SSAValue, index: Index, guard: Guard = (), **more: Any
    ) -> None:
        self.add(loop.StoreOp, [value, buffer], index=index, guard=guard, **more)

    def copy(self, source: SSAValue, start: Expr, target: SSAValue, to: Expr, **more: Any) -> None:
        """A wide access, at flat offsets."""
        ends: dict[str, Any] = {"source_index": (start,), "target_index": (to,), "flat": True}
        self.add(loop.CopyOp, [source, target], **(ends | more))

    @contextmanager
    def unrolled(self, name: str, extent: ExprLike) -> Iterator[Expr]:
        """Build in a loop, unrolled if it can be, or in none if it runs once. Gives its index."""
        outer = self.block
        if const(extent) is ONE:
            yield ZERO
            return
        binding = Binding.SERIAL if const(extent).terms else Binding.UNROLL
        self.block = self.add(
            loop.ForOp, variable=name, extent=const(extent), binding=binding
        ).block
        yield var(name)
        self.block = outer
