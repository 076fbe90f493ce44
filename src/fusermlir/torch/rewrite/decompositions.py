"""The ops that are taken apart while torch traces, and so before it chooses what to save.

Softmax, norms and losses are, so that their pieces can be recomputed. Attention and matrix products
are not, nor is any op with a lowering of its own: a lowering is far cheaper than a trace.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._decomp.decompositions import embedding_dense_backward, pw_cast_for_opmath
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.torch.lower.table import REGISTERED
from fusermlir.torch.rewrite import indexed_ops, patches

aten = torch.ops.aten

_CROWDED, _TURNS, _MOST_COPIES = 1024, 16, 512  # ids for a row, before and after it is copied

_TORCHS_OWN = """
    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data logsumexp

    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    _fused_rms_norm _fused_rms_norm_backward _weight_norm_interface native_batch_norm
    native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_with_update_functional
    _batch_norm_no_update batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward norm
    std_mean nansum count_nonzero aminmax

    nll_loss_forward nll_loss2d_forward mse_loss mse_loss_backward smooth_l1_loss
    smooth_l1_loss_backward huber_loss huber_loss_backward binary_cross_entropy
    binary_cross_entropy_with_logits soft_margin_loss
    xlogy

    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_forward
    log_sigmoid_backward logit mish mish_backward _prelu_kernel
    _prelu_kernel_backward sigmoid_backward softplus softplus_backward softshrink tanh_backward
    nan_to_num logaddexp heaviside sinc deg2rad rad2deg special_entr special_xlog1py linalg_cross

    index_add index_copy select_backward slice_backward stack
    roll rot90 pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_bilinear2d diag_embed dist
"""

# Each is its plain namesake for every tensor of a list, so that all end up in one fusion.
_FOREACH = """
    abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log maximum minimum mul neg norm
    max pow reciprocal rsqrt sigmoid sign sqrt sub tanh zero
"""
_FOREACH_PLAIN: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, y, z, value=1: aten.addcdiv(x, y, z, value=value),
    "addcmul": lambda x, y, z, value=1: aten.addcmul(x, y, z, value=value),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, ord=2, dtype=None: aten.linalg_vector_norm(x, ord, dtype=dtype),
}


def _for_each(plain: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and isinstance(args[3], Tensor):  # a tensor of numbers, one for each
            return NotImplemented
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        return [plain(*row, **kwargs) for row in zip(*columns, strict=True)]

    return decompose


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """One scatter of one number a row, so that the softmax's gradient need not sum the rows."""
    counted = target != ignore_index
    label = torch.where(counted, target.long(), 0)
    slope = -(grad / total_weight if reduction == 1 else grad)
    if weight is not None:
        slope = slope * weight[label.flatten()].view(label.shape)
    classes = min(x.ndim - 1, 1)
    slope = torch.where(counted, slope, 0).unsqueeze(classes)
    return x.new_zeros(x.shape, dtype=grad.dtype).scatter(classes, label.unsqueeze(classes), slope)


@pw_cast_for_opmath
def _soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Torch's subtracts 1 from a sigmoid, which loses the slope of a confident prediction."""
    odds = (-target * x).exp()
    slope = -target * odds / (1 + odds) * grad
    return slope / x.numel() if reduction == 1 else slope


@pw_cast_for_opmath
def _binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """The kernel's least divisor is a float32 number, whatever the dtype."""
    slope = grad * (x - target) / (x * (1 - x)).clamp(min=float(np.float32(1e-12)))
    slope = slope if weight is None else slope * weight
    return slope / x.numel() if reduction == 1 else slope


