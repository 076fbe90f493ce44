"""The integer functions that an expression may call, with their values.

Each works on Python integers and, element by element, on NumPy integer arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusermlir.index.floats import float_functions


@dataclass(frozen=True)
class Function:
    arity: int | None  # None: two or more
    evaluate: Callable[..., Any]


def _div(x: Any, d: Any) -> Any:
    # Sizes may be zero where nothing is computed from the result, so this must not raise.
    return x // (d + (d == 0))


def _mod(x: Any, d: Any) -> Any:
    return x - d * _div(x, d)


def _broadcast(*extents: Any) -> Any:
    result = extents[0]
    for extent in extents[1:]:
        result = result + (result == 1) * (extent - 1)
    return result


def _shift(d: int) -> int:
    return 31 + (max(int(d), 1) - 1).bit_length()


FUNCTIONS: dict[str, Function] = {
    # Floor division, and the modulo that goes with it.
    "div": Function(2, _div),
    "mod": Function(2, _mod),
    "min": Function(2, lambda a, b: a + (b < a) * (b - a)),
    "max": Function(2, lambda a, b: a + (b > a) * (b - a)),
    "xor": Function(2, lambda a, b: a ^ b),
    "pow2": Function(1, lambda k: 1 << k),
    # The extent that axes of these extents stretch to: the first that is not 1.
    "broadcast": Function(None, _broadcast),
    # A count that the algebra does not look into, so that a long sum costs it no more than a name.
    "sealed": Function(1, lambda count: count * (count > 0)),
    # Division and modulo of a number known not to be negative, which a GPU does faster.
    "udiv": Function(2, _div),
    "umod": Function(2, _mod),
    # For 0 <= x < 2^31: x div d = mulshift(x, magic(d), shift(d)), and magic(d) < 2^32.
    "magic": Function(1, lambda d: -(-(1 << _shift(d)) // max(int(d), 1))),
    "shift": Function(1, _shift),
    "mulshift": Function(3, lambda x, magic, shift: (x * magic) >> shift),
    **{name: Function(arity, evaluate) for name, arity, evaluate in float_functions()},
}
