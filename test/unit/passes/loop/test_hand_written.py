"""The hand-written IR examples give the right values. Small integers keep the sums exact."""

from pathlib import Path

import numpy as np
import pytest

from fusermlir import FusionError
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


@pytest.mark.parametrize("shape", [(72, 40), (32, 64), (4, 4)])
def test_transpose(shape, device):
    x = numbers(*shape)
    np.testing.assert_array_equal(execute("transpose", [x], device)[0], x.T)


@pytest.mark.parametrize("shape", [(10, 200), (3, 256), (1, 4)])
def test_two_directions(shape, device):
    x = numbers(*shape)
    rows, columns = execute("two_directions", [x], device)
    np.testing.assert_array_equal(rows, x.sum(1))
    np.testing.assert_array_equal(columns, x.sum(0))


def test_odd_rows(device):
    x = numbers(5, 1003) - 20 - np.arange(5, dtype=np.float32)[:, None]
    x[range(4), [0, 1002, 1, 1001]] = -1  # in the ragged ends, and below what a masked lane holds
    np.testing.assert_array_equal(execute("odd_rows", [x], device)[0], x - x.max(1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "wide", "barriers"),
    [("transpose", "width 4", 1), ("two_directions", "width 4", 1), ("odd_rows", "ragged", 1)],
)
def test_wide_accesses_and_barriers_follow_from_the_schedule(name, wide, barriers):
    program = load((EXAMPLES / f"{name}.mlir").read_text())
    lines = program.ir("iter").splitlines()
    accesses = [line for line in lines if "%x[" in line or "%y[" in line]
    assert accesses and all(wide in line for line in accesses)
    assert program.cuda.count("__syncthreads") == barriers


def test_a_layout_must_have_room_for_all_that_is_alive():
    text = (EXAMPLES / "transpose.mlir").read_text().replace("[i, spread, word]", "[i, spread]")
    with pytest.raises(FusionError, match="%tile: its layout does not tell apart the steps of"):
        load(text).execute([numbers(72, 40)], device="sim")
