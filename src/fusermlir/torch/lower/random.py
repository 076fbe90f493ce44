"""Random numbers: Philox, keyed on the logical element. `state` is a seed and a stream."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.index import dense_strides, dot
from fusermlir.scalars.dtypes import DType
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Operand, Result, Value, make, wrap

_WORDS_PER_COUNTER = 4
_SIGNIFICAND_BITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24}

draws = partial(lowers, role=Role.COSTLY, random=True)


def _words(out: Result, state: Value, count: int, options: dict[str, Any]) -> list[Value]:
    """`count` independent 32-bit words for each element."""
    if options.get("generator") is not None or options.get("pin_memory"):
        raise FusionError("it has a generator of its own, or pins memory")
    seed, stream = (state.slice(0, at, 1).reshape(()) for at in range(2))
    element = dot([ft.coordinate(axis) for axis in range(out.rank)], dense_strides(out.shape))
    sharing = _WORDS_PER_COUNTER // count
    indices = [element // sharing, *(element % sharing * count + word for word in range(count))]
    counter, *lanes = (wrap(out.builder, out.builder.index(at, out.shape)) for at in indices)
    return [seed.apply("philox", stream, counter, lane) for lane in lanes]


def _fraction(word: Value, bits: int = 24) -> Value:
    """In [0, 1), and exact with `bits` bits, so that no rounding reaches 1."""
    return word.apply("bitwise_right_shift", 32 - bits).to(DType.I32).to(DType.F32) * 2.0**-bits


def _bits(out: Result) -> int:
    if out.dtype not in _SIGNIFICAND_BITS:
        raise FusionError(f"random {out.dtype} is not fused")
    return _SIGNIFICAND_BITS[out.dtype]


@draws("native_dropout")
def _dropout(out: Result, x: Value, p: Any, train: bool | None, *, state: Value) -> list[Value]:
    if not isinstance(p, int | float):
        raise FusionError("its probability is not a constant")
    if train is False:
        return [x, make(out.builder, True, DType.BOOL)]
    kept = _words(out, state, 1, {})[0] >= round(p * 2**32)
    return [_dropout_backward(out, x, kept, 0 if p == 1 else 1 / (1 - p)), kept]


@lowers("native_dropout_backward")
def _dropout_backward(out: Result, grad: Value, mask: Value, scale: Operand) -> Value:
    return out.operand(grad) * mask.select(out.coefficient(scale), 0)


@draws("rand", "rand_like")
def _rand(out: Result, *_: Any, state: Value, **options: Any) -> Value:
    return _fraction(_words(out, state, 1, options)[0], _bits(out))


@draws("randn", "randn_like")
def _randn(out: Result, *_: Any, state: Value, **options: Any) -> Value:
    _bits(out)
    radial, turn = map(_fraction, _words(out, state, 2, options))
    # Box and Muller's transform; 1 - radial is never 0.
    return ((1 - radial).apply("log") * -2).apply("sqrt") * (turn * (2 * math.pi)).apply("cos")


@draws("bernoulli.p", "bernoulli.Tensor", "bernoulli.default")
def _bernoulli(out: Result, x: Value, p: Any = None, *, state: Value, **options: Any) -> Value:
    chance = make(out.builder, x if p is None else p, DType.F32)
    return (_fraction(_words(out, state, 1, options)[0]) < chance).to(out.dtype)
