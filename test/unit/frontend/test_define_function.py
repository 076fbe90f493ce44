"""A user's own pointwise function, from its definition to caches and copies."""

import copy
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.extensions import own_functions  # noqa: F401
from support.fuser_opt import fuser_opt
from support.fusions import run

from fusermlir import DataType, FusionDefinition, FusionError, define_function
from fusermlir.runtime import load
from fusermlir.scalars.functions import FUNCTIONS

SOFTSIGN = "{0} / (1 + fabs{f}({0}))"


def define_softsign():
    return define_function("softsign", numpy=lambda x: x / (1 + abs(x)), cuda=SOFTSIGN)


def fusion(function, *inputs):
    with FusionDefinition() as fd:
        fd.add_output(function(*map(fd.from_pytorch, inputs)))
    return fd


@pytest.mark.parametrize(
    ("given", "result"),
    [
        (torch.float32, torch.float32),
        (torch.float64, torch.float64),
        (torch.bfloat16, torch.float32),
        (torch.int32, torch.float32),
        (torch.bool, torch.float32),
    ],
    ids=str,
)
def test_it_fuses_and_promotes_as_other_functions_do(given, result, device):
    softsign, x = define_softsign(), (torch.randn(5, 33) * 3).to(given)
    fd = fusion(lambda x: softsign(x).sum([1]), x)
    expected = torch.nn.functional.softsign(x.to(result)).sum(1)
    torch.testing.assert_close(run(fd, [x], device), [expected])
    torch.testing.assert_close(fd.evaluate([x]), [expected])
    assert len(fd.compile([x], target="sm_90").kernels) == 1


def test_operands_broadcast_and_keep_their_precedence(device):
    mix = define_function("mix", lambda a, b, t: a - b * t + 0.1, "{0} - {1}*{2} + ({T})0.1")
    x, y = torch.randn(4, 1, dtype=torch.float64), torch.randn(6)
    fd = fusion(lambda x, y: mix(x + y, x - y, -2) + mix(1, y, y.size(0)), x, y)
    expected = (x + y) + (x - y) * 2 + 0.1 + (1 - y * 6 + 0.1)
    torch.testing.assert_close(run(fd, [x, y], device), [expected], rtol=1e-5, atol=1e-5)


def test_it_may_have_many_operands(device):
    template = " + ".join(f"{{{at}}} * {at}" for at in range(12))
    weigh = define_function("weigh", lambda *xs: sum(x * at for at, x in enumerate(xs)), template)
    x = torch.arange(5.0)
    fd = fusion(lambda x: weigh(*(x + at for at in range(12))), x)
    assert torch.equal(run(fd, [x], device)[0], sum((x + at) * at for at in range(12)))


@pytest.mark.parametrize("name", ["float", "tx", "in0", "fabsf", "round_to_even", "X0"])
def test_its_name_hides_nothing_in_cuda(name, device):
    function, x = define_function(name, np.abs, "fabs{f}({0})"), torch.randn(7)
    fd = fusion(lambda x: function(x / 3, name=f"Defined_{name}_f32") + function(x), x)
    assert torch.equal(run(fd, [x], device)[0], (x / 3).abs() + x.abs())
    assert "div_approx" not in fd.compile([x], target="sm_90").cuda


@pytest.mark.parametrize(
    ("name", "cuda", "complaint"),
    [
        ("", "{0}", "a name is a letter"),
        ("a b", "{0}", "a name is a letter"),
        ("f\n", "{0}", "a name is a letter"),
        ("lambda", "{0}", "no keyword"),
        ("tanh", "{0}", "built-in"),
        ("exp_approx", "{0}", "built-in"),
        ("softmax", "{0}", "built-in"),
        ("f", "1.0", "has no operand"),
        ("f", "{0} + {1}", "has 2 operands, but `numpy` has not"),
        ("f", "{0}; return 1", "one expression.*';'"),
        ("f", "{0} // half", "one expression.*'//'"),
        ("f", "{x} + {0}", "only fields"),
        ("f", "{0.real}", "only fields"),
        ("f", "{0} %> <%", "one expression"),
        ("f", '{0}\n#include "x"', "one expression"),
        ("f", "{0}) + (1", "parentheses"),
    ],
)
def test_a_bad_definition_is_refused(name, cuda, complaint):
    before = dict(FUNCTIONS)
    with pytest.raises(FusionError, match=f"cannot define .*{complaint}"):
        define_function(name, numpy=lambda x: x, cuda=cuda)
    assert before == FUNCTIONS


