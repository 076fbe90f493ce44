"""The gradient of `cumprod` in three scans. A trace of torch's own has two for each element."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

_BACKWARD = torch.ops.aten.cumprod_backward.default
_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


def _gradient(grad: Tensor, x: Tensor, dim: int, products: Tensor) -> Any:
    """Zeros aside, a product's derivative is its quotient. Past the first zero it is 0."""
    is_differentiated = torch.is_grad_enabled() and (grad.requires_grad or x.requires_grad)
    if is_differentiated or not x.ndim or x.shape[dim] <= 1:
        return _BACKWARD._op_dk(_KEY, grad, x, dim, products)
    x, products = x.conj(), products.conj()
    zeros = (x == 0).cumsum(dim, dtype=torch.int32)
    is_before, is_from = zeros == 0, zeros == 1
    sums = torch.where(is_before, products * grad, 0).flip(dim).cumsum(dim).flip(dim)
    # The first zero's factors are grouped as in eager, which decides between NaN and infinity.
    later = torch.where(is_from & (x != 0), x, 1).cumprod(dim) * torch.where(is_from, grad, 0)
    at_zero = later.sum(dim, keepdim=True) * torch.where(is_before, x, 1).prod(dim, keepdim=True)
    return torch.where(is_before, sums / x, torch.where(is_from & (x == 0), at_zero, 0))


@contextmanager
def linear_cumprod_gradient() -> Iterator[None]:
    """Autograd takes that op apart before a table of decompositions is asked."""
    try:
        with patch.dict(_BACKWARD.py_kernels, {_KEY: _gradient}):
            _BACKWARD._dispatch_cache.clear()
            yield
    finally:
        _BACKWARD._dispatch_cache.clear()
