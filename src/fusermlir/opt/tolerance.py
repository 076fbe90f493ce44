"""How far a correct kernel may be from the evaluator, element by element.

Each value gets a *radius*: what its operands' radii can do to it, plus its own rounding. So a copy
or an integer must match exactly, a value that is rounded to 16 bits may differ only where it lies
at a tie, and no tolerance is tuned. An infinite radius marks an element that rounding can flip,
such as a comparison of two nearly equal sums.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.matching import behind
from fusermlir.dialects import tensor
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.passes.tensor.chain_contractions.scores import is_pointwise
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.numpy_types import Array
from fusermlir.simulator import reductions
from fusermlir.simulator.evaluator import Evaluator

# Functions that round nothing, and those that round once but may be fused with a neighbour.
_EXACT = (
    *("cast", "neg", "abs", "sign", "copysign", "nextafter", "real", "imag", "conj", "complex"),
    *("maximum", "minimum", "relu", "clamp", "threshold", "ceil", "floor", "round", "trunc"),
    *("frac", "mod", "fmod"),
)
_ARITHMETIC: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_PERIODIC = ("frac", "mod", "fmod", "remainder", "sin", "cos")
# These take their extremes at a jump within an interval, not at its ends.
_SAWTOOTH = ("frac", "mod", "fmod", "remainder", "atan2")
_FUNCTION_ULPS = 8  # CUDA documents up to 6 for the functions that we call
_TF32_EPS = 2.0**-10
_NARROW = {
    DType.BF16: (2.0**-7, 2.0**-133),
    DType.F16: (2.0**-10, 2.0**-24),
}  # eps, and least value


def radii(
    program: ProgramOp,
    arguments: Sequence[Any],
    sizes: Mapping[str, int],
    chained: Collection[int] = (),
) -> list[Array]:
    """The radius of the value in each `ftensor.output` and `ftensor.update`, in their order.

    `chained` has the positions in `program` of the products that end a chain.
    """
    evaluator = Evaluator(arguments, sizes, _library)
    known: dict[SSAValue, Array] = {}
    found = []
    with np.errstate(all="ignore"):
        for position, op in enumerate(program.block.ops):
            evaluator.run(op)
            if isinstance(op, tensor.OutputOp | tensor.UpdateOp):
                found.append(known[op.value])
            elif op.results:
                spread = [known[operand] for operand in op.operands]
                step = _Step(evaluator, op, spread, position in chained)
                for result, radius in zip(op.results, step.radii(), strict=True):
                    whole = dtype_of(result).kind <= Kind.INTEGER
                    unknown = radius != 0 if whole else np.isnan(radius)
                    shape = evaluator.values[result].shape
                    known[result] = np.broadcast_to(np.where(unknown, np.inf, radius), shape)
    return found


def multiply(op: Operation, operands: Sequence[Array]) -> Array:
    """The sums of a product op, not rounded to its dtype."""
    if isinstance(op, tensor.LibraryOp):
        return _multiply(op.function.data, operands)
    return reductions.contract(operands[0], operands[1], _summed_axes(op), DType.F64)


def _summed_axes(op: Operation) -> Sequence[int]:
    """Of a product's first operand."""
    if isinstance(op, tensor.ContractOp):
        return op.axes.data
    return [len(shape_of(op.operands[0])) - 1]


def _multiply(function: str, operands: Sequence[Array]) -> Array:
    if function not in ("matmul", "linear"):
        raise FusionError(f"no error bound is known for this {function}")
    a, b, *bias = operands
    return np.asarray(sum(bias, a @ (b.T if function == "linear" else b)))


def _library(
    function: str, options: object, operands: list[Array], dtypes: list[DType], results: list[DType]
) -> list[Array]:
    product = _multiply(function, list(map(numpy_types.decode, operands, dtypes)))
    return [numpy_types.encode(product, results[0])]


def follows_product(value: SSAValue) -> bool:
    """Whether it is computed pointwise from a product of 16-bit floats."""
    earlier = behind(value, is_pointwise)
    products = (op for op in earlier if isinstance(op, tensor.LibraryOp | tensor.ContractOp))
    return any(dtype_of(op.operands[0]) in _NARROW for op in products)


