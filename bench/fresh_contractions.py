"""Other shapes, dtypes and epilogues than those of `contractions`. Nothing is tuned on these."""

import torch
import torch.nn.functional as F

from bench import contractions as tuned
from bench.contractions import _weight, _whole
from bench.workloads import Workload


def squared_relu(x, weight):
    return F.relu(F.linear(x, weight)).square()


def scaled_residual(x, weight, bias, scale, residual):
    return residual + scale * F.linear(x, weight, bias)


def gelu_with_its_input(x, weight, bias):
    before = F.linear(x, weight, bias)
    return before, F.gelu(before)


def geglu(x, gate, up):
    return F.gelu(F.linear(x, gate), approximate="tanh") * F.linear(x, up)


def packed_gate(x, weight, bias):
    gate, up = F.linear(x, weight, bias).chunk(2, -1)
    return F.silu(gate) * up


def packed_rope(x, weight, cos, sin):
    q, k, v = F.linear(x, weight).view(x.shape[0], -1, 128).split([16, 4, 4], 1)
    return *(y * cos + torch.cat([-y[..., 64:], y[..., :64]], -1) * sin for y in (q, k)), v * 1


def head_norm(x, weight, scale):
    return F.rms_norm(F.linear(x, weight).view(x.shape[0], -1, 128), (128,), scale, 1e-6)


def rotated_head_norm(x, weight, scale, cos, sin):
    y = head_norm(x, weight, scale)
    return y * cos + torch.cat([-y[..., 64:], y[..., :64]], -1) * sin


def gated_channels_first(x, gate, up):
    return (F.linear(x, gate).sigmoid() * F.linear(x, up)).t().contiguous()


def capped_log_sum_exp(x, weight):
    return (30 * torch.tanh(F.linear(x, weight).float() / 30)).logsumexp(1)


def batched_scores(a, b):
    return torch.sigmoid(a @ b.mT * 0.125)


def best_match(x, keys):
    return F.linear(x, keys).amax(1)


def _nibbles(words, axis):
    shifts = torch.arange(0, 32, 4, device=words.device, dtype=words.dtype)
    fields = words.unsqueeze(axis + 1) >> shifts.view(-1, *[1] * (1 - axis))
    return (fields & 15).flatten(axis, axis + 1)


def of_words(axis):
    """GPTQ packs the summed axis, and AWQ the columns. Both have a row for each summed element."""

    def product(x, words, zeros, scales):
        groups = _nibbles(words, axis).unflatten(0, (len(scales), -1)) - _nibbles(zeros, 1)[:, None]
        return x @ (groups.to(x.dtype) * scales[:, None]).flatten(0, 1)

    return product


def of_blocks(x, packed, scales):
    """As in GGUF, a block's low fields come before its high ones."""
    fields = torch.cat([packed & 15, packed >> 4], -1).to(x.dtype)
    return F.linear(x, ((fields - 8) * scales[..., None]).flatten(1))


def chosen_experts(x, weights, chosen):
    return x @ weights[chosen]


def _linear(m, n, k, *more, dtype=torch.bfloat16):
    """Inputs and weights, and then a tensor of each further shape."""
    return lambda r: [x.to(dtype) for x in (r(m, k), _weight(r, n, k), *(r(*s) for s in more))]


def _gated(m, n, k):
    return lambda r: [r(m, k), _weight(r, n, k), _weight(r, n, k)]


def _int8(m, n, k):
    return lambda r: [r(m, k), _whole(r, -127, 128, n, k, dtype=torch.int8), r(n)]


def _int4(m, n, k):
    return lambda r: [r(m, k), _whole(r, 0, 256, n, k // 2, dtype=torch.uint8), r(n, k // 128)]


def _words(axis, m, n, k):
    shapes = (k // 8, n) if axis == 0 else (k, n // 8), (k // 128, n // 8)

    def make(r):
        packed = (_whole(r, 0, 2**31 - 1, *shape, dtype=torch.int32) for shape in shapes)
        return [r(m, k), *packed, r(k // 128, n)]

    return of_words(axis), make


def _blocks(m, n, k):
    return lambda r: [r(m, k), _whole(r, 0, 256, n, k // 32, 16, dtype=torch.uint8), r(n, k // 32)]


_BARE = {
    "square_4096": (F.linear, _linear(4096, 4096, 4096)),
    "ragged": (F.linear, _linear(7001, 2600, 1400)),
    "small_half": (F.linear, _linear(1024, 1536, 1024, dtype=torch.float16)),
    "few_tiles": (tuned.product, lambda r: [r(19200, 640).t(), _weight(r, 19200, 1280)]),
}
_EPILOGUES = {
    "squared_relu": (squared_relu, _linear(6000, 5120, 1280)),
    "scaled_residual": (scaled_residual, _linear(25216, 384, 1536, [384], [384], [25216, 384])),
    "gelu_with_its_input": (
        gelu_with_its_input,
        _linear(9456, 5120, 1280, [5120], dtype=torch.float16),
    ),
    "geglu": (geglu, _gated(3000, 9216, 2304)),
    "packed_gate": (packed_gate, _linear(12000, 5120, 640, [5120])),
    "packed_rope": (packed_rope, _linear(8192, 3072, 2048, [8192, 1, 128], [8192, 1, 128])),
    "head_norm": (head_norm, _linear(10000, 3072, 1536, [128])),
    "rotated_head_norm": (
        rotated_head_norm,
        _linear(6144, 4096, 2560, [128], [6144, 1, 128], [6144, 1, 128]),
    ),
    "gated_channels_first": (gated_channels_first, _gated(147456, 256, 128)),
    "capped_log_sum_exp": (capped_log_sum_exp, _linear(4096, 32000, 2304)),
    "batched_scores": (batched_scores, lambda r: [r(96, 784, 64), r(96, 784, 64)]),
    "best_match": (best_match, _linear(2000, 100000, 256)),
}
_DECODE = {
    "plain_8": (F.linear, _linear(8, 13824, 4608)),
    "gated_4": (tuned.gated_up, _gated(4, 18944, 3584)),
    "residual_32": (tuned.decode_residual, _linear(32, 7168, 9216, [32, 7168])),
    "int8_1": (tuned.decode_int8, _int8(1, 12288, 11008)),
    "int4_8": (tuned.decode_int4, _int4(8, 27648, 6144)),
    "gptq_2": _words(0, 2, 18944, 7168),
    "awq_8": _words(1, 8, 13824, 5120),
    "gguf_16": (of_blocks, _blocks(16, 17920, 5120)),
    "experts_4": (
        chosen_experts,
        lambda r: [
            r(4, 1, 2048),
            r(16, 2048, 7168),
            torch.arange(0, 16, 4).to(r(1).device),
        ],
        lambda x, weights, chosen: [x, weights[: len(chosen)], chosen],
    ),
}
WORKLOADS = [
    Workload(name, family, *parts)
    for family, table in {"bare": _BARE, "epilogue": _EPILOGUES, "decode": _DECODE}.items()
    for name, parts in table.items()
]
