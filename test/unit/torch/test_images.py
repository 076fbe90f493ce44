"""Pooling, interpolation and padding against eager, forward and backward, in both layouts."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled, fused
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from fusermlir.torch import reports
from fusermlir.torch.lower.pool_offsets import max_pool_backward_from_offsets, max_pool_with_offsets

both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def image(x, last):
    laid_out = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    return laid_out.requires_grad_()


def assert_like_the_host(f, x):
    """Channels-last on a GPU, eager's gradients are wrong for padded averages and for -inf."""

    def on_host(x):
        return pytree.tree_map(lambda y: y.to(x.device), f(x.cpu()))

    assert_like_eager(on_host, x, run=compiled(f, fullgraph=True))


def with_ties_and_holes(x):
    x = x.round()
    # Not deeper: channels-last on the CPU, eager's index for a window of -inf lacks the depth.
    x[0, 0, : 1 if x.ndim == 5 else None] = -torch.inf
    x[1, 0].view(-1)[3:40:4] = torch.nan
    return x


_MAX_POOLS = {
    "line": ((9,), partial(F.max_pool1d, kernel_size=3, stride=2, padding=1)),
    "volume": ((5, 6, 4), partial(F.max_pool3d, kernel_size=3, stride=2, padding=1)),
    "dilated volume": (
        (5, 6, 4),
        partial(F.max_pool3d, kernel_size=(2, 3, 1), dilation=(2, 1, 1), ceil_mode=True),
    ),
    "large": ((9, 10), partial(F.max_pool2d, kernel_size=9, stride=1, padding=4)),
    "large volume": ((5, 6, 7), partial(F.max_pool3d, kernel_size=(4, 3, 5), stride=1, padding=1)),
    "large and apart": ((17, 16), partial(F.max_pool2d, kernel_size=8)),
    "beyond a byte": ((18, 20), partial(F.max_pool2d, kernel_size=17, stride=3, padding=2)),
    "adaptive": ((7, 5), partial(F.adaptive_max_pool2d, output_size=(3, 6))),
    "adaptive volume": ((9, 8, 7), partial(F.adaptive_max_pool3d, output_size=(2, 1, 3))),
}


@pytest.mark.parametrize("case", _MAX_POOLS)
@pytest.mark.parametrize(("last", "return_indices"), [(False, True), (True, False)])
def test_max_pooling(randn, case, last, return_indices):
    size, pool = _MAX_POOLS[case]
    x = image(with_ties_and_holes(randn(2, 2, *size)), last)
    assert_like_the_host(lambda x: pool(x, return_indices=return_indices), x)


def test_offsets_in_a_volume_unfused():
    x = torch.randn(2, 2, 5, 6, 4, requires_grad=True)
    geometry = ([3, 2, 2], [2], [1], [1, 2, 1], True)
    expected = F.max_pool3d(x, *geometry)
    best, offsets = max_pool_with_offsets(x.detach(), *geometry)
    grad = max_pool_backward_from_offsets(best, offsets, x.shape, *geometry)
    torch.testing.assert_close((best, grad), (expected, *torch.autograd.grad(expected, x, best)))


_AVERAGE_POOLS = {
    "line": ((9,), lambda x: F.avg_pool1d(x, 4, 3, 2, True, False)),
    "volume": ((5, 6, 4), lambda x: F.avg_pool3d(x, 3, 2, 1, True, False)),
    "large": ((9, 10), lambda x: F.avg_pool2d(x, 8, 1, 3, count_include_pad=False)),
    "adaptive large": ((17, 19), lambda x: F.adaptive_avg_pool2d(x, 2)),
    "adaptive tiles": ((4, 6, 4), lambda x: F.adaptive_avg_pool3d(x, (2, 2, 4))),
    "adaptive volume": ((5, 3, 4), lambda x: F.adaptive_avg_pool3d(x, (2, 4, 3))),
}


@both_layouts
@pytest.mark.parametrize("case", _AVERAGE_POOLS)
def test_average_pooling(randn, case, last):
    size, pool = _AVERAGE_POOLS[case]
    assert_like_the_host(pool, image(randn(2, 2, *size), last))


_RESIZES = {
    "twice": {"scale_factor": 2},
    "thrice": {"scale_factor": 3},
    "four times": {"scale_factor": 4},
    "half": {"scale_factor": 0.5},
    "uneven": {"scale_factor": 1.7},
    "recomputed": {"scale_factor": 1.7, "recompute_scale_factor": True},
    "sized": {"size": 7},
}


