"""Moves that compute. A move adds a few ops that start from `x`, or none if it does not suit.

Functions get arguments well within their domains, so that tolerances stay tight.
"""

from collections.abc import Sequence

from fusermlir.frontend.data_types import DATA_TYPES
from fusermlir.fuzz.case import Shape, Value
from fusermlir.fuzz.draft import Draft
from fusermlir.scalars.dtypes import DType, Kind

_DOMAINS = {
    "{}": (
        "neg abs relu sigmoid silu tanh erf atan asinh gelu sign ceil floor round trunc frac set "
        "neg abs relu tanh isnan isfinite isinf isposinf isneginf logical_not signbit isreal"
    ),
    "ops.clamp({}, -4.0, 4.0)": "exp exp exp2 expm1 sin cos sinh cosh erfc",
    "ops.abs({}) + 1.5": "log log2 log10 log1p sqrt rsqrt reciprocal acosh lgamma",
    "ops.tanh({}) * 0.875": "asin acos atanh erfinv tan",
    "ops.sigmoid({}) + 0.25": "erfcinv",
}
_UNARY = [(name, domain) for domain, names in _DOMAINS.items() for name in names.split()]
_BINARY = (
    *("ops.add({}, {})", "ops.sub({}, {})", "ops.mul({}, {})") * 4,
    *("ops.maximum({}, {})", "ops.minimum({}, {})", "ops.logical_and({}, {})"),
    *("ops.logical_or({}, {})", "ops.add_alpha({}, {}, 2)", "ops.sub_alpha({}, {}, 3)"),
    *(f"ops.{test}({{}}, {{}})" for test in ("eq", "ne", "lt", "le", "gt", "ge")),
)
_FLOAT_BINARY = (
    *(
        f"ops.{f}({{}}, ops.abs({{}}) + 1.0)"
        for f in ("div", "truediv", "fmod", "remainder", "atan2")
    ),
    *("ops.pow(ops.abs({}) + 0.5, ops.tanh({}))", "ops.lerp({}, {}, 0.25)"),
    *("ops.addcmul({0}, {0}, {1}, 0.5)", "ops.threshold({}, 0.5, -1.0) + {}"),
)
_INTEGER_BINARY = (
    *(f"ops.{f}({{}}, {{}})" for f in ("bitwise_and", "bitwise_or", "bitwise_xor", "gcd")),
    *(f"ops.{f}({{}}, {{}} | 1)" for f in ("div", "mod", "remainder")),
    *(f"ops.{f}({{}}, {{}} & 3)" for f in ("pow", "bitwise_left_shift", "bitwise_right_shift")),
    *("ops.logical_right_shift({}, {} & 7)", "ops.bitwise_not({}) + {}"),
)


def _number(draft: Draft, x: Value) -> Value:
    return draft.cast(x, DType.I32) if x.dtype is DType.BOOL else x


def unary(draft: Draft, x: Value) -> None:
    name, domain = draft.pick(*_UNARY)
    if domain != "{}" or x.dtype.kind is not Kind.FLOAT:
        x = draft.floating(x)
    draft.emit(f"ops.{name}({domain.format(x)})", x.shape)


def binary(draft: Draft, x: Value) -> None:
    if draft.chance(0.7):
        x = _number(draft, x)
        form, (y, shape) = draft.pick(*_BINARY), draft.partner(x)
        x, y = draft.pick((x, y), (y, x))
    elif x.dtype.kind is Kind.INTEGER:
        form, (y, shape) = draft.pick(*_INTEGER_BINARY), draft.partner(x, x.dtype)
    else:
        x = draft.floating(x)
        form, (y, shape) = draft.pick(*_FLOAT_BINARY), draft.partner(x, x.dtype)
    draft.emit(form.format(x, y), shape)


def with_scalar(draft: Draft, x: Value) -> None:
    x = _number(draft, x)
    if x.rank and draft.chance(0.2):
        number = f"{x}.size({draft.random.randrange(x.rank)})"
    elif x.dtype.kind is Kind.FLOAT:
        number, _ = draft.scalar(0.5, -1.25, 0.1, 2.0, 1.0, 0.0, -1.0)
    else:
        number, _ = draft.scalar(0, 1, 2, 3, 7)
    draft.emit(f"ops.{draft.pick('add', 'sub', 'mul', 'maximum', 'gt')}({x}, {number})", x.shape)


def select(draft: Draft, x: Value) -> None:
    other, shape = draft.partner(x, x.dtype)
    test = draft.input(shape, DType.BOOL) if draft.chance(0.4) else f"ops.gt({other}, 0)"
    draft.emit(f"ops.where({test}, {x}, {other})", shape)


def cast(draft: Draft, x: Value) -> None:
    draft.cast(x, draft.any_dtype())


