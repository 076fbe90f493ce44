"""Uses cheaper float32 arithmetic where the last bits cannot be seen.

A value is *loose* if all that ever becomes of it is to be rounded to 16 bits or fewer, or to be
summed, and that sum is never compared or truncated.
Every rewrite replaces a value for all of its readers, and a product is contracted only into its
sole reader. So no value comes to have two: `x*s - max(x*s)` stays exactly 0 at the maximum.
"""

import enum
from functools import partial, reduce
from itertools import permutations

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.matching import arguments_of, constant_of
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    CatOp,
    ChainOp,
    CutOp,
    GatherOp,
    MapOp,
    PadOp,
    ReduceOp,
    ViewOp,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.passes.editing.rules import (
    Replacement,
    Rules,
    ShareRepeated,
    TensorPass,
    outputs_kept_apart,
    sweep,
)
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS

# A small error in an operand makes a small error in the result. That leaves out functions with
# steps, and those with an edge to their domain: sqrt(x*x - y*y) must not be NaN where x is y.
_CONTINUOUS = frozenset(
    (
        *("add", "sub", "mul", "div", "div_approx", "reciprocal", "fma", "neg", "abs", "hypot"),
        *("where", "maximum", "minimum", "relu", "clamp", "lerp", "addcmul"),
        *("exp", "exp_approx", "exp2", "expm1", "sigmoid", "silu", "gelu", "gelu_tanh"),
        *("logistic_approx", "tanh_approx", "exp_flush"),
        *("sin", "cos", "sinh", "cosh", "tanh", "atan", "asinh", "erf", "erfc"),
    )
)
_EDGED = frozenset(("sqrt", "rsqrt", "log", "log1p"))  # as good, for what cannot be negative
_KEEP_DIGITS = frozenset(
    ("neg", "abs", "relu", "clamp", "where", "maximum", "minimum", "max", "min", "add", "sub")
)
_MOVES = (ViewOp, PadOp, CatOp, GatherOp, CutOp)
_DEEPEST = 6  # ops
_STEPPED = frozenset(
    ("ceil", "floor", "fmod", "frac", "mod", "remainder", "round", "sign", "trunc")
)


class _Slack(enum.IntEnum):
    """How much of an error in a value its readers hide."""

    MAGNIFIED = 0  # it reaches a function with steps
    SHOWN = 1
    SUMMED = 2
    NARROWED = 3


# A sum of exact quotients is exact, as `sum(x / x)` is, so only rounding hides an approximate one.
_APPROXIMATE = {
    "exp": ("exp_approx", _Slack.SUMMED),
    "div": ("div_approx", _Slack.NARROWED),
    "tanh": ("tanh_approx", _Slack.NARROWED),
    "log1p": ("log1p_approx", _Slack.NARROWED),
}
# A minimax fit of log(erfc(x)) / x from 0 on, highest power first. It falls without end, so the
# tail reaches 0.
_LOG_ERFC = (-1e-5, 2.5444792e-4, -3.18859e-3, 2.2547684e-2, -0.10467139, -0.63611154, -1.1284255)

Loose = dict[SSAValue, _Slack]


def _has_steps(op: MapOp) -> bool:
    """A user's own function may have."""
    function, exact = op.function.data, dtype_of(op.results[0]).kind < Kind.FLOAT
    return function in _STEPPED or exact or bool(FUNCTIONS[function].template)


def _is_nonnegative(value: SSAValue, depth: int = _DEEPEST) -> bool:
    """By its form, however its operands are rounded."""
    if (element := constant_of(value)) is not None:
        return element.real >= 0
    if not isinstance(op := value.owner, MapOp) or not depth:
        return False
    function = op.function.data
    if function in ("abs", "exp") or (function == "mul" and op.operands[0] is op.operands[1]):
        return True
    return function in ("add", "mul") and all(_is_nonnegative(x, depth - 1) for x in op.operands)


def _slack_given(op: Operation, own: _Slack) -> _Slack:
    """What `op` allows its operands, if its results are allowed `own`."""
    if isinstance(op, MapOp):
        function = op.function.data
        if _has_steps(op):
            return _Slack.MAGNIFIED
        narrows = function == "cast" and dtype_of(op.results[0]).is_narrow
        if narrows or function.startswith("round_to_"):
            return _Slack.NARROWED
        if function in _CONTINUOUS or (function in _EDGED and _is_nonnegative(op.operands[0])):
            return own
    if isinstance(op, ReduceOp) and op.combiner.data == "sum" and own is not _Slack.MAGNIFIED:
        return max(own, _Slack.SUMMED)
    if isinstance(op, ChainOp):  # it rounds its scores, or their exponentials
        return _Slack.NARROWED
    return own if isinstance(op, _MOVES) else min(own, _Slack.SHOWN)


def _loose_values(program: ProgramOp) -> Loose:
    slack: Loose = {}
    for op in reversed(program.block.ops):
        own = min((slack[r] for r in op.results if r in slack), default=_Slack.SHOWN)
        given = _slack_given(op, own)
        for operand in op.operands:
            slack[operand] = min(slack.get(operand, given), given)
    return {x: own for x, own in slack.items() if own > _Slack.SHOWN and dtype_of(x) is DType.F32}


def _has_edge(op: Operation) -> bool:
    if not isinstance(op, MapOp):  # a place in an order, as `argmax` gives, is a comparison
        return any(dtype_of(result).kind < Kind.FLOAT for result in op.results)
    function = op.function.data
    is_smooth = function in _CONTINUOUS or function.startswith(("cast", "round_to_"))
    return _has_steps(op) or not is_smooth


