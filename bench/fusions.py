"""Each workload's function again, written with `FusionDefinition`.

A function here has the name of its twin in `bench.workloads`. It computes in float32 and casts at
the end, except that an output which is used again is used as it was rounded.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bench.workloads import DROPOUT, Workload
from fusermlir import DataType, FusionDefinition

_DTYPES = {
    torch.bfloat16: DataType.BFloat16,
    torch.float16: DataType.Half,
    torch.float32: DataType.Float,
    torch.int64: DataType.Int,
}


def define(workload: Workload, inputs: Sequence[Tensor], dynamic: bool = False) -> FusionDefinition:
    """Reads no data, so `inputs` may be meta tensors. With `dynamic`, every size but 1 is -1."""
    with FusionDefinition() as fd:
        handles = [
            fd.define_tensor(
                sizes=list(x.shape),
                strides=list(x.stride()),
                dtype=_DTYPES[x.dtype],
                static_sizes=not dynamic,
            )
            for x in inputs
        ]
        results = globals()[workload.function.__name__](fd.ops, *handles)
        for result in results if isinstance(results, tuple) else (results,):
            fd.add_output(result)
    return fd


def _wide(ops, *tensors):
    return [ops.cast(x, DataType.Float) for x in tensors]


def _like(ops, value, model):
    return ops.cast(value, model.dtype())


def _along(ops, x, axes, rank):
    """`x` with its axes at `axes`, and extent 1 on the others."""
    return ops.broadcast(x, [axis not in axes for axis in range(rank)])


def _standardize(ops, x, axes):
    variance, mean = ops.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) * ops.rsqrt(variance + 1e-5)


def _rms_norm(ops, x, weight):
    (wide,) = _wide(ops, x)
    scaled = wide * ops.rsqrt(ops.mean(wide * wide, [-1], keepdim=True) + 1e-6)
    return _like(ops, weight * scaled, x)


def bias_gelu(ops, x, bias):
    return _like(ops, ops.gelu(x + bias, approximate="tanh"), x)


def swiglu(ops, gate, up):
    return _like(ops, ops.silu(*_wide(ops, gate)) * up, gate)


def swiglu_backward(ops, grad, gate, up):
    sigmoid = ops.sigmoid(gate)
    grad_gate = grad * up * sigmoid * (1.0 + gate * (1.0 - sigmoid))
    return _like(ops, grad_gate, gate), _like(ops, grad * (gate * sigmoid), up)


def adamw(ops, param, grad, mean, square):
    mean = 0.9 * mean + 0.1 * grad
    square = 0.999 * square + 0.001 * grad * grad
    return 0.9999 * param - 1e-3 * mean / (ops.sqrt(square) + 1e-8), mean, square


def scale_shift_relu(ops, x, scale, shift):
    return _like(ops, ops.relu(x * scale + shift), x)


def row_sum(ops, x):
    return _like(ops, ops.sum(*_wide(ops, x), [1]), x)


def column_sum(ops, x):
    return _like(ops, ops.sum(*_wide(ops, x), [0]), x)


def squared_norm(ops, x):
    return ops.sum(x * x)


def bias_gelu_backward(ops, grad, x, bias):
    beta, kappa = math.sqrt(2 / math.pi), 0.044715
    z = x + bias
    tanh = ops.tanh(beta * (z + kappa * z * z * z))
    slope = 0.5 * (1.0 + tanh) + 0.5 * z * (1.0 - tanh * tanh) * beta * (1.0 + 3 * kappa * z * z)
    grad_x = _like(ops, grad * slope, x)
    return grad_x, column_sum(ops, grad_x)


def layer_norm(ops, x, weight, bias):
    return _like(ops, _standardize(ops, *_wide(ops, x), [-1]) * weight + bias, weight)


def add_rms_norm(ops, x, residual, weight):
    total = _like(ops, x + residual, x)
    return _rms_norm(ops, total, weight), total


def softmax(ops, x):
    return _like(ops, ops.softmax(*_wide(ops, x), -1), x)


def outer_softmax(ops, x):
    return _like(ops, ops.softmax(*_wide(ops, x), 0), x)


def masked_softmax(ops, scores, mask):
    return _like(ops, ops.softmax(scores * 0.125 + mask, -1), scores)


def cross_entropy(ops, logits, labels):
    (wide,) = _wide(ops, logits)
    peak = ops.max(wide, [1], keepdim=True)
    log_sum_exp = ops.log(ops.sum(ops.exp(wide - peak), [1], keepdim=True)) + peak
    picked = ops.take_along_axis(wide, _along(ops, labels, [0], 2), 1)
    return ops.squeeze(log_sum_exp - picked, [1])


def cross_entropy_backward(ops, grad, logits, labels, log_sum_exp):
    hit = ops.eq(ops.iota(logits.size(1)), _along(ops, labels, [0], 2))
    slope = ops.exp(logits - log_sum_exp) - ops.cast(hit, DataType.Float)
    return _like(ops, slope * _along(ops, grad, [0], 2), logits)


def layer_norm_backward(ops, grad, x, mean, rstd, weight, bias):
    normed, scaled = (x - mean) * rstd, grad * weight
    slope = ops.mean(scaled * normed, [1], keepdim=True)
    grad_x = (scaled - ops.mean(scaled, [1], keepdim=True) - normed * slope) * rstd
    grad_weight = ops.sum(grad * normed, [0])
    return _like(ops, grad_x, x), _like(ops, grad_weight, weight), column_sum(ops, grad)


def rms_norm_backward(ops, grad, x, rstd, weight):
    normed, scaled = x * rstd, grad * weight
    grad_x = (scaled - normed * ops.mean(scaled * normed, [1], keepdim=True)) * rstd
    return _like(ops, grad_x, x), _like(ops, ops.sum(grad * normed, [0]), weight)


def _scale_channels(ops, x, weight, bias):
    return x * _along(ops, weight, [1], 4) + _along(ops, bias, [1], 4)


def batch_norm_relu(ops, x, weight, bias):
    normed = _standardize(ops, *_wide(ops, x), [0, 2, 3])
    return _like(ops, ops.relu(_scale_channels(ops, normed, weight, bias)), x)


def group_norm_silu(ops, x, weight, bias):
    n, _, h, w = x.shape()
    groups = ops.reshape(*_wide(ops, x), [n, 32, -1, h, w])
    normed = ops.reshape(_standardize(ops, groups, [2, 3, 4]), x.shape())
    return _like(ops, ops.silu(_scale_channels(ops, normed, weight, bias)), x)


def instance_norm_backward(ops, x, mean, rstd, grad):
    space = [2, 3, 4]
    centered, rstd = x - _along(ops, mean, [0, 1], 5), _along(ops, rstd, [0, 1], 5)
    slope = ops.mean(grad * centered, space, keepdim=True) * rstd * rstd
    return (grad - centered * slope - ops.mean(grad, space, keepdim=True)) * rstd


def rope(ops, query, key, cos, sin):
    def rotate(x):
        x = ops.permute(x, [0, 2, 1, 3])
        *outer, width = x.shape()
        (wide,), half = _wide(ops, x), ops.div(width, 2)
        low = ops.slice(wide, [0, 0, 0, 0], [*outer, half])
        high = ops.slice(wide, [0, 0, 0, half], [*outer, width])
        return _like(ops, wide * cos + ops.cat([-high, low], -1) * sin, x)

    return rotate(query), rotate(key)


def qkv_cat(ops, query, key, value):
    packed = ops.permute(ops.cat([query, key, value], 2), [0, 3, 1, 2, 4])
    return ops.reshape(packed, [packed.size(0), packed.size(1), -1])


def laplacian(ops, x):
    padded, (m, n) = ops.pad(x, [1, 1, 1, 1]), x.shape()

    def window(row, column):
        return ops.slice(padded, [row, column], [m + row, n + column])

    return window(0, 1) + window(2, 1) + window(1, 0) + window(1, 2) - 4.0 * x


def transpose_add(ops, x, y):
    return _like(ops, ops.relu(x + ops.permute(y, [1, 0])), x)


def to_channels_last(ops, x):
    return ops.stride_order(ops.permute(ops.cast(x, DataType.BFloat16), [0, 2, 3, 1]), [3, 2, 1, 0])


def dropout_add_layer_norm(ops, x, residual, weight, bias):
    return layer_norm(ops, ops.dropout(*_wide(ops, x), DROPOUT) + residual, weight, bias)


def embedding_rms_norm(ops, ids, table, weight):
    return _rms_norm(ops, ops.embedding_fwd(ids, table), weight)
