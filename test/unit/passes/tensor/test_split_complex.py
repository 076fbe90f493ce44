import itertools

import numpy as np
import pytest
import torch
from support.tensor_programs import program_from, transformed

from fusermlir.dialects import tensor
from fusermlir.dialects.types import dtype_of
from fusermlir.errors import FusionError
from fusermlir.passes.tensor.simplify_tensors import SimplifyTensors
from fusermlir.passes.tensor.split_complex import SplitComplex
from fusermlir.passes.tensor.split_complex.functions import COMPLEX_FUNCTIONS
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.scalars.numpy_types import storage
from fusermlir.simulator import evaluate

MEMORY = (tensor.InputOp, tensor.OutputOp, tensor.UpdateOp, tensor.LibraryOp, tensor.ReinterpretOp)
UNARY = [n for n, f in FUNCTIONS.items() if DType.C64 in f.takes and f.arity == 1 and n != "cast"]
UNARY.remove("silu")  # torch has none for complex numbers


def split(program):
    result = transformed(program, SplitComplex(), SimplifyTensors())
    for op in result.block.ops:
        dtypes = [dtype_of(value) for value in (*op.operands, *op.results)]
        assert isinstance(op, MEMORY) or all(dtype.kind is not Kind.COMPLEX for dtype in dtypes)
    return result


def apply(function, dtype, *arrays):
    shape = list(arrays[0].shape)
    lines = [f"%x{i} = ftensor.input {i} : {dtype}{shape}" for i in range(len(arrays))]
    operands = ", ".join(f"%x{i}" for i in range(len(arrays)))
    result = FUNCTIONS[function].result_dtype([dtype])
    lines += [f"%y = ftensor.map {function}({operands}) : {result}{shape}", "ftensor.output %y"]
    return evaluate(split(program_from("\n".join(lines))), arrays)[0]


def grid(parts, dtype):
    signed = [sign * part for part in parts for sign in (1.0, -1.0)]
    return np.array([complex(*pair) for pair in itertools.product(signed, signed)], storage(dtype))


def assert_within_ulps(got, want, ulps):
    """Measured against the size of the whole number, wherever that is finite."""
    if got.dtype == bool:
        np.testing.assert_array_equal(got, want)
        return
    limits = np.finfo(got.dtype)
    fits = np.abs(want) < limits.max
    assert fits.mean() > 0.5
    np.testing.assert_allclose(got[fits], want[fits], rtol=ulps * limits.eps, atol=limits.tiny)


def wide(array):
    return torch.from_numpy(array.astype(np.complex128))


def test_every_complex_function_is_defined():
    wanted = {n for n, f in FUNCTIONS.items() if DType.C64 in f.takes and f.expand is None}
    assert wanted - {"cast"} == COMPLEX_FUNCTIONS.keys()


@pytest.mark.parametrize("dtype", [DType.C64, DType.C128], ids=str)
@pytest.mark.parametrize("function", UNARY)
def test_unary_functions_match_torch(function, dtype):
    z = grid([0.0, 1e-6, 0.3, 0.8, 1.0, 1.7, 5.0], dtype)
    want = getattr(torch, function)(wide(z)).resolve_conj().numpy()
    if function == "acos":  # torch's own loses digits near 1
        want = np.arccos(z.astype(np.complex128))
    assert_within_ulps(apply(function, dtype, z), want, 8)


@pytest.mark.parametrize(
    "function", ["abs", "sqrt", "rsqrt", "log", "log1p", "reciprocal", "asin", "acosh", "atanh"]
)
def test_squares_of_the_parts_may_overflow_or_vanish(function):
    z = grid([1e-30, 2.0, 1e30], DType.C64)
    assert_within_ulps(apply(function, DType.C64, z), getattr(torch, function)(wide(z)).numpy(), 8)


@pytest.mark.parametrize("dtype", [DType.C64, DType.C128], ids=str)
@pytest.mark.parametrize("function", ["sqrt", "log"])
def test_parts_at_the_ends_of_the_range(function, dtype):
    limits = np.finfo(storage(dtype))
    z = grid([limits.smallest_subnormal, 3 * limits.smallest_subnormal, 1.0, limits.max], dtype)
    want = getattr(np, function)(z.astype(np.clongdouble))
    assert_within_ulps(apply(function, dtype, z), want, 8)


def test_large_real_parts():
    z = np.array([88.9 + 0.8j, 200 + 0j, -np.inf + 1j], np.complex64)
    want = torch.exp(wide(z)).to(torch.complex64).numpy()
    np.testing.assert_allclose(apply("exp", DType.C64, z).view("f4"), want.view("f4"), rtol=1e-6)
    assert_within_ulps(apply("tanh", DType.C64, z), torch.tanh(wide(z)).numpy(), 4)


