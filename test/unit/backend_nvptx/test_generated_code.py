"""Every function, cast and kind of access, in a few kernels: compiled, simulated and run."""

import numpy as np
import pytest
import torch
from support.elements import assert_close, combinations, from_torch, samples, to_torch
from support.kernels import program
from xdsl.context import Context

from fusermlir import DataType, FusionDefinition
from fusermlir.backend_nvptx import compile_cuda, emit_program
from fusermlir.dialects.text import parse_module
from fusermlir.passes.loop.expand_composites import ExpandComposites
from fusermlir.runtime import load
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.scalars.numpy_types import convert, decode, encode
from fusermlir.simulator import simulate

REAL = [dtype for dtype in DType if dtype.kind is not Kind.COMPLEX]
THREADS = 64
# The bounds that the CUDA programming guide lists, plus the reference's own rounding.
ULPS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "rsqrt"), 3),
    **dict.fromkeys(("sin", "cos", "tanh", "cosh", "acos", "asin", "atan", "erf", "div_approx"), 3),
    **dict.fromkeys(("tan", "sinh", "asinh", "acosh", "atanh", "atan2", "hypot", "pow"), 5),
    **dict.fromkeys(
        ("exp_approx", "exp_flush", "exp2_flush", "sigmoid", "silu", "gelu", "gelu_tanh"), 5
    ),
    **dict.fromkeys(("erfc", "erfinv", "erfcinv", "lgamma"), 12),
    "logistic_approx": 8,  # an exponential, a reciprocal and two products
    "tanh_approx": 64,  # near 1/16, where its series and its quotient meet
    "log1p_approx": 128,  # likewise
}
FLOORS = {"lgamma": 1, "gelu": 1}  # near a root, the error is absolute


class Case:
    """A kernel of `count` threads in the making, with its arguments and what it must return."""

    def __init__(self, count):
        self.count, self.host, self.body, self.inputs, self.outputs = count, [], [], [], []

    def input(self, values, dtype):
        name = f"%in{len(self.inputs)}"
        self.host.append(f"{name} = fuser.input {len(self.inputs)} : {dtype}[{len(values)}] global")
        self.inputs.append((values, dtype))
        return name

    def output(self, label, values, dtype):
        name = f"%out{len(self.outputs)}"
        self.host.append(f"{name} = fuser.alloc : {dtype}[{len(values)}] global")
        self.outputs.append((label, values, dtype))
        return name

    def value(self, text):
        self.body.append(f"%v{len(self.body)} = {text}")
        return f"%v{len(self.body) - 1}"

    def loaded(self, values, dtype):
        return self.value(f"floop.load {self.input(values, dtype)}[i] : {dtype.widened}")

    def expect(self, label, value, values, dtype):
        self.body.append(f"floop.store {value} to {self.output(label, values, dtype)}[i]")

    def text(self):
        results = ", ".join(f"%out{i}" for i in range(len(self.outputs)))
        launch = f"grid.x = {self.count // THREADS}, block.x = {THREADS}"
        lines = [
            *("fuser.program all {", *self.host, f"floop.kernel everything launch ({launch}) {{"),
            *(
                f"floop.let i = bx*{THREADS} + tx",
                *self.body,
                "}",
                f"fuser.return ({results})",
                "}",
            ),
        ]
        module = parse_module("\n".join(lines))
        ExpandComposites().apply(Context(), module)
        return str(module).replace("floop.", "fgpu.")

    def check(self, results):
        failures = []
        for (label, expected, dtype), actual in zip(self.outputs, results, strict=True):
            limits = {"ulps": ULPS.get(label, 0), "floor": FLOORS.get(label, 0)}
            try:
                assert_close(actual, expected, **limits, label=f"{label} to {dtype}")
            except AssertionError as failure:
                failures.append(str(failure))
        assert not failures, "\n".join(failures)


