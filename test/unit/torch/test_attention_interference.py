"""Attention is right when its steps are changed in place or taken without their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.attention import assert_near_float32, generated, plain
from support.torch_backend import assert_like_eager, compiled, unfused
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor


def _hidden(scores):
    """The first row is hidden whole."""
    return torch.ones_like(scores[0], dtype=torch.bool).triu()


def _guarded_logarithm(scores, v):
    scores = scores.masked_fill(_hidden(scores), -math.inf)
    logarithm = scores.logsumexp(-1, keepdim=True)
    logarithm.masked_fill_(logarithm == -math.inf, 0)
    return (scores - logarithm).exp() @ v


def _logarithm_set_through_a_view(scores, v):
    logarithm = scores.logsumexp(-1, keepdim=True)
    logarithm[0][:3] = 9
    return (scores - logarithm).exp() @ v


def _masked_after_the_logarithm(scores, v):
    logarithm = scores.logsumexp(-1, keepdim=True)
    scores.masked_fill_(_hidden(scores).triu(1), -math.inf)
    return (scores - logarithm).exp() @ v


def _maximum_overwritten(scores, v):
    peak = scores.max(-1, keepdim=True).values
    peak[:, :3] = math.inf
    return (scores - peak).softmax(-1).nan_to_num(0.5) @ v


def _powers_by_themselves(scores, v):
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers @ powers / powers.sum(-1, keepdim=True)


def _constant_logarithm(scores, v):
    with torch.no_grad():
        logarithm = scores.logsumexp(-1, keepdim=True)
    return (scores - logarithm).exp() @ v


def _constant_total(scores, v):
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    with torch.no_grad():
        total = powers.sum(-1, keepdim=True)
    return powers / total @ v


def _constant_product(scores, v):
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    with torch.no_grad():
        weighed = powers @ v
    return weighed / powers.sum(-1, keepdim=True)


def _constant_cast(scores, v):
    scores = scores.float()
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    with torch.no_grad():
        narrow = powers.to(v.dtype, copy=True)
    return narrow @ (v + scores[..., :16].to(v.dtype)) / powers.sum(-1, keepdim=True)


def _beside_sinks(scores):
    return torch.cat([scores, scores.new_ones(2, 32, 1)], -1).softmax(-1)[..., :-1]


def _copy_of_a_slice_changed(scores, v):
    weights = _beside_sinks(scores)
    return weights.contiguous().mul_(2)[..., :16] + weights @ v


def _sinks_under_vmap(scores, v):
    return torch.vmap(lambda each: _beside_sinks(scores) @ each)(torch.stack([v, -v]))


def _constant_beside_sinks(scores, v):
    joined = torch.cat([scores, scores.new_ones(2, 32, 1)], -1)
    with torch.no_grad():
        shifted = joined - joined.amax(-1, keepdim=True)
    return shifted.softmax(-1)[..., :-1] @ v + scores[..., :16] / 8


CHANGED = [
    _guarded_logarithm,
    _logarithm_set_through_a_view,
    _masked_after_the_logarithm,
    _maximum_overwritten,
    _powers_by_themselves,
    _copy_of_a_slice_changed,
    _sinks_under_vmap,
]
CONSTANT = [
    _constant_logarithm,
    _constant_total,
    _constant_product,
    _constant_cast,
    _constant_beside_sinks,
]


@pytest.fixture
def operands(randn):
    return [randn(2, 32, 16, dtype=torch.float16) / 2 for _ in range(3)]


@pytest.mark.parametrize("weigh", CHANGED + CONSTANT)
def test_what_only_looks_like_a_softmax(operands, weigh):
    def attend(q, k, v):
        return weigh(q @ k.mT, v)

    operands[0].requires_grad_(weigh in CONSTANT)
    assert_near_float32(compiled(attend, fullgraph=True), attend, operands)
    assert unfused() == []


def _turned_by_hand(scores):
    scores = scores.mT
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


@pytest.mark.parametrize("weights_of", [_turned_by_hand, _beside_sinks])
def test_weights_keep_their_strides(operands, weights_of):
    def attend(q, k, v):
        weights = weights_of(q @ k.mT)
        return weights @ v, weights

    assert_like_eager(attend, *operands, tolerance=2e-3)


@pytest.mark.parametrize(
    "other",
    [
        lambda s: -(s.softmax(-1) * s.log_softmax(-1)).sum(-1),
        lambda s: s - s.logsumexp(-1, keepdim=True),
        lambda s: s.amax(-2),
    ],
    ids=["entropy", "logarithms", "columns"],
)
def test_other_readers_see_a_mask_of_the_least_float_as_it_is(randn, other):
    def attend(q, k, v, mask):
        scores = (q @ k.mT).float() + mask
        return scores.softmax(-1).to(v.dtype) @ v, other(scores)

    q, k, v = (randn(1, 1, n, 8, dtype=torch.bfloat16) / 4 for n in (16, 1024, 1024))
    mask = q.new_zeros(1, 1, 16, 1024)
    mask[..., 1000:] = torch.finfo(mask.dtype).min
    assert_like_eager(attend, q, k, v, mask, tolerance=0.02)


def test_a_constant_maximum_of_updated_scores_still_makes_a_softmax(operands):
    def attend(q, k, v):
        scores = q @ k.mT
        scores *= 0.5
        with torch.no_grad():
            peak = scores.amax(-1, keepdim=True)
        powers = (scores - peak).exp()
        return powers / powers.sum(-1, keepdim=True) @ v

    run, seen = generated(attend)
    assert_near_float32(run, attend, [x.requires_grad_() for x in operands])
    assert len(seen.chains) == 3


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_change_to_the_result_that_the_backward_needs_is_noticed(operands, graph_cache, mode):
    q, k, v = (x[None].requires_grad_() for x in operands)
    for _ in ("traced", "read from the cache"):
        run = compiled(plain, mode=mode)
        for _ in ("warm-up", "capture", "replay"):
            torch.autograd.grad(run(q, k, v).sum(), q)
        result = run(q, k, v)
        result += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def _gradient_strides(function, inputs):
    result = function(*inputs)
    return [x.stride() for x in torch.autograd.grad(result, inputs, torch.ones_like(result))]


def _causal_call(q, k, v):
    return F.scaled_dot_product_attention(q * 2, k, v, is_causal=True)


def _call_with_an_idle_mask(q, k, v):
    seen = torch.ones(1, 32, 32, dtype=torch.bool, device=q.device)
    return F.scaled_dot_product_attention(q, k, v, seen)


@pytest.mark.parametrize(
    ("attend", "choice"), [(_causal_call, "generate"), (_call_with_an_idle_mask, "auto")]
)
def test_gradients_are_laid_out_as_the_calls_own(randn, attend, choice):
    inputs = [randn(2, 2, 32, 16, dtype=torch.float16, grad=True) for _ in range(3)]
    run = compiled(attend, options={"attention": choice})
    assert _gradient_strides(run, inputs) == _gradient_strides(attend, inputs)
    assert_near_float32(run, attend, inputs)


_attention = F.scaled_dot_product_attention


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: torch.func.grad(lambda x: _attention(x, k, v).square().sum())(q),
        lambda q, k, v: torch.vmap(lambda x: x * _attention(k, k, v))(q),
    ],
    ids=["grad", "vmap"],
)
def test_a_call_under_a_transform(randn, attend):
    inputs = [randn(2, 6, 8, grad=True) for _ in range(3)]
    torch.testing.assert_close(compiled(attend)(*inputs), attend(*inputs))


def test_a_call_with_a_subclass_for_its_mask(randn):
    q, mask = randn(2, 6, 8, grad=True), TwoTensor(randn(6, 6), randn(6, 6))
    found = compiled(lambda q, mask: _attention(q, q, q, mask))(q, mask)
    torch.testing.assert_close(found.b, _attention(q, q, q, mask.b))


@pytest.mark.gpu
def test_flex_attentions_gradients_are_laid_out_as_its_operands():
    """On the CPU torch has no backward for it."""
    made = torch.randn(3, 2, 128, 2, 16, device="cuda", dtype=torch.float16).transpose(2, 3)
    inputs = [x.requires_grad_() for x in made]
    found = _gradient_strides(compiled(flex_attention), inputs)
    assert found == _gradient_strides(flex_attention, inputs)


@pytest.mark.parametrize("count", [1, 2])
def test_attention_to_the_top_scores_keeps_the_least_of_them(normal, count):
    def attend(q, k, v):
        scores = q @ k.mT * 0.3
        least = scores.topk(count).values[..., -1:]
        return scores.masked_fill(scores < least, -math.inf).softmax(-1) @ v

    q, k = (normal(2, n, 16).round().bfloat16() for n in (24, 40))
    assert_like_eager(attend, q, k, normal(2, 40, 16).bfloat16(), tolerance=0.05)
