import re

import numpy as np
import pytest
import torch
from support import launch_programs as programs

from fusermlir.dialects.text import parse_module
from fusermlir.errors import FusionError
from fusermlir.runtime import Executor, load
from fusermlir.runtime.specialise.layouts import observe

PAIR = """fuser.program p sizes (m = 2, w = 2) {
    %x = ftensor.input 0 : f32[m, 3]
    %bias = ftensor.input 1 : i32[m]
    %width = ftensor.input 2 scalar equals w : i32[]
    ftensor.output %x
}"""
X, BIAS = np.zeros((2, 3), np.float32), np.zeros(2, np.int32)


def passing(type_text, attributes=""):
    text = f"""fuser.program p sizes (a = 2, b = 2, c = 2) {{
        %x = ftensor.input 0 {attributes} : {type_text}
        ftensor.output %x
    }}"""
    return Executor(parse_module(text))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X, BIAS], "expected 3 inputs, got 2"),
        (X, "inputs must be a list, got ndarray"),
        ([X[0], BIAS, 1], "input 0 (x) must have rank 2, got rank 1 with shape [3]"),
        ([X, X[:, 0], 1], "input 1 (bias) must have dtype int32, got float32"),
        ([X, BIAS.astype(np.uint32), 1], "input 1 (bias) has dtype uint32, which is not supported"),
        ([X[:, :2], BIAS, 1], "input 0 (x) must have extent 3 on axis 1, got 2"),
        ([X, BIAS[:1], 1], "input 1 (bias) must have extent 2 on axis 0 (m), got 1"),
        ([[1.0], BIAS, 1], "input 0 (x) must be an array, got list"),
        ([X, BIAS, 1.5], "input 2 (width) must be a scalar of dtype int32, got the float 1.5"),
        ([X, BIAS, 2**31], "input 2 (width) must fit in int32, got 2147483648"),
        ([X, BIAS, "1"], "input 2 (width) must be a number, got str"),
        ([X, BIAS, BIAS], "input 2 (width) must be a number, got an array of shape [2]"),
        ([torch.zeros(2, 3, device="meta"), BIAS, 1], "input 0 (x) has no data"),
        ([torch.zeros(2, 3).to_sparse(), BIAS, 1], "input 0 (x) is a sparse or nested tensor"),
        ([np.ma.masked_array(X), BIAS, 1], "input 0 (x) is a masked array"),
    ],
)
def test_wrong_arguments_are_named(inputs, message):
    with pytest.raises(FusionError, match=re.escape(message)):
        Executor(parse_module(PAIR)).execute(inputs, device="sim")


@pytest.mark.parametrize("device", ["cpu", "cuda:x", -1, 1.0, []])
def test_unknown_devices_are_refused(device):
    with pytest.raises(FusionError, match="device must be"):
        load(programs.NEGATE).execute([X[0]], device=device)


def meta(shape, strides, offset=0):
    return torch.empty(10_000, device="meta").as_strided(shape, strides, offset)


@pytest.mark.parametrize(
    ("declared", "array", "strides", "align"),
    [
        ("a, b, c", meta((4, 5, 6), (30, 6, 1)), "None", 16),
        ("a, b, c", meta((4, 5, 6), (30, 1, 5), 2), "(b*c, 1, b)", 8),
        ("a, b, c", meta((4, 5, 6), (40, 8, 1), 1), "(b*p0, p0, 1)", 4),
        ("4, 5, 6", meta((4, 5, 6), (40, 8, 1)), "(40, 8, 1)", 16),
        ("a, b, 6", meta((4, 5, 6), (6, 0, 1)), "(6, 0, 1)", 16),
        ("a, b, c", meta((4, 1, 6), (6, 77, 1)), "None", 16),
        ("a, b, c", meta((4, 1, 6), (1, 77, 4)), "(1, a*c, a)", 16),
        ("a, b, c", meta((4, 0, 6), (3, 7, 2), 1), "None", 16),
        ("a, b", meta((4, 5), (1, 1)), "(1, 1)", 16),
        ("a, b", np.zeros((4, 8), np.float32)[::-1], "(-b, 1)", 16),
        ("a", np.zeros(9, np.float32)[::-2], "(p0,)", 16),
    ],
)
def test_strides_are_described_by_extents(declared, array, strides, align):
    signature = passing(f"f32[{declared}]")._signature
    arguments = signature.accept([array])
    (layout,), sizes = observe(signature, arguments)
    assert (str(layout.strides), layout.align) == (strides, align)
    if layout.strides:
        assert arguments[0].layout.has_strides([s.evaluate(sizes) for s in layout.strides])


@pytest.mark.parametrize(
    ("text", "dtype"),
    [("bf16", torch.bfloat16), ("f8e4m3", torch.float8_e4m3fn), ("c64", torch.complex64)],
)
def test_torch_dtypes_survive_numpy(text, dtype):
    x = torch.tensor([[1.0, -2.0, 0.5], [4.0, 0.25, 3.0]]).to(dtype).t()
    (y,) = passing(f"{text}[a, b]").evaluate([x])
    assert y.dtype is dtype
    assert y.to(torch.complex64).tolist() == x.to(torch.complex64).tolist()


def test_lazy_conjugation_and_negation_are_resolved():
    z = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert passing("c64[a]").evaluate([z])[0].tolist() == [1 - 2j, 3 + 4j]
    assert passing("f32[a]").evaluate([z.imag])[0].tolist() == [-2, 4]


def test_packed_and_byte_swapped_arrays_are_read():
    records = np.array([(1, 2.5), (3, 4.5)], dtype=[("tag", "u1"), ("x", "f4")])
    for array in (records["x"], np.array([2.5, 4.5], ">f4")):
        assert passing("f32[a]").evaluate([array])[0].tolist() == [2.5, 4.5]


@pytest.mark.parametrize("value", [3, 3.0, np.float16(3), np.array(3), torch.tensor(3).bfloat16()])
def test_scalars_take_numbers_and_host_arrays_of_rank_0(value):
    assert passing("f64[]", "scalar").evaluate([value])[0].item() == 3.0


def test_a_bare_dlpack_producer_gets_numpy_back():
    class Bare:
        def __init__(self, array):
            self.__dlpack_device__ = array.__dlpack_device__
            self.__dlpack__ = lambda stream: array.__dlpack__()

    x = np.arange(12, dtype=np.float32).reshape(3, 4)[:, 1::2]
    assert passing("f32[a, b]").evaluate([Bare(x)])[0].tolist() == x.tolist()


def test_a_program_refuses_what_it_was_not_compiled_for(lowerings):
    x = np.zeros(2000, np.float32)
    program = Executor(parse_module(programs.GENERIC)).compile([x[:8]], target="sm_90")
    assert program.execute([x[:9]], device="sim")[0].shape == (9,)
    for array, message in (
        (x, "assumes m < 1000, but the inputs have m = 2000"),
        (x[:8:2], "must have stride 1 on axis 0, got 2"),
        (x[1:9], "must be aligned to 16 bytes, got 4"),
    ):
        with pytest.raises(FusionError, match=message):
            program.execute([array], device="sim")