@pytest.mark.parametrize("function", ["add", "sub", "mul", "div", "pow", "eq", "ne"])
def test_binary_functions_match_torch(function):
    parts = [0.0, 0.4, 1.5] if function == "pow" else [0.0, 1e-25, 1.5, 1e25]
    z, w = (side.ravel() for side in np.meshgrid(*[grid(parts, DType.C64)] * 2))
    want = getattr(torch, function)(wide(z), wide(w)).numpy()
    if function == "pow":
        want[w == 0] = 1
    assert_within_ulps(apply(function, DType.C64, z, w), want, 16)


def test_small_constant_powers_are_exact():
    program = program_from("""
        %z = ftensor.input 0 : c64[2]
        %two = ftensor.constant 2 : i64[]
        %w = ftensor.map cast(%two) : c64[]
        %y = ftensor.map pow(%z, %w) : c64[2]
        ftensor.output %y""")
    (got,) = evaluate(split(program), [np.array([1j, 3 + 4j], np.complex64)])
    assert got.tolist() == [-1, -7 + 24j]


@pytest.mark.parametrize(
    "body",
    [
        "%y = ftensor.reduce sum(%z) axes [1] : c64[3]",
        "%y = ftensor.reduce prod(%z) axes [0] : c64[4]",
        "%y = ftensor.scan sum(%z) axes [0] : c64[3, 4]",
        "%y = ftensor.scan prod(%z) axes [1] : c64[3, 4]",
        "%y = ftensor.map cast(%z) : c128[3, 4]",
        "%y = ftensor.map cast(%z) : f16[3, 4]",
        "%y = ftensor.map cast(%z) : bool[3, 4]",
        "%y = ftensor.map cast(%i) : c64[3, 1]",
        "%y = ftensor.map lerp(%z, %c, %z) : c64[3, 4]",
        "%y = ftensor.map addcmul(%z, %z, %z, %c) : c64[3, 4]",
        "%m = ftensor.map isreal(%z) : bool[3, 4] %y = ftensor.map where(%m, %c, %z) : c64[3, 4]",
        "%r = ftensor.map abs(%z) : f32[3, 4] %y = ftensor.map complex(%r, %r) : c64[3, 4]",
        "%y = ftensor.broadcast %c axes [] : c64[2, 5]",
        "%y = ftensor.permute %z axes [1, 0] : c64[4, 3]",
        "%y = ftensor.reshape %z : c64[2, 6]",
        "%y = ftensor.slice %z start [1, 3] step [1, -2] : c64[2, 2]",
        "%y = ftensor.pad %z before [1, -1] fill %c : c64[5, 4]",
        "%y = ftensor.cat (%z, %z) axis 1 : c64[3, 8]",
        "%y = ftensor.cut %z",
        "%y = ftensor.gather %z axes [0, -1] indices (%i) : c64[3, 1]",
        "%u = ftensor.broadcast %c axes [] : c64[3, 2]"
        " %y = ftensor.scatter %u into %z axes [0, -1] indices (%i) accumulate : c64[3, 4]",
        "%n = ftensor.map neg(%z) : c64[3, 4] %y = ftensor.reinterpret %n : f32[3, 4, 2]",
        "%y = ftensor.map conj(%z) : c64[3, 4] ftensor.update %z with %y",
        "%n = ftensor.map neg(%z) : c64[3, 4] %l = ftensor.library twice(%n) : c64[3, 4]"
        " %y = ftensor.map mul(%l, %z) : c64[3, 4]",
    ],
)
def test_other_ops_keep_their_meaning(body):
    program = program_from(f"""
        %z = ftensor.input 0 : c64[3, 4]
        %i = ftensor.input 1 : i64[3, 1]
        %c = ftensor.constant complex(0.5, -2.0) : c64[]
        {body}
        ftensor.output %y""")

    def run(which):
        z = (np.arange(12) % 3 + 1j * (np.arange(12) % 4)).astype(np.complex64).reshape(3, 4)
        arguments = [z, np.array([[3], [-1], [0]])]
        return [*evaluate(which, arguments, library=lambda *call: [2 * call[2][0]]), z]

    for got, want in zip(run(split(program)), run(program), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_variance_adds_those_of_the_parts():
    program = program_from("""
        %z = ftensor.input 0 : c64[3]
        %zero = ftensor.constant 0 : c64[]
        %one = ftensor.constant 1 : c64[]
        %mean, %m2, %n = ftensor.reduce welford(%z, %zero, %one) axes [0] : c64[], c64[], c64[]
        ftensor.output %mean
        ftensor.output %m2""")
    z = np.array([1 + 2j, 3 - 1j, 5j], np.complex64)
    np.testing.assert_allclose(evaluate(split(program), [z]), [z.mean(), 3 * z.var()], rtol=1e-6)


def test_maximum_is_refused():
    body = "%z = ftensor.input 0 : c64[3] %y = ftensor.reduce max(%z) axes [0] : c64[]"
    with pytest.raises(FusionError, match="max: complex numbers have no order"):
        split(program_from(body))
