"""Sizes that are computed through floats."""

import math
import pickle

import numpy as np
import pytest

from fusermlir import DataType, FusionDefinition, FusionError
from fusermlir.opt.inputs import make_arguments
from fusermlir.runtime import load
from fusermlir.runtime.specialise.layouts import only_program

INT, FLOAT = DataType.Int, DataType.Float
FORMS = {
    "scaled": (lambda ops, n: n * 0.7, lambda n: n * 0.7),
    "halved up": (lambda ops, n: ops.ceil(ops.truediv(n, 2)), lambda n: math.ceil(n / 2)),
    "root": (lambda ops, n: ops.sqrt(n), math.sqrt),
    "rounded to even": (lambda ops, n: ops.round(n * 0.5), lambda n: round(n * 0.5)),
    "power of two": (
        lambda ops, n: ops.exp2(ops.floor(ops.log2(n))),
        lambda n: 1 << (n.bit_length() - 1),
    ),
    "in float32": (
        lambda ops, n: ops.cast(n, FLOAT) * ops.cast(0.7, FLOAT),
        lambda n: np.float32(n) * np.float32(0.7),
    ),
    "chosen": (
        lambda ops, n: ops.where(n * 0.1 > 2.5, n * 0.25, 3.0),
        lambda n: n * 0.25 if n * 0.1 > 2.5 else 3,
    ),
    "narrow": (lambda ops, n: ops.cast(n * 0.999, DataType.BFloat16), lambda n: n),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_step_rounds_as_its_dtype_does(name, device):
    ours, reference = FORMS[name]
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        length = fd.ops.cast(ours(fd.ops, x.size(0)), INT)
        fd.add_output(fd.ops.slice(x, [0], [length]) + length)
    for n in (90, 5, 64, 1, 30):  # 90 * 0.7 is below 63 as a double, and 63 as a float
        x, length = np.arange(n, dtype=np.float32), int(reference(n))
        for (y,) in (fd.execute([x], device=device), fd.evaluate([x])):
            np.testing.assert_array_equal(y, x[:length] + length)


def resampling(dtype=DataType.Double):
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1]), fd.define_scalar(dtype=dtype)
        steps = fd.ops.iota(fd.ops.cast(x.size(0) * scale, INT), dtype=INT)
        fd.add_output(fd.ops.index_select(x, fd.ops.cast(steps / scale, INT), 0))
    return fd


def resampled(x, scale):
    return x[(np.arange(int(len(x) * scale)) / scale).astype(int)]


@pytest.mark.parametrize("dtype", [DataType.Double, FLOAT])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_float_input_gives_its_own_size_on_each_call(dtype, library, device):
    fd, x = resampling(dtype), np.arange(12, dtype=np.float32)
    given = x if library == "numpy" else pytest.importorskip("torch").tensor(x)
    given = given.cuda() if (library, device) == ("torch", "cuda") else given
    for scale in (2.0, 2.0, 0.5, 1.5, 2.0, 3, 0.0):
        (y,) = fd.execute([given, scale], device=device)
        assert y.tolist() == resampled(x, scale).tolist()
    bound = fd._automatic().bind([given, 2.0], device=device)
    assert [len(bound(given, scale)[0]) for scale in (2.0, 0.5, 2.0)] == [24, 6, 24]
    with pytest.raises(FusionError, match="-12"):
        fd.execute([given, -1.0], device=device)


@pytest.mark.parametrize("level", ["tensor", "iter", "loop", "gpu"])
def test_the_size_survives_as_text_and_in_a_copy(level):
    x = np.arange(100, dtype=np.float32)
    program = load(pickle.loads(pickle.dumps(resampling())).compile([x, 1.5]).ir(level))
    np.testing.assert_array_equal(program.execute([x, 1.25], device="sim")[0], resampled(x, 1.25))
    assert make_arguments(only_program(program.source), 0, {})[1] == 1.5


def test_a_bool_input_may_choose_a_size(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(fd.ops.where(fd.define_scalar(dtype=DataType.Bool), 3, 5)))
    assert [len(fd.execute([flag], device=device)[0]) for flag in (True, False, True)] == [3, 5, 3]


def test_a_float_that_is_no_size_stays_an_ordinary_argument():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * fd.ops.cast(fd.define_scalar(), INT))
    assert "equals" not in fd.fusion_ir()


def test_what_the_host_cannot_compute_is_named():
    with FusionDefinition() as fd:
        n, scale = fd.define_scalar(dtype=INT), fd.define_scalar()
        with pytest.raises(FusionError, match="cannot pass through gcd of Int"):
            fd.ops.iota(fd.ops.gcd(n, 6))
        with pytest.raises(FusionError, match="cannot pass through a ComplexDouble"):
            fd.ops.iota(fd.ops.cast(abs(scale * 1j), INT))
        for _ in range(40):
            scale = scale * scale
        with pytest.raises(FusionError, match="too many steps"):
            fd.ops.iota(fd.ops.cast(scale, INT))
