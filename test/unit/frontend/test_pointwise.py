import math
import operator

import numpy as np
import pytest
import torch
from support.fusions import (
    COMPLEX,
    DTYPES,
    INTEGERS,
    as_numbers,
    assert_matches,
    awkward,
    awkward_grid,
    check,
    check_table,
    define,
    run,
    sample,
    widened,
)

from fusermlir import DataType, FusionDefinition, FusionError
from fusermlir.pytorch_utils import torch_dtype_to_nvfuser_dtype as data_type

ANALYTIC = "acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2"
ANALYTIC += " reciprocal rsqrt sigmoid sin sinh sqrt tan tanh"


def fractional(function):
    """Worked out in double, for a result in at least Float."""

    def reference(*operands):
        x = operands[0]
        dtype = widened(x).dtype if x.is_floating_point() or x.is_complex() else torch.float32
        wide = torch.complex128 if x.is_complex() else torch.float64
        return function(*(operand.to(dtype).to(wide) for operand in operands)).to(dtype)

    return reference


def numbers(x):
    return x.int() if x.dtype is torch.bool else widened(x)


def keeping(function):
    return lambda *operands: function(*map(numbers, operands)).to(operands[0].dtype)


def arithmetic(function):
    return lambda *operands: function(*map(numbers, operands)).to(widened(operands[0]).dtype)


def on_integers(function):
    """Python's integers are exact, and a quotient or remainder by zero is zero."""

    def reference(a, b):
        bits = 8 * a.itemsize
        low = 0 if not a.dtype.is_signed else -(1 << bits - 1)
        exact = (
            function(int(x), int(y), bits) for x, y in zip(a.tolist(), b.tolist(), strict=True)
        )
        if a.dtype is torch.bool:
            return torch.tensor([bool(n) for n in exact], dtype=a.dtype)
        return torch.tensor([(n - low) % (1 << bits) + low for n in exact], dtype=a.dtype)

    return reference


def truncated(x, y, bits):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) if y else 0


def power(x, y, bits):
    return pow(x, y, 1 << bits) if y >= 0 else pow(x, -y, 1 << bits) * (abs(x) == 1)


COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
}
EXACT = {
    "add": lambda x, y, bits: x + y,
    "sub": lambda x, y, bits: x - y,
    "mul": lambda x, y, bits: x * y,
    "div": truncated,
    "mod": lambda x, y, bits: y and x - truncated(x, y, bits) * y,
    "fmod": lambda x, y, bits: y and x - truncated(x, y, bits) * y,
    "remainder": lambda x, y, bits: y and x % y,
    "pow": power,
    "minimum": lambda x, y, bits: min(x, y),
    "maximum": lambda x, y, bits: max(x, y),
    "bitwise_and": lambda x, y, bits: x & y,
    "bitwise_or": lambda x, y, bits: x | y,
    "bitwise_xor": lambda x, y, bits: x ^ y,
}
SHIFTS = {
    "bitwise_left_shift": lambda x, y, bits: x << y if 0 <= y < bits else 0,
    "bitwise_right_shift": lambda x, y, bits: x >> (y if 0 <= y < bits else bits),
    "logical_right_shift": lambda x, y, bits: x % (1 << bits) >> y if 0 <= y < bits else 0,
    "gcd": lambda x, y, bits: math.gcd(x, y),
}


def with_numpy(function):
    def reference(*operands):
        with np.errstate(all="ignore"):
            return torch.from_numpy(function(*(widened(x).numpy() for x in operands)))

    return reference


