"""The suite's attention, with its gradients too, and the libraries' own calls for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench import contractions
from bench.contractions import _attend, _distance
from bench.workloads import Workload


def plain_attention(q, k, v):
    return _attend(q @ k.mT * q.shape[-1] ** -0.5, v)


def alibi_attention(q, k, v):
    slopes = torch.arange(1, q.shape[1] + 1, device=q.device)[:, None, None] / -256
    scores = (q @ k.mT).float() * q.shape[-1] ** -0.5 + slopes * _distance(q)
    return _attend(scores, v, _distance(q) >= 0)


def grouped_attention(q, k, v):
    times = q.shape[1] // k.shape[1]
    k, v = (x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2) for x in (k, v))
    return plain_attention(q, k, v)


def dropped_attention(q, k, v):
    return F.dropout((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1), 0.1) @ v


def sloped_attention(q, k, v, slopes):
    scores = (q @ k.mT).float() * q.shape[-1] ** -0.5 - slopes.abs() / 256 * _distance(q).float()
    return _attend(scores, v, _distance(q) >= 0)


def bucketed_attention(q, k, v, table):
    buckets = (torch.log1p(_distance(q).abs().float()) * 3).long().clamp(max=31)
    bias = F.embedding(buckets, table).permute(2, 0, 1)
    return _attend(q @ k.mT * q.shape[-1] ** -0.5 + bias, v)


def sunk_attention(q, k, v, sinks):
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(_distance(q) < 0, -torch.inf)
    return torch.cat([scores, sinks.expand(*q.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


def _causal(b, h, i, j):
    return i >= j


# A function of a score and the further inputs, and a mask.
_FOR_FLEX: dict[Callable, tuple] = {
    contractions.causal_attention: (None, _causal),
    contractions.capped_window_attention: (
        lambda s, b, h, i, j: 50 * torch.tanh(s / 50),
        lambda b, h, i, j: (i >= j) & (i - j < 1024),
    ),
    contractions.biased_attention: (lambda s, b, h, i, j, bias: s + bias[h, i, j], None),
    alibi_attention: (lambda s, b, h, i, j: s + (h + 1) / -256 * (i - j), _causal),
}
_FOR_CUDNN = {
    contractions.causal_attention: {"is_causal": True},
    contractions.biased_attention: {},
    plain_attention: {},
    grouped_attention: {"enable_gqa": True},
}


def by_library(function: Callable, library: str) -> Callable:
    score, mask = _FOR_FLEX.get(function, (None, None))
    blocks = cache(lambda m, n: mask and create_block_mask(mask, None, None, m, n))

    @torch.compile(dynamic=False)
    def flexed(q, k, v, blocks, *more):
        changed = score and (lambda s, b, h, i, j: score(s, b, h, i, j, *more))
        return flex_attention(q, k, v, changed, blocks, enable_gqa=q.shape[1] != k.shape[1])

    def flex(q, k, v, *more):
        return flexed(q, k, v, blocks(q.shape[2], k.shape[2]), *more)

    def cudnn(q, k, v, *bias):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            masks = (x[None] for x in bias)
            return F.scaled_dot_product_attention(q, k, v, *masks, **_FOR_CUDNN[function])

    if function not in (*_FOR_CUDNN, *(_FOR_FLEX if library == "flex" else ())):
        raise NotImplementedError
    return flex if library == "flex" else cudnn


def _trained(workload: Workload) -> Workload:
    def make(r):
        return [x.requires_grad_(at < 3) for at, x in enumerate(workload.make(r))]

    return replace(
        workload, name=f"{workload.name}_train", family=f"{workload.family}_train", make=make
    )


def _heads(batch, heads, length, width, dtype=torch.bfloat16):
    return lambda r: [r(batch, heads, length, width, dtype=dtype) for _ in "qkv"]


def _biased(batch, heads, length, width):
    return lambda r: [*_heads(batch, heads, length, width)(r), r(heads, length, length)]


def _learned(name, function, shape, parameter) -> Workload:
    def make(r):
        return [r(*each).requires_grad_() for each in (shape, shape, shape, parameter)]

    return Workload(name, "learned", function, make)


def _cache(batch, heads, groups, length, width):
    return lambda r: [r(batch, heads, 1, width), *(r(batch, groups, length, width) for _ in "kv")]


_TUNED = [w for w in contractions.WORKLOADS if w.family == "attention"]
_TUNED += [
    Workload("causal_64", "narrow", contractions.causal_attention, _heads(8, 12, 2000, 64)),
    Workload("biased_32", "narrow", contractions.biased_attention, _biased(48, 12, 576, 32)),
]
# Nothing is tuned on these.
_FRESH = [
    Workload("causal_2900", "fresh", contractions.causal_attention, _heads(3, 16, 2900, 128)),
    Workload("window_96", "fresh", contractions.capped_window_attention, _heads(2, 24, 3500, 96)),
    Workload("biased_785", "fresh", contractions.biased_attention, _biased(24, 6, 785, 64)),
    Workload("alibi_80", "fresh", alibi_attention, _heads(2, 32, 2048, 80, torch.float16)),
    Workload("plain_256", "fresh", plain_attention, _heads(4, 8, 1536, 256)),
]
WORKLOADS = [
    *_TUNED,
    *_FRESH,
    *map(_trained, (*_TUNED, *_FRESH)),
    _learned("learned_slopes", sloped_attention, (4, 16, 2048, 64), (16, 1, 1)),
    _learned("learned_buckets", bucketed_attention, (4, 16, 2048, 64), (32, 16)),
    _learned("learned_bias", contractions.biased_attention, (8, 16, 1024, 64), (16, 1024, 1024)),
    _learned("learned_sinks", sunk_attention, (4, 16, 2048, 64), (16, 1, 1)),
    Workload("decode_1000", "decode", grouped_attention, _cache(32, 32, 8, 1000, 128)),
    Workload("decode_8191", "decode", grouped_attention, _cache(8, 28, 4, 8191, 64)),
    Workload("decode_32000", "decode", grouped_attention, _cache(1, 32, 8, 32000, 128)),
    Workload("decode_4096", "decode", grouped_attention, _cache(4, 32, 8, 4096, 128)),
    Workload("decode_1500", "decode", grouped_attention, _cache(64, 12, 4, 1500, 64)),
    Workload("decode_12000", "decode", grouped_attention, _cache(3, 40, 8, 12000, 128)),
]
