"""The meaning of `ftensor`, in whole NumPy arrays: the reference that kernels are compared with.

It uses none of the index maps or merges that lowering does. Values are held decoded, so a narrow
float is a float32 that has been rounded to it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import tensor
from fusermlir.dialects.base import describe
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import Expr
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator import reductions
from fusermlir.simulator.arguments import literal, stored
from fusermlir.simulator.library import Library, Shape, call


def evaluate(
    program: ProgramOp,
    arguments: Sequence[Any],
    sizes: Mapping[str, int] | None = None,
    library: Library | None = None,
) -> list[Array]:
    """The outputs of an unsegmented `ftensor` program. Inputs that it updates are written last.

    Arrays come and go in their storage dtypes. `sizes` defaults to the program's example.
    """
    evaluator = Evaluator(arguments, program.example() if sizes is None else sizes, library)
    last_use = {value: op for op in program.block.ops for value in (*op.results, *op.operands)}
    with np.errstate(all="ignore"):
        for op in program.block.ops:
            evaluator.run(op)
            for value in (*op.operands, *op.results):
                if last_use[value] is op:
                    evaluator.values.pop(value, None)
    for destination, update in evaluator.updates:
        destination[...] = update
    return evaluator.outputs


def _refusal(op: Operation, complaint: str) -> FusionError:
    if isinstance(op, tensor.RequireOp):
        return FusionError(describe(op, complaint))
    name = op.function.data if isinstance(op, tensor.MapOp) else op.name.rpartition(".")[2]
    return FusionError(describe(op, f"{name}: {complaint}"))


class Evaluator:
    """Runs ops one at a time, and keeps their `values`."""

    def __init__(
        self, arguments: Sequence[Any], sizes: Mapping[str, int], library: Library | None
    ) -> None:
        self._arguments = arguments
        self._sizes = dict(sizes)
        self._library = library
        self.values: dict[SSAValue, Array] = {}
        self.outputs: list[Array] = []
        self.updates: list[tuple[Array, Array]] = []

    def run(self, op: Operation) -> None:
        if isinstance(op, tensor.TensorOp):
            self._check_sizes(op)
        results = self.results(op, [self.values[operand] for operand in op.operands])
        for result, array in zip(op.results, results, strict=True):
            self.values[result] = np.broadcast_to(array, self._shape(result))

    def _numbers(self, exprs: Sequence[Expr]) -> Shape:
        return tuple(int(expr.evaluate(self._sizes)) for expr in exprs)

    def _shape(self, value: SSAValue) -> Shape:
        return self._numbers(shape_of(value))

    def _check_sizes(self, op: tensor.TensorOp) -> None:
        for condition, complaint, figures in op.requirements():
            if not condition.evaluate(self._sizes):
                raise _refusal(op, complaint.format(*self._numbers(figures)))
        for have, need in map(self._numbers, op.stretches()):
            if have not in (1, need):
                shapes = " and ".join(str(list(self._shape(value))) for value in op.operands)
                raise _refusal(op, f"cannot stretch extent {have} to {need}, in {shapes}")
        for shape in map(self._shape, op.results):
            if min(shape, default=0) < 0:
                raise _refusal(op, f"the shape {list(shape)} has a negative extent")

    def results(self, op: Operation, operands: list[Array]) -> Sequence[Array]:
        """What `op` makes of these operands: arrays that stretch to the results' shapes."""
        match op:
            case tensor.SizeOp():
                self._sizes[op.defined_size] = int(op.value.data.evaluate(self._sizes))
                return []
            case tensor.RequireOp():
                return []
            case tensor.OutputOp():
                order = op.order.data if op.order else range(operands[0].ndim)
                dense = _encoded(operands[0].transpose(order), op.value)
                self.outputs.append(dense.transpose(np.argsort(order)))
                return []
            case tensor.UpdateOp():
                assert isinstance(op.input.owner, tensor.InputOp)
                destination = self._argument(op.input.owner)
                if not destination.flags.writeable:
                    raise _refusal(op, f"input {op.input.owner.position.data} is read-only")
                self.updates.append((destination, _encoded(operands[1], op.value)))
                return []
            case tensor.LibraryOp():
                return self._call(op, operands)
            case tensor.ReduceOp():
                state = [np.broadcast_to(part, operands[0].shape) for part in operands]
                return reductions.reduce(op.combiner.data, state, op.axes.data)
            case tensor.ContractOp():
                dtype = dtype_of(op.results[0])
                total = reductions.contract(operands[0], operands[1], op.axes.data, dtype.widened)
                return [numpy_types.convert(total, dtype.widened, dtype)]
            case tensor.DotOp():
                axes = [operands[0].ndim - 1]
                return [reductions.contract(operands[0], operands[1], axes, DType.F32)]
            case tensor.ChainOp():
                return reductions.chain(operands, dtype_of(op.inputs[1]))
            case tensor.ScanOp():
                state = [np.broadcast_to(part, operands[0].shape) for part in operands]
                return reductions.scan(op.combiner.data, state, op.axes.data[0])
            case tensor.TensorOp() if op.results:
                return [self._result(op, operands, self._shape(op.results[0]))]
        raise _refusal(op, f"the evaluator takes unsegmented ftensor ops, not {op.name}")

    def _result(self, op: tensor.TensorOp, operands: list[Array], shape: Shape) -> Array:
        """The op's one result, or an array that stretches to it."""
        dtype = dtype_of(op.results[0])
        match op:
            case tensor.InputOp():
                return numpy_types.decode(self._argument(op), dtype)
            case tensor.ConstantOp():
                return literal(op.value.data, dtype)
            case tensor.IndexOp():
                coordinates = zip(op.own_variables, np.indices(shape, sparse=True), strict=True)
                return np.asarray(op.value.data.evaluate({**self._sizes, **dict(coordinates)}))
            case tensor.MapOp() if op.function.data == "cast":
                return numpy_types.convert(operands[0], dtype_of(op.inputs[0]), dtype)
            case tensor.MapOp():
                return np.asarray(FUNCTIONS[op.function.data].evaluate(*operands))
            case tensor.GatherOp():
                return operands[0][_paired(op, operands[0].shape, shape, operands[1:])]
            case tensor.ScatterOp():
                return _scatter(op, *operands)
            case tensor.BroadcastOp():
                added = [axis for axis in range(len(shape)) if axis not in op.axes.data]
                return np.expand_dims(operands[0], added)
            case tensor.SqueezeOp() | tensor.ReshapeOp():
                return operands[0].reshape(shape)
            case tensor.PermuteOp():
                return operands[0].transpose(op.axes.data)
            case tensor.SliceOp():
                start, step = self._numbers(op.start.data), self._numbers(op.step.data)
                axes = zip(start, step, shape, strict=True)
                return operands[0][np.ix_(*(a + s * np.arange(n) for a, s, n in axes))]
            case tensor.RemapOp():
                coordinates = zip(op.own_variables, np.indices(shape, sparse=True), strict=True)
                values = {**self._sizes, **dict(coordinates)}
                return np.asarray(operands[0][tuple(i.evaluate(values) for i in op.index.data)])
            case tensor.SortOp():
                return np.sort(operands[0], op.axes.data[0])
            case tensor.PadOp():
                return _pad(operands[0], self._numbers(op.before.data), operands[1], shape)
            case tensor.CatOp():
                return np.concatenate(operands, op.axis.data)
            case tensor.ReinterpretOp():
                return operands[0].flatten().view(numpy_types.storage(dtype)).reshape(shape)
            case tensor.CutOp():
                return operands[0]
        raise _refusal(op, f"the evaluator takes unsegmented ftensor ops, not {op.name}")

    def _argument(self, op: tensor.InputOp) -> Array:
        dtype, shape = dtype_of(op.result), self._shape(op.result)
        return stored(self._arguments, op.position.data, dtype, shape)

    def _call(self, op: tensor.LibraryOp, operands: list[Array]) -> list[Array]:
        passed = [
            array.item()
            if isinstance(value.owner, tensor.InputOp) and value.owner.scalar.data
            else _encoded(array, value)
            for array, value in zip(operands, op.inputs, strict=True)
        ]
        results = zip(call(self._library, op, passed, self._sizes), op.results, strict=True)
        return [numpy_types.decode(array, dtype_of(value)) for array, value in results]