def unary_references(dtype):
    table = {name: fractional(getattr(torch, name)) for name in ANALYTIC.split()}
    table |= {name: with_numpy(getattr(np, name)) for name in ("isfinite", "isinf", "isnan")}
    table |= {name: with_numpy(getattr(np, name)) for name in ("isreal", "logical_not")}
    table |= {"set": torch.clone, "real": torch.real}
    if dtype.is_complex:
        silu = fractional(lambda z: z * z.sigmoid())
        return table | {"abs": torch.abs, "imag": torch.imag, "neg": torch.neg, "silu": silu}
    table |= {
        name: fractional(getattr(torch, name)) for name in ("erf", "erfc", "erfinv", "lgamma")
    }
    table["erfcinv"] = fractional(lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2))
    table |= {name: with_numpy(getattr(np, name)) for name in ("isneginf", "isposinf", "signbit")}
    if dtype.is_floating_point:
        names = ("abs", "ceil", "floor", "round", "trunc", "frac", "sign")
        table |= {name: keeping(getattr(torch, name)) for name in names}
        table["relu"] = keeping(lambda x: greater(x, torch.zeros_like(x)))
        return table | {"neg": arithmetic(torch.neg), "silu": keeping(lambda x: x * x.sigmoid())}
    exact = {
        **dict.fromkeys(("ceil", "floor", "round", "trunc"), lambda x: x),
        **{"abs": abs, "neg": lambda x: -x, "frac": lambda x: 0, "relu": lambda x: max(x, 0)},
        "sign": lambda x: (x > 0) - (x < 0),
        "bitwise_not": lambda x: not x if dtype is torch.bool else ~x,
    }
    for name, function in exact.items():
        table[name] = lambda x, f=function: on_integers(lambda a, b, bits: f(a))(x, x)
    return table


def greater(a, b):
    """Of two zeros, +0."""
    return torch.where((a == 0) & (b == 0), a + b, torch.maximum(a, b))


def binary_references(dtype):
    ordered = ("lt", "le", "gt", "ge")
    table = {
        n: with_numpy(f) for n, f in COMPARISONS.items() if not (dtype.is_complex and n in ordered)
    }
    table["truediv"] = fractional(torch.div)
    if not dtype.is_complex:
        table["atan2"] = fractional(torch.atan2)
    if not dtype.is_complex and not dtype.is_floating_point:
        exact = EXACT if dtype is torch.bool else EXACT | SHIFTS
        return table | {name: on_integers(function) for name, function in exact.items()}
    table |= {n: fractional(getattr(torch, n)) for n in ("add", "sub", "mul", "div", "pow")}
    if dtype.is_floating_point:
        table |= dict.fromkeys(("mod", "fmod"), fractional(torch.fmod))
        table |= {"remainder": fractional(torch.remainder), "maximum": fractional(greater)}
        table["minimum"] = fractional(lambda a, b: -greater(-a, -b))
    if dtype in (torch.float32, torch.float64):
        table |= {"nextafter": torch.nextafter, "complex": torch.complex}
    return table


