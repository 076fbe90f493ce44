"""Layers and losses of many fields, as their authors write them, some with their gradients too."""

import torch
import torch.nn.functional as F

from bench.checking import as_list, compare_beside_eager
from bench.kinds import like
from bench.workloads import F32, Workload


def positional_encoding(x):
    waves = [wave(x * 2.0**k) for k in range(10) for wave in (torch.sin, torch.cos)]
    return torch.cat([x, *waves], -1)


def rotation_matrices(quaternions):
    w, x, y, z = F.normalize(quaternions, dim=-1).unbind(-1)
    diagonal = [1 - 2 * (a * a + b * b) for a, b in ((y, z), (x, z), (x, y))]
    others = [
        2 * (a * b + s * w * c) for a, b, c in ((x, y, z), (z, x, y), (y, z, x)) for s in (1, -1)
    ]
    return torch.stack([*diagonal, *others], -1)


def decoded_boxes(deltas, anchors):
    centre = deltas[..., :2].sigmoid() * anchors[..., 2:] + anchors[..., :2]
    half = deltas[..., 2:4].exp() * anchors[..., 2:] / 2
    return torch.cat([centre - half, centre + half, deltas[..., 4:].sigmoid()], -1)


def colour_conversion(pixels):
    r, g, b = pixels.float().unbind(-1)
    planes = [r / 4 + g / 2 + b / 8, 128 - r / 8 - g / 4 + b / 2, 128 + r / 2 - g / 4 - b / 16]
    return torch.stack(planes, -1).clamp(0, 255).to(torch.uint8)


def narrow_features(*columns):
    return torch.cat([x.tanh() for x in columns], -1)


def distances(a, b):
    return (a[:, None] - b).square().sum(-1).sqrt()


def forces(points, masses):
    gaps = points[None] - points[:, None]
    return (gaps * (masses * (gaps.square().sum(-1) + 1) ** -1.5)[..., None]).sum(1)


def mixture_likelihood(x, means, precisions):
    return (-((x[:, None] - means) * precisions).square().sum(-1) / 2).logsumexp(1)


def histogram(pixels):
    bins = pixels.flatten().long()
    return bins.new_zeros(256).scatter_add(0, bins, torch.ones_like(bins))


def centroid_sums(x, clusters):
    return x.new_zeros(64, x.shape[1]).index_add(0, clusters, x)


def sinkhorn(x):
    for axis in (-1, -2) * 3:
        x = x - x.logsumexp(axis, keepdim=True)
    return x.exp()


def modulated_norm(x, modulation):
    scale, shift, gate = modulation[:, None].chunk(3, -1)
    return x + gate * (F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)


def biased_softmax(scores, bias):
    return (scores + bias).softmax(-1)


def global_response_norm(x, weight, bias):
    norm = x.norm(dim=(1, 2), keepdim=True)
    return x + weight * (x * (norm / norm.mean(-1, keepdim=True))) + bias


def short_convolution(x, weight):
    return (F.pad(x, (3, 0)).unfold(-1, 4, 1) * weight[:, None]).sum(-1)


def patches(x):
    return F.unfold(x, 3, padding=1)


def rendering(density, colours):
    alpha = 1 - torch.exp(-density.relu() / 8)
    through = torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1).cumprod(1)
    return ((alpha * through)[..., None] * colours.sigmoid()).sum(1)


def distillation(student, teacher):
    ours, theirs = (student.float() / 2).log_softmax(-1), (teacher.float() / 2).softmax(-1)
    return F.kl_div(ours, theirs, reduction="batchmean")


def total_variation(x):
    return x.diff(dim=-1).abs().mean() + x.diff(dim=-2).abs().mean()


def correlation(a, b):
    return torch.stack([(a * b.roll(shift, -1)).mean(1) for shift in range(9)], 1)


def mixed_streams(logits, streams):
    return (logits.softmax(-1)[..., None] * streams[:, None]).sum(2)


def check(workload, inputs, run):
    """Gradients start from results that eager rounds."""
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    eagers, exact = (as_list(workload.function(*given)) for given in (inputs, wide))
    compare_beside_eager(run(inputs), eagers, exact)


def _gradients(workload: Workload) -> Workload:
    def gradients(grad, *inputs):
        return torch.func.vjp(workload.function, *inputs)[1](grad)

    def make(randn):
        inputs = workload.make(randn)
        result = workload.function(*(x.to("meta") for x in inputs))
        return [randn(*result.shape, dtype=result.dtype), *inputs]

    return Workload(f"{workload.name}_gradients", workload.family, gradients, make)


def _floats(*shapes):
    return lambda r: [r(*shape, dtype=F32) for shape in shapes]


def _halves(*shapes):
    return lambda r: [r(*shape) for shape in shapes]


def _bytes(*shape):
    return lambda r: [like(r(1), 256, *shape).to(torch.uint8)]


_INFERRED = [
    ("stacks", colour_conversion, _bytes(16, 1080, 1920, 3)),
    ("stacks", narrow_features, _halves(*[(1 << 20, 5)] * 8)),
    ("pairs", forces, _floats((8192, 3), (8192,))),
    ("piles", histogram, _bytes(32, 1024, 1024)),
    ("piles", centroid_sums, lambda r: [r(1 << 21, 16, dtype=F32), like(r(1), 64, 1 << 21)]),
    ("windows", patches, _halves((32, 64, 56, 56))),
]
_TRAINED = [
    ("stacks", positional_encoding, _floats((1 << 20, 3))),
    ("stacks", rotation_matrices, _floats((1 << 22, 4))),
    ("stacks", decoded_boxes, _floats((256, 25200, 6), (25200, 4))),
    ("pairs", distances, _floats((8192, 3), (4096, 3))),
    ("pairs", mixture_likelihood, _floats((1 << 18, 8), (32, 8), (32, 8))),
    ("small matrices", sinkhorn, _floats((1 << 20, 4, 4))),
    ("small matrices", mixed_streams, _halves((8192, 4, 4), (8192, 4, 1024))),
    ("norms", modulated_norm, _halves((32, 1024, 1152), (32, 3456))),
    ("norms", biased_softmax, _halves((4096, 6, 64, 64), (6, 64, 64))),
    ("norms", global_response_norm, _halves((64, 28, 28, 768), (768,), (768,))),
    ("windows", short_convolution, _halves((8, 2048, 2048), (2048, 4))),
    ("windows", correlation, _halves((16, 64, 128, 256), (16, 64, 128, 256))),
    ("losses", rendering, _floats((65536, 128), (65536, 128, 3))),
    ("losses", distillation, _halves((2048, 32000), (2048, 32000))),
    ("losses", total_variation, _floats((32, 3, 512, 512))),
]
WORKLOADS = [Workload(f.__name__, family, f, make) for family, f, make in _INFERRED + _TRAINED]
WORKLOADS += map(_gradients, WORKLOADS[len(_INFERRED) :])
