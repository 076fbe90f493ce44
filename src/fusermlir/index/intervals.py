"""Interval arithmetic. An end is an integer or an infinity."""

import math
from collections.abc import Sequence
from typing import TypeAlias

Interval: TypeAlias = tuple[float, float]
EVERYTHING: Interval = (-math.inf, math.inf)


def multiply(a: Interval, b: Interval) -> Interval:
    if a[0] > 0 and b[0] > 0:
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor_div(x: float, d: float) -> float:
    if math.isinf(x):
        return x
    return -(x < 0) if math.isinf(d) else x // d


def of_call(name: str, args: Sequence[Interval]) -> Interval:
    """The values that one of `FUNCTIONS` can take."""
    lows, highs = zip(*args, strict=True)
    if name in ("div", "udiv") and lows[1] >= 0:
        corners = [_floor_div(x, max(d, 1)) for x in args[0] for d in args[1]]
        return min(corners), max(corners)
    if name in ("mod", "umod") and lows[1] >= 1:
        return 0, min(highs[1] - 1, highs[0] if lows[0] >= 0 else math.inf)
    if name == "min":
        return min(lows), min(highs)
    if name == "max":
        return max(lows), max(highs)
    if name == "broadcast":
        return min(lows), max(highs)
    if name == "xor" and min(lows) >= 0:
        top = max(highs)
        return 0, top if math.isinf(top) else (1 << int(top).bit_length()) - 1
    if name == "pow2" and lows[0] >= 0 and highs[0] < 64:
        return 1 << int(lows[0]), 1 << int(highs[0])
    if name == "mulshift" and lows[0] >= 0:
        return 0, math.inf
    return EVERYTHING