def check_references(device, table, *operands):
    check(
        device,
        lambda ops, *handles: {name: getattr(ops, name)(*handles) for name in table},
        lambda *inputs: {name: reference(*inputs) for name, reference in table.items()},
        list(operands),
        [x[:0] for x in operands],
        slack=1e-30,  # below Float's normal range, precision runs out
        signed_zeros=table.keys() - {"erfcinv", "lgamma"},  # no standard says which they give
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unary(dtype, device):
    check_references(device, unary_references(dtype), awkward(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_binary(dtype, device):
    values = awkward(dtype)
    pairs = torch.cartesian_prod(*[torch.arange(len(values))] * 2).T.tolist()
    a, b = (torch.stack([values[i] for i in positions]) for positions in pairs)
    check_references(device, binary_references(dtype), a, b)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_numbers_that_are_not_finite(dtype, device):
    parts = torch.tensor([0.0, -0.0, 1.5, math.inf, -math.inf, math.nan])
    z = torch.complex(*torch.cartesian_prod(parts, parts).T).to(dtype)
    names = ("isfinite", "isinf", "isnan", "isreal", "logical_not", "abs", "real", "imag", "neg")
    table = {
        name: (lambda ops, z, n=name: getattr(ops, n)(z), getattr(torch, name)) for name in names
    }
    table["eq"] = (lambda ops, z: ops.eq(z, z), lambda z: z == z)
    check_table(device, table, [z], signed_zeros=table)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "eq", "ne"])
def test_complex_arithmetic_at_zeros_infinities_and_nan(name, dtype, device):
    parts = torch.tensor([0.0, -0.0, 1.5, math.inf, -math.inf, math.nan])
    a, b = (torch.complex(*z).to(dtype) for z in torch.cartesian_prod(*[parts] * 4).T.split(2))
    fd, _ = define(lambda ops, a, b: {name: getattr(ops, name)(a, b)}, [a, b])
    (found,) = run(fd, [a, b], device)
    with np.errstate(all="ignore"):
        wanted = getattr(operator, name)(a.numpy(), b.numpy())
    np.testing.assert_array_equal(found.numpy().real, wanted.real)
    np.testing.assert_array_equal(found.numpy().imag, wanted.imag)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_functions_at_zeros_infinities_and_nan(dtype, device):
    parts = torch.tensor([0.0, -0.0, 1.0, -1.5, math.inf, -math.inf, math.nan])
    z = torch.complex(*torch.cartesian_prod(parts, parts).T).to(dtype)
    references = {name: getattr(torch, name) for name in ANALYTIC.split()}
    # Here PyTorch gives NaN for a part that its `log` keeps.
    references["log1p"] = lambda z: torch.complex(z.real + 1, z.imag).log()
    fd, names = define(lambda ops, z: {name: getattr(ops, name)(z) for name in references}, [z])
    for name, output in zip(names, run(fd, [z], device), strict=True):
        found, wanted = map(torch.view_as_real, (output, fractional(references[name])(z)))
        # Beside a NaN, C leaves the sign of the other part open.
        open_sign = wanted.isnan().any(1, keepdim=True)
        found, wanted = (torch.where(open_sign, x.abs(), x) for x in (found, wanted))
        assert_matches(name, found, wanted, slack=1)


def exactly(function):
    """Of three operands: integers wrap, and floats are worked out in double."""

    def reference(*operands):
        dtype = operands[0].dtype
        if dtype.is_floating_point or dtype.is_complex:
            return fractional(function)(*operands)
        if dtype is torch.bool:
            return function(*(x.int() for x in operands)).bool()
        return function(*(x.to(torch.int64) for x in operands)).to(dtype)

    return reference


def lerp(a, b, w):
    return a.lerp(b, w) if a.is_floating_point() else a + w * (b - a)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_three_and_four_operands(dtype, device):
    def bound(x, number):
        return torch.tensor(number).to(x.dtype)

    def below(x, number):
        return with_numpy(np.less_equal)(x, bound(x, number).expand(x.shape))

    def chosen(mask, a, b):
        return as_numbers(lambda a: torch.where(mask, a, widened(b).to(a.dtype)))(a)

    def at_most(x, number):
        return chosen(with_numpy(np.greater)(x, bound(x, number)), bound(x, number), x)

    def at_least(x, number):
        return chosen(with_numpy(np.less)(x, bound(x, number)), bound(x, number), x)

    scale = True if dtype is torch.bool else 2
    table = {
        "where": (
            lambda ops, a, b, c: ops.where(c != b, a, b),
            lambda a, b, c: chosen(with_numpy(np.not_equal)(c, b), a, b),
        ),
        "lerp": (lambda ops, a, b, c: ops.lerp(a, b, c), exactly(lerp)),
        "addcmul": (
            lambda ops, a, b, c: ops.addcmul(a, b, c, scale),
            exactly(lambda a, b, c: a + b * c * scale),
        ),
        "add_alpha": (
            lambda ops, a, b, c: ops.add_alpha(a, b, scale),
            exactly(lambda a, b, c: a + b * scale),
        ),
        "sub_alpha": (
            lambda ops, a, b, c: ops.sub_alpha(a, b, scale),
            exactly(lambda a, b, c: a - b * scale),
        ),
    }
    if not dtype.is_complex:
        table |= {
            "clamp": (
                lambda ops, a, b, c: ops.clamp(a, 1, 2.0),
                lambda a, b, c: at_most(at_least(a, 1), 2),
            ),
            "crossed": (
                lambda ops, a, b, c: ops.clamp(a, 2, 1),
                lambda a, b, c: at_most(at_least(a, 2), 1),
            ),
            "open": (lambda ops, a, b, c: ops.clamp(a, None, 1), lambda a, b, c: at_most(a, 1)),
            "threshold": (
                lambda ops, a, b, c: ops.threshold(a, 1, 4),
                lambda a, b, c: chosen(below(a, 1), bound(a, 4), a),
            ),
        }
    inputs = [awkward_grid(dtype, 14, first=first) for first in (0, 3, 7)]
    check_table(device, table, inputs, [x[:0] for x in inputs], slack=4)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64], ids=str)
