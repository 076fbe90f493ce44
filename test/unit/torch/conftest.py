import pytest
import torch
from support.torch_backend import torch_device


@pytest.fixture
def normal(device):
    """Makes a random tensor on the device under test."""
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=torch_device(device), **options)