@pw_cast_for_opmath
def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    """Torch's asks whether `x` is inside the bounds, and so takes NaN for clamped."""
    least, beyond = (0.0, torch.nan) if eps is None or eps < 0 else (eps, 0.0)
    return (grad / (x * (1 - x))).masked_fill((x < least) | (x > 1 - least), beyond)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row of -inf gives zeros. Its maximum shows that, so no third reduction need."""
    x = x.to(dtype or x.dtype)
    if not x.numel():
        return x.clone()
    wide = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    peak = wide.amax(dim, keepdim=True)
    is_masked = peak == -torch.inf
    powers = (wide - peak.masked_fill(is_masked, 0)).exp()
    return (powers / powers.sum(dim, keepdim=True).masked_fill(is_masked, 1)).to(x.dtype)


def _crowded_embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding: int) -> Tensor:
    """Atomic additions to one address take turns, so neighbouring ids add to different copies."""
    count, width = ids.numel(), grad.shape[-1]
    copies, ids = min(count // rows // _TURNS, _MOST_COPIES), ids.flatten().long()
    places = ids + torch.arange(count, device=ids.device) % copies * rows
    terms = grad.reshape(count, width).float().masked_fill((ids == padding)[:, None], 0)
    sums = aten._unsafe_index_put(terms.new_zeros(copies * rows, width), [places], terms, True)
    total: Tensor = sums.view(copies, rows, width).sum(0)
    return total.to(grad.dtype)


def _embedding_backward(
    grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    """With far more rows than ids, only the rows that are used get float32 sums."""
    count = ids.numel()
    static = isinstance(count, int) and isinstance(rows, int)
    if static and not by_frequency and count >= _CROWDED * rows > 0 and grad.dtype.itemsize <= 4:
        return _crowded_embedding_backward(grad, ids, rows, padding)
    if by_frequency or not static or rows < 2 * count or grad.dtype.itemsize > 2:
        return embedding_dense_backward(grad, ids, rows, padding, by_frequency)
    ids = ids.flatten().long()
    # Whichever occurrence of an id wins lends it its place. Unused rows share one that stays zero.
    places = torch.arange(count, device=ids.device, dtype=torch.int32)
    places = aten._unsafe_index_put(places.new_full([rows], count), [ids], places)
    terms = grad.reshape(count, grad.shape[-1]).float().masked_fill((ids == padding)[:, None], 0)
    sums = terms.new_zeros(count + 1, grad.shape[-1])
    sums = aten._unsafe_index_put(sums, [aten._unsafe_index(places, [ids])], terms, True)
    return aten._unsafe_index(sums, [places]).to(grad.dtype)


def _from_the_start(torchs: Callable[..., Any]) -> Callable[..., Any]:
    """These ops refuse a negative index, but torch takes them apart into one that allows it."""

    def decompose(x: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any) -> Any:
        beyond = x.shape[dim] if x.ndim else 1
        return torchs(x, dim, index.masked_fill(index < 0, beyond), *rest, **options)

    return decompose


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """Torch's own refuses a negative index, and in torch 2.11 it may write in place."""
    if not x.ndim:
        return _index_fill(x[None], 0, index, value)[0].clone()
    if not isinstance(value, Tensor):
        value = torch.scalar_tensor(value, dtype=x.dtype, device=x.device)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index.reshape(-1)], value.to(x))


def _eye(rows: int, columns: int | None = None, **options: Any) -> Any:
    """Torch's may count in uint16, for which it has no kernels."""
    counts = (rows, rows if columns is None else columns)
    down, across = (torch.arange(n, device=options.get("device")) for n in counts)
    return (down[:, None] == across).to(options.get("dtype") or torch.get_default_dtype())


def _centred_group_norm(torchs: Callable[..., Any]) -> Callable[..., Any]:
    """On the CPU torch scales before it subtracts the mean, so a constant group is not 0."""

    def decompose(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
        if not x.is_cpu or weight is None:
            return torchs(x, weight, bias, *rest)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y, mean, rstd = torchs(wide, None, None, *rest)
        channels = (-1, *[1] * (x.ndim - 2))
        y = y * weight.reshape(channels)
        y = y if bias is None else y + bias.reshape(channels)
        return y.to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)

    return decompose


