"""What a result may differ by in a program with products, which kernels round in other places.

Each element must lie within its radius. That is the worst case, and for attention over many keys
as large as the result. So the result as a whole must also be about as accurate as the evaluator's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from fusermlir.dialects import tensor
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.types import dtype_of
from fusermlir.opt.tolerance import follows_product, multiply, radii
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator import reductions
from fusermlir.simulator.evaluator import Evaluator

_HALVES = (DType.BF16, DType.F16)
_MOST_RATIO = 2  # of a kernel's error to the evaluator's
_FEWEST_ERRORS = 32  # the evaluator may be lucky in fewer


class Leeway(NamedTuple):
    radius: Array
    unrounded: Array | None  # the result if nothing were rounded to 16 bits

    def inaccuracy(self, expected: Array, found: Array) -> str | None:
        """A complaint if `found` is much farther from the unrounded result than `expected` is."""
        if self.unrounded is None or expected.dtype.kind != "f":
            return None
        finite = np.isfinite(expected) & np.isfinite(found) & np.isfinite(self.unrounded)
        exact = reductions.precise(self.unrounded[finite])
        theirs, ours = (np.abs(x[finite] - exact) for x in (expected, found))
        if _effective_count(theirs) < _FEWEST_ERRORS:
            return None
        usual = _root_mean_square(theirs)
        # A few elements that rounding has flipped must not outweigh all the others.
        most = np.where(np.isinf(self.radius[finite]), 2 * _MOST_RATIO * usual, np.inf)
        error = _root_mean_square(np.minimum(ours, most))
        if error <= _MOST_RATIO * usual:
            return None
        return f"a root-mean-square error of {error:.3g}, where the evaluator's is {usual:.3g}"


def _root_mean_square(errors: Array) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def _effective_count(errors: Array) -> float:
    """How many errors make up their mean square. Copies of one count once, and small ones less."""
    squares = np.unique(errors / errors.max()) ** 2 if errors.any() else np.ones(1)
    return float(squares.sum() ** 2 / (squares**2).sum())


def _is_product(op: Operation) -> bool:
    if isinstance(op, tensor.LibraryOp):
        return op.function.data in ("matmul", "linear")
    return isinstance(op, tensor.ContractOp | tensor.DotOp | tensor.ChainOp)


def leeways(program: ProgramOp, arguments: Sequence[Any]) -> dict[str, Leeway]:
    """By the results' labels. It raises `FusionError` if an op has no error bound."""
    ops = list(program.block.ops)
    if not any(map(_is_product, ops)):
        return {}
    # Which of these are chained is up to passes, and those may be the user's own.
    chained = [
        position
        for position, op in enumerate(ops)
        if _is_product(op) and any(map(follows_product, op.operands[:2]))
    ]
    labels, outputs = [], count()
    for op in ops:
        if isinstance(op, tensor.OutputOp):
            labels.append(f"output {next(outputs)}")
        elif isinstance(op, tensor.UpdateOp):
            assert isinstance(op.input.owner, tensor.InputOp)
            labels.append(f"input {op.input.owner.position.data}")
    sizes = program.example()
    bounds, exact = radii(program, arguments, sizes, chained), unrounded(program, arguments, sizes)
    return dict(zip(labels, map(Leeway, bounds, exact), strict=True))


def unrounded(
    program: ProgramOp, arguments: Sequence[Any], sizes: Mapping[str, int]
) -> list[Array | None]:
    """For each value that `radii` bounds, what a `Leeway` measures it against."""
    ops, evaluator = list(program.block.ops), _Unrounded(arguments, sizes, None)
    # The evaluator keeps all the bits that a rough product drops, so it is no yardstick for one.
    is_rough = any(isinstance(op, tensor.ContractOp) and op.rough.data for op in ops)
    with np.errstate(all="ignore"):
        for op in ops:
            evaluator.run(op)
    sinks = (op for op in ops if isinstance(op, tensor.OutputOp | tensor.UpdateOp))
    return [None if is_rough else evaluator.values[op.value] for op in sinks]


class _Unrounded(Evaluator):
    """Keeps in float32 what the program rounds to 16 bits."""

    def results(self, op: Operation, operands: list[Array]) -> Sequence[Array]:
        match op:
            case tensor.MapOp() if op.function.data == "cast" and dtype_of(op.result) in _HALVES:
                return [operands[0].real.astype(np.float32)]
            case tensor.LibraryOp():
                return [multiply(op, operands)]
            case tensor.ContractOp() if dtype_of(op.results[0]) in _HALVES:
                return [multiply(op, operands).astype(np.float32)]
            case tensor.ChainOp():
                return reductions.chain(operands, DType.F32)
        return super().results(op, operands)
