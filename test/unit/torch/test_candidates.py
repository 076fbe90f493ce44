"""Whichever of its candidates a scheduler takes, the answer is eager's."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager

from fusermlir.passes.iter_domain.scheduling.choosing import Chooser


def block_scaled(x):
    blocks = F.rms_norm(x, x.shape[-1:]).unflatten(-1, (-1, 32))
    scale = blocks.abs().amax(-1, keepdim=True)
    return (blocks / scale).flatten(-2), scale


def scaled_both_ways(x):
    tiles = x.view(-1, 64, x.shape[1] // 64, 64)
    y = (tiles / tiles.abs().amax((1, 3), keepdim=True)).view(x.shape)
    return y, y.t().contiguous()


def response_norm(x):
    norm = x.norm(dim=(1, 2), keepdim=True)
    return x * norm / norm.mean(-1, keepdim=True)


def shifted_windows(x):
    y = torch.roll(F.layer_norm(x, x.shape[-1:]), (-3, -3), (1, 2))
    return y.view(-1, 2, 7, 2, 7, x.shape[-1]).transpose(2, 3).contiguous()


def windows_summed(x):
    y = x - x.mean(-1, keepdim=True)
    windows = y.view(-1, 2, 7, 2, 7, x.shape[-1]).transpose(2, 3).reshape(-1, x.shape[-1])
    return windows, windows.mean(0)


def biased_by_distance(x):
    places = torch.arange(x.shape[-1], device=x.device)
    return (x + x[0, :, 0].t()[(places[:, None] - places).abs()].permute(2, 0, 1)).softmax(-1)


def padded_windows(x):
    y = F.pad(x.softmax(-1), (0, 0, 0, 2, 0, 2)).roll((-3, -3), (1, 2))
    return y.view(-1, 2, 7, 2, 7, x.shape[-1]).transpose(2, 3).contiguous()


def stencil(x):
    return x[:, 2:, 1:-1] + x[:, :-2, 1:-1] + x[:, 1:-1, 2:] + x[:, 1:-1, :-2] - x[:, 1:-1, 1:-1]


def causal(x):
    return sum(F.pad(x, (3, 0))[..., i : i + x.shape[-1]] * (i + 1) for i in range(4))


def nearest(x):
    return (x[:, None] - x[:16]).square().sum(-1).amin(1)


def both_directions(x):
    centred = x - x.mean(1, keepdim=True)
    return centred, (centred * x).mean(0)


# The first extent grows on a GPU.
WORK = {
    "block_scaled": (block_scaled, (9, 448)),
    "scaled_both_ways": (scaled_both_ways, (256, 256)),
    "response_norm": (response_norm, (3, 9, 9, 48)),
    "shifted_windows": (shifted_windows, (2, 14, 14, 24)),
    "norm_transposed": (lambda x: x.softmax(-1).t().contiguous(), (700, 96)),
    "windows_summed": (windows_summed, (3, 196, 24)),
    "biased_by_distance": (biased_by_distance, (80, 2, 30, 30)),
    "padded_windows": (padded_windows, (20, 12, 12, 24)),
    "padded_rows": (lambda x: (y := F.layer_norm(x, [100]), F.pad(y, (4, 8), value=2)), (700, 100)),
    "blur": (lambda x: F.avg_pool2d(x, 5, 1, 2), (1, 2, 20, 32)),
    "tall_columns_scanned": (lambda x: x.cumsum(0) / 99, (9000, 20)),
    "short_rows_scanned": (lambda x: x.cumsum(1), (140000, 7)),
    "pairs_scanned": (lambda x: (y := x.cumsum(1)) - y.mean(1, keepdim=True), (33000, 2)),
    "rolled_rows": (lambda x: F.rms_norm(x, [520]).roll(5, 1), (20, 520)),
    "short_pieces": (lambda x: (x + 1).transpose(0, 1).contiguous(), (300, 9, 12)),
    "stencil": (stencil, (3, 21, 44)),
    "causal": (causal, (3, 20, 72)),
    "average_pool": (lambda x: F.avg_pool2d(x, 3, 1, 1), (2, 130, 5, 7)),
    "reflect": (lambda x: F.pad(x, (3, 2, 1, 3), mode="reflect"), (2, 3, 18, 32)),
    "channels": (lambda x: (x.permute(0, 3, 1, 2) / 3).contiguous(), (2, 20, 24, 3)),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), (2, 12, 17, 24)),
    "flipped": (lambda x: x.flip(1).cumsum(1).flip(1) / 30, (5, 1000)),
    "nearest": (nearest, (1500, 3)),
    "columns_scanned": (lambda x: x.cumsum(1) / 20, (2, 300, 40)),
    "columns_multiplied": (lambda x: (1 + x / 99).cumprod(0), (70, 130)),
    "sorted": (lambda x: x.sort().values, (5, 300)),
    "best": (lambda x: x.softmax(-1).topk(8).values, (37, 128)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), (40, 5, 7, 7)),
    "outer_softmax": (lambda x: x.softmax(0), (300, 70)),
    "odd_rows": (lambda x: x.softmax(1), (900, 49)),
    "column_mean": (lambda x: x.mean(0), (5000, 12)),
    "both_directions": (both_directions, (300, 520)),
    "transpose": (lambda x: (x.t() + 1).contiguous(), (130, 200)),
}


def at_rank(rank):
    def ranked(step):
        return dataclasses.replace(step, rank=rank) if isinstance(step, Chooser) else step

    return lambda passes: list(map(ranked, passes))


@pytest.mark.parametrize("name", WORK)
def test_every_candidate_is_right(name, normal, device):
    function, (first, *rest) = WORK[name]
    small = device == "sim"
    x = normal(first * (1 if small or name == "flipped" else 16), *rest)
    for rank in (0, 1, 3) if small else range(8):
        assert_like_eager(function, x, tolerance=1e-4, options={"passes": at_rank(rank)})
