"""No rewrite carries what it read of an input across a write in place to that input."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager

from fusermlir.torch.rewrite import in_place, padding


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(in_place, "SMALLEST_SAVING", -math.inf)
    monkeypatch.setattr(padding, "_SECONDS_SAVED_A_MULTIPLY", 1.0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("changed", ["image", "weight"])
def test_a_convolutions_channels_last_copy(normal, changed):
    def f(image, weight):
        before = F.conv2d(image, weight)
        (image if changed == "image" else weight)[:, :, 0] = 3
        return before, F.conv2d(image, weight)

    assert_like_eager(f, normal(1, 4, 6, 6), normal(4, 4, 3, 3), left=["copy_"], tolerance=1e-4)


@pytest.mark.parametrize("turned", [False, True])
def test_a_products_padded_copy(randn, turned):
    def f(queries, bank):
        before = queries @ (bank.t() if turned else bank)
        bank[:2] = 3
        return before, queries @ (bank.t() if turned else bank), bank.sum(0)

    inputs = (randn(*shape, dtype=torch.int8).bfloat16() for shape in ((8, 13), (13, 13)))
    assert_like_eager(f, *inputs, left=["copy_"], options={"products": "library"})


def test_a_sum_of_what_was_scattered_from_it(normal):
    def f(x):
        rows = x.new_zeros(4, 5).scatter(1, torch.ones_like(x, dtype=torch.int64), x)
        x[:2] = 3
        return rows.sum(1, keepdim=True)

    assert_like_eager(f, normal(4, 1), left=["copy_"])
