"""Sizes that are built on one another stay short, and keep their meaning."""

import numpy as np
import pytest

from fusermlir import DataType, FusionDefinition, FusionError
from fusermlir.dialects.text import print_module


def rolled(count):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        for _ in range(count):
            by = fd.define_scalar(dtype=DataType.Int)
            x = fd.ops.cat([fd.ops.slice(x, [by], [x.size(0)]), fd.ops.slice(x, [0], [by])])
        fd.add_output(x)
    return fd


def test_the_text_of_chained_rolls_grows_in_proportion():
    short, long = (len(print_module(rolled(count).module())) for count in (16, 64))
    assert long < 5 * short


def test_chained_rolls_by_run_time_amounts(device):
    amounts, a = [1 + n % 5 for n in range(12)], np.arange(64, dtype=np.float32)
    fd = rolled(12)
    for run in (lambda inputs: fd.execute(inputs, device=device), fd.evaluate):
        np.testing.assert_array_equal(run([a, *amounts])[0], np.roll(a, -sum(amounts)))


@pytest.mark.parametrize("bounds", [(1, -1), (-30, 28), (2, 1000), (5, 3)])
def test_run_time_bounds_keep_their_meaning_after_several_slices(bounds, device):
    a = np.arange(64, dtype=np.float32)
    with FusionDefinition() as fd:
        x, expected = fd.define_tensor([-1]), a
        for _ in range(6):
            start, end = (fd.define_scalar(dtype=DataType.Int) for _ in range(2))
            x, expected = fd.ops.slice(x, [start], [end]), expected[slice(*bounds)]
        fd.add_output(x)
    np.testing.assert_array_equal(fd.execute([a, *bounds * 6], device=device)[0], expected)


def flattened_pad(rank, widths):
    with FusionDefinition() as fd:
        padded = fd.ops.pad(fd.define_tensor([-1] * rank), widths * rank)
        fd.add_output(fd.ops.reshape(padded, [-1]))
    return fd


def test_a_pad_of_high_rank_is_not_multiplied_out():
    assert len(print_module(flattened_pad(20, [1, 1]).module())) < 10_000


@pytest.mark.parametrize("shape", [(2, 3, 2, 2, 3, 4), (1, 2, 0, 2, 2, 3), (3, 1, 2, 1, 2, 8)])
def test_a_pad_of_high_rank(shape, device):
    a = np.random.default_rng(0).standard_normal(shape, np.float32)
    (y,) = flattened_pad(6, [1, 0]).execute([a], device=device)
    np.testing.assert_array_equal(y, np.pad(a, (1, 0)).ravel())


def test_a_crop_of_high_rank_cannot_leave_a_negative_extent():
    with pytest.raises(FusionError, match="would be -1"):
        flattened_pad(6, [-1, -1]).execute([np.ones((1, 3, 3, 3, 3, 3), np.float32)], device="sim")


def padded_by_inputs(count, rank=3):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1] * rank)
        for _ in range(count):
            x = fd.ops.pad(x, [fd.define_scalar(dtype=DataType.Int) for _ in range(2 * rank)])
        fd.add_output(x * 2)
        fd.add_output(fd.ops.sum(x, [1, 2]) + fd.ops.sum(x * x, [1, 2]))
    return fd


def test_a_few_long_sums_are_not_multiplied_out():
    def code(count):
        inputs = [np.ones((2, 3, 4), np.float32), *(1 + n % 3 for n in range(6 * count))]
        return padded_by_inputs(count).compile(inputs, target="sm_90").ir("iter")

    assert len(code(4)) < 5 * len(code(1))


@pytest.mark.parametrize("widths", [[1, 2, 0, 3, 2, 1], [0, 0, 4, 4, 1, 0]])
def test_chained_pads_by_run_time_widths(widths, device):
    a = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    expected = np.pad(a, 3 * np.reshape(widths, (3, 2))[::-1])
    doubled, sums = padded_by_inputs(3).execute([a, *widths * 3], device=device)
    np.testing.assert_array_equal(doubled, expected * 2)
    np.testing.assert_array_equal(sums, (expected + expected**2).sum((1, 2)))


def test_shifts_by_fixed_amounts_leave_extents_open():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        for _ in range(8):
            x = x + fd.ops.pad(fd.ops.slice(x, [1, 1], [x.size(0) - 2, x.size(1) - 2]), [2, 1] * 2)
        fd.add_output(x)
    assert "sealed" not in print_module(fd.module())
