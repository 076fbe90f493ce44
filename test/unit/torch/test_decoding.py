"""A step of decoding: writes that a region does itself, heads that share keys, and one mask."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled, fused, unfused
from torch.testing import assert_close

from fusermlir import FusionError
from fusermlir.torch import backend, export, load, reports
from fusermlir.torch.lower.conversion import Region


def _step(cache, new, at):
    cache.index_copy_(1, at, new.sin() * 2)
    at += 1
    return cache.transpose(1, 2) @ cache, cache.sum(1), cache[0]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_region_writes_to_the_cache(normal, dtype, dynamic):
    cache, run = normal(2, 6, 8, dtype=dtype), compiled(_step, dynamic=dynamic)
    ours = [cache, None, torch.tensor([0], device=cache.device)]
    eagers = copy.deepcopy(ours)
    for _ in range(3):
        ours[1] = eagers[1] = normal(2, 1, 8, dtype=dtype)
        assert_close((run(*ours), ours), (_step(*eagers), eagers))
    assert "index_put_" in fused() and not unfused() and len(reports()) == 1


def _only_writes(cache, new, at):
    cache[:, at] = new


def _reads_first(cache, new, at):
    old = cache.cumsum(1)
    cache[:, at] = new
    return cache @ old.mT


def _writes_twice(cache, new, at):
    cache[:, at] = new
    between = cache @ cache.mT
    cache[:, at + 1] = new * 2
    return between


def _moves_a_row(cache, new, at):
    cache[:, at] = cache[:, at + 1] + new


@pytest.mark.parametrize("step", [_only_writes, _reads_first, _writes_twice, _moves_a_row])
@pytest.mark.parametrize("length", [1, 6])
def test_each_read_sees_the_cache_of_its_time(normal, step, length):
    cache = normal(2, length, 8)
    ours = cache, normal(2, 1, 8), torch.tensor([-1], device=cache.device)
    eagers = copy.deepcopy(ours)
    assert_close((compiled(step)(*ours), ours), (step(*eagers), eagers))


@pytest.mark.parametrize("is_refused", [False, True])
def test_an_exported_step(normal, tmp_path, monkeypatch, is_refused):
    def refuse(region):
        raise FusionError("no")

    if is_refused:
        monkeypatch.setattr(Region, "convert", refuse)
    cache = normal(2, 6, 8)
    ours = cache, normal(2, 1, 8), torch.tensor([3], device=cache.device)
    export(_step, ours, tmp_path / "step")
    eagers = copy.deepcopy(ours)
    assert_close((load(tmp_path / "step")(*ours), ours), (_step(*eagers), eagers))


def _by_expanding(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 3, length, width).reshape(batch, -1, length, width)


@pytest.mark.parametrize(
    ("repeat", "mask_shape", "trains"),
    [
        (_by_expanding, (2, 1, 1, 8), False),
        (_by_expanding, (1, 6, 1, 8), True),
        (lambda x: x.repeat_interleave(3, dim=1), (1, 8), False),
    ],
)
def test_heads_share_their_keys(normal, repeat, mask_shape, trains, monkeypatch):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask, scale=0.3)

    def regions(self):
        sizes.extend(node.tensor.numel for node in self.outputs)
        return convert(self)

    sizes, convert = [], Region.convert
    monkeypatch.setattr(Region, "convert", regions)
    q, k, v = (normal(*x, 8, requires_grad=trains) for x in ((2, 6, 1), (2, 2, 8), (2, 2, 8)))
    mask = normal(*mask_shape).index_fill(-1, torch.tensor(0, device=q.device), 1) > 0
    assert_like_eager(attend, q, k, v, mask, tolerance=1e-5)
    assert sizes and max(sizes) <= k.numel()


def test_keys_that_change_after_they_are_repeated(normal):
    def attend(q, k):
        repeated = _by_expanding(k)
        k += 1
        return F.scaled_dot_product_attention(q, repeated, repeated)

    for heads in (1, 2):  # one head is repeated by a view, which sees the change
        assert_like_eager(
            attend, normal(1, 3 * heads, 1, 8), normal(1, heads, 8, 8), tolerance=1e-5
        )


def test_layers_share_a_mask_and_one_launch_for_their_counters(normal):
    def layers(x, hidden, counters):
        for counter in counters:
            x = torch.addmm(torch.where(hidden, -1.0, 0.0), x + counter, x).tanh()
            counter += 1
        return x, x * 2, x * 2

    x = normal(4, 4)
    assert_like_eager(layers, x, x > 0, [normal() for _ in range(3)], tolerance=1e-5)
    (report,) = reports()
    assert sum(ops.count("where") for ops in report.regions) == 1
    assert report.regions[-1].count("copy_") == 3 and report.regions[-1].count("mul") == 2


def test_a_library_gets_the_right_view(normal):
    def f(x, w):
        y = x.sin().view(6, 4)
        return y[1:5].T @ w[1:, 1].view(2, 4, 2)[1], x.transpose(0, 1).reshape(6, 4) @ y[2]

    assert_like_eager(f, normal(2, 3, 4), normal(3, 2, 8, requires_grad=True))


@pytest.mark.gpu
def test_generate_gives_eagers_tokens_from_cuda_graphs():
    from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    torch.compiler.reset()
    reports(clear=True)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "eos_token_id": None}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    model, greedy = LlamaForCausalLM(config).cuda().eval(), {"max_new_tokens": 24}
    ours = {"cache_implementation": "static", "compile_config": CompileConfig(backend=backend)}
    for batch in (1, 2, 4, 3, 1):
        prompt = torch.randint(512, (batch, 8), device="cuda")
        assert torch.equal(
            model.generate(prompt, **greedy, **ours), model.generate(prompt, **greedy)
        )
    assert [report.notes for report in reports()] == [("run as a CUDA graph",)] * 2
    assert not unfused()
