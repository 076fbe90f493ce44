"""A seeded sample of torch's own database of ops. `tools/check-ops` runs all of it."""

import math

import pytest
import torch
from support.opinfo.campaign import main
from support.opinfo.comparing import differences, reconciled
from support.torch_backend import torch_device


def test_a_sample_of_ops_agrees_with_eager(device, tmp_path):
    listing = tmp_path / "faults.txt"
    options = f"--device {torch_device(device)} --jobs 1 --choose 20 --samples 5 --seed 1"
    assert main([*options.split(), "--out", str(listing)]) == 0, listing.read_text()
    assert "20 of 20 ops" in listing.read_text()


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda x: x * 1.001, "value"),
        (lambda x: x.masked_fill(x == 3, math.nan), "non-finite value"),
        (lambda x: x.masked_fill(x == 0, -0.0), "zero's sign"),
        (lambda x: x.double(), "dtype"),
        (lambda x: x.t().contiguous().t(), "strides"),
    ],
)
def test_the_comparison_sees_each_kind_of_difference(change, kind):
    x = torch.arange(6.0).view(2, 3)
    found = differences({"output": change(x)}, {"output": x}, lambda: None)
    assert [difference.kind for difference in found] == [kind]


def test_the_other_device_excuses_only_the_special_values_that_it_shares():
    found = torch.tensor([-0.0, math.inf, 2.0, -0.0, math.nan])
    expected = torch.tensor([0.0, math.nan, 1.0, 0.0, math.inf])
    other = torch.tensor([-0.0, math.inf, 2.0, 0.0, -math.inf])
    assert str(reconciled(found, expected, other).tolist()) == "[-0.0, inf, 1.0, 0.0, inf]"
