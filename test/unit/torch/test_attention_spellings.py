"""Attention as users spell it. Where its products stay apart, it must still be right."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from support.attention import assert_near_float32, generated, on_devices, plain, results
from support.torch_backend import assert_like_eager, compiled, relative_error, torch_device, unfused
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from bench.contractions import causal_attention
from fusermlir.analysis.tensor.matching import arguments_of
from fusermlir.dialects.tensor import ChainOp
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.editing.rules import view_base

QKV = (2, 24, 32), (2, 40, 32), (2, 40, 32)
HEADS = tuple((1, *shape) for shape in QKV)


class Spelling(NamedTuple):
    function: object
    chains: int
    shapes: tuple = QKV
    learned: tuple = ()  # the inputs that need gradients
    attention: str = "auto"


def _inputs(shapes, device, learned=()):
    torch.manual_seed(0)
    made = (torch.randn(shape).to(torch_device(device), torch.bfloat16) for shape in shapes)
    return [x.requires_grad_(n in learned) for n, x in enumerate(made)]


def _scores(q, k):
    return q @ k.mT * 0.2


def _causal(q, k, v):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return _scores(q, k).masked_fill(hidden, -math.inf).softmax(-1) @ v


def _einsum(q, k, v):
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.2).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def _masked_twice(q, k, v):
    """The first row is hidden whole, and its NaNs are then replaced."""
    hidden = torch.arange(24, device=q.device)[:, None] <= torch.arange(40, device=q.device)
    weights = _scores(q, k).masked_fill(hidden, -math.inf).softmax(-1)
    return (weights * 2).masked_fill(hidden, 0) @ v


def _returned(q, k, v):
    weights = _scores(q, k).softmax(-1)
    return weights @ v, weights


def _sinks(q, k, v, sinks):
    """Several, in front. The first row is hidden whole, and so gives zeros."""
    hidden = torch.arange(24, device=q.device)[:, None] <= torch.arange(40, device=q.device)
    scores = _scores(q, k).masked_fill(hidden, -math.inf)
    return torch.cat([sinks, scores], -1).softmax(-1)[:, :, 3:] @ v


def _by_hand(q, k, v):
    scores = _scores(q, k)
    powers = torch.exp(scores - scores.max(-1, keepdim=True)[0])
    return powers / powers.sum(-1, keepdim=True) @ v


def _divided_last(q, k, v):
    scores = _scores(q, k).float()
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return powers.to(v.dtype) @ v / powers.sum(-1, keepdim=True)


def _powers_returned(q, k, v):
    scores = _scores(q, k).float()
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(v.dtype) @ v, powers


def _flex_with_table(q, k, v, table):
    """Its function is of single numbers, and would mean something else for whole tensors."""

    def biased(score, batch, head, query, key):
        return score + table[head][key - query + 23] + (table.mT[key] * 0.5).sum() + key * 0.01

    return flex_attention(q, k, v, biased)


def _wide_mask(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):  # a GPU's other kernels want the queries' dtype
        return F.scaled_dot_product_attention(q, k, v, mask.float() + 300)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * -2


ALL = (0, 1, 2)
SPELLINGS = {
    "one_step": Spelling(_causal, 1),
    "einsum": Spelling(_einsum, 3, ((2, 24, 2, 32), (2, 40, 2, 32), (2, 40, 2, 32)), ALL),
    "gated_rows": Spelling(
        lambda q, k, v, gate: (_scores(q, k).softmax(-1) * gate) @ v, 2, (*QKV, (2, 24, 1)), (0, 3)
    ),
    "sinks": Spelling(_sinks, 2, (*QKV, (2, 24, 3)), (0, 3)),
    "by_hand": Spelling(_by_hand, 2, learned=(0,)),
    "powers_returned": Spelling(_powers_returned, 0),
    "masked_twice": Spelling(_masked_twice, 1),
    "itself": Spelling(lambda x: plain(x, x, x), 1, ((2, 32, 32),)),
    "flex_with_table": Spelling(_flex_with_table, 1, (*HEADS, (2, 64))),
    "wide_mask": Spelling(_wide_mask, 1, (*QKV, (24, 40)), attention="generate"),
    "few_keys": Spelling(
        lambda q, k, v: F.scaled_dot_product_attention(q * 8, k, v),
        0,
        ((1, 2, 24, 32), (1, 2, 8, 32), (1, 2, 8, 32)),
        attention="generate",
    ),
    "library": Spelling(plain, 0, attention="library"),
    "all_hidden": Spelling(lambda q, k, v: (q @ k.mT).triu(200) @ v + q, 1),
    "one_odd_query": Spelling(plain, 1, ((2, 1, 20), (2, 40, 20), (2, 40, 20))),
    "reversed_gradient": Spelling(
        lambda q, k, v: _Reversed.apply(_scores(q, k).softmax(-1)) @ v, 0, learned=(0,)
    ),
    "quantised": Spelling(
        lambda q, k, v: _scores(q, k).softmax(-1).to(torch.float8_e5m2).to(v.dtype) @ v, 0
    ),
    "pooled": Spelling(lambda q, k, v: plain(q, k, v).sum(1), 3, learned=ALL),
    "packed": Spelling(lambda x: plain(*x.unbind(1)), 3, ((256, 3, 128),), (0,)),
    "turned_keys": Spelling(
        lambda q, k, v: plain(q, k.mT, v), 3, ((16, 64), (64, 256), (256, 64)), ALL
    ),
    "odd_heads": Spelling(plain, 4, ((2, 24, 20), (2, 40, 20), (2, 40, 7)), ALL),
    "shared_keys": Spelling(plain, 4, ((2, 2, 24, 32), (40, 32), (2, 1, 40, 32)), ALL),
    "bias": Spelling(
        lambda q, k, v, bias: torch.baddbmm(bias, q, k.mT, alpha=0.2).softmax(-1) @ v,
        3,
        (*QKV, (24, 40)),
        ALL,
    ),
    "only_keys": Spelling(plain, 2, learned=(1,)),
    "linear": Spelling(lambda q, k, v: (q @ k.mT).tril() @ v, 4, learned=ALL),
    "checkpoint": Spelling(lambda *x: checkpoint(plain, *x, use_reentrant=False), 4, learned=ALL),
    "returned": Spelling(_returned, 0),
    "divided_last": Spelling(_divided_last, 3, learned=ALL),
    "logarithm": Spelling(lambda q, k, v: _scores(q, k).log_softmax(-1).exp() @ v, 3, learned=ALL),
    "along_the_queries": Spelling(lambda q, k, v: _scores(q, k).softmax(-2) @ v, 0),
}


@pytest.mark.parametrize(("device", "name"), on_devices(SPELLINGS, list(SPELLINGS)[:16]))
def test_spelling(device, name):
    function, chains, shapes, learned, attention = SPELLINGS[name]
    run, seen = generated(function, attention=attention)
    assert_near_float32(run, function, _inputs(shapes, device, learned))
    assert (len(seen.chains), unfused()) == (chains, [])


def test_vmap_scales_integers(device):
    x = torch.arange(6, device=torch_device(device))
    assert_like_eager(lambda x: torch.vmap(lambda each: each * 0.5)(x), x)


def test_dropout_drops_the_same_weights_in_the_backward(device):
    """Values that are the identity show which."""
    q, k = _inputs(((2, 24, 32), (2, 32, 32)), device, ALL)
    v = torch.eye(32).to(q).repeat(2, 1, 1).requires_grad_()
    run, seen = generated(lambda q, k, v: F.dropout(_scores(q, k).softmax(-1), 0.25) @ v)

    def seeded(*inputs):
        torch.manual_seed(1)
        return run(*inputs)

    kept = seeded(q, k, v) != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert_near_float32(
        seeded, lambda q, k, v: (_scores(q, k).softmax(-1) * kept / 0.75) @ v, [q, k, v]
    )
    assert len(seen.chains) == 3
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype), lambda x: x):
        seeded(q, k, v)
    assert saved and torch.bool not in saved


def test_rows_and_columns_are_dropped_independently(device):
    """So how far any two agree is a standard normal number."""
    torch.manual_seed(0)
    q, v = _inputs([(128, 16)], device)[0] * 0, torch.eye(128, device=torch_device(device))
    run, seen = generated(lambda q, v: F.dropout(_scores(q, q).softmax(-1), 0.5) @ v)
    kept = (run(q, v.to(q)) != 0).float()
    assert len(seen.chains) == 1 and abs(kept.mean() - 0.5) < 0.02
    for signs in (2 * kept - 1, 2 * kept.T - 1):
        agreement = (signs @ signs.T).fill_diagonal_(0) / 128**0.5
        assert 0.95 < agreement.std() < 1.05 and agreement.abs().max() < 5.5


def test_run_time_sizes_save_no_scores_and_repeat_their_bits(device):
    run, seen = generated(_causal, dynamic=True, attention="auto")
    saved = []
    for length in (70, 90):
        inputs = _inputs([(length, 16)] * 3, device, ALL)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            held = run(*inputs).grad_fn.saved_tensors
        saved.append(sum(x.numel() for x in held) / length)
        assert_near_float32(run, _causal, inputs)
    assert saved[0] == saved[1] <= 4 * 16 + 2  # operands, result and statistics
    assert all(map(torch.equal, results(run, inputs), results(run, inputs)))
    assert (len(seen.chains), unfused()) == (4, [])  # each compiled once


def test_products_may_name_the_dtype_of_their_results(device):
    def attend(q, k, v):
        weights = (torch.bmm(q, k.mT, out_dtype=torch.float32) * 0.2).softmax(-1)
        return torch.bmm(weights.bfloat16(), v, out_dtype=torch.float32)

    q, k, v = inputs = _inputs(QKV, device)
    found = compiled(attend, options={"attention": "generate"})(*inputs)
    expected = _scores(q.float(), k.float()).softmax(-1) @ v.float()
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)
    assert not unfused()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 16), (2, 32, 1)], ids=str)
def test_expanded_values_still_weigh(device, shape):
    def attend(q, k, v):
        return _scores(q, k).sigmoid() @ v

    q, k, v = _inputs([(2, 32, 16), (2, 32, 16), shape], device)
    run, seen = generated(attend)
    assert_near_float32(run, attend, [q, k, v.expand(2, 32, 16)])
    assert len(seen.chains) == 1


@pytest.mark.parametrize(
    "after", [lambda p: p.tril(2), lambda p: p.triu() / 3], ids=["tril", "div"]
)
def test_masks_and_divisors_after_a_softmax_train(device, after):
    def attend(q, k, v):
        return after(_scores(q, k).softmax(-1)) @ v

    run, seen = generated(attend)
    assert_near_float32(run, attend, _inputs([(2, 32, 16)] * 3, device, ALL))
    assert (len(seen.chains), unfused()) == (3, [])


FACTORS = {
    "divisor": lambda weights, b: weights / b,
    "root": lambda weights, b: weights * b.rsqrt(),
    "distance": lambda w, b: w / (len(b) - torch.arange(len(b), device=b.device)),
}


@pytest.mark.parametrize(
    ("device", "factor", "queries", "keys"),
    on_devices(
        [(name, *sizes) for name in FACTORS for sizes in ((20, 70), (130, 261), (1, 1031))],
        [("divisor", 20, 70), ("root", 1, 1031), ("distance", 20, 70)],
    ),
)
def test_a_factor_that_would_be_infinite_past_the_last_key(device, factor, queries, keys):
    def attend(q, k, v, b):
        return FACTORS[factor]((q @ k.mT * 0.25).float().softmax(-1), b).to(v.dtype) @ v

    torch.manual_seed(0)
    inputs = [*(torch.randn(n, 16).bfloat16() for n in (queries, keys, keys)), torch.rand(keys) + 1]
    run, seen = generated(attend)
    assert_near_float32(run, attend, [x.to(torch_device(device)) for x in inputs])
    assert seen.chains


def _decayed(scores, seen, distance):
    return (scores.softmax(-1) * (distance * 9.0).exp().to(scores)).masked_fill(~seen, 0)


def _counted(scores, seen, _):
    return torch.where(seen, scores.softmax(-1) / seen.sum(-1, keepdim=True), 0)


def _divided_after_the_mask(scores, seen, distance):
    weights = scores.masked_fill(~seen, -math.inf).softmax(-1).masked_fill(~seen, 0)
    return weights / (1 - distance[:, :1])


def _counted_by_hand(scores, seen, _):
    powers = (scores.float() - scores.float().amax(-1, keepdim=True)).exp()
    total = powers.sum(-1, keepdim=True) * seen.sum(-1, keepdim=True)
    return torch.where(seen, powers / total, 0).to(scores)


@pytest.mark.parametrize("weigh", [_decayed, _counted, _counted_by_hand, _divided_after_the_mask])
def test_what_a_mask_after_the_softmax_hides_stays_hidden(device, weigh):
    """The first row is hidden whole."""

    def attend(q, k, v):
        distance = torch.arange(40, device=q.device) - torch.arange(24, device=q.device)[:, None]
        return weigh(_scores(q, k), distance < 0, distance) @ v

    run, seen = generated(attend)
    assert_near_float32(run, attend, _inputs(QKV, device))
    assert len(seen.chains) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_errors_are_within_half_as_much_again_as_flash_attentions(device, dtype):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    torch.manual_seed(0)
    inputs = list(torch.randn(3, 1, 1, 264, 32).to(torch_device(device), dtype))
    inputs = [x.requires_grad_() for x in inputs]
    run, seen = generated(causal_attention)
    exact = results(causal_attention, [x.float() for x in inputs])
    for ours, its, wide in zip(results(run, inputs), results(attend, inputs), exact, strict=True):
        assert relative_error([ours], [wide]) <= 1.5 * relative_error([its], [wide])
    assert len(seen.chains) == 3


def test_a_scale_and_a_sloped_bias_are_one_multiply_add(device):
    """Even though the logarithm of the sum, which has an edge, follows from them."""
    added = []

    class Watcher(ProgramPass):
        name, level = "watcher", "tensor"

        def run(self, program):
            chains = (op for op in program.block.ops if isinstance(op, ChainOp))
            added.extend(bool(arguments_of(view_base(op.operands[0]), "fma")) for op in chains)

    def passes(steps):
        at = [step.name for step in steps].index("relax-precision") + 1
        return [*steps[:at], Watcher(), *steps[at:]]

    def attend(q, k, v, slope):
        distance = torch.arange(40, device=q.device) - torch.arange(24, device=q.device)[:, None]
        return (_scores(q, k).float() - slope.float() * distance).softmax(-1).to(v) @ v

    compiled(attend, options={"passes": passes})(*_inputs((*QKV, (2, 1, 1)), device, (0,)))
    assert added == [True]
