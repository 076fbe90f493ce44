"""The library functions, in the array API that NumPy, CuPy and JAX share, and torch nearly does."""

import importlib
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import Namespace
from fusermlir.scalars.dtypes import DType

Array = Any
Result = tuple[tuple[int, ...], DType]

FUNCTIONS = (
    *("matmul", "linear", "scaled_mm", "grouped_mm", "sdpa_forward", "sdpa_backward"),
    *("argsort", "sort", "topk", "rng_state"),
)

_MODULES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy", "torch": "torch"}


class Calls:
    """Each function gives a list of arrays, which the caller casts to the dtypes of `results`."""

    def __init__(self, namespace: Namespace, results: Sequence[Result]) -> None:
        if namespace.kind not in _MODULES:
            raise FusionError(f"library ops need torch, NumPy, CuPy or JAX, not {namespace.kind}")
        self.xp: Any = importlib.import_module(_MODULES[namespace.kind])
        self.device = namespace.device
        self.shape, self.dtype = results[0]
        # JAX has a default device of its own, and may have to return a seed as 32-bit integers.
        self._where = {"device": self.device} if namespace.kind in ("jax", "torch") else {}
        self._seed_bits = 31 if namespace.kind == "jax" else 62

    def admit(self, function: str) -> None:
        """Raises if `function` cannot be called now."""

    def cast(self, array: Array, dtype: DType) -> Array:
        return self.xp.asarray(array).astype(dtype.long_name, copy=False)

    def placed(self, array: Array) -> Array:
        """A NumPy array or a number, as one of the library's."""
        return self.xp.asarray(array, **self._where)

    def listed(self, array: Array) -> list[int]:
        """The elements, on the host."""
        elements: list[int] = array.reshape(-1).tolist()
        return elements

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype.long_name), **self._where)

    def arange(self, count: int) -> Array:
        return self.xp.arange(count, **self._where)

    def wide(self, array: Array) -> Array:
        return self.cast(array, self.dtype.widened)

    def random_integers(self, count: int) -> Array:
        """From the library's global generator; JAX has none, so NumPy's stands in."""
        random = getattr(self.xp, "random", np.random)
        return self.placed(random.randint(0, 2**self._seed_bits, count, dtype=np.int64))

    def uniform(self, shape: Sequence[int], seed: list[int]) -> Array:
        return self.placed(np.random.default_rng(seed).random(shape, np.float32))

    def rng_state(self) -> list[Array]:
        """A seed and a stream."""
        return [self.random_integers(2)]

    def matmul(self, a: Array, b: Array) -> list[Array]:
        return [self.wide(a) @ self.wide(b)]

    def linear(self, x: Array, weight: Array, bias: Array = None) -> list[Array]:
        product = self.wide(x) @ self.wide(weight).T
        return [product if bias is None else product + self.wide(bias)]

    def _dequantized(self, matrix: Array, scale: Array, inner: int) -> Array:
        """`scale` holds one factor, or one for each row or column, or for each block of one."""
        matrix = self.wide(matrix)
        if scale is None:
            return matrix
        scale = self.wide(scale)
        if scale.ndim < 2:
            scale = scale.reshape((-1, 1) if inner == 1 else (1, -1))
        blocks, length = scale.shape[inner], matrix.shape[inner]
        if scale.shape[1 - inner] not in (1, matrix.shape[1 - inner]) or length % max(blocks, 1):
            shapes = f"{list(scale.shape)} do not tile a matrix of {list(matrix.shape)}"
            raise FusionError(f"scales of shape {shapes}")
        if blocks > 1:
            block = self.arange(length) // (length // blocks)
            scale = scale[:, block] if inner == 1 else scale[block]
        return matrix * scale

    def scaled_mm(self, a: Array, b: Array, a_scale: Array, b_scale: Array) -> list[Array]:
        return [self._dequantized(a, a_scale, 1) @ self._dequantized(b, b_scale, 0)]

    def grouped_mm(
        self, a: Array, b: Array, offsets: Array, a_scale: Array = None, b_scale: Array = None
    ) -> list[Array]:
        """`offsets` ends each group: of `a`'s rows, of `b`'s columns, or of the axis they share."""
        length = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1]
        ends = [0, *self.listed(offsets)]
        if ends != sorted(ends) or ends[-1] > length:
            raise FusionError(f"grouped_mm: offsets must rise from 0 to {length}, got {ends[1:]}")

        def side(matrix: Array, scale: Array, inner: int, group: int) -> Array:
            own = scale[group] if scale is not None and scale.ndim == 3 else scale
            return self._dequantized(matrix[group] if matrix.ndim == 3 else matrix, own, inner)

        def part(scale: Array, span: tuple[slice, ...]) -> Array:
            if scale is not None and scale.ndim == 1 and len(scale) > 1:
                return scale[span[-1]]
            whole = scale is None or scale.ndim != 2 or scale.shape[len(span) - 1] == 1
            return scale if whole else scale[span]

        products = []
        for group, bounds in enumerate(pairwise(ends)):
            rows, columns = (slice(*bounds),), (slice(None), slice(*bounds))
            if b.ndim == 3:
                left, right = (a[rows], part(a_scale, rows)), (b, b_scale)
            elif a.ndim == 3:
                left, right = (a, a_scale), (b[columns], part(b_scale, columns))
            else:
                left, right = (a[columns], a_scale), (b[rows], b_scale)
            products.append(side(*left, 1, group) @ side(*right, 0, group))
        if a.ndim == b.ndim:
            return [self.xp.stack(products) if products else self.zeros(self.shape, DType.F32)]
        axis = int(a.ndim == 3)
        rest = [length - ends[-1] if at == axis else n for at, n in enumerate(self.shape)]
        return [self.xp.concatenate([*products, self.zeros(rest, self.dtype.widened)], axis)]

    def _scores(self, query: Array, key: Array, is_causal: bool, scale: float) -> Array:
        scores = self.wide(query) @ self.wide(key).swapaxes(-1, -2) * scale
        if not is_causal:
            return scores
        queries, keys = map(self.arange, scores.shape[-2:])
        return self.xp.where(queries[:, None] >= keys, scores, -math.inf)

    def _weights(self, scores: Array, logsumexp: Array) -> Array:
        # A row that is all masked attends to nothing.
        return self.xp.exp(scores - self.xp.where(logsumexp == -math.inf, 0, logsumexp))

    def _kept(self, shape: Sequence[int], dropout_p: float, seed: Array) -> Array:
        if not dropout_p:
            return 1
        words = [int(seed)] if isinstance(seed, int) else self.listed(seed)
        kept = self.wide(self.uniform(shape, words) >= dropout_p)
        return kept / (1 - dropout_p) if dropout_p < 1 else kept

    def sdpa_forward(
        self,
        query: Array,
        key: Array,
        value: Array,
        bias: Array = None,
        mask: Array = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> list[Array]:
        xp = self.xp
        scores = self._scores(query, key, is_causal, attention_scale(query, scale))
        if bias is not None:
            scores = scores + self.wide(bias)
        if mask is not None:
            scores = xp.where(mask, scores, -math.inf)
        peak = scores.sum(-1)[..., None] if not key.shape[-2] else xp.amax(scores, -1)[..., None]
        with np.errstate(divide="ignore"):
            logsumexp = peak + xp.log(self._weights(scores, peak).sum(-1))[..., None]
        seed = self.random_integers(2) if dropout_p else self.zeros((2,), DType.I64)
        weights = self._weights(scores, logsumexp) * self._kept(scores.shape, dropout_p, seed)
        return [weights @ self.wide(value), logsumexp[..., 0], seed, self.zeros((), DType.I64)]

    def sdpa_backward(
        self,
        grad: Array,
        query: Array,
        key: Array,
        value: Array,
        output: Array,
        logsumexp: Array,
        seed: Array,
        offset: Array,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> list[Array]:
        grad, query, key, value, output = map(self.wide, (grad, query, key, value, output))
        scale = attention_scale(query, scale)
        weights = self._weights(self._scores(query, key, is_causal, scale), logsumexp[..., None])
        if query.dtype.itemsize > logsumexp.dtype.itemsize:
            # Undo the rounding of a Float logsumexp, unless it is over more keys than these.
            total = weights.sum(-1)[..., None]
            rounded = abs(total - 1) <= 2.0**-23 * (1 + abs(logsumexp[..., None]))
            weights = weights / self.xp.where(rounded & (total > 0), total, 1)
        kept = self._kept(weights.shape, dropout_p, seed)
        centred = grad @ value.swapaxes(-1, -2) * kept - (grad * output).sum(-1)[..., None]
        grad_scores = weights * centred * scale
        return [
            grad_scores @ key,
            grad_scores.swapaxes(-1, -2) @ query,
            (weights * kept).swapaxes(-1, -2) @ grad,
        ]

    def argsort(self, x: Array, dim: int, descending: bool, stable: bool) -> list[Array]:
        """NaN is the greatest. It is stable whether or not that is asked for."""
        xp = self.xp
        keys = self.cast(x, DType.F32) if x.itemsize < 4 else x
        how = {"kind": "stable"} if xp is np else {}  # the others have no other kind
        if not descending:
            return [xp.argsort(keys, dim, **how)]
        return [x.shape[dim] - 1 - xp.flip(xp.argsort(xp.flip(keys, dim), dim, **how), dim)]

    def sort(self, x: Array, dim: int, descending: bool, stable: bool) -> list[Array]:
        (order,) = self.argsort(x, dim, descending, stable)
        return [self.xp.take_along_axis(x, order, dim), order]

    def topk(self, x: Array, dim: int, largest: bool, sorted: bool) -> list[Array]:
        (order,) = self.argsort(x, dim, largest, True)
        best = order[(slice(None),) * dim + (slice(self.shape[dim]),)]
        return [self.xp.take_along_axis(x, best, dim), best]


def attention_scale(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)
