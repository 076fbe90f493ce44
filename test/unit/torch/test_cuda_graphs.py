"""Graphs are replayed where that is right, and say why where it is not."""

import copy

import pytest
import torch
from support.torch_backend import compiled, relative_error, torch_device, unfused
from support.torch_models import ConvNet

from fusermlir.torch import reports


def test_training(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    place = torch_device(device)
    model = ConvNet().to(place)
    twin, run = copy.deepcopy(model), compiled(model, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, a capture, and replays
        images = torch.randn(4, 3, 8, 8, device=place)
        for function, owner in ((run, model), (twin, twin)):
            owner.zero_grad()
            function(images)[0].square().sum().backward()
        grads = [[p.grad for p in owner.parameters()] for owner in (model, twin)]
        assert relative_error(*grads) < 1e-3
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert [g.notes == ("run as a CUDA graph",) for g in reports()] == [place == "cuda"] * 2


@pytest.mark.gpu
def test_a_cache_changes_in_a_cuda_graph():
    def f(cache, new, at):
        cache.index_copy_(0, at, new * 2)
        return cache.sum(0)

    cache, twin = (torch.zeros(1 << 12, 128, device="cuda") for _ in range(2))
    torch._dynamo.mark_static_address(cache)
    run = compiled(f, mode="reduce-overhead")
    for step in range(4):
        new, at = torch.randn(1, 128, device="cuda"), torch.tensor([step], device="cuda")
        torch.testing.assert_close(run(cache, new, at), f(twin, new, at))
    assert (unfused(), reports()[0].notes) == (["index_put_"], ("run as a CUDA graph",))


def test_an_op_that_is_unsafe_to_capture_runs_at_every_call(normal):
    state = {}

    @torch.library.custom_op(
        "replays::add_step", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
    )
    def add_step(x: torch.Tensor) -> torch.Tensor:
        return x + state["step"]

    add_step.register_fake(lambda x: torch.empty_like(x))
    run, x = compiled(lambda x: add_step(x * 2), mode="reduce-overhead"), normal(8)
    for step in range(5):
        state["step"] = step
        torch.testing.assert_close(run(x), x * 2 + step)
    assert reports()[0].notes == ("not run as a CUDA graph: replays.add_step needs the host",)


def test_assignment_through_a_mask_is_not_captured(normal):
    def f(x, mask, values):
        y = x * 2
        y[mask] = values
        return y

    run = compiled(f, mode="reduce-overhead")
    for shift in range(4):
        x = normal(8)
        inputs = x, (torch.arange(8, device=x.device) + shift) % 2 == 0, normal(4)
        torch.testing.assert_close(run(*inputs), f(*inputs))
    assert reports()[0].notes == ("not run as a CUDA graph: index_put needs the host",)


@pytest.mark.gpu
def test_an_op_that_turns_out_to_wait_for_the_gpu_is_not_captured():
    @torch.library.custom_op("replays::add_first", mutates_args=())
    def add_first(x: torch.Tensor) -> torch.Tensor:
        return x + x[0].item()

    add_first.register_fake(lambda x: torch.empty_like(x))
    run = compiled(lambda x: add_first(x * 2), mode="reduce-overhead")
    for _ in range(5):
        x = torch.randn(8, device="cuda")
        torch.testing.assert_close(run(x), x * 2 + x[0] * 2)
    assert "waits for the GPU" in reports()[0].notes[0]