@pytest.mark.parametrize(
    ("mode", "size", "last"),
    [
        ("nearest", (5, 4), True),
        ("nearest-exact", (3, 5, 4), False),
        ("linear", (9,), False),
        ("bilinear", (5, 4), False),
        ("bilinear", (5, 4), True),
        ("trilinear", (3, 5, 4), True),
        ("bicubic", (5, 4), False),
    ],
)
def test_interpolation(randn, mode, size, last):
    settings = list(_RESIZES.values())
    if "nearest" not in mode:
        settings += [{"size": n, "align_corners": True} for n in (1, 9)]

    def f(*xs):
        return [F.interpolate(x, mode=mode, **s) for x, s in zip(xs, settings, strict=True)]

    assert_like_eager(f, *(image(randn(1, 2, *size), last) for _ in settings))
    assert not any("index_put" in op for op in fused())


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_by_a_large_factor_and_of_one_pixel(randn, mode):
    def f(x, y):
        return F.interpolate(x, scale_factor=20, mode=mode), F.interpolate(y, (4, 3), mode=mode)

    assert_like_eager(f, *(randn(1, 2, n, n, dtype=torch.float64, grad=True) for n in (3, 1)))


def test_interpolation_spreads_infinities_as_eager_does(randn):
    x = randn(1, 2, 6, 5)
    x[0, 0, 2, 2], x[0, 1, 5, 0], x[0, 1, 2, 4] = torch.inf, -torch.inf, torch.nan
    assert_like_eager(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), x)


def _doubled(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear").sin()


def _tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(_doubled(forward_ad.make_dual(x, x.cos()))).tangent


def _in_autocast(x):
    with torch.autocast(x.device.type):
        return F.interpolate(x.half(), scale_factor=2)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.vmap(_doubled)(x[None]),
        torch.func.grad(lambda x: _doubled(x).sum()),
        lambda x: _tangent(x.detach()),
        lambda x: checkpoint(_doubled, x, use_reentrant=False),
        lambda x: _in_autocast(x.detach()),
    ],
    ids=["vmap", "grad", "forward mode", "checkpoint", "autocast"],
)
def test_interpolation_under_transforms(randn, f):
    assert_like_eager(f, randn(2, 2, 3, 4, grad=True))


def _enlarged(x):
    """By a scale that is not the ratio of the sizes. Torch's own trace gets that wrong."""
    return F.interpolate(x, scale_factor=1.7, mode="bilinear").sin()


_slope = torch.func.grad(lambda x: _enlarged(x).sum())


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.func.vjp(_enlarged, x)[1](_enlarged(x))[0],
        lambda x: torch.func.jvp(_enlarged, (x,), (x.cos(),)),
        lambda x: torch.vmap(_slope, 1)(torch.stack([x, x * 2, x * 3], 1)),
        torch.func.grad(lambda x: _slope(x).square().sum()),
    ],
    ids=["vjp", "jvp", "vmap of grad", "grad of grad"],
)
def test_a_fractional_scale_under_torch_func(randn, f):
    assert_like_eager(f, randn(2, 2, 3, 5), tolerance=1e-4)
    assert "fusermlir.interpolate" in fused()


@both_layouts
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("size", "widths"), [((7,), (6, 2)), ((4, 5), (3, -1, 0, 2)), ((3, 4, 3), (1, 2, 2, 0, 1, 1))]
)
def test_padding(randn, mode, size, widths, last):
    assert_like_eager(lambda x: F.pad(x, widths, mode=mode), image(randn(2, 2, *size), last))
    assert not any("index_put" in op for op in fused())


def _several(x):
    return (
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, scale_factor=1.5),
        F.interpolate(x, (5, 9), mode="bilinear", align_corners=True),
        F.adaptive_avg_pool2d(x, 3),
        F.adaptive_max_pool2d(x, 3),
        F.pad(x, (1, 2, 2, 1), mode="reflect"),
        F.pad(x, (1, 2, 2, 1), mode="replicate"),
    )


def test_dynamic_sizes_compile_once(randn):
    run = compiled(_several, dynamic=True)
    for shape in ((2, 3, 7, 11), (3, 2, 13, 4)):
        assert_like_eager(_several, randn(*shape, grad=True), run=run)
    assert len(reports()) == 2


def test_an_empty_batch(randn):
    assert_like_eager(_several, randn(0, 2, 4, 5, grad=True))


@pytest.mark.parametrize(
    ("size", "padding", "stride"), [(3, 1, 1), ((2, 5), (0, 2), (3, 2)), (4, 0, 4)], ids=str
)
def test_patches_are_cut_out_and_added_up(normal, size, padding, stride):
    def f(x):
        patches = F.unfold(x, size, padding=padding, stride=stride)
        return patches, F.fold(patches.sin(), x.shape[-2:], size, padding=padding, stride=stride)

    assert_like_eager(f, normal(2, 3, 9, 11).requires_grad_(), tolerance=1e-5)
    left = {each.op for report in reports() for each in report.unfused}
    assert left <= {"unfold"}  # a view
