"""About how many instructions a function or a merge takes. It only ever decides between choices."""

from functools import cache

from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.functions import FUNCTIONS

COSTLY = 30  # from here on, a value is better looked up than worked out again and again
# Their exact forms have branches, across which the assembler overlaps no work.
BRANCHING = frozenset(("div", "reciprocal", "sigmoid", "silu", "sqrt", "log1p", "sin", "cos"))

_BY_COUNT = {
    3: "exp_approx exp_flush exp2_flush div_approx rsqrt exp2 ceil floor round trunc",
    6: "logistic_approx",
    8: "div exp sqrt tanh_approx log1p_approx",
    20: "log log2 log10 log1p expm1 tanh erf erfc hypot mod fmod remainder philox",
    COSTLY: "sin cos asin acos atan sinh cosh",
    60: "tan atan2 pow lgamma asinh acosh atanh erfinv erfcinv gcd",
}
_COUNTS = {name: count for count, names in _BY_COUNT.items() for name in names.split()}


class _Tally:
    """An `Emit` whose values are dtypes."""

    def __init__(self) -> None:
        self.count = 0.0

    def __call__(self, function: str, *operands: DType) -> DType:
        result = FUNCTIONS[function].result_dtype(operands)
        self.count += instructions_of(function, operands[-1], result)
        return result

    def constant(self, value: Number, like: DType) -> DType:
        return like


@cache
def instructions_of(function: str, operand: DType, result: DType) -> float:
    row = FUNCTIONS[function]
    if row.expand is not None:
        row.expand(tally := _Tally(), *[operand] * row.arity)
        return tally.count
    if function == "cast":
        converts = (operand.kind is Kind.FLOAT) != (result.kind is Kind.FLOAT)
        return 0 if operand is result else 3 if converts else 1
    return _COUNTS.get(function, 1) * (2 if operand.itemsize > 4 else 1)


@cache
def merge_instructions(name: str, dtype: DType) -> float:
    state = [dtype] * len(COMBINERS[name].state)
    COMBINERS[name].merge(tally := _Tally(), state, state)
    return tally.count


def is_dear(combiner: str, dtype: DType) -> bool:
    """Whether its merges cost so much that threads had better meet seldom."""
    return COMBINERS[combiner].two_pass is None and merge_instructions(combiner, dtype) >= COSTLY
