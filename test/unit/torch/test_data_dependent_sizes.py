"""Torch runs the op whose result has a size that depends on data, and what follows is fused."""

import pytest
import torch
from support.torch_backend import assert_like_eager, compiled, torch_device

from fusermlir.torch import reports


@pytest.fixture(autouse=True)
def _captured():
    settings = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(settings):
        yield


def _ramps(device, shape=(12,)):
    """With several positive elements, all of them, one and none."""
    ramp = torch.arange(1.0, 13, device=torch_device(device)).view(shape)
    return [ramp - shift for shift in (5, 0, 11, 12)]


def _rows(x):
    kept = x[x.amax(1) > 0]
    return kept.t().softmax(0), kept.sum(0) + x


def _uses_only_the_count(x):
    count = (x > 0).nonzero().shape[0]
    return x.sin() * count, torch.arange(count, device=x.device) * 2


def _two_sizes(x):
    return (x[x > 0][:, None] * x[x < 0]).tanh(), torch.cat([x, x[x > 0]]) + 1


@pytest.mark.parametrize(
    ("f", "shape", "left"),
    [
        (lambda x: (x[x > 0].sin() * 2 + 1).sum(), (12,), ["index"]),
        (lambda x: x.masked_select(x > 0).mean() + x, (12,), ["masked_select"]),
        (lambda x: x.clamp(min=0).unique().cumsum(0).flip(0), (12,), ["_unique2"]),
        (_rows, (4, 3), ["index"]),
        (_uses_only_the_count, (12,), ["nonzero"]),
        (_two_sizes, (12,), ["index"]),
    ],
    ids=["mask", "mean", "unique", "rows", "count", "two sizes"],
)
def test_one_graph_serves_every_size(device, f, shape, left):
    run = compiled(f, fullgraph=True)
    for x in _ramps(device, shape):
        assert_like_eager(f, x, run=run, left=left)
    assert len(reports()) == 1


def test_gradients(device):
    def f(x):
        kept = x[x > 0]
        return (kept.sin() * kept).sum(), kept.cos()

    run = compiled(f, fullgraph=True)
    for x in _ramps(device):
        assert_like_eager(f, x.requires_grad_(), run=run, left=["index", "index_put"])
        gradients = [torch.autograd.grad(g(x)[0], x) for g in (run, f)]
        torch.testing.assert_close(*gradients)


def test_a_size_that_is_read_from_a_tensor(device):
    def f(x):
        count = (x > 0).sum().item()
        return torch.ones(count, 2, device=x.device).cumsum(0) * x[-1]

    run = compiled(f, fullgraph=True)
    for x in _ramps(device):
        assert_like_eager(f, x, run=run, left=["_local_scalar_dense", "ones"])


def test_such_a_graph_is_no_cuda_graph(device):
    def f(x):
        return (x > 0).nonzero() * 2

    run = compiled(f, fullgraph=True, mode="reduce-overhead")
    for x in _ramps(device):
        assert_like_eager(f, x, run=run, left=["nonzero"])
    assert reports()[0].notes == ("not run as a CUDA graph: nonzero needs the host",)
