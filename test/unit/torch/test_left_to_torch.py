"""What the compiler refuses, and graphs of host tensors beside a GPU, run in torch."""

import pytest
import torch
from support.torch_backend import assert_like_eager, compiled
from torch.testing import assert_close

from fusermlir import FusionError
from fusermlir.passes.base import ProgramPass
from fusermlir.torch import reports
from fusermlir.torch.partition import whole_graphs

_REASON = "the compiler refused its region"


def _refusing(dislikes):
    class Refuse(ProgramPass):
        name, level = "refuse", "gpu"

        def run(self, program):
            if dislikes(program):
                raise FusionError("it is not to my taste")

    return {"passes": lambda passes: [*passes, Refuse()]}


def test_a_refused_region_runs_in_torch_and_the_others_are_fused(normal):
    def f(x, count):
        count.add_(1)
        return ((x.t() * count).erf() @ x).tanh()

    options = _refusing(lambda program: "erf" in program.title.data)
    inputs = normal(4, 3), normal(4)
    assert_like_eager(f, *inputs, options=options, left=["add", "copy_", "erf", "mul"])
    (report,) = reports()
    assert report.regions == (("tanh",),)
    assert f"erf: {_REASON}" in str(report) and "it is not to my taste" in str(report)


def test_a_model_trains_with_every_region_refused(normal, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def f(x, weight):
        images = torch.nn.functional.conv2d(x, weight).relu()
        images = torch.nn.functional.interpolate(images, scale_factor=1.5, mode="bilinear")
        return torch.nn.functional.max_pool2d(images, 2).softmax(1) / x.shape[0]

    run = compiled(f, dynamic=True, options=_refusing(lambda program: True))
    for batch in (2, 5):
        inputs = normal(batch, 3, 6, 6, requires_grad=True), normal(4, 3, 1, 1, requires_grad=True)
        results = [g(*inputs) for g in (run, f)]
        assert_close(*results, check_stride=True)
        assert_close(*(torch.autograd.grad(y[:, 0].sum(), inputs) for y in results))
    assert [report.regions for report in reports()] == [(), ()]


def test_a_refusal_at_a_later_size_revises_the_report(normal):
    def f(x):
        return x.softmax(-1)

    options = _refusing(lambda program: max(program.example().values()) > 1000)
    run = compiled(f, dynamic=True, options=options)
    for width, refused in ((8, False), (50_000, True), (8, True)):
        x = normal(3, width)
        assert_close(run(x), f(x))
        assert [_REASON in str(report) for report in reports()] == [refused]


@pytest.mark.parametrize("simulate", [False, True])
def test_beside_a_gpu_host_tensors_are_simulated_only_on_request(monkeypatch, simulate):
    monkeypatch.delenv("FUSERMLIR_SIMULATE")
    monkeypatch.setattr(whole_graphs, "_has_gpu", lambda: True)
    x, left = torch.randn(4, requires_grad=True), [] if simulate else ["mul", "sin"]
    assert_like_eager(lambda x: x.sin() * 2, x, options={"simulate": simulate}, left=left)
    assert ("its graph has only host tensors" in str(reports()[0])) != simulate


@pytest.mark.gpu
def test_a_real_gpu_is_noticed(monkeypatch):
    monkeypatch.delenv("FUSERMLIR_SIMULATE")
    assert_like_eager(lambda x: x.sin(), torch.randn(4), left=["sin"])
