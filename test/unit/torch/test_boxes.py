"""Kernels whose tensors disagree about their layout give eager's answers in boxes of any kind."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, unfused

from fusermlir.passes.iter_domain.scheduling.choosing import BoxChooser
from fusermlir.passes.remarks import listening

OTHERS = ("schedule-tiles", "schedule-transpose", "schedule-odd-rows")


def picked(x, y, z):
    rows = torch.arange(len(x), device=x.device).square() % len(x)
    return (x + y[rows]).contiguous()


# Three tensors of one shape, each with another innermost axis.
WORK = {
    "three_layouts": lambda x, y, z: (x * y + z).contiguous(),
    "looked_up": picked,
    "padded": lambda x, y, z: F.pad(x + y, (1, 2)).contiguous(),
    "summed_along_one": lambda x, y, z: (x * y).sum(2),
    "summed_along_neither": lambda x, y, z: (x * y).sum(0),
    "split_with_a_side_output": lambda x, y, z: (x + z, (x + z).var((0, 1))),
    "normalised": lambda x, y, z: (x + y).softmax(2),
    "scanned": lambda x, y, z: ((x + y).cumsum(1), (x - z).cummax(0).values),
    "sorted": lambda x, y, z: (x + y).sort(2).values,
}


def in_boxes(number):
    def told(step):
        return dataclasses.replace(step, box=number) if isinstance(step, BoxChooser) else step

    return lambda passes: [told(step) for step in passes if step.name not in OTHERS]


def laid_out(normal, shape, order):
    return normal(*(shape[axis] for axis in order)).permute([order.index(n) for n in range(3)])


@pytest.mark.parametrize("name", WORK)
def test_boxes_are_right(name, normal, device):
    small = device == "sim"
    for shape, number in zip([(40, 24, 19), (37, 64, 32)], (1, 3), strict=True):
        shape = (shape[0] * (1 if small else 16), *shape[1:])
        inputs = [laid_out(normal, shape, order) for order in ((0, 1, 2), (0, 2, 1), (1, 2, 0))]
        for box in [number] if small else range(1, 7):
            said = []
            with listening(lambda op, text, said=said: said.append(text)):
                options = {"passes": in_boxes(box)}
                assert_like_eager(WORK[name], *inputs, tolerance=1e-4, options=options)
            assert any("boxes of" in text for text in said)


def test_rows_and_columns_of_two_layouts_are_reduced(normal):
    def f(a, b):
        return (a + b).softmax(-1), (a + b).mean(0)

    assert_like_eager(f, normal(32, 18744).t(), normal(18744, 32), tolerance=1e-4)
    assert not unfused()


def test_a_norm_across_memory_is_turned_by_the_kernel_that_sums_its_columns(normal):
    def f(across, along):
        y = along + (across - across.mean(1, keepdim=True))
        return y, y.mean(0)

    assert_like_eager(f, normal(512, 4100).t(), normal(4100, 512), tolerance=1e-4)
