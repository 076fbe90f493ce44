"""Each family of ops against eager torch, forward and backward, with nothing left to torch."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled, unfused

from fusermlir.torch import reports
from fusermlir.torch.lower.pool_offsets import max_pool_backward_from_offsets, max_pool_with_offsets


def test_activations(randn):
    def f(x):
        names = (
            "relu silu gelu elu softplus mish hardswish leaky_relu logsigmoid relu6 tanh sigmoid"
        )
        return sum(getattr(F, name)(x) for name in names.split()) + F.gelu(x, approximate="tanh")

    assert_like_eager(f, randn(5, 8, grad=True), tolerance=1e-5)


def test_arithmetic(randn):
    def f(x, y):
        size = x.abs() + 0.5
        powers = sum(size**exponent for exponent in (1, 2, 3, 0.5, -0.5, -1, -2, 1.7))
        mixed = torch.add(x, y, alpha=2) + torch.rsub(x, y, alpha=3) + (1 - x) / 3 + 2**y
        bounded = x.clamp(-0.5, 0.5) + x.clamp(min=y) + torch.maximum(x, y) + x.lerp(y, 0.3)
        return powers + mixed + bounded + x.addcdiv(y, size, value=2) + x.masked_fill(y > 0, 4)

    assert_like_eager(f, randn(5, 8, grad=True), randn(8, grad=True), tolerance=1e-4)


def test_promotion_and_integers(randn):
    def f(i, j, x, half):
        j = torch.where(j == 0, 3, j)
        quotients = i // j, i % j, i.div(j, rounding_mode="trunc"), i / j, x // 0.3, i * 0.5
        truths = i > 0.5, half == half.float(), (i < j) & ~(x > 0), i.logical_xor(x.relu())
        return quotients, truths, i << 2, half * x[0, 0], half + x, (x > 0).sum(), x.to(torch.int8)

    integers = randn(4, 6, dtype=torch.int32), randn(6, dtype=torch.int64)
    assert_like_eager(f, *integers, randn(4, 6), randn(4, 6, dtype=torch.bfloat16))


def test_comparisons_and_casts_see_rounded_values(randn):
    def f(x):
        y = x * 1.001  # rounds to x
        return y == x, y.float(), x > 0.1

    x = randn(64, dtype=torch.bfloat16)
    x[0] = 0.1
    assert_like_eager(f, x, tolerance=0)


def test_reductions(randn):
    def f(x):
        moments = x.mean((0, 2)), x.var(1), *torch.var_mean(x, -1, correction=0), x.std()
        extremes = x.amax(1, keepdim=True), x.min(), *x.max(2), x.argmin(), (x > 2).any(1)
        return moments, extremes, x.norm(dim=2), x.norm(1), x.cumsum(1), x.logsumexp(0), x.prod(0)

    assert_like_eager(f, randn(3, 4, 5), tolerance=1e-5)


def test_gradients_of_reductions(randn):
    def f(x):
        return x.amax(1).sum() + x.max(1).values.mean() + x.std() + x.softmax(0).square().sum()

    assert_like_eager(f, randn(6, 5, grad=True), tolerance=1e-5)


def test_movement(randn):
    def f(x):
        a, b = x.split([2, 4], -1)
        joined = torch.cat([b.flip(0), -a], 2).roll(1, 1) + F.pad(
            x[:, 1:, ::2], (2, 1, 0, 1), value=3
        )
        stacked = torch.stack([x[-1], x[0].triu(1), x[1].tril()]).permute(2, 0, 1).contiguous()
        return joined, stacked, x[:, -3:-1, 1].repeat(2, 1, 2), x.transpose(0, 2) * 2

    assert_like_eager(f, randn(3, 4, 6, grad=True))


def test_writes_into_parts(randn):
    def f(x, y):
        z = x * 2
        z[1:4:2] = y
        z[:, -1] = 7
        z[z < -1] = 0
        return z + torch.arange(1, 4, 0.5, device=x.device) + torch.ones_like(z)

    assert_like_eager(f, randn(5, 6), randn(6))


def test_indexing(randn):
    def f(x, i):
        picks = (
            x[i],
            x[:, i - 2],
            x[i[:, None], :, i],
            x.index_select(2, i),
            F.embedding(i, x[0], 1),
        )
        return (
            picks,
            x.gather(1, i.expand(3, 2, 4)),
            x.gather(2, i[:, None, None].expand(4, 5, 1)[:3]),
        )

    x = randn(3, 5, 4, grad=True)
    assert_like_eager(f, x, torch.tensor([2, 0, 1, 2], device=x.device))


def test_gradient_of_a_few_rows_of_a_large_table(randn):
    table = randn(40, 8, dtype=torch.bfloat16, grad=True)
    ids = torch.tensor([[39, 0, 7], [7, 2, 7]], device=table.device)
    assert_like_eager(lambda table: F.embedding(ids, table, padding_idx=2), table, tolerance=0.02)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy(randn, reduction):
    def f(x, labels, weight):
        return F.cross_entropy(x, labels, weight, reduction=reduction, label_smoothing=0.1)

    x = randn(4, 7, grad=True)
    assert_like_eager(f, x, torch.tensor([6, -100, 0, 3], device=x.device), randn(7).abs())


@pytest.mark.parametrize("geometry", [(3, 2, 1, 1, False), ((2, 3), (3, 1), (1, 0), (2, 1), True)])
@pytest.mark.parametrize("return_indices", [False, True])
def test_max_pool(randn, geometry, return_indices):
    x = randn(2, 3, 8, 7).round()  # ties
    x[0, 0, :3, :3], x[1, 0, 2, 2] = -torch.inf, torch.nan
    assert_like_eager(lambda x: F.max_pool2d(x, *geometry, return_indices), x.requires_grad_())


def test_pool_offsets_unfused():
    x, geometry = (
        torch.randn(2, 3, 8, 7, requires_grad=True),
        ([3, 2], [2, 1], [1, 1], [1, 2], True),
    )
    expected = F.max_pool2d(x, *geometry)
    best, offsets = max_pool_with_offsets(x.detach(), *geometry)
    grad = max_pool_backward_from_offsets(best, offsets, x.shape, *geometry)
    torch.testing.assert_close((best, grad), (expected, *torch.autograd.grad(expected, x, best)))


def test_average_pool(randn):
    def f(x):
        edges = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
        return F.avg_pool2d(x, 2), edges, F.adaptive_avg_pool2d(x, (2, 3))

    assert_like_eager(f, randn(2, 2, 8, 6, grad=True))


def test_adaptive_pooling_with_uneven_windows(randn):
    x = randn(2, 2, 7, 3, grad=True)
    assert_like_eager(lambda x: F.adaptive_avg_pool2d(x, (3, 5)), x, tolerance=1e-5)


def test_norms_of_a_list_in_a_wider_dtype(randn):
    inputs = (randn(n, dtype=torch.bfloat16) for n in (3, 5))
    assert_like_eager(lambda *xs: torch._foreach_norm(xs, 1, dtype=torch.float32), *inputs)


def test_nearest_upsampling(randn):
    assert_like_eager(lambda x: F.interpolate(x, scale_factor=2), randn(2, 2, 3, 4, grad=True))


def test_upsampling_of_dynamic_sizes(randn):
    run = compiled(lambda x: F.interpolate(x, scale_factor=2), dynamic=True)
    for x in (randn(2, 3, 4, 5), randn(3, 2, 7, 6)):
        assert torch.equal(run(x), F.interpolate(x, scale_factor=2))
    (graph,) = reports()
    assert len(graph.regions) == 1 and not graph.unfused


def test_global_pooling_of_channels_last_images(randn):
    x = randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_like_eager(lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1), x)


def test_dropout(randn):
    run = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = (randn(64, 64).abs() + 1).requires_grad_()
    torch.manual_seed(1)
    (y, other), (later, _) = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x)[0], y)
    kept = y != 0
    for different in (other, later):
        assert (kept & (different != 0)).float().mean().item() == pytest.approx(0.75**2, abs=0.04)
    torch.testing.assert_close(y, x * kept / 0.75)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], kept / 0.75)
    assert unfused() == []


def test_random_numbers(randn):
    run = compiled(lambda x: (torch.rand_like(x), torch.randn_like(x), torch.bernoulli(x, 0.2)))
    uniform, normal, coins = (y.float() for y in run(randn(8192, dtype=torch.bfloat16)))
    assert 0 <= uniform.min() < uniform.max() < 1
    found = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), coins.mean()]
    assert [x.item() for x in found] == pytest.approx([0.5, 1 / 12, 0, 1, 0.2], rel=0.06, abs=0.04)
    assert unfused() == []
