"""What a reduction or scan combines: a tuple of state, an identity and an associative merge.

Every element enters as a state of its own, so threads, warps, blocks and kernels all merge alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusermlir.scalars.dtypes import DType, Number
from fusermlir.scalars.emit import Emit, V

Merge = Callable[[Emit[Any], Sequence[Any], Sequence[Any]], tuple[Any, ...]]
# Takes a plain combiner, its state and a name for the result, and gives the first component.
Reduce = Callable[[str, Sequence[Any], str], Any]
TwoPass = Callable[[Emit[Any], Reduce, Sequence[Any]], tuple[Any, ...]]


@dataclass(frozen=True)
class Combiner:
    state: tuple[str, ...]
    identity: Callable[[DType], tuple[Number, ...]]  # given the dtype of the first component
    merge: Merge
    # merge(a, b) and merge(b, a) agree to the bit, so a butterfly leaves all lanes alike.
    symmetric: bool = True
    # The same reduction as plain ones that go over the states twice: cheaper in registers.
    two_pass: TwoPass | None = None


def _plain(name: str, function: str, identity: Callable[[DType], Number]) -> Combiner:
    return Combiner(
        (name,), lambda dtype: (identity(dtype),), lambda emit, a, b: (emit(function, a[0], b[0]),)
    )


def _share(emit: Emit[V], part: V, count: V) -> V:
    return emit("div_approx", part, emit("maximum", count, emit.constant(1, count)))


def _is_zero(emit: Emit[V], x: V) -> V:
    return emit("eq", x, emit.constant(0, x))


def _merge_samples(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
    keep = _is_zero(emit, b[1])
    return emit("where", keep, a[0], b[0]), emit("where", keep, a[1], b[1])


def _merge_moments(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
    count = emit("add", a[2], b[2])
    delta = emit("sub", b[0], a[0])
    # An approximate n / n need not be 1, and the first mean must come through as it is.
    step = emit("where", _is_zero(emit, a[2]), delta, emit("mul", delta, _share(emit, b[2], count)))
    m2 = emit("fma", emit("mul", step, a[2]), delta, emit("add", a[1], b[1]))
    return emit("add", a[0], step), m2, count


def _two_pass_moments(emit: Emit[V], reduce: Reduce, state: Sequence[V]) -> tuple[V, ...]:
    means, m2s, counts = state
    count = reduce("sum", [counts], "count")
    # Measured from one of them, equal elements have just that mean, and no spread at all.
    origin = reduce("sample", [means, counts], "origin")
    total = reduce("sum", [emit("mul", emit("sub", means, origin), counts)], "total")
    mean = emit("add", origin, _share(emit, total, count))
    delta = emit("sub", means, mean)
    spread = emit("add", emit("mul", emit("mul", delta, counts), delta), m2s)
    return mean, reduce("sum", [spread], "m2"), count


def _finite_or_zero(emit: Emit[V], peak: V) -> V:
    # While every element is -inf, subtracting the peak itself would make NaN.
    unset = emit("eq", peak, emit.constant(float("-inf"), peak))
    return emit("where", unset, emit.constant(0, peak), peak)


def _rescale(emit: Emit[V], state: Sequence[V], peak: V) -> V:
    return emit("mul", state[1], emit("exp_flush", emit("sub", state[0], peak)))


def _merge_exponentials(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
    peak = emit("maximum", a[0], b[0])
    base = _finite_or_zero(emit, peak)
    return peak, emit("add", _rescale(emit, a, base), _rescale(emit, b, base))


def _two_pass_exponentials(emit: Emit[V], reduce: Reduce, state: Sequence[V]) -> tuple[V, ...]:
    peak = reduce("max", state[:1], "max")
    return peak, reduce("sum", [_rescale(emit, state, _finite_or_zero(emit, peak))], "sum")


def _merge_decaying(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
    return emit("mul", a[0], b[0]), emit("fma", a[1], b[0], b[1])


def _merge_best(better: str) -> Merge:
    def merge(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
        a_nan, b_nan = emit("ne", a[0], a[0]), emit("ne", b[0], b[0])
        tied = emit("bitwise_or", emit("eq", a[0], b[0]), emit("bitwise_and", a_nan, b_nan))
        wins = emit("bitwise_or", emit(better, a[0], b[0]), a_nan)
        take_a = emit("where", tied, emit("lt", a[1], b[1]), wins)
        return emit("where", take_a, a[0], b[0]), emit("where", take_a, a[1], b[1])

    return merge


def _merge_latest(as_good: str) -> Merge:
    def merge(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
        take_b = emit("bitwise_or", emit(as_good, b[0], a[0]), emit("ne", b[0], b[0]))
        return (emit("where", take_b, b[0], a[0]),)

    return merge


def _merge_complex_factors(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
    real = emit("sub", emit("mul", a[0], b[0]), emit("mul", a[1], b[1]))
    return real, emit("add", emit("mul", a[0], b[1]), emit("mul", a[1], b[0]))


def _merge_logarithms(emit: Emit[V], a: Sequence[V], b: Sequence[V]) -> tuple[V, ...]:
    high, low = emit("maximum", a[0], b[0]), emit("minimum", a[0], b[0])
    # Equal infinities would make NaN.
    gap = emit("where", emit("eq", high, low), emit.constant(0, low), emit("sub", low, high))
    return (emit("add", high, emit("log1p", emit("exp", gap))),)


_BY_KEY = ("greater_key", "lesser_key")


def _merge_falling(emit: Emit[V], a: Sequence[V], b: Sequence[V], wanted: int) -> list[V]:
    """The first `wanted` of Batcher's odd-even merge. Where `b` is one key, most of it folds."""
    if len(a) == 1:
        return [emit(function, a[0], b[0]) for function in _BY_KEY[:wanted]]
    even = _merge_falling(emit, a[::2], b[::2], min(wanted // 2 + 1, len(a)))
    odd = _merge_falling(emit, a[1::2], b[1::2], wanted // 2)
    merged = even[:1]
    for pair in zip(odd, even[1:], strict=False):
        merged += (emit(name, *pair) for name in _BY_KEY[: wanted - len(merged)])
    return [*merged, *odd[-1:]][:wanted]


def _top(count: int) -> Combiner:
    return Combiner(
        tuple(f"best{place}" for place in range(count)),
        lambda dtype: (dtype.limits[0],) * count,
        lambda emit, a, b: tuple(_merge_falling(emit, a, b, count)),
    )


TOPS = (1, 2, 4, 8, 16, 32)
_NOWHERE = 2**63 - 1

COMBINERS: dict[str, Combiner] = {
    "sum": _plain("sum", "add", lambda dtype: 0),
    "prod": _plain("prod", "mul", lambda dtype: 1),
    "max": _plain("max", "maximum", lambda dtype: dtype.limits[0]),
    "min": _plain("min", "minimum", lambda dtype: dtype.limits[1]),
    # For scans. Of two zeros the later wins, as in torch's `cummax`.
    "last_max": Combiner(("max",), lambda t: (t.limits[0],), _merge_latest("ge"), False),
    "last_min": Combiner(("min",), lambda t: (t.limits[1],), _merge_latest("le"), False),
    "complex_prod": Combiner(("real", "imag"), lambda dtype: (1, 0), _merge_complex_factors),
    # Some element whose weight is not zero.
    "sample": Combiner(("value", "weight"), lambda dtype: (0, 0), _merge_samples, False),
    # An element x enters as (x, 0, 1); m2 is the sum of squared deviations from the mean.
    "welford": Combiner(
        ("mean", "m2", "count"), lambda dtype: (0, 0, 0), _merge_moments, False, _two_pass_moments
    ),
    # An element x enters as (x, 1); the sum is of exp(x - max), and 0 where the max is -inf.
    "softmax": Combiner(
        ("max", "sum"),
        lambda dtype: (float("-inf"), 0),
        _merge_exponentials,
        two_pass=_two_pass_exponentials,
    ),
    # Each term enters with a factor for the sum of those before it.
    "decaying": Combiner(("factor", "sum"), lambda dtype: (1, 0), _merge_decaying, False),
    "logsumexp": Combiner(("logsumexp",), lambda dtype: (float("-inf"),), _merge_logarithms),
    # The greatest sort keys, in falling order. One enters with the least integer after it.
    **{f"top{count}": _top(count) for count in TOPS},
    # An element enters with its i64 position. NaN wins, then the first of equals, as in torch.
    "argmax": Combiner(("max", "where"), lambda t: (t.limits[0], _NOWHERE), _merge_best("gt")),
    "argmin": Combiner(("min", "where"), lambda t: (t.limits[1], _NOWHERE), _merge_best("lt")),
}