def _leaves_zero(op: Operation) -> bool:
    """As a norm's epsilon does, or an exponential."""
    function = op.function.data if isinstance(op, MapOp) else ""
    is_shift = function in ("add", "sub") and not all(map(shape_of, op.operands))
    return is_shift or function == "exp"


def _near_edges(program: ProgramOp) -> set[SSAValue]:
    """Those whose sign, or being 0, may reach a step or an edge. No rounding hides errors there."""
    signed: set[SSAValue] = set()
    zeros: set[SSAValue] = set()
    for op in reversed(program.block.ops):
        if isinstance(op, ChainOp):
            continue  # its scores are not eager's in any case
        is_edge = _has_edge(op)
        if is_edge or not signed.isdisjoint(op.results):
            signed.update(x for x in op.operands if not _is_nonnegative(x))
        if is_edge or not (zeros.isdisjoint(op.results) or _leaves_zero(op)):
            zeros.update(op.operands)
    return signed | zeros


def _may_be_product(value: SSAValue, depth: int = _DEEPEST) -> bool:
    """Whether it can have the very digits of a rounded product."""
    if arguments_of(value, "mul"):
        return True
    op = value.owner
    keeps_digits = (
        isinstance(op, _MOVES)
        or (isinstance(op, MapOp) and op.function.data in _KEEP_DIGITS)
        or (isinstance(op, ReduceOp) and op.combiner.data in _KEEP_DIGITS)
    )
    operands = op.operands if keeps_digits and depth and isinstance(op, Operation) else ()
    return any(_may_be_product(x, depth - 1) for x in operands)


def _is_loose_composite(loose: Loose, op: Operation) -> bool:
    return (
        isinstance(op, MapOp)
        and op.results[0] in loose
        and FUNCTIONS[op.function.data].expand is not None
    )


def _expand(loose: Loose, op: MapOp, build: Builder) -> Replacement:
    expand = FUNCTIONS[op.function.data].expand
    if expand is None or op.results[0] not in loose:
        return None
    return build.stretch(expand(build, *op.operands), shape_of(op.results[0]))


def _negated(value: SSAValue, build: Builder) -> SSAValue:
    element = constant_of(value)
    return build("neg", value) if element is None else build.constant(-float(element.real), value)


def _contract(op: MapOp, build: Builder) -> SSAValue | None:
    subtracts, shape = op.function.data == "sub", shape_of(op.results[0])
    for position, term in enumerate(op.operands):
        factors = arguments_of(term, "mul")
        if factors and term.has_one_use() and shape_of(term) == shape:
            (a, b), c = factors, op.operands[1 - position]
            if subtracts and position == 0:
                c = _negated(c, build)
            elif subtracts and constant_of(a) is not None:
                a = _negated(a, build)
            elif subtracts:
                b = _negated(b, build)
            return build.make(MapOp, [a, b, c], shape, function="fma")
    return None


def _one_plus(function: str, total: SSAValue) -> SSAValue | None:
    """The `x` of `1 + function(x)`."""
    for one, term in permutations(arguments_of(total, "add") or (), 2):
        if constant_of(one) == 1 and (arguments := arguments_of(term, function)):
            return arguments[0]
    return None


def _one_plus_erf(x: SSAValue, build: Builder) -> SSAValue:
    """From the tail, `erfc(|x|)`, in half the instructions of the library's `erf`."""
    size = build("abs", x)
    terms = (build.constant(coefficient, x) for coefficient in _LOG_ERFC)
    slope = reduce(lambda higher, lower: build("fma", higher, size, lower), terms)
    tail = build("exp_flush", build("mul", slope, size))
    is_negative = build("lt", x, build.constant(0, x))
    return build("where", is_negative, tail, build("sub", build.constant(2, x), tail))


def _relax(loose: Loose, near_edges: set[SSAValue], op: MapOp, build: Builder) -> Replacement:
    function, result = op.function.data, op.results[0]
    if result not in loose:
        return None
    if loose[result] is _Slack.NARROWED:
        if function == "div" and (x := _one_plus("exp_approx", op.operands[1])):
            return build.stretch(build("logistic_approx", op.operands[0], x), shape_of(result))
        if x := _one_plus("erf", result):
            return build.stretch(_one_plus_erf(x, build), shape_of(result))
    if function in _APPROXIMATE:
        cheaper, needs = _APPROXIMATE[function]
        if loose[result] >= needs:
            return build.make(MapOp, op.operands, shape_of(result), function=cheaper)
    if function not in ("add", "sub"):
        return None
    # Equal products cancel only if both are rounded.
    must_cancel = result in near_edges and all(map(_may_be_product, op.operands))
    return None if must_cancel else _contract(op, build)


class RelaxPrecision(TensorPass):
    """Use approximate `exp` and `div`, and `fma`, for values that are only summed or narrowed."""

    name = "relax-precision"

    def run_on(self, program: ProgramOp) -> None:
        loose = _loose_values(program)
        if any(_is_loose_composite(loose, op) for op in program.block.ops):
            # Sharing gives silu(x) and sigmoid(x) one exponential.
            with outputs_kept_apart(program):
                sweep(program, Rules(program, {MapOp: [partial(_expand, loose)]}), ShareRepeated())
            loose = _loose_values(program)
        relax = partial(_relax, loose, _near_edges(program))
        sweep(program, Rules(program, {MapOp: [relax]}), revisit=False)
