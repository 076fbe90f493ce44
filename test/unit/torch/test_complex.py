"""Complex tensors under torch.compile, against eager."""

import pytest
import torch
from support.torch_backend import assert_like_eager

from fusermlir.torch import reports

C64 = torch.complex64


def rope(x, angles):
    pairs = torch.view_as_complex(x.float().view(*x.shape[:-1], -1, 2))
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary_embedding_is_one_region_each_way(randn, dynamic):
    x = randn(5, 3, 8, dtype=torch.bfloat16, grad=True)
    assert_like_eager(rope, x, randn(5, 1, 4), dynamic=dynamic)
    assert [len(graph.regions) for graph in reports()] == [1, 1]


def test_arithmetic_and_its_gradients(randn):
    def f(z, w, x):
        mixed = (z * w.conj() - 2j) / (w + x) + z.exp() * 0.5 + z.sgn() + z**2
        return mixed, mixed.sum(0), z.mean(), z.abs() + w.angle() + z.real * w.conj().imag, z == w

    inputs = randn(3, 4, dtype=C64, grad=True), randn(4, dtype=C64, grad=True)
    assert_like_eager(f, *inputs, randn(3, 1, grad=True), tolerance=1e-5)


def test_movement_and_updates(randn):
    def f(z, x):
        z.mul_(torch.complex(x, -x))
        return torch.cat([z.t().flip(0), z.t()[:1]]), torch.view_as_real(z * 2), (z + 1).conj()

    assert_like_eager(f, randn(3, 4, dtype=C64), randn(4))


def test_between_transforms(randn):
    def f(x, weight):
        return torch.fft.irfft(torch.fft.rfft(x) * weight.conj())

    assert_like_eager(f, randn(3, 8), randn(5, dtype=C64), left=["_fft_c2r", "_fft_r2c"])


def test_a_lowering_for_reals_is_not_trusted_with_complex_tensors(randn):
    assert_like_eager(torch.var, randn(3, 4, dtype=C64), left=["var"])


def test_a_conjugate_view_that_the_trace_does_not_show(normal):
    assert_like_eager(
        lambda x: torch.view_as_real(torch.fft.ihfft(x, dim=-2).resolve_conj()),
        normal(5, 6, 7, requires_grad=True),
        left=["_fft_c2c", "_fft_r2c"],
    )
