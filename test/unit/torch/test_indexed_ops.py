"""Scatters that average, bags, masked copies, searches, grid sampling and scans, against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled, fused, torch_device

from fusermlir import FusionError
from fusermlir.torch import reports


@pytest.fixture
def tensor(device):
    return lambda values, **options: torch.tensor(values, device=torch_device(device), **options)


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_sums_and_means_at_repeated_indices(randn, tensor, include_self, dtype):
    def f(x, rows, index, source):
        options = {"include_self": include_self}
        return (
            x.scatter_reduce(0, rows[:, None].expand_as(source), source, "mean", **options),
            x.scatter_reduce(1, index, source[:2], "mean", **options),
            x.scatter_reduce(1, index, source[:2], "sum", **options),
            x.index_reduce(0, rows, source, "mean", **options),
        )

    x, source = (randn(n, 3, dtype=dtype, grad=dtype.is_floating_point) for n in (4, 5))
    assert_like_eager(f, x, tensor([3, 0, 3, 3, 1]), tensor([[2, 2, 0], [1, 1, 1]]), source)


def test_a_mean_of_nothing_and_of_infinities(randn, tensor):
    def f(x, index, source):
        return x.scatter_reduce(0, index, source, "mean", include_self=False)

    x = tensor([torch.nan, torch.inf, -0.0, 2.0])
    assert_like_eager(f, x, tensor([0, 3, 3]), tensor([1.0, torch.inf, -torch.inf]))
    assert_like_eager(f, x, tensor([], dtype=torch.int64), randn(0))


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64], ids=str
)
def test_scattered_extrema(randn, tensor, include_self, dtype):
    def f(x, rows, source):
        options = {"include_self": include_self}
        return (
            x.scatter_reduce(0, rows[:, None].expand_as(source), source, "amax", **options),
            x.index_reduce(0, rows, source, "amin", **options),
        )

    x, source = randn(5, 6, dtype=dtype), randn(7, 6, dtype=dtype)
    if dtype.is_floating_point:
        x[3, 0], x[3, 1], source[2, 2], source[3, 3] = torch.nan, -torch.nan, torch.nan, -torch.nan
        source[0, 4], source[2, 4], source[4:, 5] = torch.inf, -torch.inf, -1.5
    assert_like_eager(f, x, tensor([3, 0, 3, 3, 1, 1, 3]), source)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64], ids=str
)
def test_scattered_products(randn, tensor, dtype):
    def f(x, rows, source):
        return (
            x.scatter_reduce(0, rows[:, None].expand_as(source), source, "prod"),
            x.index_reduce(0, rows, source, "prod", include_self=False),
        )

    x, source = randn(5, 6, dtype=dtype), randn(7, 6, dtype=dtype)
    if dtype.is_floating_point:
        x[3, 0], source[2, 2], source[0, 4], source[2, 4] = torch.nan, torch.nan, torch.inf, 0
    assert_like_eager(f, x, tensor([3, 0, 3, 3, 1, 1, 3]), source)


def test_a_product_of_many_factors_stays_with_torch(randn, tensor):
    assert_like_eager(
        lambda *xs: xs[0].scatter_reduce(0, *xs[1:], "prod"), randn(2), tensor([1] * 20), randn(20)
    )
    assert "scatter_reduce" not in fused()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, -3])
def test_bags_of_one_length(randn, tensor, mode, padding):
    weight = randn(6, 4)
    weight[1, 0], weight[[0, 5], 1] = torch.nan, -torch.inf
    ids = tensor([[3, 3, 3], [3, 5, 0], [1, 2, 2], [4, 1, 3]])
    assert_like_eager(
        lambda ids, weight: F.embedding_bag(ids, weight, mode=mode, padding_idx=padding),
        ids,
        weight.requires_grad_(),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_ragged_bags(randn, tensor, dynamic):
    def f(ids, weight, offsets, scales):
        return (
            F.embedding_bag(ids, weight, offsets, padding_idx=2),
            F.embedding_bag(
                ids,
                weight,
                offsets,
                mode="sum",
                per_sample_weights=scales,
                include_last_offset=True,
            ),
        )

    ids, offsets = tensor([1, 2, 2, 5, 1, 1, 0]), tensor([0, 0, 3, 3, 4, 7])
    assert_like_eager(f, ids, randn(8, 4, grad=True), offsets, randn(7), dynamic=dynamic)


def test_the_largest_of_ragged_bags_stays_with_torch(randn, tensor):
    inputs = tensor([1, 2, 0]), randn(3, 4), tensor([0, 1])
    run = compiled(lambda *inputs: F.embedding_bag(*inputs, mode="max"))
    assert torch.equal(run(*inputs), F.embedding_bag(*inputs, mode="max"))
    assert any("embedding_bag" in entry.op for entry in reports()[0].unfused)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 1), (4,), ()])
def test_masked_scatter(randn, shape, dynamic):
    x, source = randn(4, 3, 2).permute(2, 1, 0).requires_grad_(), randn(5, 7, grad=True)
    assert_like_eager(torch.masked_scatter, x, randn(*shape) > 0, source, dynamic=dynamic)


def test_masked_scatter_from_too_few_elements(randn, device):
    x = randn(3, 4, grad=True)
    assert_like_eager(torch.masked_scatter, x, x > 9, randn(0, grad=True))
    if device == "sim":  # a GPU reports it at a later call
        with pytest.raises(FusionError, match="out of range"):
            compiled(torch.masked_scatter)(x, x < 9, randn(11))


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("length", [0, 1, 8, 13])
def test_searches(randn, tensor, right, length):
    def f(rows, values, unsorted, sorter):
        return (
            torch.searchsorted(rows, values, right=right),
            torch.searchsorted(unsorted, values, side="right" if right else "left", sorter=sorter),
            torch.bucketize(values.t(), rows[0], right=right, out_int32=True),
            torch.bucketize(0.5, rows[1].long(), right=right),
        )

    unsorted, values = randn(2, length).round(), randn(2, 9).round()
    unsorted[0, :1], values[:, :3] = torch.nan, tensor([torch.nan, torch.inf, -torch.inf])
    rows, sorter = unsorted.sort()
    assert_like_eager(f, rows, values, unsorted, sorter)


def test_a_search_compiles_again_only_for_a_far_longer_sequence(randn):
    run = compiled(torch.searchsorted, dynamic=True)
    for length, graphs in ((5, 1), (2, 1), (63, 1), (64, 2)):
        assert_like_eager(torch.searchsorted, randn(length).sort()[0], randn(40) * 2, run=run)
        assert len(reports()) == graphs


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "size", "corners"),
    [
        ("bilinear", (4, 5), False),
        ("bilinear", (3, 1, 4), True),
        ("nearest", (4, 5), True),
        ("bicubic", (4, 5), False),
    ],
)
def test_grid_sample(randn, padding, mode, size, corners):
    x = randn(2, 3, *size, dtype=torch.float64, grad=True)
    grid = (randn(2, *[3] * len(size), len(size), dtype=torch.float64) * 1.5).requires_grad_()
    assert_like_eager(lambda x, grid: F.grid_sample(x, grid, mode, padding, corners), x, grid)


@pytest.mark.parametrize("learned", [0, 1])
def test_one_gradient_of_grid_sample_at_dynamic_sizes(randn, learned, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # torch cannot trace its sampler
    inputs = [randn(2, 4, 5, 3).permute(0, 3, 1, 2), randn(2, 6, 7, 2) * 0.7]
    inputs[learned].requires_grad_()
    assert_like_eager(lambda x, g: F.grid_sample(x, g, align_corners=True), *inputs, dynamic=True)


def test_a_sample_outside_the_image_reads_no_pixel(tensor):
    x, grid = tensor([[[[torch.nan, 1.0], [2.0, torch.inf]]]]), tensor([[[[-4, -4], [9e30, 1.0]]]])
    assert_like_eager(lambda x, grid: F.grid_sample(x, grid, align_corners=False), x, grid)


@pytest.mark.parametrize(("padding", "expected"), [("zeros", 0), ("border", 1), ("reflection", 1)])
def test_a_coordinate_of_nan_reads_as_on_a_gpu(tensor, padding, expected):
    x, grid = tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), tensor([[[[torch.nan, torch.nan]]]])
    run = compiled(lambda x, grid: F.grid_sample(x, grid, "bilinear", padding, False))
    assert run(x, grid).item() == expected


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool])
def test_running_extrema(randn, dim, dtype):
    x = randn(5, 70).round().to(dtype)
    if dtype.is_floating_point:
        x[2, 40], x[2, 50], x[0, :3], x[3, 40] = torch.nan, torch.nan, -torch.inf, torch.nan
    x.requires_grad_(dtype is torch.float32)
    assert_like_eager(lambda x: (*x.cummax(dim), *x.cummin(dim), *x[:0].cummax(dim)), x)


@pytest.mark.parametrize("dim", [0, -1])
def test_logcumsumexp(randn, dim):
    assert_like_eager(lambda x: x.logcumsumexp(dim), randn(5, 70, dtype=torch.float64, grad=True))
    x = randn(5, 70) * 100
    x[0, :3], x[1, 5:7], x[2, 6], x[3, 9] = -torch.inf, torch.inf, torch.nan, -torch.inf
    assert_like_eager(lambda x: x.logcumsumexp(dim), x)


def test_a_small_embedding_that_many_ids_share_sums_its_gradient_in_copies(device, randn):
    weight = randn(3, 4, grad=True)
    ids = (torch.arange(3200, device=weight.device) ** 2 % 7).clamp(max=2).view(40, 80)
    assert_like_eager(lambda w: F.embedding(ids, w, padding_idx=1), weight, tolerance=1e-3)
