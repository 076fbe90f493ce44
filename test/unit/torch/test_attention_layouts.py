"""Attention with reordered axes or updated scores, and what the report says of attention."""

import math

import pytest
import torch
from support.attention import assert_near_float32, generated, on_devices
from support.torch_backend import compiled, torch_device, unfused

from fusermlir.torch import export, reports

# Batch, key heads, group, queries, keys and width.
SIZES = {"b": 2, "k": 2, "g": 2, "t": 24, "s": 40, "h": 16}
EINSUMS = {
    "groups_last": ("btkgh,bskh->bkgts", "bkgts,bskh->btkgh"),
    "heads_inside": ("btkh,bskh->btks", "btks,bskh->btkh"),
    "channels_first": ("bht,bhs->bts", "bts,bhs->bht"),
}
MADE = "bmm is generated as attention, whose scores are never stored"


def _inputs(axes, device, sizes=SIZES, *, grad=False):
    torch.manual_seed(0)
    made = (torch.randn([sizes[axis] for axis in each]) for each in axes)
    return [x.to(torch_device(device), torch.bfloat16).requires_grad_(grad) for x in made]


def _spelled(first, second):
    """The function, and the axes of its operands."""

    def attend(q, k, v):
        return torch.einsum(second, (torch.einsum(first, q, k) * 0.5).softmax(-1), v)

    queries, keys = first.partition("->")[0].split(",")
    return attend, (queries, keys, keys)


@pytest.mark.parametrize(
    ("device", "name", "keys"),
    on_devices([(name, n) for name in EINSUMS for n in (40, 600)], [(x, 40) for x in EINSUMS]),
)
def test_reordered_rows_train_without_stored_scores(device, name, keys):
    (attend, axes), sizes = _spelled(*EINSUMS[name]), SIZES | {"s": keys}
    run, seen = generated(attend)
    assert_near_float32(run, attend, _inputs(axes, device, sizes, grad=True))
    scores = math.prod(sizes[axis] for axis in EINSUMS[name][0].partition("->")[2])
    assert scores not in map(math.prod, seen.buffers)
    assert len(seen.chains) >= 3 and not unfused()


GROUPED = {"heads_inside": ("btkgh", "bskh"), "heads_first": ("bkgth", "bksh")}


@pytest.mark.parametrize(
    ("device", "layout", "groups"),
    on_devices([(x, n) for x in GROUPED for n in (2, 3, 4)], [(x, 2) for x in GROUPED]),
)
def test_grouped_heads_in_one_einsum_skip_masked_steps(device, layout, groups):
    queries, keys = GROUPED[layout]

    def attend(q, k, v):
        scores = torch.einsum(f"{queries},{keys}->bkgts", q, k)
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        weights = (scores.masked_fill(hidden, -math.inf) * 0.5).softmax(-1)
        return torch.einsum(f"bkgts,{keys}->{queries}", weights, v)

    run, seen = generated(attend)
    sizes = SIZES | {"b": 1, "g": groups, "t": 200, "s": 200}
    assert_near_float32(run, attend, _inputs((queries, keys, keys), device, sizes, grad=True))
    skipping = sum("skipping" in reason for reason in seen.chains)
    assert skipping == len(seen.chains) if 64 % groups == 0 else skipping >= 2


def test_reordered_rows_at_run_time_sizes(device):
    attend, axes = _spelled(*EINSUMS["heads_inside"])
    run, seen = generated(attend, dynamic=True)
    for sizes in (SIZES | {"k": 3}, SIZES | {"k": 3, "t": 27, "s": 44}):
        assert_near_float32(run, attend, _inputs(axes, device, sizes, grad=True))
    assert len(seen.chains) >= 3 and not unfused()


def test_scores_that_a_mask_assigns_to(device):
    def attend(q, k, v, hidden):
        scores = q @ k.mT * 0.5
        scores[hidden.expand_as(scores)] = -math.inf
        return scores.softmax(-1) @ v

    *operands, noise = _inputs(("bth", "bsh", "bsh", "ts"), device, grad=True)
    run, seen = generated(attend)
    assert_near_float32(run, attend, [*operands, noise > 0.5])
    assert (len(seen.chains), unfused()) == (3, [])


@pytest.mark.parametrize(
    ("after", "keys", "said"),
    [
        (lambda p, v: p @ v, 40, MADE),
        (lambda p, v: p.sqrt() @ v, 40, "has their scores stored"),
        (lambda p, v: (p @ v, p), 40, "not attention, as its scores or weights are also returned"),
        (lambda p, v: p @ v, 8, "not attention, as that takes 16 keys or more"),
    ],
)
def test_the_report_says_what_became_of_attention(after, keys, said):
    inputs = _inputs(("bth", "bsh", "bsh"), "sim", SIZES | {"s": keys})
    compiled(lambda q, k, v: after((q @ k.mT).softmax(-1), v))(*inputs)
    first, second = reports()[-1].products
    assert said in second and (first == MADE) == (said == MADE)


def test_an_exports_report_does_not_promise_attention_either(tmp_path):
    inputs = tuple(_inputs(("bth", "bsh", "bsh"), "sim"))
    export(lambda q, k, v: (q @ k.mT).softmax(-1).sqrt() @ v, inputs, tmp_path / "model")
    assert ["scores stored" in each for each in reports()[-1].products] == [True, True]