def distance(a: Array, b: Array) -> Array:
    """Zero between equal elements, NaNs among them, and infinite between NaN and a number."""
    if a.dtype.kind not in "fc":
        return np.where(a == b, 0.0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.abs(reductions.precise(a) - b)
    return np.where((a == b) | np.isnan(a) & np.isnan(b), 0.0, np.where(np.isnan(gap), np.inf, gap))


def _ulp(values: Array) -> Array:
    """At least one unit in the last place; nothing for an infinity or a NaN, which is exact."""
    size = np.abs(reductions.precise(values))
    return np.where(np.isfinite(size), size * float(np.finfo(values.dtype).eps), 0.0)


def _growth(terms: int) -> float:
    """The ulps of the terms' total size that a sum may lose: its errors add like a random walk."""
    return min(terms - 1, 8 + math.sqrt(terms)) if terms else 0


class _Step:
    def __init__(
        self, evaluator: Evaluator, op: Operation, spread: list[Array], is_chained: bool
    ) -> None:
        self._op = op
        self._is_chained = is_chained
        self._spread = spread
        self._operands = [evaluator.values[operand] for operand in op.operands]
        self._results = [evaluator.values[result] for result in op.results]
        self._evaluator = evaluator

    def _apply(self, operands: Sequence[Array]) -> Array:
        return self._evaluator.results(self._op, list(operands))[0]

    def radii(self) -> list[Array]:
        op, spread = self._op, self._spread
        match op:
            case tensor.InputOp() | tensor.ConstantOp() | tensor.IndexOp():
                return [np.zeros(())]
            case tensor.MapOp():
                return [self._pointwise(op.function.data)]
            case tensor.ReduceOp() | tensor.ScanOp():
                return self._combined(op)
            case tensor.GatherOp():
                return [sum(spread[1:], self._apply([spread[0], *self._operands[1:]]))]
            case tensor.ScatterOp():
                return [self._scattered(op)]
            case tensor.LibraryOp() | tensor.ContractOp() | tensor.DotOp():
                return [self._product()]
            case tensor.ChainOp():
                return self._chain()
            case tensor.ViewOp() | tensor.PadOp() | tensor.CatOp() | tensor.CutOp():
                return [self._apply(spread)]
        raise FusionError(f"no error bound is known for {op.name}")

    def _pointwise(self, function: str) -> Array:
        operands, spread, result = self._operands, self._spread, self._results[0]
        if function == "where":
            return spread[0] + np.where(operands[0], spread[1], spread[2])
        if function in ("eq", "ne") or (function == "cast" and result.dtype == bool):
            other = operands[1] if len(operands) == 2 else np.zeros((), operands[0].dtype)
            reach = sum(spread, np.zeros(()))
            return np.where(distance(operands[0], other) <= reach, reach, 0.0)
        rounding = np.zeros(())
        if result.dtype.kind in "fc" and function in _ARITHMETIC:
            rounding = _ulp(result) * (2 if result.dtype.kind == "c" else 1)
            if result.dtype == np.float32:
                exact = _ARITHMETIC[function](*map(reductions.precise, operands)) == result
                rounding = np.where(exact & (spread[0] + spread[1] == 0), 0.0, rounding)
        elif result.dtype.kind in "fc" and function == "cast":
            # The ends of the interval are rounded, as the value is. Moving them rounds as well.
            spread = [spread[0] + np.where(spread[0] > 0, self._nudge(operands[0]), 0.0)]
        elif result.dtype.kind in "fc" and (
            function not in _EXACT or (function == "abs" and operands[0].dtype.kind == "c")
        ):
            # A fast function scales its argument first, and may flush a subnormal result.
            spread = [r + 2 * _ulp(x) for x, r in zip(operands, spread, strict=True)]
            rounding = _FUNCTION_ULPS * _ulp(result) + float(np.finfo(result.dtype).tiny)
        if function == "gelu":  # x/2 * (1 + erf), in which erf's error is not relative to the sum
            rounding = rounding + _FUNCTION_ULPS * _ulp(operands[0]) / 2
        if function in ("signbit", "copysign") and operands[-1].dtype.kind == "f":
            # The sign of a NaN is not specified.
            rounding = rounding + np.where(np.isnan(operands[-1]), np.inf, 0.0)
        if function in _PERIODIC and result.dtype.kind == "f":
            # The ends of an interval as long as the period tell nothing of its middle.
            period, drift = (np.abs(operands[1]), spread[1]) if len(operands) == 2 else (1.0, 0.0)
            reach = spread[0] + np.abs(operands[0]) / period * drift
            rounding = rounding + np.where(4 * reach >= period, np.inf, 0.0)
        return np.asarray(self._moved(spread) * (2 if function in _SAWTOOTH else 1) + rounding)

    @staticmethod
    def _nudge(values: Array) -> Array:
        return _ulp(values) / 2 if values.dtype.kind in "fc" else np.zeros(())

    def _moved(self, spread: list[Array]) -> Array:
        """How far the result moves as the operands go to the corners of their intervals."""
        corners, moved = [], np.zeros(())
        for x, r in zip(self._operands, spread, strict=True):
            moved = moved + np.where(np.isinf(r), np.inf, 0.0)
            if x.dtype.kind in "fc" and r.any():
                # A square with these corners holds the circle.
                ways = (1, -1) if x.dtype.kind == "f" else (1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j)
                corners.append([np.asarray(x + way * r).astype(x.dtype) for way in ways])
            else:
                corners.append([x])
        if any(len(ends) > 1 for ends in corners):
            for corner in itertools.product(*corners):
                moved = np.maximum(moved, distance(self._results[0], self._apply(corner)))
        return moved

    def _combined(self, op: tensor.ReduceOp | tensor.ScanOp) -> list[Array]:
        combiner, axes = op.combiner.data, op.axes.data
        x, r, result = reductions.precise(self._operands[0]), self._spread[0], self._results[0]
        terms = math.prod(x.shape[axis] for axis in axes)

        def fold(how: str, values: Array) -> Array:
            if isinstance(op, tensor.ScanOp):
                return reductions.scan(how, [values], axes[0])[0]
            return reductions.reduce(how, [values], axes)[0]

        if x.dtype.kind not in "fc":
            return [fold("sum", r)] * len(self._results)
        eps = float(np.finfo(result.dtype).eps)
        size = np.where(np.isfinite(x), np.abs(x), 0.0)
        if combiner == "sum":
            total = fold("sum", size)
            # Sixteenths add up exactly in any order, while their count fits the significand.
            exact = fold("min", (np.rint(x * 16) == x * 16) & (r == 0)) & (total * 16 * eps < 1)
            return [fold("sum", r) + np.where(exact, 0.0, _growth(terms) * eps * total)]
        if combiner == "prod":
            widest = fold("prod", size + r)
            return [widest - fold("prod", size) + 2 * terms * eps * widest]
        if combiner == "welford" and isinstance(op, tensor.ReduceOp):
            return self._moments(fold, x, terms, eps, axes)
        extreme = combiner.removeprefix("arg")
        if extreme not in ("max", "min") or (extreme != combiner and isinstance(op, tensor.ScanOp)):
            raise FusionError(f"no error bound is known for {op.name} {combiner}")
        low, high = fold(extreme, x - r), fold(extreme, x + r)
        unknown = np.where(fold("max", np.isinf(r)), np.inf, 0.0)
        radius = np.maximum(distance(result, low), distance(result, high)) + unknown
        if extreme == combiner:
            return [radius]
        rivals = (
            x + r >= np.expand_dims(low, axes)
            if extreme == "max"
            else x - r <= np.expand_dims(high, axes)
        )
        contested = (fold("sum", rivals.astype(np.int64)) > 1) & fold("max", rivals & (r > 0))
        return [radius, unknown + contested]

    def _moments(
        self, fold: Callable[[str, Array], Array], x: Array, terms: int, eps: float, axes: Any
    ) -> list[Array]:
        (mean, m2, _), r = self._results, self._spread[0]
        loss = (_growth(terms) + _FUNCTION_ULPS) * eps
        size = np.where(np.isnan(x), 0.0, np.abs(x))
        drift = fold("sum", r + loss * size) / max(terms, 1)
        slack = r + np.expand_dims(drift, axes)
        deviation = np.nan_to_num(np.abs(x - np.expand_dims(mean, axes)))
        spread = fold("sum", slack * (2 * deviation + slack)) + loss * np.nan_to_num(m2)
        return [drift, spread, np.zeros(())]

    def _product(self) -> Array:
        op = self._op
        if self._results[0].dtype.kind not in "fc":
            return np.asarray(np.inf if any(r.any() for r in self._spread) else 0.0)
        sizes = [np.abs(reductions.precise(x)) for x in self._operands]
        widest = [x + r for x, r in zip(sizes, self._spread, strict=True)]
        weights = [side for side in (0, 1) if follows_product(op.operands[side])]
        is_chained = self._is_chained and bool(weights)
        for side in weights[:1] if is_chained else ():
            # A chain rounds the weights before it divides them, and so may round each otherwise.
            eps, least = _NARROW.get(dtype_of(op.operands[side]), (0, 0))
            widest[side] = widest[side] + sizes[side] * eps + least
        near, far = multiply(op, sizes), multiply(op, widest)
        # The library rounds for both sides of the comparison, each in its own order.
        terms = math.prod(sizes[0].shape[axis] for axis in _summed_axes(op))
        loss = 2 * (_growth(terms) + 1) * float(np.finfo(self._results[0].dtype).eps)
        if isinstance(op, tensor.ContractOp) and op.rough.data:
            loss += 2 * _TF32_EPS
        radius = far - near + loss * far
        # Either side may round to 16 bits the other way, and a generated product not at all.
        eps, least = _NARROW.get(dtype_of(self._op.results[0]), (0, 0))
        radius = radius + (np.abs(self._results[0]) + radius) * eps + least
        if is_chained:  # it skips the steps that a mask hides, and with them any NaN there
            return np.where(np.isnan(self._results[0]), np.inf, radius)
        # A term that is surely NaN makes the sum so, in any order.
        pairs = zip(sizes, self._spread, strict=True)
        nans = [np.where(np.isnan(x) & np.isfinite(r), np.nan, 0.0) for x, r in pairs]
        return np.where(np.isnan(multiply(op, nans)), 0.0, radius)

    def _chain(self) -> list[Array]:
        scores, values, *weights = map(reductions.precise, self._operands)
        spread, statistics = self._spread, []
        loss = 2 * (_growth(scores.shape[-1]) + _FUNCTION_ULPS) * float(np.finfo(np.float32).eps)
        size, widest = np.abs(scores), np.abs(scores) + spread[0]
        if weights:
            peak = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
            reach = spread[0] + 2 * _ulp(self._operands[0])
            drift = np.where(scores == -np.inf, spread[0], reach).max(-1, keepdims=True)
            size, widest = np.exp(scores - peak), np.exp(scores - peak + reach + drift)
            statistics = [drift[..., :1, 0], (widest * (1 + loss) - size).sum(-1)[..., :1]]
            size, widest = size * np.abs(weights[0]), widest * (np.abs(weights[0]) + spread[2])
        # A kernel rounds each weight while the maximum is only that of the keys so far.
        eps, least = _NARROW.get(dtype_of(self._op.operands[1]), (0, 0))
        near = multiply(self._op, [size, np.abs(values)])
        far = multiply(self._op, [widest * (1 + eps) + least, np.abs(values) + spread[1]])
        return [far - near + loss * far, *statistics]

    def _scattered(self, op: tensor.ScatterOp) -> Array:
        (updates, base, *indices), spread = self._operands, self._spread[:2]
        if any(r.any() for r in self._spread[2:]):
            return np.full((), np.inf)
        if op.accumulate.data and base.dtype.kind in "fc":
            counts = self._apply([np.ones(updates.shape), np.ones(base.shape), *indices])
            loss = _growth(int(counts.max(initial=1)))
            spread = [spread[0] + loss * _ulp(updates), spread[1] + loss * _ulp(base)]
        return self._apply([*spread, *indices])