def _encoded(array: Array, value: SSAValue) -> Array:
    """A dense copy in the storage dtype."""
    return np.array(numpy_types.encode(array, dtype_of(value)), order="C")


def _pad(source: Array, before: Shape, fill: Array, shape: Shape) -> Array:
    result = np.full(shape, fill, source.dtype)
    taken, placed = [], []
    for shift, old, new in zip(before, source.shape, shape, strict=True):
        first = max(-shift, 0)
        stop = max(min(old, new - shift), first)
        taken.append(slice(first, stop))
        placed.append(slice(first + shift, stop + shift))
    result[tuple(placed)] = source[tuple(taken)]
    return result


def _paired(
    op: tensor.GatherOp | tensor.ScatterOp, indexed: Shape, domain: Shape, indices: Sequence[Array]
) -> tuple[Array, ...]:
    """For each axis of the indexed tensor, its coordinate at every point of the domain."""
    own = np.indices(domain, sparse=True)
    given = iter(indices)
    coordinates = []
    for extent, axis in zip(indexed, op.axes.data, strict=True):
        index = np.broadcast_to(next(given) if axis < 0 else own[axis], domain)
        for end in (int(index.min()), int(index.max())) if axis < 0 and index.size else ():
            if not -extent <= end < extent:
                raise _refusal(op, f"index {end} is out of range for an axis of extent {extent}")
        coordinates.append(index.astype(np.int64, copy=False))
    return tuple(coordinates)


def _scatter(op: tensor.ScatterOp, updates: Array, base: Array, *indices: Array) -> Array:
    where = _paired(op, base.shape, updates.shape, indices)
    slots = np.broadcast_to(np.arange(base.size).reshape(base.shape)[where], updates.shape)
    result = base.flatten()
    if op.accumulate.data:
        result = reductions.precise(result)
        reductions.accumulator(op).at(result, slots.ravel(), updates.ravel())
    else:
        result[slots.ravel()] = updates.ravel()
    return result.astype(base.dtype).reshape(base.shape)
