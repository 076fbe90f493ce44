"""The speed suite: memory-bound work from real models, as plain PyTorch.

Each workload is a function and a maker of its inputs. The bytes it must move are those of its
inputs' storage (an expanded dimension counts once) plus those of its outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BF16, F32 = torch.bfloat16, torch.float32
Randn = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    function: Callable[..., Any]
    make: Callable[[Randn], list[Tensor]]
    # The parts of the inputs that must be read, where that is not all of them.
    reads: Callable[..., list[Tensor]] | None = None
    # For random work: the function again, given a way to rerun the code under test on other inputs.
    replay: Callable[..., Any] | None = None

    def inputs(self, device: str) -> list[Tensor]:
        def randn(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device)

        return self.make(randn)

    def read_of(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.reads(*inputs) if self.reads else inputs


def bias_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def swiglu(gate, up):
    return F.silu(gate) * up


def swiglu_backward(grad, gate, up):
    return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def adamw(param, grad, mean, square):
    mean = 0.9 * mean + 0.1 * grad
    square = 0.999 * square + 0.001 * grad * grad
    return 0.9999 * param - 1e-3 * mean / (square.sqrt() + 1e-8), mean, square


def scale_shift_relu(x, scale, shift):
    return F.relu(x * scale + shift)


def row_sum(x):
    return x.sum(1)


def column_sum(x):
    return x.sum(0)


def squared_norm(x):
    return x.float().square().sum()


def bias_gelu_backward(grad, x, bias):
    grad_x = torch.ops.aten.gelu_backward(grad, x + bias, approximate="tanh")
    return grad_x, grad_x.sum(0)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def add_rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return weight * scaled.to(x.dtype), total


def softmax(x):
    return F.softmax(x, -1)


def outer_softmax(x):
    return F.softmax(x, 0)


def masked_softmax(scores, mask):
    return F.softmax(scores * 0.125 + mask, -1)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none")


def layer_norm_backward(grad, x, mean, rstd, weight, bias):
    return torch.ops.aten.native_layer_norm_backward(
        grad, x, [x.shape[-1]], mean, rstd, weight, bias, [True, True, True]
    )


def rms_norm_backward(grad, x, rstd, weight):
    normed = x.float() * rstd
    scaled = grad.float() * weight.float()
    grad_x = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
    return grad_x.to(x.dtype), (grad.float() * normed).sum(0).to(weight.dtype)


def batch_norm_relu(x, weight, bias):
    return F.relu(F.batch_norm(x, None, None, weight, bias, training=True))


def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))


def instance_norm_backward(x, mean, rstd, grad):
    """`grad` is expanded over all but its first dimension, as the gradient of a sum is."""
    space, count = (2, 3, 4), x[0, 0].numel()
    centered, rstd = x - mean[:, :, None, None, None], rstd[:, :, None, None, None]
    slope = (grad * centered).sum(space, keepdim=True) / count * rstd * rstd
    return (grad - centered * slope - grad.sum(space, keepdim=True) / count) * rstd


def rope(query, key, cos, sin):
    def rotate(x):
        x, half = x.transpose(1, 2), x.shape[-1] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    return rotate(query), rotate(key)


def qkv_cat(query, key, value):
    return torch.cat([query, key, value], 2).permute(0, 3, 1, 2, 4).flatten(2)


def laplacian(x):
    p = F.pad(x, (1, 1, 1, 1))
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * x


def transpose_add(x, y):
    return F.relu(x + y.t())


def to_channels_last(x):
    return x.to(BF16).permute(0, 2, 3, 1).contiguous()


DROPOUT = 0.1


def dropout_add_layer_norm(x, residual, weight, bias):
    return layer_norm(F.dropout(x, DROPOUT) + residual, weight, bias)


def _replay_dropout(rerun, x, residual, weight, bias):
    """With ones for `x` and no residual, the norm is negative just where an element is dropped."""
    (probe,) = rerun(torch.ones_like, torch.zeros_like, torch.ones_like, torch.zeros_like)
    dropped = probe < 0
    share, spread = dropped.float().mean().item(), (DROPOUT / dropped.numel()) ** 0.5
    if abs(share - DROPOUT) > 6 * spread:
        raise AssertionError(f"dropped {share:.4f} of the elements, not {DROPOUT}")
    return layer_norm(x.masked_fill(dropped, 0) / (1 - DROPOUT) + residual, weight, bias)


def embedding_rms_norm(ids, table, weight):
    wide = F.embedding(ids, table).float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return weight * scaled.to(table.dtype)


def _rows_looked_up(ids, table, weight):
    return [ids, table[: ids.numel()], weight]


def cross_entropy_backward(grad, logits, labels, log_sum_exp):
    log_probabilities = logits.float() - log_sum_exp
    picked = torch.ops.aten.nll_loss_backward(
        grad, log_probabilities, labels, None, 0, -100, grad.new_zeros(())
    )
    grad_logits = torch.ops.aten._log_softmax_backward_data(picked, log_probabilities, 1, F32)
    return grad_logits.to(logits.dtype)


def lookup(tokens: int, vocabulary: int, n: int) -> Callable[[Randn], list[Tensor]]:
    """Distinct ids, so that no row is found in the cache."""
    return lambda r: [r(vocabulary, dtype=F32).argsort()[:tokens].clone(), r(vocabulary, n), r(n)]


def loss_gradient(m: int, n: int) -> Callable[[Randn], list[Tensor]]:
    def make(r: Randn) -> list[Tensor]:
        logits, labels = logits_and_labels(m, n)(r)
        return [r(m, dtype=F32), logits, labels, logits.float().logsumexp(1, keepdim=True)]

    return make


def rows(m: int, n: int, matrices: int, vectors: int = 0) -> Callable[[Randn], list[Tensor]]:
    return lambda r: [r(m, n) for _ in range(matrices)] + [r(n) for _ in range(vectors)]


def logits_and_labels(m: int, n: int) -> Callable[[Randn], list[Tensor]]:
    return lambda r: [r(m, n), (r(m, dtype=F32).abs() * 1e6).long() % n]


def norm_gradient(m: int, n: int, centered: bool) -> Callable[[Randn], list[Tensor]]:
    def make(r: Randn) -> list[Tensor]:
        rstd = r(m, 1, dtype=F32).abs() + 0.5
        if centered:
            return [r(m, n), r(m, n), r(m, 1, dtype=F32), rstd, r(n), r(n)]
        return [r(m, n), r(m, n), rstd, r(n)]

    return make


def image(
    *shape: int, layout=torch.contiguous_format, affine=F32
) -> Callable[[Randn], list[Tensor]]:
    return lambda r: [
        r(*shape).contiguous(memory_format=layout),
        r(shape[1], dtype=affine),
        r(shape[1], dtype=affine),
    ]


def volume(r: Randn, side: int = 128) -> list[Tensor]:
    shape = (2, 4, side, side, side)
    grad = r(2, 1, 1, 1, 1, dtype=F32).expand(shape)
    return [r(*shape, dtype=F32), r(2, 4, dtype=F32), r(2, 4, dtype=F32), grad]


def optimizer_state(r: Randn, count: int = 1 << 25) -> list[Tensor]:
    param, grad, mean, square = (r(count, dtype=F32) for _ in range(4))
    return [param, grad, mean, square.abs() + 0.1]


W = Workload
WORKLOADS = [
    W("bias_gelu", "pointwise", bias_gelu, rows(16384, 4096, 1, 1)),
    W("swiglu", "pointwise", swiglu, rows(8192, 11008, 2)),
    W("swiglu_backward", "pointwise", swiglu_backward, rows(8192, 11008, 3)),
    W("adamw", "pointwise", adamw, optimizer_state),
    W("scale_shift_odd", "pointwise", scale_shift_relu, rows(16383, 4099, 1, 2)),
    W("row_sum", "reduction", row_sum, rows(16384, 8192, 1)),
    W("column_sum", "reduction", column_sum, rows(32768, 4096, 1)),
    W("squared_norm", "reduction", squared_norm, rows(16384, 8192, 1)),
    W("bias_gelu_backward", "reduction", bias_gelu_backward, rows(16384, 4096, 2, 1)),
    W("layer_norm_768", "row norm", layer_norm, rows(65536, 768, 1, 2)),
    W("layer_norm_5120", "row norm", layer_norm, rows(16384, 5120, 1, 2)),
    W("add_rms_norm", "row norm", add_rms_norm, rows(8192, 8192, 2, 1)),
    W("softmax_64", "row norm", softmax, rows(1 << 20, 64, 1)),
    W("softmax_4096", "row norm", softmax, rows(16384, 4096, 1)),
    W("softmax_131072", "row norm", softmax, rows(1024, 131072, 1)),
    W(
        "masked_softmax",
        "row norm",
        masked_softmax,
        lambda r: [r(8, 16, 1024, 1024), r(8, 1, 1, 1024)],
    ),
    W("cross_entropy_50257", "row norm", cross_entropy, logits_and_labels(4096, 50257)),
    W("cross_entropy_128256", "row norm", cross_entropy, logits_and_labels(2048, 128256)),
    W(
        "layer_norm_backward_1024",
        "norm backward",
        layer_norm_backward,
        norm_gradient(32768, 1024, True),
    ),
    W(
        "layer_norm_backward_4096",
        "norm backward",
        layer_norm_backward,
        norm_gradient(16384, 4096, True),
    ),
    W(
        "rms_norm_backward_8192",
        "norm backward",
        rms_norm_backward,
        norm_gradient(8192, 8192, False),
    ),
    W("instance_norm_backward", "norm backward", instance_norm_backward, volume),
    W("batch_norm_nchw", "image norm", batch_norm_relu, image(128, 256, 28, 28)),
    W(
        "batch_norm_nhwc",
        "image norm",
        batch_norm_relu,
        image(128, 256, 28, 28, layout=torch.channels_last),
    ),
    W("group_norm_silu", "image norm", group_norm_silu, image(32, 320, 64, 64, affine=BF16)),
    W(
        "rope",
        "resize",
        rope,
        lambda r: [r(2, 8192, 32, 128), r(2, 8192, 8, 128), r(8192, 128), r(8192, 128)],
    ),
    W("qkv_cat", "resize", qkv_cat, lambda r: [r(1, 8, g, 8192, 128) for g in (4, 1, 1)]),
    W("laplacian", "resize", laplacian, lambda r: [r(8192, 8192, dtype=F32)]),
    W("transpose_add", "transpose", transpose_add, rows(8192, 8192, 2)),
    W("to_channels_last", "transpose", to_channels_last, lambda r: [r(64, 256, 56, 56, dtype=F32)]),
    W("decode_add_rms_norm", "small", add_rms_norm, rows(16, 4096, 2, 1)),
    W("decode_softmax", "small", softmax, rows(8, 128256, 1)),
    W(
        "dropout_add_layer_norm",
        "extra",
        dropout_add_layer_norm,
        rows(16384, 4096, 2, 2),
        replay=_replay_dropout,
    ),
    W(
        "embedding_rms_norm",
        "extra",
        embedding_rms_norm,
        lookup(16384, 128256, 4096),
        reads=_rows_looked_up,
    ),
    W("cross_entropy_backward", "extra", cross_entropy_backward, loss_gradient(4096, 50257)),
]
