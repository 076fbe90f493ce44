"""The gradients of what attention's bias is made from, which are summed without stored scores."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.attention import PATHS, generated, on_devices
from support.torch_backend import relative_error, torch_device, unfused

from fusermlir.torch.lower.diagonals import along_diagonals, diagonal_sums

BATCH, HEADS = 2, 2


def _distance(q, k):
    down, along = (torch.arange(x.size(-2), device=x.device) for x in (q, k))
    return down[:, None] - along


def _attend(q, k, v, bias, *, causal=False):
    scores = (q @ k.mT).float() * 0.2 + bias
    scores = scores.masked_fill(_distance(q, k) < 0, -math.inf) if causal else scores
    return scores.softmax(-1).to(v.dtype) @ v


def _slopes(q, k, v, slopes):
    return _attend(q, k, v, slopes / 64 * _distance(q, k), causal=True)


def _table(q, k, v, table):
    return _attend(q, k, v, table[:, _distance(q, k) + k.size(-2) - 1])


def _clamped(q, k, v, table):
    """A negative index counts from the end."""
    return _attend(q, k, v, table[_distance(q, k).clamp(-8, 8)].permute(2, 0, 1), causal=True)


def _added_in_place(q, k, v, table):
    scores = q @ k.mT
    scores += table[:, _distance(q, k) + k.size(-2) - 1]
    return (scores * 0.2).softmax(-1) @ v


def _buckets_in_two_layers(q, k, v, table):
    buckets = torch.log1p(_distance(q, k).abs().float()).long()
    bias = F.embedding(buckets, table).permute(2, 0, 1)[None]
    return _attend(_attend(q, k, v, bias), k, v, bias)


# A function, and the shape of its parameter for so many queries and keys.
BIASES = {
    "slopes": (_slopes, lambda m, n: (HEADS, 1, 1)),
    "of_keys": (_attend, lambda m, n: (HEADS, 1, n)),
    "of_heads": (lambda *x: _attend(*x, causal=True), lambda m, n: (HEADS, m, n)),
    "of_batch": (_attend, lambda m, n: (BATCH, 1, m, n)),
    "of_all": (_attend, lambda m, n: (m, n)),
    "table": (_table, lambda m, n: (HEADS, m + n - 1)),
    "in_place": (_added_in_place, lambda m, n: (HEADS, m + n - 1)),
    "clamped": (_clamped, lambda m, n: (17, HEADS)),
    "buckets": (_buckets_in_two_layers, lambda m, n: (8, HEADS)),
}


def _inputs(bias, m, n, device, mean=0):
    torch.manual_seed(0)
    q, k, v = (torch.randn(BATCH, HEADS, each, 16) for each in (m, n, n))
    made = q.bfloat16(), k.bfloat16(), (v + mean).bfloat16(), torch.randn(bias)
    return [x.to(torch_device(device)).requires_grad_() for x in made]


def _gradients(function, grad, *inputs):
    return torch.autograd.grad(function(*inputs), inputs, grad)


CASES = on_devices(
    list(product(BIASES, PATHS)),
    [("of_heads", "warps"), ("clamped", "warps"), ("in_place", "warps")],
)


@pytest.mark.parametrize(("device", "name", "path"), CASES)
def test_a_bias_learns_without_stored_scores(device, name, path):
    function, shape_of = BIASES[name]
    m, n = (70, 40) if device == "sim" else (530, 600)
    inputs = _inputs(shape_of(m, n), m, n, device)
    run, seen = generated(function, PATHS[path])
    grad = torch.randn_like(inputs[0])
    wide = [x.float() for x in (grad, *inputs)]
    found = _gradients(run, grad, *inputs), _gradients(function, grad, *inputs)
    for ours, eagers, exact in zip(*found, _gradients(function, *wide), strict=True):
        allowed = max(1.1 * relative_error([eagers], [exact]), torch.finfo(grad.dtype).eps * 0.6)
        assert relative_error([ours], [exact]) <= allowed
    square = [shape for shape in seen.buffers if m in shape and n in shape]
    assert max(map(math.prod, square), default=0) <= 2 * inputs[-1].numel() and not unfused()
    if device == "cuda":
        assert all(map(torch.equal, found[0], _gradients(run, grad, *inputs)))


def test_sums_that_cancel_do_not_see_the_rounding_of_the_result(device):
    """From the rounded result of values with a mean, the error would be a few percent."""
    q, k, v, slopes = _inputs((HEADS, 1, 1), 40, 40, device, mean=2)
    (run, _), operands = generated(_slopes), (q.detach(), k.detach(), v.detach())
    found = torch.autograd.grad(run(q, *operands[1:], slopes), slopes, q)
    exact = torch.autograd.grad(_slopes(*(x.float() for x in operands), slopes), slopes, q.float())
    assert relative_error(found, exact) < 1e-3


def test_the_ops_on_diagonals_are_each_others_gradients():
    line, weights = torch.randn(1, 6, 2, requires_grad=True), torch.randn(3, 4, 2)
    matrix = along_diagonals(line, (-3, -2), 3, 4)
    assert torch.equal(matrix[2], line[0, :4]) and torch.equal(matrix[0], line[0, 2:])
    (grad,) = torch.autograd.grad(matrix, line, weights)
    torch.testing.assert_close(diagonal_sums(weights.permute(2, 0, 1), []).T, grad[0])
