"""The pointwise functions that are best defined by others. Each takes `emit` and its operands."""

import math

from fusermlir.scalars.emit import Emit, V


def reciprocal(emit: Emit[V], x: V) -> V:
    return emit("div", emit.constant(1, x), x)


def _one_plus_exp_of_minus(emit: Emit[V], x: V) -> V:
    return emit("add", emit.constant(1, x), emit("exp", emit("neg", x)))


def sigmoid(emit: Emit[V], x: V) -> V:
    return emit("div", emit.constant(1, x), _one_plus_exp_of_minus(emit, x))


def silu(emit: Emit[V], x: V) -> V:
    return emit("div", x, _one_plus_exp_of_minus(emit, x))


def gelu(emit: Emit[V], x: V) -> V:
    erf = emit("erf", emit("mul", x, emit.constant(math.sqrt(0.5), x)))
    return emit("mul", emit("mul", x, emit.constant(0.5, x)), emit("add", emit.constant(1, x), erf))


def gelu_tanh(emit: Emit[V], x: V) -> V:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative x.
    scale = -2 * math.sqrt(2 / math.pi)
    cubic, linear = emit.constant(scale * 0.044715, x), emit.constant(scale, x)
    exponent = emit("mul", x, emit("fma", emit("mul", x, x), cubic, linear))
    return emit("div", x, emit("add", emit.constant(1, x), emit("exp", exponent)))


def relu(emit: Emit[V], x: V) -> V:
    return emit("maximum", x, emit.constant(0, x))


def frac(emit: Emit[V], x: V) -> V:
    return emit("sub", x, emit("trunc", x))


def lerp(emit: Emit[V], start: V, end: V, weight: V) -> V:
    # Measured from the nearer end, so that weights of 0 and 1 are exact.
    size = emit("abs", weight)
    near_start = emit("lt", size, emit.constant(0.5, size))
    step = emit("where", near_start, weight, emit("sub", weight, emit.constant(1, weight)))
    origin = emit("where", near_start, start, end)
    return emit("add", origin, emit("mul", step, emit("sub", end, start)))


def clamp(emit: Emit[V], x: V, low: V, high: V) -> V:
    return emit("minimum", emit("maximum", x, low), high)


def threshold(emit: Emit[V], x: V, limit: V, value: V) -> V:
    return emit("where", emit("le", x, limit), value, x)


def addcmul(emit: Emit[V], a: V, b: V, c: V, scale: V) -> V:
    return emit("add", a, emit("mul", emit("mul", scale, b), c))