def padded(columns):
    count = -(-len(columns[0]) // THREADS) * THREADS
    return [np.resize(column, count) for column in columns]


def functions(dtype):
    columns = padded(combinations([dtype] * 4))
    case = Case(len(columns[0]))
    values = [case.loaded(column, dtype) for column in columns]
    flags = np.arange(case.count) % 3 == 0
    flag = case.loaded(flags, DType.BOOL)
    for name, function in FUNCTIONS.items():
        if dtype in function.takes and name not in ("cast", "complex"):
            arrays, operands = columns[: function.arity], values[: function.arity]
            if function.selects:
                arrays[0], operands[0] = flags, flag
            result = function.result_dtype([dtype])
            value = case.value(f"fuser.apply {name}({', '.join(operands)}) : {result}")
            case.expect(name, value, function.evaluate(*arrays), result)
    return case


def casts_and_constants():
    case = Case(THREADS)
    for source in REAL:
        x = np.resize(samples(source), THREADS)
        loaded = case.loaded(x, source)
        for target in REAL:
            value = case.value(f"fuser.apply cast({loaded}) : {target.widened}")
            case.expect(f"cast of {source}", value, convert(x, source, target), target)
        if not source.is_narrow:
            other = case.value(f"floop.shuffle {loaded} xor 5")
            case.expect("shuffle", other, x[np.arange(THREADS) ^ 5], source)
            for number in (np.nanmin(x), np.nanmax(x), x[4]):
                value = case.value(f"fuser.constant {str(number.item()).lower()} : {source}")
                case.expect("constant", value, np.full(THREADS, number), source)
    return case


def indices():
    case, i = Case(THREADS), np.arange(THREADS)
    expressions = {
        "(i - 20) div 4 + (i - 20) mod 8": (i - 20) // 4 + (i - 20) % 8,
        "((i - 20) div 7)*3 - (i - 20) mod (i + 1)": (i - 20) // 7 * 3 - (i - 20) % (i + 1),
        "udiv(i, 5)*umod(i + 9, 6) - xor(i, 5)": i // 5 * ((i + 9) % 6) - (i ^ 5),
        "min(i, 9)*pow2(i mod 4) + max(i, 30)": np.minimum(i, 9) * 2 ** (i % 4) + np.maximum(i, 30),
        "mulshift(i, magic(7), shift(7))": i // 7,
    }
    for text, expected in expressions.items():
        case.expect(text, case.value(f"fuser.index {text} : i64"), expected, DType.I64)
    return case


def accesses(dtype):
    """Guarded copies of each width, through registers of each layout and through shared memory."""
    case = Case(THREADS)
    x = np.resize(samples(dtype), THREADS * 16)
    source, zero = case.input(x, dtype), decode(encode([0], dtype), dtype)[0]
    hints = ["", "hint stream", "hint last_use", ""]
    offset = 0
    for width, hint in zip((2, 4, 8, 16), hints, strict=True):
        for held in dict.fromkeys((dtype, dtype.widened) * (width * dtype.itemsize <= 16)):
            a, b = (case.value(f"floop.alloc : {held}[{2 * width}] register") for _ in "ab")
            tile = case.value(f"floop.alloc at {offset} : {dtype}[{THREADS * width}] shared")
            offset += THREADS * 16
            rows = x[: THREADS * width].reshape(THREADS, width)
            rows = np.where(np.arange(THREADS)[:, None] < 50, rows, zero)[::-1, ::-1]
            target = case.output(f"copy of {width}", rows.ravel(), dtype)
            case.body += [
                f"floop.copy {source}[i*{width}] to {a}[{width}] width {width} {hint} if (i < 50)",
                f"floop.for v < {width} lanes {{",
                f"%e = floop.load {a}[{2 * width - 1} - v] : {dtype.widened}",
                f"floop.store %e to {b}[{width} + v]\n}}",
                f"floop.copy {b}[{width}] to {tile}[i*{width}] width {width}",
                "floop.barrier block",
                f"floop.copy {tile}[({THREADS - 1} - i)*{width}] to {a}[0] width {width}",
                f"floop.copy {a}[0] to {target}[i*{width}] width {width} {hint} if (i < 7)",
                f"floop.copy {a}[0] to {target}[i*{width}] width {width} {hint} if (i >= 7)",
            ]
    value = case.value(f"floop.load {source}[i] if (i < 20) : {dtype.widened}")
    case.expect("guarded load", value, np.where(np.arange(THREADS) < 20, x[:THREADS], zero), dtype)
    return case


CASES = {
    **{f"functions-{t}": lambda t=t: functions(t) for t in REAL if not t.is_narrow},
    **{f"accesses-{t}": lambda t=t: accesses(t) for t in REAL},
    "indices": indices,
    "casts": casts_and_constants,
}


@pytest.mark.parametrize("name", CASES)
def test_compiles_and_simulates(name):
    case = CASES[name]()
    parsed = program(case.text())
    for arch in (80, 90) if name in ("casts", "accesses-bf16") else (90,):
        binary = compile_cuda(emit_program(parsed), arch)
        # The library's own trigonometry keeps a table on the stack for huge arguments.
        assert binary.stack_bytes == 0 or name in ("functions-f32", "functions-f64")
    results = simulate(parsed, [encode(*argument) for argument in case.inputs])
    case.check([decode(raw, out[2]) for raw, out in zip(results, case.outputs, strict=True)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_runs(name):
    case = CASES[name]()
    results = load(case.text()).execute([to_torch(*argument).cuda() for argument in case.inputs])
    case.check([from_torch(got, out[2]) for got, out in zip(results, case.outputs, strict=True)])


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
@pytest.mark.parametrize("name", ["min", "max"])
def test_extremes_of_negated_integers(name, dtype, device):
    """One release of the assembler loses a negation that feeds a chain of them."""
    x = np.random.default_rng(0).integers(-100, 100, (64, 16)).astype(dtype)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(torch.from_numpy(x), static_sizes=True)
        fd.add_output(getattr(fd.ops, name)(-given, dims=[1]))
    (found,) = fd.execute([torch.from_numpy(x)], device=device)
    np.testing.assert_array_equal(found.cpu().numpy(), getattr(np, name)(-x, axis=1))


def test_right_shifts_of_a_negated_integer(device):
    """One release of the assembler negates after the shift, where a sum follows."""
    x = torch.arange(-64, 64, dtype=torch.int32)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        negated = -given
        for shift in (fd.ops.bitwise_right_shift, fd.ops.logical_right_shift):
            fd.add_output(shift(negated, 1) + given + negated * given)
    signed, logical = (found.cpu() for found in fd.execute([x], device=device))
    assert torch.equal(signed, (-x >> 1) + x - x * x)
    assert torch.equal(logical, (-x >> 1 & 0x7FFFFFFF) + x - x * x)


def test_rows_that_start_before_their_first_vector(device):
    """Their offsets hold such a shift."""
    x = torch.arange(6.0, dtype=torch.float64).view(6, 1).expand(6, 768)
    with FusionDefinition() as fd:
        given = fd.define_tensor([-1, -1], dtype=DataType.Double)
        fd.add_output(-fd.ops.pad(given, [-2, 1], 9.0))
    (found,) = fd.execute([x if device == "sim" else x[:, :1].cuda().expand(6, 768)], device=device)
    assert torch.equal(found.cpu(), -torch.nn.functional.pad(x, [-2, 1], value=9.0))
