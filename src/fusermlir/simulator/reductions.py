"""What each combiner means, by its textbook formula and in a wider type.

Kernels merge states pair by pair. Nothing here does, so a wrong merge cannot agree with it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from xdsl.ir import Operation

from fusermlir.scalars import numpy_types
from fusermlir.scalars.combiners import TOPS
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array

Axes = tuple[int, ...]
_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_NOWHERE = np.iinfo(np.int64).max


def reduce(combiner: str, state: Sequence[Array], axes: Axes) -> list[Array]:
    """The parts of `state` all have the full shape."""
    results = _FORMULAS[combiner](axes, *map(_wider, state))
    return [np.squeeze(r, axes).astype(s.dtype) for r, s in zip(results, state, strict=True)]


def scan(combiner: str, state: Sequence[Array], axis: int) -> list[Array]:
    if combiner in _UFUNCS:
        values, merge = _wider(state[0]), _UFUNCS[combiner]
        # From the identity on, so a sum of -0.0 is +0.0.
        values = merge(values.dtype.type(_identity(combiner, values)), values)
        return [merge.accumulate(values, axis, values.dtype).astype(state[0].dtype)]
    if combiner == "logsumexp":
        return [np.logaddexp.accumulate(_wider(state[0]), axis).astype(state[0].dtype)]
    results = [np.empty(part.shape, part.dtype) for part in state]
    for last in range(state[0].shape[axis]):
        prefix = [part.take(range(last + 1), axis) for part in state]
        for result, merged in zip(results, reduce(combiner, prefix, (axis,)), strict=True):
            np.moveaxis(result, axis, 0)[last] = merged
    return results


def precise(values: Array) -> Array:
    inexact = values.dtype.kind in "fc"
    return values.astype(np.promote_types(values.dtype, np.float64)) if inexact else values


def _wider(values: Array) -> Array:
    """NumPy adds along an outer axis one by one, so doubles too need more digits than they have."""
    if values.dtype in (np.float64, np.complex128):
        return values.astype(np.promote_types(values.dtype, np.longdouble))
    return precise(values)


def _identity(combiner: str, values: Array) -> float:
    if combiner in ("sum", "prod"):
        return int(combiner == "prod")
    if values.dtype.kind == "b":
        return combiner == "min"
    if values.dtype.kind == "f":
        return np.inf if combiner == "min" else -np.inf
    limits = np.iinfo(values.dtype)
    return limits.max if combiner == "min" else limits.min


def _fold(combiner: str, axes: Axes, values: Array) -> Array:
    initial = _identity(combiner, values)
    return np.asarray(
        _UFUNCS[combiner].reduce(values, axes, values.dtype, keepdims=True, initial=initial)
    )


def _plain(combiner: str, axes: Axes, values: Array) -> tuple[Array, ...]:
    return (_fold(combiner, axes, values),)


def _moments(axes: Axes, means: Array, m2s: Array, counts: Array) -> tuple[Array, ...]:
    count = _fold("sum", axes, counts)
    mean = _fold("sum", axes, means * counts) / np.maximum(count, 1)
    return mean, _fold("sum", axes, m2s + counts * (means - mean) ** 2), count


def _sample(axes: Axes, values: Array, weights: Array) -> tuple[Array, ...]:
    """Any element that has weight would do: this is the greatest."""
    best = _fold("max", axes, np.where(weights != 0, values, _identity("max", values)))
    weight = _fold("max", axes, np.where((values == best) | (values != values), weights, 0))
    return np.where(weight != 0, best, 0), weight


def _exponentials(axes: Axes, peaks: Array, sums: Array) -> tuple[Array, ...]:
    peak = _fold("max", axes, peaks)
    return peak, _fold("sum", axes, sums * np.exp(peaks - np.where(peak == -np.inf, 0, peak)))


def _best(combiner: str, axes: Axes, values: Array, positions: Array) -> tuple[Array, ...]:
    best = _fold(combiner, axes, values)
    winners = (values == best) | (values != values)
    return best, _fold("min", axes, np.where(winners, positions, _NOWHERE))


def _complex_product(axes: Axes, real: Array, imaginary: Array) -> tuple[Array, ...]:
    whole = _fold("prod", axes, real + 1j * imaginary)
    return whole.real, whole.imag


def _log_of_exponentials(axes: Axes, values: Array) -> tuple[Array, ...]:
    return (np.logaddexp.reduce(values, axes, keepdims=True, initial=-np.inf),)


def _greatest(axes: Axes, *state: Array) -> tuple[Array, ...]:
    count, shape = len(state), [1 if a in axes else n for a, n in enumerate(state[0].shape)]
    last = np.moveaxis(np.stack(state, -1), axes, range(-len(axes) - 1, -1))
    keys = last.reshape(*last.shape[: -len(axes) - 1], math.prod(last.shape[-len(axes) - 1 :]))
    least = np.full((*keys.shape[:-1], count), _identity("max", keys), keys.dtype)
    rising = np.sort(np.concatenate([keys, least], -1))
    return tuple(rising[..., -1 - place].reshape(shape) for place in range(count))


_FORMULAS: dict[str, Callable[..., tuple[Array, ...]]] = {
    **{combiner: partial(_plain, combiner) for combiner in _UFUNCS},
    **{f"last_{name}": partial(_plain, name) for name in ("max", "min")},  # either of two zeros
    **{f"top{count}": _greatest for count in TOPS},
    "logsumexp": _log_of_exponentials,
    "complex_prod": _complex_product,
    "sample": _sample,
    "welford": _moments,
    "softmax": _exponentials,
    "argmax": partial(_best, "max"),
    "argmin": partial(_best, "min"),
}


def accumulator(op: Operation) -> np.ufunc:
    """How a write that accumulates meets what is there."""
    by = getattr(op, "by", None)
    others = {"maximum": np.maximum, "minimum": np.minimum, "mul": np.multiply}
    return np.add if by is None else others[by.data]


def contract(a: Array, b: Array, axes: Sequence[int], dtype: DType) -> Array:
    """Floats are summed in double precision."""
    held = np.dtype(numpy_types.storage(dtype))
    wide = np.promote_types(held, np.float64) if held.kind in "fc" else held
    every = list(range(a.ndim))
    kept = [axis for axis in every if axis not in axes]
    total = np.einsum(a.astype(wide), every, b.astype(wide), every, kept, optimize=True)
    return np.asarray(total).astype(held)


def chain(state: Sequence[Array], dtype: DType) -> list[Array]:
    """The results of an `ftensor.chain`, whose values are of `dtype`."""
    scores, values, *weights = state
    statistics = []
    if weights:
        peak = scores.max(-1, keepdims=True)
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - np.where(peak == -np.inf, np.float32(0), peak))
        scores, statistics = powers * weights[0], [peak[..., :1, 0], powers.sum(-1)[..., :1]]
    rounded = numpy_types.convert(scores, DType.F32, dtype)
    return [contract(rounded, values, [scores.ndim - 1], DType.F32), *statistics]