def test_a_bound_that_an_integer_type_cannot_hold_is_open(dtype, device):
    table = {
        "infinite": (lambda ops, x: ops.clamp(x, -math.inf, math.inf), lambda x: x),
        "wide": (lambda ops, x: ops.clamp(x, -(2**63), 2**63 + 5), lambda x: x),
        "scan": (lambda ops, x: ops.cummax(x, 0, -math.inf), lambda x: x.cummax(0).values),
    }
    check_table(device, table, [awkward(dtype)])


def converted(x, target):
    """A float that an integer cannot hold saturates at 32 or 64 bits, and NaN gives 0."""
    x = widened(x if target.is_complex or target is torch.bool else x.real)
    if target is torch.float8_e4m3fn:  # only newer releases of PyTorch saturate
        return x.float().clamp(-448, 448).to(target)
    if not x.is_floating_point() or target not in (*INTEGERS, torch.uint64):
        return x.to(target)
    limits = torch.iinfo(target if target.itemsize == 8 else torch.int32)
    whole = [int(min(max(v, limits.min), limits.max)) if v == v else 0 for v in x.tolist()]
    return torch.tensor(whole, dtype=torch.uint64 if limits.min == 0 else torch.int64).to(target)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_cast_to_every_dtype(source, device):
    table = {
        str(target): (
            lambda ops, x, target=target: ops.cast(x, data_type(target)),
            lambda x, target=target: converted(x, target),
        )
        for target in DTYPES
    }
    check_table(device, table, [awkward(source)], signed_zeros=table)


def test_operators_and_their_reflections(device):
    forms = {
        "arithmetic": lambda x, n: (2 - x) * 3 + 1 / x - (-x) ** 2 + 2**x + abs(x) / 4,
        "compared": lambda x, n: (x < 1) & (x >= 0) | (n == 2) ^ (n != 3) & ~(x > 2),
        "bits": lambda x, n: (1 << n) + (n << 1) + (64 >> n) + (5 & n) + (8 | n) + 7 % n + n % 2,
        "numpy on the left": lambda x, n: np.float32(2) * x if not torch.is_tensor(x) else 2 * x,
    }
    table = {name: (lambda ops, x, n, f=f: f(x, n), f) for name, f in forms.items()}
    check_table(device, table, [torch.tensor([0.5, -1.5, 3.0]), torch.tensor([1, 2, 3])], slack=8)


def test_lower_ranks_and_run_time_ones_stretch(device):
    table = {"sum": (lambda ops, a, b, c: a + b * c, lambda a, b, c: a + b * c)}
    shapes = [[(2, 3, 4), (3, 4), (4,)], [(2, 1, 4), (3, 1), (1,)], [(1, 1, 1), (3, 1), (0,)]]
    calls = [[sample(torch.float32, *shape) for shape in call] for call in shapes]
    check_table(device, table, *calls, slack=4)


def test_scalars_and_host_tensors(device):
    def form(x, zero_d, n, real, flag, z, where):
        return {
            "mixed": x * zero_d + n * real,
            "chosen": where(flag, x, -x),
            "complex": x * z,
        }

    check(
        device,
        lambda ops, *handles: form(*handles, ops.where),
        lambda *inputs: form(*inputs, lambda flag, a, b: a if flag else b),
        [sample(torch.float32, 6), torch.tensor(1.5, dtype=torch.float64), 3, 0.5, True, 1 + 2j],
        [sample(torch.float32, 6), torch.tensor(-2, dtype=torch.float64), -(2**40), 2.0, False, 1j],
        slack=4,
    )


