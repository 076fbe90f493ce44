"""Tolerances must admit every correct order of rounding, and little else."""

import math

import numpy as np
import pytest
from support.kernels import program

from fusermlir import DataType, FusionDefinition
from fusermlir.fuzz import Input, check
from fusermlir.fuzz.comparison import Mismatch
from fusermlir.opt.tolerance import distance, radii
from fusermlir.passes.tensor.chain_contractions import _Chainer

X = np.random.default_rng(0).normal(size=(4, 1000)).astype(np.float32)
EPS = np.finfo(np.float32).eps


def radius(body, x=X):
    text = f"""
        fuser.program p {{
          %x = ftensor.input 0 : f32[4, 1000]
          {body}
          ftensor.output %y
        }}"""
    return radii(program(text), [x], {})[0]


@pytest.mark.parametrize(
    "op",
    [
        "permute %x axes [1, 0] : f32[1000, 4]",
        "map cast(%x) : bf16[4, 1000]",
        "map floor(%x) : f32[4, 1000]",
        "map eq(%x, %x) : bool[4, 1000]",
        "reduce max(%x) axes [1] : f32[4]",
    ],
)
def test_what_has_one_right_answer_must_match_exactly(op):
    assert not radius(f"%y = ftensor.{op}").any()


def test_a_sum_admits_any_order_but_no_lost_term():
    allowed = radius("%y = ftensor.reduce sum(%x) axes [1] : f32[4]")
    exact = X.sum(1, np.float64)
    for total in (X.cumsum(1)[:, -1], np.sort(X).cumsum(1)[:, -1], X.sum(1)):
        assert (distance(total, exact) <= allowed).all()
    assert (distance(X[:, 1:].sum(1), exact) > allowed).all()


def test_a_sum_of_quarters_is_exact():
    assert not radius("%y = ftensor.reduce sum(%x) axes [1] : f32[4]", np.rint(X * 4) / 4).any()


def test_a_function_gets_a_few_ulps():
    ulps = radius("%y = ftensor.map exp(%x) : f32[4, 1000]") / np.exp(X) / EPS
    assert ulps.min() > 2 and ulps.max() < 20


def test_rounding_to_16_bits_may_differ_only_at_a_tie():
    body = "%e = ftensor.map exp(%x) : f32[4, 1000]  %y = ftensor.map cast(%e) : f16[4, 1000]"
    assert 0 < np.count_nonzero(radius(body)) < X.size / 100


def test_a_comparison_is_undecided_only_where_rounding_can_flip_it():
    body = """
        %s = ftensor.map sin(%x) : f32[4, 1000]
        %y = ftensor.map lt(%s, %x) : bool[4, 1000]"""
    undecided = np.isinf(radius(body))
    assert undecided[abs(X) < 1e-3].all() and undecided.any()
    assert not undecided[abs(X) > 1e-2].any()


def test_nan_matches_only_nan():
    a, b = np.array([np.nan, np.nan, np.inf, np.inf]), np.array([np.nan, 1, np.inf, -np.inf])
    assert distance(a, b).tolist() == [0, np.inf, 0, np.inf]


def test_the_sign_of_a_nan_is_undecided():
    body = "%r = ftensor.map sqrt(%x) : f32[4, 1000]  %y = ftensor.map signbit(%r) : bool[4, 1000]"
    np.testing.assert_array_equal(np.isinf(radius(body)), X < 0)


def test_gelu_admits_two_ulps_of_erf_where_the_sum_cancels():
    allowed = radius("%y = ftensor.map gelu(%x) : f32[4, 1000]", np.full_like(X, -3))
    assert allowed.min() > 1.5 * EPS and allowed.max() < 16 * EPS


def check_products(*widths, **settings):
    """Two products for each of `widths`, with NaN in the first row of the weights."""
    inputs = []
    with FusionDefinition(**settings) as fd:

        def matrix(*shape):
            inputs.append(Input(DataType.Half, shape))
            return fd.define_tensor(list(shape), dtype=DataType.Half)

        for width in widths:
            scores = fd.ops.matmul(matrix(16, 16), matrix(16, 32))
            rows = fd.ops.broadcast(fd.ops.iota(16), [False, True])
            weights = fd.ops.where(rows == 0, math.nan, fd.ops.sigmoid(scores))
            fd.add_output(fd.ops.matmul(fd.ops.cast(weights, DataType.Half), matrix(32, width)))
    return check(fd, inputs)


@pytest.mark.parametrize(
    ("widths", "attention", "undecided"),
    [((24,), "auto", 24), ((24,), "library", 0), ((264,), "auto", 0), ((264, 24), "auto", 24)],
)
def test_only_the_nans_of_a_chain_go_uncompared(widths, attention, undecided):
    assert check_products(*widths, attention=attention).undecided == undecided


def test_only_a_chain_may_round_its_weights_otherwise():
    text = """
        fuser.program p {
          %x = ftensor.input 0 : f16[16, 16]
          %s = ftensor.library matmul(%x, %x) : f16[16, 16]
          %y = ftensor.library matmul(%s, %x) : f16[16, 16]
          ftensor.output %y
        }"""
    x = X[0, :256].reshape(16, 16).astype(np.float16)
    (apart,), (chained,) = (radii(program(text), [x], {}, ends) for ends in ((), (2,)))
    np.testing.assert_allclose(chained - apart, abs(x @ x) @ abs(x) * 2.0**-10, rtol=0.01)


def test_the_fuzzer_finds_attention_that_is_a_little_off_everywhere(monkeypatch):
    shapes = (16, 16), (16, 512), (512, 16)
    with FusionDefinition() as fd:
        q, k, v = (fd.define_tensor(list(shape), dtype=DataType.BFloat16) for shape in shapes)
        weights = fd.ops.sigmoid(fd.ops.cast(fd.ops.matmul(q, k), DataType.Float) / 16) * 0.75
        fd.add_output(fd.ops.matmul(fd.ops.cast(weights, DataType.BFloat16), v))
    inputs = [Input(DataType.BFloat16, shape) for shape in shapes]
    check(fd, inputs, torch=True)
    unscaled = _Chainer._unscaled
    monkeypatch.setattr(_Chainer, "_unscaled", lambda *given: (unscaled(*given)[0], 0.76))
    with pytest.raises(Mismatch, match="root-mean-square error"):
        check(fd, inputs, torch=True, sms=8)
