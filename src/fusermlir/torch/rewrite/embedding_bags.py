"""`embedding_bag` as a lookup and a sum, from which autograd derives a gradient with no sort."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def embedding_bag(
    dtype: torch.dtype,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    scales = per_sample_weights
    # The gradient of the scales would have every looked-up row saved.
    learns_scales = scales is not None and scales.requires_grad and torch.is_grad_enabled()
    special = max_norm is not None or scale_grad_by_freq or sparse or learns_scales
    special |= torch._C._are_functorch_transforms_active()  # under `vmap`, eager has other strides
    plain = not input.is_nested and weight.is_floating_point() and 0 not in _static_sizes(input)
    needs_order = mode == "max" or torch.are_deterministic_algorithms_enabled()
    if special or not plain or (offsets is not None and needs_order):
        options = (max_norm, norm_type, scale_grad_by_freq, mode, sparse, scales)
        return F.embedding_bag(input, weight, offsets, *options, include_last_offset, padding_idx)
    counted = torch.ones_like(input, dtype=torch.bool)
    if padding_idx is not None:
        counted = input != (padding_idx + weight.size(0) if padding_idx < 0 else padding_idx)
    if mode == "max":
        return _largest(input, weight, counted)
    rows = F.embedding(input, weight).to(torch.promote_types(dtype, torch.float32))
    rows = torch.where(counted[..., None], rows if scales is None else rows * scales[..., None], 0)
    if offsets is None:
        sums, counts = rows.sum(1), counted.sum(1)
    else:
        starts = offsets[:-1] if include_last_offset else offsets
        sums, counts = _sums_from(starts, rows, counted.int())
    return (sums / counts.clamp_min(1)[:, None] if mode == "mean" else sums).to(dtype)


def _static_sizes(x: Tensor) -> list[int]:
    return [size for size in x.shape if isinstance(size, int)]


def _sums_from(starts: Tensor, *terms: Tensor) -> list[Tensor]:
    """Of each of `terms`, the sums over the runs of rows that begin at `starts`."""
    ones = torch.ones_like(starts, dtype=torch.int32)
    begun = ones.new_zeros(terms[0].size(0) + 1).index_add(0, starts, ones)
    bags = begun[:-1].cumsum(0, dtype=torch.int32) - 1
    return [x.new_zeros(starts.size(0), *x.shape[1:]).index_add(0, bags, x) for x in terms]


def _largest(ids: Tensor, weight: Tensor, counted: Tensor) -> Any:
    """Looked up again by the winners, so that the gradient has one term for each result."""
    rows = F.embedding(ids, weight.detach())
    # As in eager, a later row must be greater to win, so a NaN counts only in a bag's first.
    leads = counted & (counted.cumsum(1) == 1)
    competes = counted[..., None] & (leads[..., None] | (rows > -torch.inf))
    best, places = torch.where(competes, rows, -torch.inf).max(1)
    places = torch.where(best == -torch.inf, leads.int().argmax(1, keepdim=True), places)
    winners = weight.gather(0, ids.long().gather(1, places))
    return torch.where(counted.any(1, keepdim=True), winners, 0)
