"""The little language in which lowerings are written: tensors with operators, over `ftensor`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from xdsl.ir import SSAValue

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import literal
from fusermlir.frontend.graph import Graph as Builder
from fusermlir.graphs import reachable
from fusermlir.index import ONE, ZERO, Expr, ExprLike, Index, const
from fusermlir.scalars.dtypes import DType, Kind, Number

Operand: TypeAlias = "Value | Expr | Number"

_DTYPES = {
    torch.bool: DType.BOOL,
    torch.int8: DType.I8,
    torch.uint8: DType.U8,
    torch.int16: DType.I16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
    torch.float8_e4m3fn: DType.F8E4M3,
    torch.float8_e5m2: DType.F8E5M2,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
    torch.complex64: DType.C64,
    torch.complex128: DType.C128,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in _DTYPES.items()}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise FusionError(f"{dtype} is not fused")
    return _DTYPES[dtype]


def _operator(function: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        if reflected:
            return self.like(other).apply(function, self)
        return self.apply(function, other)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Nothing is promoted here, but a number takes the dtype of the tensor it meets.

    Between ops, a tensor that torch holds as a narrow float may be float32; `nominal` is torch's.
    """

    builder: Builder
    ssa: SSAValue
    nominal: DType
    fill: Number | None = None  # every element, if they are known to be alike
    on_host: bool = False  # a scalar that is passed by value
    is_number: bool = False  # and to torch it is no tensor, but a float that Python computes

    @property
    def dtype(self) -> DType:
        return dtype_of(self.ssa)

    @property
    def shape(self) -> Index:
        return shape_of(self.ssa)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def to(self, dtype: DType) -> Value:
        zero = literal(self.fill, dtype) if self.fill is not None and self.fill == 0 else None
        return Value(self.builder, self.builder.cast(self.ssa, dtype), dtype, zero)

    def rounded(self) -> Value:
        """As eager torch would have stored it."""
        return self.to(self.nominal)

    def widened(self) -> Value:
        return self.to(self.dtype.widened)

    def like(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else make(self.builder, operand, self.dtype)

    def apply(self, function: str, *others: Operand) -> Value:
        return wrap(
            self.builder,
            self.builder.apply(function, self.ssa, *(self.like(x).ssa for x in others)),
        )

    def select(self, chosen: Operand, other: Operand) -> Value:
        """`chosen` where this is true. One of the two is a tensor."""
        model = chosen if isinstance(chosen, Value) else other
        assert isinstance(model, Value)
        return self.apply("where", model.like(chosen), model.like(other))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __le__, __gt__, __ge__ = (_operator(name) for name in ("lt", "le", "gt", "ge"))
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    equals = _operator("eq")

    def expand(self, shape: Index, axes: Iterable[int] | None = None) -> Value:
        """Stretched to `shape`, with its own axes at `axes`: by default the last ones."""
        axes = range(len(shape) - self.rank, len(shape)) if axes is None else axes
        return replace(self, ssa=self.builder.broadcast(self.ssa, axes, shape))

    def placed(self, axes: Iterable[int], rank: int) -> Value:
        """With its own axes at `axes`, and extent 1 on the others."""
        return replace(self, ssa=self.builder.unsqueeze(self.ssa, axes, rank))

    def reshape(self, shape: Index) -> Value:
        if shape == self.shape:
            return self
        old, new = ([a for a, n in enumerate(s) if n is not ONE] for s in (self.shape, shape))
        extents = [self.shape[axis] for axis in old]
        if extents != [shape[axis] for axis in new]:
            return replace(self, ssa=self.builder.make(ft.ReshapeOp, [self.ssa], shape))
        ones = tuple(axis for axis in range(self.rank) if axis not in old)
        return replace(self, ssa=self.builder.squeeze(self.ssa, ones)).expand(shape, new)

    def permute(self, axes: Sequence[int]) -> Value:
        if list(axes) == list(range(self.rank)):
            return self
        return replace(self, ssa=self.builder.permute(self.ssa, axes))

    def slice(self, axis: int, start: ExprLike, extent: ExprLike, step: ExprLike = 1) -> Value:
        first = replaced((ZERO,) * self.rank, axis, start)
        shape, steps = replaced(self.shape, axis, extent), replaced((ONE,) * self.rank, axis, step)
        return replace(self, ssa=self.builder.slice(self.ssa, first, shape, steps))

    def pad(self, before: Sequence[ExprLike], shape: Index, fill: Operand = 0) -> Value:
        """Moved by `before` on its last axes, in a tensor of `shape`."""
        widths = (*(ZERO,) * (self.rank - len(before)), *map(const, before))
        operands = (self.ssa, self.like(fill).ssa)
        padded = self.builder.make(ft.PadOp, operands, shape, before=widths)
        return Value(self.builder, padded, self.nominal)

    def gather(self, indices: Mapping[int, Value], domain: Index) -> Value:
        """At `indices` on their axes, and at the coordinates of `domain` on the others."""
        if not indices:
            return self
        operands = [self.ssa, *(indices[axis].ssa for axis in sorted(indices))]
        axes = tuple(-1 if axis in indices else axis for axis in range(self.rank))
        found = self.builder.make(ft.GatherOp, operands, domain, axes=axes)
        return Value(self.builder, found, self.nominal)

    def repeat_each(self, axis: int, times: ExprLike) -> Value:
        """Each element `times` over, along `axis`."""
        if const(times) is ONE:
            return self
        apart = (*self.shape[: axis + 1], const(times), *self.shape[axis + 1 :])
        spread = self.expand(apart, [a for a in range(self.rank + 1) if a != axis + 1])
        return spread.reshape(replaced(self.shape, axis, self.shape[axis] * times))

    def reduce(self, combiner: str, axes: Sequence[int], *state: Operand) -> list[Value]:
        states = [self.ssa, *(self.like(part).ssa for part in state)]
        return [wrap(self.builder, ssa) for ssa in self.builder.reduce(combiner, states, axes)]


def wrap(builder: Builder, ssa: SSAValue) -> Value:
    return Value(builder, ssa, dtype_of(ssa))


def make(builder: Builder, operand: Operand, dtype: DType) -> Value:
    """`operand` converted to `dtype`. A tensor is converted from what eager would have stored."""
    if isinstance(operand, Value):
        return operand.rounded().to(dtype)
    if isinstance(operand, Expr):
        if operand.terms:
            return wrap(builder, builder.index(operand)).to(dtype)
        operand = operand.offset
    if not isinstance(operand, bool | int | float | complex):
        raise FusionError(f"an operand of type {type(operand).__name__} is not fused")
    if dtype.kind is Kind.INTEGER and not dtype.limits[0] <= operand.real <= dtype.limits[1]:
        raise FusionError(f"{operand} does not fit its dtype")
    return Value(builder, builder.full(operand, dtype), dtype, literal(operand, dtype))


def replaced(index: Index, axis: int, entry: ExprLike) -> Index:
    return (*index[:axis], const(entry), *index[axis + 1 :])


@dataclass(frozen=True)
class Result:
    """What torch says that an op gives. Of several results, `dtype` and `shape` are the first's."""

    builder: Builder
    dtype: DType
    shape: Index
    on_gpu: bool

    @property
    def rank(self) -> int:
        return len(self.shape)

    def shaped(self, shape: Index) -> Result:
        return replace(self, shape=shape)

    def converted(self, operand: Operand) -> Value:
        """In the result's dtype.

        Eager makes the least wide integer of NaN, so as an index it faults, where 0 would not.
        """
        plain = make(self.builder, operand, self.dtype)
        if not isinstance(operand, Value) or operand.dtype.kind is not Kind.FLOAT:
            return plain
        gives_zero = self.on_gpu and operand.nominal is not DType.F64  # the GPU's instruction does
        if self.dtype is not DType.I64 and (self.dtype is not DType.I32 or gives_zero):
            return plain
        behind = reachable([operand.ssa], lambda value: getattr(value.owner, "operands", ()))
        if not any(isinstance(value.owner, ft.InputOp) for value in behind):
            return plain  # positions, which the index analyses must still see through
        return operand.widened().apply("isnan").select(plain.like(self.dtype.limits[0]), plain)

    def operand(self, operand: Operand) -> Value:
        """Promoted to the result's dtype, and then in the dtype in which that is computed."""
        if isinstance(operand, Value) and operand.nominal is self.dtype:
            return operand.widened()
        return self.rounded(operand)

    def rounded(self, operand: Operand) -> Value:
        """`operand`, for a function with steps: it has no more digits than eager would see."""
        return self.converted(operand).widened()

    def coefficient(self, operand: Operand) -> Value:
        """A scalar that goes straight to the dtype in which the result is computed."""
        return make(self.builder, operand, self.dtype.widened)

    def alike(self, *operands: Operand) -> list[Value]:
        """In one dtype, for an op that only moves elements: narrow, unless that would round."""
        held = (x.dtype for x in operands if isinstance(x, Value) and x.nominal is self.dtype)
        dtype = self.dtype if all(dtype is self.dtype for dtype in held) else self.dtype.widened
        return [
            x.to(dtype)
            if isinstance(x, Value) and x.nominal is self.dtype
            else self.converted(x).to(dtype)
            for x in operands
        ]

    def evaluated(self, expr: Expr) -> Value:
        """An expression of each element's coordinates, with extent 1 where it mentions none."""
        shape = tuple(
            extent if ft.coordinate(axis).name in expr.variables else ONE
            for axis, extent in enumerate(self.shape)
        )
        return wrap(self.builder, self.builder.index(expr, shape))

    def positions(self, axis: int, of: Callable[[Expr], Expr] | None = None) -> Value:
        """Each element's coordinate on `axis`, or a function of it, with extent 1 elsewhere."""
        axis %= self.rank
        expr = of(ft.coordinate(axis)) if of else ft.coordinate(axis)
        shape = replaced((ONE,) * self.rank, axis, self.shape[axis])
        return wrap(self.builder, self.builder.index(expr, shape))
