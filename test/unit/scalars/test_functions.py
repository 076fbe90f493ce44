"""Each function's NumPy evaluation, against torch or exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.elements import assert_close, combinations, from_torch, samples, to_torch

from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.scalars.numpy_types import convert, decode, storage

F = torch.nn.functional
NARROW = [dtype for dtype in DType if dtype.is_narrow]
HALVES = {DType.F16: torch.float16, DType.BF16: torch.bfloat16}


def paired(halves, dtype):
    pairs = torch.stack(halves, -1).to(HALVES[dtype])
    return pairs.view(torch.int16).masked_fill(pairs.isnan(), 0x7FFF).view(torch.int32)[:, 0]


def fma_of_pairs(words, dtype):
    a, b, c = (word[:, None].contiguous().view(HALVES[dtype]).double() for word in words)
    return paired((a * b + c).unbind(1), dtype)


def byte_at(number, place):
    return number >> 8 * place & 255


TORCH = {
    "div": lambda a, b: a / b,
    "div_approx": torch.div,
    "mod": torch.fmod,
    "to_bits": lambda x: x.view({4: torch.int32, 8: torch.int64}[x.itemsize]),
    "from_bits": lambda x: x.view({4: torch.float32, 8: torch.float64}[x.itemsize]),
    "greater_key": torch.maximum,
    "lesser_key": torch.minimum,
    "exp_approx": torch.exp,
    "exp_flush": torch.exp,
    "exp2_flush": torch.exp2,
    "tanh_approx": torch.tanh,
    "log1p_approx": torch.log1p,
    "select": torch.where,
    **{f"pair_{t}": lambda *halves, t=t: paired(halves, t) for t in HALVES},
    **{f"fma_pairs_{t}": lambda *words, t=t: fma_of_pairs(words, t) for t in HALVES},
    "logistic_approx": lambda a, x: a / (1 + torch.exp(x)),
    "silu": lambda x: x * torch.sigmoid(x) if x.is_complex() else F.silu(x),
    "gelu": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "erfcinv": lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2),
    "threshold": lambda x, limit, value: torch.where(x <= limit, value, x),
    "addcmul": lambda a, b, c, scale: a + scale * b * c,
    "relu": lambda x: x.clamp(min=torch.zeros_like(x)),
    **{f"round_to_{t}": lambda x, t=t: x.to(to_torch([0], t).dtype).float() for t in NARROW},
}
INEXACT = """acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 rsqrt sin
sinh sqrt tan tanh atan2 hypot erf erfc erfcinv erfinv lgamma pow sigmoid silu gelu gelu_tanh
exp_approx exp_flush exp2_flush tanh_approx log1p_approx logistic_approx lerp"""
# torch leaves the sign of a zero to the processor, or fails to keep it.
ANY_ZERO = ("maximum", "minimum", "clamp", "relu", "frac")


def wrapped(value, dtype):
    low, high = dtype.limits
    return bool(value) if dtype is DType.BOOL else (value - low) % (high - low + 1) + low


def truncated(a, b):
    return int(Fraction(a, b)) if b else 0


# Python's integers are the reference where torch traps, lacks the dtype or leaves it undefined.
INTEGER = {
    "add": lambda bits, a, b: a + b,
    "sub": lambda bits, a, b: a - b,
    "mul": lambda bits, a, b: a * b,
    "div": lambda bits, a, b: truncated(a, b),
    "mod": lambda bits, a, b: b and a - b * truncated(a, b),
    "fmod": lambda bits, a, b: b and a - b * truncated(a, b),
    "remainder": lambda bits, a, b: b and a % b,
    "pow": lambda bits, a, b: pow(a, abs(b), 1 << bits) if b >= 0 or abs(a) == 1 else 0,
    "gcd": lambda bits, a, b: math.gcd(a, b),
    "bitwise_left_shift": lambda bits, a, b: a << b if 0 <= b < bits else 0,
    "bitwise_right_shift": lambda bits, a, b: a >> (b if 0 <= b < bits else bits),
    "logical_right_shift": lambda bits, a, b: a % (1 << bits) >> b if 0 <= b < bits else 0,
    "bitwise_not": lambda bits, a: not a if isinstance(a, bool) else ~a,
    "join_bytes": lambda bits, *parts: int.from_bytes(bytes(b % 256 for b in parts), "little"),
    "permute_bytes": lambda bits, a, b, order: sum(
        byte_at(a % (1 << 32) | b << 32, order >> 4 * at & 7) << 8 * at for at in range(4)
    ),
    "rotate_right": lambda bits, a, n: a % (1 << 32) >> n % 32 | a << 32 - n % 32,
    "masked_xor": lambda bits, a, mask, b: a & mask ^ b,
    "neg": lambda bits, a: -a,
    "abs": lambda bits, a: abs(a),
    "sign": lambda bits, a: (a > 0) - (a < 0),
    "signbit": lambda bits, a: a < 0,
    "maximum": lambda bits, a, b: max(a, b),
    "minimum": lambda bits, a, b: min(a, b),
    "lt": lambda bits, a, b: a < b,
    "le": lambda bits, a, b: a <= b,
    "gt": lambda bits, a, b: a > b,
    "ge": lambda bits, a, b: a >= b,
    "relu": lambda bits, a: max(a, 0),
    "frac": lambda bits, a: 0,
    "clamp": lambda bits, a, low, high: min(max(a, low), high),
    "threshold": lambda bits, a, limit, value: value if a <= limit else a,
    "addcmul": lambda bits, a, b, c, scale: a + b * c * scale,
    "where": lambda bits, c, a, b: a if c else b,
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), lambda bits, a: a),
    **dict.fromkeys(("isneginf", "isposinf"), lambda bits, a: False),
}


@pytest.mark.parametrize("name", [n for n in FUNCTIONS if n not in ("cast", "fma", "philox")])
def test_function(name):
    function = FUNCTIONS[name]
    for dtype in (t for t in function.takes if not t.is_narrow):
        dtypes = [DType.BOOL] * function.selects + [dtype] * (function.arity - function.selects)
        result, columns = function.result_dtype(dtypes), combinations(dtypes)
        assert function.complaint(dtypes, result) is None
        if name in ("fmod", "mod", "remainder") and dtype.kind is Kind.FLOAT:
            # torch's vector code gives NaN where the quotient overflows.
            columns = [
                c[(abs(columns[1]) > 1) | (columns[1] == 0) | ~(abs(columns[0]) > 1e-3)]
                for c in columns
            ]
        if name == "lerp":
            columns = [np.where(abs(c) < 100, c, 1).astype(c.dtype) for c in columns]
        actual = function.evaluate(*columns)
        if dtype.kind <= Kind.INTEGER and name in INTEGER:
            rows = zip(*(column.tolist() for column in columns), strict=True)
            exact = [wrapped(INTEGER[name](8 * dtype.itemsize, *row), result) for row in rows]
            assert_close(actual, np.array(exact, storage(result)), label=str(dtype))
            continue
        reference = TORCH.get(name) or getattr(torch, name)
        expected = from_torch(reference(*map(to_torch, columns, dtypes)), result)
        if name in ANY_ZERO:
            actual, expected = actual + 0, expected + 0
        ulps, floor = 8 * (name in INEXACT.split() or dtype.kind is Kind.COMPLEX), 0
        if name in ("exp_approx", "exp_flush") and dtype is DType.F32:
            floor = 1e-31  # a subnormal may be flushed
        elif name in ("lgamma", "gelu", "gelu_tanh", "sigmoid", "silu", "lerp"):
            floor = 100 if name == "lerp" else 1  # the reference cancels, or has a root
        assert_close(actual, expected, ulps=ulps, floor=floor, label=str(dtype))


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_agree_with_torch_at_every_code_and_tie(dtype):
    raw = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}")
    theirs = torch.from_numpy(raw.view(np.uint8)).view(to_torch([0], dtype).dtype)
    values = decode(raw.view(storage(dtype)), dtype)
    assert_close(values, theirs.float().numpy())
    finite = np.unique(values[np.isfinite(values)]).astype(np.float64)
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([values[~np.isnan(values)], ties, *near, samples(DType.F32)])
    expected = torch.from_numpy(x).to(theirs.dtype).float().numpy()
    assert_close(convert(x, DType.F32, dtype), expected)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", DType)
def test_casts_agree_with_torch(source):
    for target in DType:
        x = samples(source)
        if source.kind >= Kind.FLOAT and target.kind is Kind.INTEGER:
            x = x[(abs(x) < 127) & ((x.real >= 0) | (target is not DType.U64))]  # else undefined
        expected = from_torch(to_torch(x, source).to(to_torch([0], target).dtype), target)
        assert_close(convert(x, source, target), expected, label=str(target))


def test_floats_saturate_to_integers():
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1.9])
    for dtype in (DType.I32, DType.I64, DType.U64):
        low, high = dtype.limits
        assert convert(x, DType.F64, dtype).tolist() == [0, high, low, high, max(low, -1)]


def test_a_pairs_fma_rounds_once():
    # 3 * 87 is half way between two bfloat16s, and the addend is far too small for float32 to see.
    a, b, c = (
        FUNCTIONS["pair_bf16"].evaluate(*np.float32(x)) for x in ([3, 3], [87, 87], [1e-30, -1e-30])
    )
    assert FUNCTIONS["fma_pairs_bf16"].evaluate(a, b, c) == FUNCTIONS["pair_bf16"].evaluate(
        *np.float32([262, 260])
    )


def test_a_power_of_a_half_is_no_root_at_minus_zero_and_minus_infinity():
    base = np.tile(np.float32([-0.0, -np.inf, 4]), 8)
    found = FUNCTIONS["pow"].evaluate(base, np.array(0.5, np.float32))
    assert found.tolist() == [0, math.inf, 2] * 8 and not np.signbit(found).any()


def test_the_greater_zero_is_positive():
    zeros = np.array([0.0, -0.0], np.float32)
    assert not np.signbit(FUNCTIONS["maximum"].evaluate(zeros, zeros[::-1])).any()
    assert np.signbit(FUNCTIONS["minimum"].evaluate(zeros, zeros[::-1])).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_rounds_once(dtype):
    fma, eps, big = FUNCTIONS["fma"].evaluate, np.finfo(dtype).eps, np.finfo(dtype).max
    # The product is a hair under half a step of the addend, which two roundings take for a tie.
    assert fma(dtype(1 + eps), dtype(eps / 2 * (1 - eps)), dtype(1 + eps)) == 1 + eps
    assert fma(big, dtype(2), -big) == big
    assert fma(big, big, dtype(-np.inf)) == -np.inf
    a, b, c = np.random.default_rng(0).normal(size=(3, 500)).astype(dtype)
    c[::2] = -(a * b)[::2]
    for row in zip(a, b, c, fma(a, b, c), strict=True):
        x, y, z, result = (Fraction(float(value)) for value in row)
        assert abs(x * y + z - result) <= Fraction(float(abs(np.spacing(row[3])))) / 2


def test_philox_gives_the_published_answers():
    def words(*pairs):
        signed = np.array(pairs, np.uint64).view(np.int64)
        return FUNCTIONS["philox"].evaluate(*signed, np.arange(4)).tolist()

    assert words(0, 0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits_of_pi = words(0x299F31D0A4093822, 0x0370734413198A2E, 0x85A308D3243F6A88)
    assert digits_of_pi == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize(
    ("name", "operands", "result", "complaint"),
    [
        ("add", [DType.F32], DType.F32, "expects 2 operands"),
        ("add", [DType.F32, DType.F64], DType.F32, "one dtype"),
        ("exp", [DType.BF16], DType.BF16, "cast it to f32"),
        ("exp", [DType.I32], DType.I32, "does not take i32"),
        ("lt", [DType.F32] * 2, DType.F32, "gives bool"),
        ("where", [DType.F32] * 3, DType.F32, "bool condition"),
    ],
)
def test_complaints(name, operands, result, complaint):
    assert complaint in FUNCTIONS[name].complaint(operands, result)