def test_a_definition_may_be_repeated_but_not_changed():
    assert define_softsign() == define_softsign()
    with pytest.raises(FusionError, match="already defined, as"):
        define_function("softsign", lambda x: x / (1 + abs(x)), "{0}")
    with pytest.raises(FusionError, match="another `numpy`"):
        define_function("softsign", lambda x: x / (2 + abs(x)), SOFTSIGN)


def test_bad_calls_are_refused():
    softsign = define_softsign()
    with pytest.raises(TypeError, match="needs a Tensor or a Scalar of a fusion, got ndarray"):
        softsign(np.ones(3))
    with FusionDefinition() as fd:
        x, z = fd.define_tensor([3]), fd.define_tensor([3], dtype=DataType.ComplexFloat)
        with pytest.raises(FusionError, match=r"takes 1 operand, got 2 \(at .*test_define_f"):
            softsign(x, x)
        with pytest.raises(FusionError, match=r"operands of softsign.*ComplexFloat"):
            softsign(z)


@pytest.mark.parametrize(
    ("numpy", "complaint"),
    [
        (math.exp, "on whole arrays"),
        (lambda x: x[..., None], "it gave shape"),
        (None, "needs a GPU"),
    ],
)
def test_numpy_that_cannot_serve_is_named(numpy, complaint):
    x = torch.randn(6)
    fd = fusion(define_function("grow", numpy, "exp{f}({0})"), x)
    with pytest.raises(FusionError, match=f"grow.*{complaint}"):
        fd.execute([x], device="sim")


def test_nvrtc_names_the_function_whose_cuda_is_wrong():
    x = torch.randn(6)
    program = fusion(define_function("typo", np.exp, "epx({0})"), x).compile([x], target="sm_90")
    with pytest.raises(FusionError, match="epx"):
        assert program.kernels[0].cubin


def test_ir_needs_the_definition(tmp_path):
    x = torch.randn(6)
    text = str(fusion(define_softsign(), x).module())
    torch.testing.assert_close(load(text).execute([x], device="sim"), [x / (1 + x.abs())])
    del FUNCTIONS["softsign"]
    (tmp_path / "in.mlir").write_text(text)
    assert "softsign: one that is not built in needs" in fuser_opt(tmp_path / "in.mlir").error()


def test_copies_and_scripts_run_it():
    x = torch.randn(6)
    fd = fusion(define_softsign(), x)
    expected, pickled, scope = fd.execute([x], device="sim"), pickle.dumps(fd), {}
    exec(fd.repro_script_for(), scope)
    for twin in (copy.deepcopy(fd), pickle.loads(pickled), scope["fd"]):
        torch.testing.assert_close(twin.execute([x], device="sim"), expected)
    del FUNCTIONS["softsign"]
    with pytest.raises(FusionError, match=r"needs define_function\('softsign'.*is not defined"):
        pickle.loads(pickled)
    define_function("softsign", np.sign, "{0}")
    with pytest.raises(FusionError, match=r"is defined as .\{0\}"):
        pickle.loads(pickled)


_SCALED = """
import sys, numpy as np, fusermlir
factor = int(sys.argv[1])
scale = fusermlir.define_function("scale", lambda x: x * factor, "{0} * %d" % factor)
with fusermlir.FusionDefinition() as fd:
    fd.add_output(scale(fd.define_tensor([4])) + scale(fd.define_scalar(1.0)))
ones = [np.ones(4, np.float32)]
print(fd.compile(ones, target="sm_90").cuda, fd.execute(ones, device=sys.argv[2])[0][0])
"""


def test_the_disk_cache_tells_two_definitions_of_a_name_apart(device):
    for factor in (17, 19):
        command = [sys.executable, "-c", _SCALED, str(factor), device]
        printed = subprocess.check_output(command, text=True)
        assert f"(X0) * {factor}" in printed and float(printed.split()[-1]) == 2 * factor
