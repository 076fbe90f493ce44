"""Builds tensor ops with their result types worked out, for the passes and the frontends alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from fusermlir.dialects.base import Op
from fusermlir.dialects.tensor import (
    BroadcastOp,
    ConstantOp,
    ContractOp,
    IndexOp,
    MapOp,
    PermuteOp,
    ReduceOp,
    ScanOp,
    SliceOp,
    SqueezeOp,
)
from fusermlir.dialects.types import TensorType, dtype_of, shape_of, tensor_type
from fusermlir.index import ONE, Expr, Index
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.functions import FUNCTIONS

T = TypeVar("T", bound=Operation)

_PYTHON_TYPES: dict[Kind, Any] = {
    Kind.BOOL: bool,
    Kind.INTEGER: int,
    Kind.FLOAT: float,
    Kind.COMPLEX: complex,
}


def joint_shape(values: Iterable[SSAValue]) -> Index:
    """The smallest shape that all of `values` stretch to."""
    shapes = [shape for value in values if (shape := shape_of(value))]
    if len(shapes) == 1:
        return shapes[0]
    return tuple(next((n for n in axis if n is not ONE), ONE) for axis in zip(*shapes, strict=True))


class Builder:
    """Puts ops before `anchor`, with its source location. It is an `Emit` of tensors.

    An `anchor` that is a block gets them at its end.
    """

    def __init__(self, anchor: Operation | Block, location: LocationAttr | None = None) -> None:
        self._anchor = anchor
        self.location = location or (None if isinstance(anchor, Block) else anchor.location)
        self.built: list[Operation] = []

    def insert(self, op: T) -> T:
        op.location = self.location or op.location
        if isinstance(self._anchor, Block):
            self._anchor.add_op(op)
        else:
            assert self._anchor.parent is not None
            self._anchor.parent.insert_op_before(op, self._anchor)
        self.built.append(op)
        return op

    def _type(self, dtype: DType, shape: Index) -> TensorType:
        return tensor_type(dtype, shape)

    def emit(
        self,
        kind: type[Op],
        operands: Sequence[SSAValue],
        results: Iterable[tuple[DType, Index]] = (),
        **properties: Any,
    ) -> Sequence[SSAValue]:
        """Any op, with a dtype and a shape for each result."""
        types = [self._type(*result) for result in results]
        return self.insert(kind.make(operands, types, **properties)).results

    def make(
        self,
        kind: type[Op],
        operands: Sequence[SSAValue],
        shape: Iterable[Expr],
        dtype: DType | None = None,
        **properties: Any,
    ) -> SSAValue:
        """Any op with one result, whose dtype is by default its first operand's."""
        result = dtype or dtype_of(operands[0]), tuple(shape)
        return self.emit(kind, operands, [result], **properties)[0]

    def like(self, op: Operation, operands: Sequence[SSAValue], shape: Iterable[Expr]) -> SSAValue:
        """What `op`, which has one result, makes of other operands."""
        types = [tensor_type(dtype_of(op.results[0]), tuple(shape))]
        made = op.create(operands=operands, result_types=types, properties=dict(op.properties))
        return self.insert(made).results[0]

    def __call__(self, function: str, *operands: SSAValue) -> SSAValue:
        dtype = FUNCTIONS[function].result_dtype([dtype_of(value) for value in operands])
        return self.make(MapOp, operands, joint_shape(operands), dtype, function=function)

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return value if dtype_of(value) is dtype else self.copy(value, dtype)

    def copy(self, value: SSAValue, dtype: DType | None = None) -> SSAValue:
        """It costs nothing inside a kernel, and as an output it has memory of its own."""
        return self.make(MapOp, [value], shape_of(value), dtype, function="cast")

    def constant(self, value: Number, like: SSAValue) -> SSAValue:
        return self.full(value, dtype_of(like))

    def full(self, value: Number, dtype: DType, shape: Index = ()) -> SSAValue:
        return self.make(ConstantOp, (), shape, dtype, value=_PYTHON_TYPES[dtype.kind](value))

    def index(self, value: Expr, shape: Index = ()) -> SSAValue:
        return self.make(IndexOp, (), shape, DType.I64, value=value)

    def broadcast(self, value: SSAValue, axes: Iterable[int], shape: Index) -> SSAValue:
        if shape_of(value) == shape:
            return value
        return self.make(BroadcastOp, [value], shape, axes=tuple(axes))

    def stretch(self, value: SSAValue, shape: Index) -> SSAValue:
        """`value`, of rank 0 or that of `shape`, as a map with that result would see it."""
        return self.broadcast(value, range(len(shape_of(value))), shape)

    def squeeze(self, value: SSAValue, axes: Sequence[int]) -> SSAValue:
        if not axes:
            return value
        shape = (n for axis, n in enumerate(shape_of(value)) if axis not in axes)
        return self.make(SqueezeOp, [value], shape, axes=tuple(axes))

    def permute(self, value: SSAValue, axes: Sequence[int]) -> SSAValue:
        return self.make(PermuteOp, [value], (shape_of(value)[a] for a in axes), axes=tuple(axes))

    def slice(
        self, value: SSAValue, start: Iterable[Expr], shape: Index, step: Index | None = None
    ) -> SSAValue:
        step = (ONE,) * len(shape) if step is None else step
        return self.make(SliceOp, [value], shape, start=tuple(start), step=step)

    def reduce(
        self, combiner: str, state: Sequence[SSAValue], axes: Iterable[int]
    ) -> Sequence[SSAValue]:
        axes = tuple(sorted(axes))
        shape = tuple(n for axis, n in enumerate(shape_of(state[0])) if axis not in axes)
        results = ((dtype_of(value), shape) for value in state)
        return self.emit(ReduceOp, state, results, combiner=combiner, axes=axes)

    def scan(self, combiner: str, state: Sequence[SSAValue], axis: int) -> Sequence[SSAValue]:
        results = ((dtype_of(value), shape_of(state[0])) for value in state)
        return self.emit(ScanOp, state, results, combiner=combiner, axes=(axis,))

    def contract(
        self, a: SSAValue, b: SSAValue, axes: Iterable[int], dtype: DType, **more: Any
    ) -> SSAValue:
        axes = tuple(axes)
        shape = (n for axis, n in enumerate(joint_shape([a, b])) if axis not in axes)
        return self.make(ContractOp, [a, b], shape, dtype, combiner="sum", axes=axes, **more)

    def matmul(self, a: SSAValue, b: SSAValue, dtype: DType, *, rough: bool = False) -> SSAValue:
        """As `torch.matmul`: vectors, matrices, or batches of matrices that broadcast."""
        if len(shape_of(b)) > 1:
            *batch, summed, columns = range(len(shape_of(b)))
            b = self.permute(b, (*batch, columns, summed))
        rows, columns = (int(len(shape_of(x)) > 1) for x in (a, b))
        batches = max(len(shape_of(a)) - rows, len(shape_of(b)) - columns) - 1
        summed, operands = batches + rows + columns, []
        for x, own in ((a, [batches] * rows), (b, [summed - 1] * columns)):
            axes = [*range(batches + 1 + len(own) - len(shape_of(x)), batches), *own, summed]
            extents = dict(zip(axes, shape_of(x), strict=True))
            shape = tuple(extents.get(axis, ONE) for axis in range(summed + 1))
            operands.append(self.broadcast(x, axes, shape))
        return self.contract(operands[0], operands[1], [summed], dtype, rough=rough)
