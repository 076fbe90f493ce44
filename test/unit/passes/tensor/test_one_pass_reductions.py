"""`online-softmax` and `welford-variance`, on fusions as users spell them."""

import numpy as np
import pytest
from support.tensor_programs import operations, transformed

from fusermlir import DataType, FusionDefinition
from fusermlir.dialects.host import programs
from fusermlir.index import const
from fusermlir.passes.tensor.concretize_broadcasts import ConcretizeBroadcasts
from fusermlir.passes.tensor.online_softmax import OnlineSoftmax
from fusermlir.passes.tensor.simplify_tensors import SimplifyTensors
from fusermlir.passes.tensor.welford_variance import WelfordVariance
from fusermlir.simulator import evaluate

PASSES = (ConcretizeBroadcasts(), SimplifyTensors(), OnlineSoftmax(), WelfordVariance())
LAYOUTS = [
    ((4, 6), [1]),
    ((4, 6), [0]),
    ((4, 6), [0, 1]),
    ((1, 6), [1]),
    ((1, 3, 1, 6), [0, 2, 3]),
    ((2, 1, 3, 6), [0, 3]),
]


def check(define, x, dims, combiners, static=False):
    """The fusion ends with just these reductions, and computes what it did."""
    with FusionDefinition() as fd:
        dtype = DataType.Half if x.dtype == np.float16 else DataType.Float
        shape = list(x.shape) if static else [-1] * x.ndim
        tensor = fd.define_tensor(shape=shape, contiguity=True, dtype=dtype)
        fd.add_output(define(fd.ops, fd.ops.cast(tensor, DataType.Float), dims))
    generic = next(programs(fd.module()))
    generic.set(sizes=tuple(zip(generic.example(), map(const, x.shape), strict=False)))
    fused = transformed(generic, *PASSES)
    found = [name for name in operations(fused) if name in ("sum", "max", "softmax", "welford")]
    assert found == combiners
    np.testing.assert_allclose(evaluate(fused, [x])[0], evaluate(generic, [x])[0], 1e-5, 1e-6)


def normal(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def softmax(ops, x, dims):
    e = ops.exp(x - ops.max(x, dims, keepdim=True))
    return e / ops.sum(e, dims, keepdim=True)


def sum_below_a_half_maximum(ops, x, dims):
    peak = ops.cast(ops.max(x, dims, keepdim=True), DataType.Half)
    return ops.sum(ops.exp(x - ops.cast(peak, DataType.Float)), dims)


def logsumexp(ops, x, dims):
    peak = ops.max(x, dims, keepdim=True)
    shift = ops.where(ops.eq(ops.abs(peak), float("inf")), 0.0, peak)
    return ops.log(ops.sum(ops.exp(x - shift), dims, keepdim=True)) + shift


@pytest.mark.parametrize("define", [softmax, sum_below_a_half_maximum, logsumexp])
@pytest.mark.parametrize(("shape", "dims"), LAYOUTS)
def test_softmax_is_one_reduction(define, shape, dims):
    check(define, normal(shape, np.float16), dims, ["softmax"])


@pytest.mark.parametrize("define", [softmax, sum_below_a_half_maximum, logsumexp])
def test_softmax_keeps_its_special_values(define):
    x = normal((5, 4), np.float16)
    x[0], x[1, :3], x[2, 1], x[3, 2] = -np.inf, -np.inf, np.inf, np.nan
    check(define, x, [1], ["softmax"])


def test_a_maximum_that_was_rounded_is_another_number():
    check(sum_below_a_half_maximum, normal((4, 6)), [1], ["max", "sum"])


def norm(average):
    def define(ops, x, dims):
        count = ops.size(x, dims[0])
        for dim in dims[1:]:
            count = count * ops.size(x, dim)
        deviation = x - average(ops, ops.sum(x, dims, keepdim=True), count)
        return deviation * ops.rsqrt(ops.sum(ops.pow(deviation, 2.0), dims, keepdim=True))

    return define


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("shape", "dims"), LAYOUTS)
def test_a_norm_is_one_reduction(shape, dims, static):
    x = normal(shape)
    check(norm(lambda ops, total, n: total / n), x, dims, ["welford"], static)
    check(norm(lambda ops, total, n: ops.reciprocal(n) * total), x, dims, ["welford"], static)


@pytest.mark.parametrize("static", [False, True])
def test_another_divisor_gives_no_mean(static):
    check(norm(lambda ops, total, n: total / (n + 1)), normal((4, 6)), [1], ["sum", "sum"], static)
