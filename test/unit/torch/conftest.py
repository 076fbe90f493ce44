"""Seeded tensors on the device under test."""

import pytest
import torch
from support.torch_backend import torch_device
from torch._functorch import config as aot_config


@pytest.fixture
def normal(device):
    """Makes a random tensor on the device under test."""
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=torch_device(device), **options)


@pytest.fixture
def randn(device):
    torch.manual_seed(0)

    def make(*shape, dtype=torch.float32, grad=False):
        values = torch.randn(shape, dtype=dtype if dtype.is_complex else None)
        values *= 1 if dtype.is_floating_point or dtype.is_complex else 10
        return values.to(torch_device(device), dtype).requires_grad_(grad)

    return make


@pytest.fixture(autouse=True)
def _no_graph_cache():
    """Some tests change the backend, and must not be served graphs that others had it make."""
    with aot_config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def graph_cache(_no_graph_cache, tmp_path, monkeypatch):
    """Turns the cache of whole graphs on, in an empty folder."""
    monkeypatch.setenv("FUSERMLIR_CACHE_DIR", str(tmp_path))
    with aot_config.patch(enable_autograd_cache=True):
        yield tmp_path