def test_constants_round_to_their_dtype(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Double)
        fd.add_output(x * fd.define_scalar(0.1, DataType.Half))
        fd.add_output(x * fd.define_scalar(-2.9, DataType.Int))
        fd.add_output(x * fd.define_scalar(2**32 + 5, DataType.Int32))
    ones = torch.ones(2, dtype=torch.float64)
    for found, factor in zip(run(fd, [ones], device), [np.float16(0.1), -2, 5], strict=True):
        assert_matches("constant", found, ones * float(factor))


T = DataType


@pytest.mark.parametrize(
    ("op", "operands", "result"),
    [
        ("add", [(T.Half, 1), (T.BFloat16, 1)], T.Float),
        ("add", [(T.Half, 1), (T.Half, 1)], T.Float),
        ("add", [(T.Int8, 1), (T.UInt8, 1)], T.Int16),
        ("add", [(T.Int32, 1), (T.Int, 0)], T.Int32),
        ("add", [(T.Int32, 1), 7], T.Int32),
        ("add", [(T.Bool, 1), 7], T.Int),
        ("add", [(T.Int32, 1), 0.5], T.Double),
        ("add", [(T.Float, 1), (T.Double, 0)], T.Float),
        ("add", [(T.Float, 0), (T.Double, 0)], T.Double),
        ("add", [(T.Int, 1), (T.Float, 0)], T.Float),
        ("add", [(T.Float, 1), 1j], T.ComplexFloat),
        ("add", [(T.Double, 1), (T.ComplexFloat, 1)], T.ComplexDouble),
        ("add", [1, 2.0], T.Double),
        ("div", [(T.Int, 1), (T.Int32, 1)], T.Int),
        ("truediv", [(T.Int, 1), (T.Int, 1)], T.Float),
        ("sin", [(T.Bool, 1)], T.Float),
        ("neg", [(T.BFloat16, 1)], T.Float),
        ("relu", [(T.BFloat16, 1)], T.BFloat16),
        ("abs", [(T.ComplexDouble, 1)], T.Double),
        ("where", [(T.Bool, 1), (T.Int, 1), (T.Half, 1)], T.Half),
        ("where", [(T.Bool, 1), 1.0, 2.0], T.Double),
        ("sum", [(T.Int32, 1)], T.Int),
        ("sum", [(T.Half, 1)], T.Half),
    ],
)
def test_promotion(op, operands, result):
    with FusionDefinition() as fd:
        handles = [
            fd.define_tensor([-1] * x[1], dtype=x[0]) if isinstance(x, tuple) else x
            for x in operands
        ]
        assert getattr(fd.ops, op)(*handles).dtype() is result


def test_a_full_reduction_promotes_as_a_tensor():
    with FusionDefinition() as fd:
        total = fd.ops.sum(fd.define_tensor([-1], dtype=T.Double))
        assert (total + fd.define_tensor([-1], dtype=T.Float)).dtype() is T.Double


@pytest.mark.parametrize(
    ("op", "dtypes", "complaint"),
    [
        ("bitwise_and", [T.Float, T.Int], "bool or integer type, got Float"),
        ("gcd", [T.Bool, T.Bool], "integer type, got Bool"),
        ("lt", [T.ComplexFloat, T.Float], "not defined for ComplexFloat"),
        ("imag", [T.Float], "not defined for Float"),
        ("nextafter", [T.Half, T.Half], "needs Float or Double"),
        ("complex", [T.Float, T.Double], "one dtype"),
        ("where", [T.Int, T.Float, T.Float], "condition must be of bool type"),
    ],
)
def test_wrong_dtypes_are_refused(op, dtypes, complaint):
    with FusionDefinition() as fd, pytest.raises(FusionError, match=f"^{op}: .*{complaint}"):
        getattr(fd.ops, op)(*(fd.define_tensor([-1], dtype=dtype) for dtype in dtypes))
