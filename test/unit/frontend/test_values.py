"""The passes keep values: constant rows, signs of zero, infinities, and sizes that wrap."""

import numpy as np
import pytest

from fusermlir import DataType, FusionDefinition, FusionError


def run(define, arrays, device, dynamic=False):
    with FusionDefinition() as fd:
        shapes = ([-1] * x.ndim if dynamic else list(x.shape) for x in arrays)
        tensors = [
            fd.define_tensor(shape, dtype=DataType(x.dtype.name))
            for shape, x in zip(shapes, arrays, strict=True)
        ]
        for result in define(fd.ops, *tensors):
            fd.add_output(result)
    return fd.execute(arrays, device=device), fd.evaluate(arrays)


LEVELS = np.array([0.1, -1e4 - 0.7, 1e6 + 0.7, 1e30, np.finfo(np.float32).min], np.float32)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("length", "axis"), [(3, 1), (41, 1), (768, 1), (4099, 1), (70001, 1), (41, 0), (9001, 0)]
)
def test_a_constant_row_has_just_its_value_as_mean_and_no_variance(length, axis, dynamic, device):
    x = np.ascontiguousarray(np.moveaxis(np.repeat(LEVELS[:, None], length, 1), 1, axis))

    def define(ops, x):
        variance, mean = ops.var_mean(x, [axis], keepdim=True)
        return variance, mean, (x - mean) * ops.rsqrt(variance + 1e-5)

    (variance, mean, normalised), _ = run(define, [x], device, dynamic)
    np.testing.assert_array_equal(mean.ravel(), LEVELS)
    assert not variance.any() and not normalised.any()


def test_many_short_constant_rows_normalise_to_zero(device):
    x = np.repeat(np.linspace(1e4, 1e6, 3000, dtype=np.float32)[:, None], 7, 1)
    (result,), _ = run(lambda ops, x: [ops.layer_norm(x)], [x], device)
    assert not result.any()


@pytest.mark.parametrize("shape", [(), (1,), (5,)])
def test_negative_zeros_sum_to_positive_zero(shape, device):
    def define(ops, x):
        stretched = ops.expand(x, [3, *shape])
        scans = [ops.cumsum(x, 0)] if shape else []
        return ops.sum(x), ops.mean(x), ops.sum(stretched, [0]), *scans

    for results in run(define, [np.full(shape, -0.0, np.float32)], device):
        assert not any(np.signbit(result).any() for result in results)


def test_a_falling_progression_starts_at_positive_zero(device):
    (result,), _ = run(lambda ops: [ops.iota(3, 0.0, -0.5, DataType.Float)], [], device)
    assert result.tolist() == [0, -0.5, -1] and not np.signbit(result.tolist()[0])


def test_deviations_beside_an_infinity_stay_infinite(device):
    def define(ops, x):
        deviation = x - ops.mean(x, [1], keepdim=True)
        return deviation, ops.sum(deviation * deviation, [1])

    x = np.array([[1, 2, np.inf, 3], [-np.inf, 2, 5, 3]], np.float32)
    found, expected = run(define, [x], device)
    assert np.isinf(expected[0]).sum() == 6
    np.testing.assert_array_equal(found[0], expected[0])


def test_a_sum_of_exact_quotients_is_exact(device):
    x = np.arange(1, 400, dtype=np.float32)[:, None].repeat(2, 1)
    (total,), _ = run(lambda ops, x, y: [ops.sum(x / y, [1])], [x, x.copy()], device)
    assert (total == 2).all()


def test_a_sum_that_is_compared_sees_rounded_products(device):
    x = np.random.default_rng(0).standard_normal(64, np.float32)
    (same,), _ = run(lambda ops, x, y: [ops.sum(abs(x * x - y)) == 0], [x, x * x], device)
    assert same


@pytest.mark.parametrize(
    ("dtype", "given", "compute", "expected"),
    [
        (DataType.UInt8, 3, lambda ops, n: n + n, 6),
        (DataType.UInt8, 200, lambda ops, n: n + n, 144),
        (DataType.UInt8, 3, lambda ops, n: -n, 253),
        (DataType.UInt8, 200, lambda ops, n: ops.where(n + n < n, 1, 2), 1),
        (DataType.Int8, -100, lambda ops, n: n + n, 56),
        (DataType.Int16, 257, lambda ops, n: n * n, 513),
        (DataType.Int32, 65537, lambda ops, n: n * n, 131073),
        (DataType.Int, 2**32 + 5, lambda ops, n: ops.cast(n, DataType.Int32), 5),
        (DataType.Int, -250, lambda ops, n: ops.cast(n, DataType.UInt8), 6),
    ],
)
def test_a_scalar_is_the_same_number_as_a_size_and_as_a_value(
    dtype, given, compute, expected, device
):
    with FusionDefinition() as fd:
        n = compute(fd.ops, fd.define_scalar(dtype=dtype))
        fd.add_output(fd.ops.full([n], n, DataType.Int))
    (result,) = fd.execute([given], device=device)
    assert result.tolist() == [expected] * expected


def test_a_size_that_may_wrap_in_64_bits_is_refused():
    with (
        FusionDefinition() as fd,
        pytest.raises(FusionError, match="cannot pass through sub of UInt64"),
    ):
        a, b = (fd.define_scalar(dtype=DataType.UInt64) for _ in range(2))
        fd.ops.full([a - b], 0, DataType.Int)