def _with_a_bias_of_zero(torchs: Callable[..., Any]) -> Callable[..., Any]:
    """Eager's kernels add +0 for a missing bias, but for the GPU's that loads four at a time."""

    def decompose(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
        odd = statically_known_true(math.prod(shape) % 4 != 0)
        if bias is None and (x.is_cpu or odd or x.dtype is torch.float64):
            bias = (x if weight is None else weight).new_zeros(shape)
        return torchs(x, shape, weight, bias, eps)

    return decompose


def _keeping_nan(torchs: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's takes the sign of the difference, which is 0 for NaN."""

    def backward(grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
        return torchs(grad, x, target, *rest).masked_fill((x - target).isnan(), torch.nan)

    return backward


def _summing_one_row(torchs: Callable[..., Any]) -> Callable[..., Any]:
    """Without a batch torch's skips the parameters' sums, in which -0 would become +0."""

    def backward(grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
        grad_x, *others = torchs(grad, x, shape, *rest)
        return grad_x, *(g if g is None or x.ndim > len(shape) else g + 0 for g in others)

    return backward


def _if_real(torchs: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel's complex products have other infinities."""
    return lambda x, *rest, **more: NotImplemented if x.is_complex() else torchs(x, *rest, **more)


_MENDED = {
    aten.linalg_cross.default: _if_real,
    aten.native_layer_norm.default: _with_a_bias_of_zero,
    aten.native_layer_norm_backward.default: _summing_one_row,
    aten._fused_rms_norm_backward.default: _summing_one_row,
    aten.smooth_l1_loss_backward.default: _keeping_nan,
    aten.index_add.default: _from_the_start,
    aten.index_copy.default: _from_the_start,
    aten.native_group_norm.default: _centred_group_norm,
}


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """Torch would add the bias with a kernel of its own."""
    if bias is None:
        return NotImplemented
    result = aten.convolution(x, weight, None, *geometry)
    return result + bias.view(-1, *[1] * (weight.ndim - 2)).to(result.dtype)


def _convolution_backward(grad: Tensor, *rest: Any) -> Any:
    wanted: Sequence[bool] = rest[-1]
    if not wanted[2]:
        return NotImplemented
    grad_x, grad_weight, _ = aten.convolution_backward(grad, *rest[:-1], [*wanted[:2], False])
    return grad_x, grad_weight, grad.sum([0, *range(2, grad.ndim)])


def _both_gradients(op: Any, *arguments: Any) -> Any:
    """A lowering makes every result of its op, and its region drops those that are not used."""
    *rest, wanted = arguments
    if wanted[0] or torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    return None, op(*rest, [True, True])[1]


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    return {op: decompose for op, decompose in _built_in().items() if op not in REGISTERED}


@cache
def _built_in() -> dict[Any, Callable[..., Any]]:
    names = [name for name in _TORCHS_OWN.split() if hasattr(aten, name)]
    table = dict(get_decompositions([getattr(aten, name) for name in names]))
    table |= {op: mend(table[op]) for op, mend in _MENDED.items()}
    table[aten.index_fill.int_Scalar] = table[aten.index_fill.int_Tensor] = _index_fill
    table[aten.eye.default] = table[aten.eye.m] = _eye
    table[aten.nll_loss_backward.default] = _nll_loss_backward
    table[aten.nll_loss2d_backward.default] = _nll_loss_backward
    table[aten.soft_margin_loss_backward.default] = _soft_margin_loss_backward
    table[aten.binary_cross_entropy_backward.default] = _binary_cross_entropy_backward
    table[aten.logit_backward.default] = _logit_backward
    table[aten._safe_softmax.default] = _safe_softmax
    table[aten.embedding_dense_backward.default] = _embedding_backward
    table[aten.convolution.default] = _convolution
    table[aten.convolution_backward.default] = _convolution_backward
    for op in (aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default):
        table[op] = partial(_both_gradients, op)
    table |= indexed_ops.DECOMPOSITIONS | patches.DECOMPOSITIONS
    for name in _FOREACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            if not overload.endswith("out"):
                plain = _FOREACH_PLAIN.get(name) or getattr(aten, name)
                table[getattr(packet, overload)] = _for_each(plain)
    return table
