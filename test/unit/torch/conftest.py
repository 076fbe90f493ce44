"""Seeded tensors on the device under test."""

import pytest
import torch
from support.torch_backend import torch_device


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
