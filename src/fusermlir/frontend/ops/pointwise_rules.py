"""How a pointwise op's dtypes follow from its operands', and what it means for sizes."""

from collections.abc import Callable
from dataclasses import dataclass

from fusermlir.frontend.promotion import floating
from fusermlir.index import Expr, maximum, minimum, product
from fusermlir.scalars.dtypes import DType, Kind

_HIGHEST_POWER = 4  # of a size, which is multiplied out


@dataclass(frozen=True)
class Rule:
    """An op promotes its operands, converts them to what it `computes_in`, and applies."""

    computes_in: Callable[[DType], DType] = lambda dtype: dtype.widened
    # The result goes back to the promoted dtype, so a narrow float stays narrow.
    keeps_dtype: bool = False
    kinds: tuple[Kind, ...] = tuple(Kind)


ARITHMETIC = Rule()
FRACTIONAL = Rule(floating)
KEEPING = Rule(keeps_dtype=True)
ACTIVATION = Rule(floating, keeps_dtype=True)
LOGICAL = Rule(lambda dtype: DType.BOOL)
BITWISE = Rule(kinds=(Kind.BOOL, Kind.INTEGER))
INTEGRAL = Rule(kinds=(Kind.INTEGER,))


def _sign(x: Expr, nonnegative: Callable[[Expr], bool]) -> Expr | int:
    """Where `x` is 0 the callers do not care."""
    return 1 if nonnegative(x) else maximum(minimum(x, 1), -1)


def _positive(x: Expr) -> Expr:
    return maximum(minimum(x, 1), 0)


def wrapped(expr: Expr | None, dtype: DType, nonnegative: Callable[[Expr], bool]) -> Expr | None:
    """`expr` as `dtype` holds it, so that a scalar is one number as a size and as a value."""
    if expr is None or not expr.terms or dtype in (DType.BOOL, DType.I64):
        return expr
    if dtype is DType.U64:  # an index is too narrow to wrap it in
        return expr if nonnegative(expr) else None
    low, high = map(int, dtype.limits)
    return (expr - low) % (high - low + 1) + low


def truth_form(function: str, operands: list[Expr]) -> Expr | None:
    """`function` of Bool scalars, whose expressions are 0 or 1."""
    match function, *operands:
        case "bitwise_not", Expr() as a:
            return 1 - a
        case "bitwise_and", Expr() as a, Expr() as b:
            return minimum(a, b)
        case "bitwise_or", Expr() as a, Expr() as b:
            return maximum(a, b)
        case "bitwise_xor" | "ne" | "eq", Expr() as a, Expr() as b:
            differs = maximum(a, b) - minimum(a, b)
            return 1 - differs if function == "eq" else differs
    return None


def index_form(
    function: str, operands: list[Expr], nonnegative: Callable[[Expr], bool]
) -> Expr | None:
    """`function` of integer scalars as an index expression, if it has one."""
    match function, *operands:
        case "neg", Expr() as a:
            return -a
        case "abs", Expr() as a:
            return a if nonnegative(a) else maximum(a, -a)
        case "sign", Expr() as a:
            return _positive(a) - _positive(-a)
        case "signbit", Expr() as a:
            return _positive(-a)
        case "add", Expr() as a, Expr() as b:
            return a + b
        case "sub", Expr() as a, Expr() as b:
            return a - b
        case "mul", Expr() as a, Expr() as b:
            return a * b
        case "ceil" | "floor" | "round" | "trunc", Expr() as a:
            return a
        case "relu", Expr() as a:
            return a if nonnegative(a) else maximum(a, 0)
        case "lt" | "le" | "gt" | "ge", Expr() as a, Expr() as b:
            margin = (b - a if function[0] == "l" else a - b) + int(function[1] == "e")
            return _positive(margin)
        case "eq" | "ne", Expr() as a, Expr() as b:
            differs = _positive(a - b) + _positive(b - a)
            return differs if function == "ne" else 1 - differs
        case "pow", Expr() as a, Expr() as b if b.constant in range(_HIGHEST_POWER + 1):
            return product([a] * b.offset)
        case "bitwise_left_shift", Expr() as a, Expr() as b if b.constant in range(32):
            return a * (1 << b.offset)
        case "bitwise_right_shift", Expr() as a, Expr() as b if b.constant in range(32):
            return a // (1 << b.offset)
        case "minimum", Expr() as a, Expr() as b:
            return minimum(a, b)
        case "maximum", Expr() as a, Expr() as b:
            return maximum(a, b)
        case "remainder", Expr() as a, Expr() as b if b.constant != 0:
            return a % b
        case "div" | "mod" | "fmod", Expr() as a, Expr() as b if b.constant != 0:
            # These truncate, and an index expression's division floors.
            a_sign, b_sign = _sign(a, nonnegative), _sign(b, nonnegative)
            if function == "div":
                return (a * a_sign) // (b * b_sign) * a_sign * b_sign
            return (a * a_sign) % (b * b_sign) * a_sign
    return None