def through_complex(draft: Draft, x: Value) -> None:
    x = draft.floating(x)
    z = draft.emit(f"ops.complex({x}, ops.tanh({x}))", x.shape)
    w = draft.input(x.shape, z.dtype)
    form = draft.pick("{} * {}", "{} - {}", "{} * ops.exp({} * 0.25)", "{} / ({} * 0.0625 + 2.0)")
    z = draft.emit(form.format(z, w), x.shape)
    if x.rank and draft.chance(0.3):
        z = draft.emit(f"ops.sum({z}, [{x.rank - 1}])", x.shape[:-1])
    if draft.chance(0.2):
        z = draft.emit(f"{z} * {draft.scalar(1j, 0.5 - 2j)[0]}", z.shape)
    if draft.chance(0.7):
        draft.emit(f"ops.{draft.pick('real', 'imag', 'abs')}({z})", z.shape)


def generated(draft: Draft, x: Value) -> None:
    x = _number(draft, x)
    forms = [
        f"ops.full({x}.shape(), 3, {DATA_TYPES[x.dtype]!r})",
        f"ops.uniform(-1.0, 1.0, {x}.shape(), rng_seed=7, rng_offset={len(draft.values)})",
        f"ops.normal(0.0, 1.0, {x}.shape(), rng_seed=5, rng_offset={len(draft.values)})",
    ]
    if x.rank:
        forms += [f"ops.iota({x}.size(-1), 2, 3)", f"ops.iota({x}.size(-1)) % 5"]
    if x.rank > 1:
        forms.append(f"ops.triu({x}, {draft.pick(-1, 0, 2)})")
    draft.emit(f"ops.add({x}, {draft.pick(*forms)})", x.shape)


def _axes(draft: Draft, x: Value) -> list[int]:
    some = list(draft.some_axes(x.rank, 0.5)) or [draft.random.randrange(x.rank)]
    return draft.pick([x.rank - 1], [x.rank - 1], [0], list(range(x.rank)), some, some)


def _reduced(draft: Draft, x: Value, axes: Sequence[int], keep: bool) -> Shape:
    shape = [draft.fixed(1) if axis in axes else n for axis, n in enumerate(x.shape)]
    return tuple(n for axis, n in enumerate(shape) if keep or axis not in axes)


def _factors(draft: Draft, x: Value) -> Value:
    """Values whose product neither overflows nor vanishes, in whatever order it is formed."""
    if x.dtype.kind is Kind.INTEGER:
        return draft.emit(f"{x} | 1", x.shape)
    return draft.emit(f"ops.tanh({draft.floating(x)}) * 2.0**-14 + 1.0", x.shape)


def reduce(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    axes, keep = _axes(draft, x), draft.chance(0.5)
    name = draft.pick(*["sum"] * 6, "max", "max", "min", "prod", "mean", "argmax", "argmin")
    if name.startswith("arg") and any(0 in x.shape[axis] for axis in axes):
        name = "max"
    x = _factors(draft, x) if name == "prod" else draft.floating(x) if name == "mean" else x
    y = draft.emit(f"ops.{name}({x}, {axes}, keepdim={keep})", _reduced(draft, x, axes, keep))
    if keep and draft.chance(0.6):
        draft.emit(f"ops.sub({_number(draft, x)}, {y})", x.shape)


def moments(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    x, axes, keep = draft.floating(x), _axes(draft, x), draft.chance(0.6)
    correction = int(draft.chance(0.5) and all(min(x.shape[axis]) > 1 for axis in axes))
    if draft.chance(0.15):
        draft.emit(f"ops.var({x}, {axes}, {correction}, {keep})", _reduced(draft, x, axes, keep))
        return
    call = f"ops.var_mean({x}, {axes}, {correction}, {keep})"
    variance, mean = (draft.emit(f"{call}[{i}]", _reduced(draft, x, axes, keep)) for i in (0, 1))
    if keep:
        draft.emit(f"({x} - {mean}) * ops.rsqrt({variance} + 0.125)", x.shape)


def softmax(draft: Draft, x: Value) -> None:
    if not x.rank:
        return
    x, name = draft.floating(x), draft.pick("softmax", "softmax", "log_softmax")
    if name == "softmax" and draft.chance(0.3):
        mask = draft.input(x.shape, DType.BOOL)
        x = draft.emit(f'ops.where({mask}, {x}, float("-inf"))', x.shape)
    draft.emit(f"ops.{name}({x}, {_axes(draft, x)})", x.shape)


def scan(draft: Draft, x: Value) -> None:
    if x.rank:
        name = draft.pick("cumsum", "cumsum", "cummax", "cummin", "cumprod")
        x = _factors(draft, x) if name == "cumprod" else _number(draft, x)
        draft.emit(f"ops.{name}({x}, {draft.pick(-1, draft.random.randrange(x.rank))})", x.shape)


MOVES = {
    **{unary: 10, binary: 16, with_scalar: 4, select: 3, cast: 5, through_complex: 1},
    **{generated: 2, reduce: 12, moments: 3, softmax: 3, scan: 2},
}
