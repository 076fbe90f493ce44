"""Scatters that pile many updates on few elements, and so work on copies of them."""

import pytest
import torch
from support.torch_backend import assert_like_eager, compiled, torch_device

from fusermlir.passes.tensor import spread_scatters

ROWS, BINS = 1000, 5


@pytest.fixture(autouse=True)
def spread(monkeypatch):
    """Small scatters are spread too, and each test must have one."""
    monkeypatch.setattr(spread_scatters, "_WORTH_IT", 1)
    calls, copy_of = [], spread_scatters._copy_of_each_update
    monkeypatch.setattr(
        spread_scatters, "_copy_of_each_update", lambda *given: calls.append(1) or copy_of(*given)
    )
    yield
    assert calls


@pytest.fixture
def bins(device):
    """The last stays empty."""
    return torch.randint(BINS - 1, (ROWS,), device=torch_device(device))


def _by(reduction):
    return lambda base, bins, x: base.scatter_reduce(0, bins[:, None].expand_as(x), x, reduction)


SCATTERS = {
    "rows": lambda base, bins, x: base.index_add(0, bins, x),
    "columns": lambda base, bins, x: base.t().index_add(1, bins, x.t()),
    "from_zero": lambda base, bins, x: torch.zeros_like(base).index_add(0, bins, x),
    "in_place": lambda base, bins, x: base.index_add_(0, bins, x) * 2,
    "pairs": lambda base, bins, x: base.index_put((bins, bins.flip(0) - 3), x[:, 0], True),
    "counts": lambda base, bins, x: bins[:BINS].scatter_add(0, bins, torch.ones_like(bins)),
    **{reduction: _by(reduction) for reduction in ("amax", "amin", "mean")},
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SCATTERS)
def test_copies_merge_to_eagers_result(name, dynamic, bins, normal):
    inputs = normal(BINS, 3), bins, 1 + normal(ROWS, 3) / 50
    assert_like_eager(SCATTERS[name], *inputs, tolerance=1e-4, dynamic=dynamic)


def test_zeros_keep_their_signs(bins, normal):
    base = normal(BINS).fill_(-0.0)
    updates = torch.where(bins == 0, -0.0, torch.where(bins == 1, 0.0, -1.0))
    found = compiled(lambda *given: torch.index_add(given[0], 0, *given[1:]))(base, bins, updates)
    assert found.signbit().tolist() == [True, False, True, True, True]
