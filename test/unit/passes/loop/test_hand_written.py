"""The hand-written `floop` examples give the right values. Small integers keep the sums exact."""

from pathlib import Path

import numpy as np
import pytest

from fusermlir.runtime import load

EXAMPLES = Path(__file__).parents[4] / "examples" / "ir"


def execute(name, inputs, device):
    return load((EXAMPLES / f"{name}.mlir").read_text()).execute(inputs, device=device)


def numbers(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(6, 1000), (2, 5)])
def test_shared_reduction(shape, device):
    x = numbers(*shape)
    (sums,) = execute("shared_reduction", [x], device)
    np.testing.assert_array_equal(sums, x.sum(1))


@pytest.mark.parametrize("header_length", [10, 100])
def test_unequal_extents(header_length, device):
    x, header = numbers(3, 68), numbers(header_length)
    sums, copy = execute("unequal_extents", [x, header], device)
    np.testing.assert_array_equal(sums, sum(x[:, tap : tap + 64] for tap in range(5)))
    np.testing.assert_array_equal(copy, header)


@pytest.mark.parametrize("shape", [(9, 300), (2, 128)])
def test_global_accumulation(shape, device):
    x, columns, total = numbers(*shape), numbers(shape[1]), numbers(1)
    expected = columns + x.sum(0)
    expected_total = total + expected.sum()
    results = execute("global_accumulation", [x, columns, total], device)
    np.testing.assert_array_equal(results[0], expected)
    np.testing.assert_array_equal(results[1], expected_total)
