"""Subclasses, nested tensors, and tensors with a flag that a kernel would not see."""

import pytest
import torch
from support.torch_backend import compiled, unfused
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from fusermlir.torch import reports


def _jagged(values, *offsets):
    return torch.nested.nested_tensor_from_jagged(values, values.new_tensor(offsets).long())


def test_jagged_tensors_of_changing_lengths(normal):
    def f(x):
        return x.sin() * 2

    run = compiled(f)
    for rows in ((2, 3), (4, 1, 2)):
        x = torch.nested.nested_tensor([normal(n, 4) for n in rows], layout=torch.jagged)
        assert_close(run(x).values(), f(x).values())


def test_the_gradient_of_a_jagged_tensor(normal):
    def f(x):
        return (x * x).softmax(-1)

    values = normal(5, 4, requires_grad=True)
    losses = (g(_jagged(values, 0, 2, 5)).values()[:, 0].sum() for g in (compiled(f), f))
    assert_close(*(torch.autograd.grad(loss, values) for loss in losses))


def test_a_subclass_is_fused_through_its_inner_tensors(normal):
    def f(x, state):
        y = (x + state).sin()
        state.mul_(2)
        return y * x

    def step(function):
        x = TwoTensor(a.clone(), b.clone()).requires_grad_()
        state = TwoTensor(b.clone(), a.clone())
        y = function(x, state)
        results = y, state, *torch.autograd.grad(y.sum(), x)
        return [(result.a, result.b) for result in results]

    a, b = normal(2, 3, 4)
    assert_close(step(compiled(f, fullgraph=True)), step(f))
    assert unfused() == []


def test_a_sparse_tensor(normal):
    def f(sparse, x):
        return (sparse * 2).to_dense() + x.sin()

    inputs = normal(3, 3).relu().to_sparse(), normal(3, 3)
    assert_close(compiled(f)(*inputs), f(*inputs))


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (lambda z: z.conj().imag * 2, lambda x: torch.complex(x, x + 1)),
        (lambda x: torch._neg_view(x) * 2, lambda x: x),
        (lambda x: x * 2, torch._neg_view),
        (lambda x: x[1:].sum() + x, lambda x: torch.complex(x, x).conj().imag),
        (lambda z: z.real - z.imag, lambda x: torch.complex(x, x + 1).conj()),
    ],
    ids=["imaginary part", "view", "input", "view of an input", "conjugate input"],
)
def test_the_negative_and_the_conjugate_flag(normal, f, make):
    x = make(normal(64))
    assert_close(compiled(f)(x), f(x))


def test_a_flag_that_comes_at_a_later_call(normal):
    run, x = compiled(lambda x: x * 2 + 1), normal(8)
    assert_close([run(x), run(torch._neg_view(x))], [x * 2 + 1, 1 - x * 2])


def test_a_zero_tensor_is_read_as_zeros(normal):
    x = normal(4)
    zeros = torch._efficientzerotensor(4, device=x.device)
    assert_close(compiled(lambda zeros, x: zeros + x * 2)(zeros, x), x * 2)
    assert "is a zero tensor" in str(reports()[0])


@pytest.mark.parametrize(
    "flagged", [torch._neg_view, lambda x: torch._efficientzerotensor(4, device=x.device)]
)
def test_a_gradient_that_arrives_with_a_flag(normal, flagged):
    x, seed = normal(4, requires_grad=True), flagged(normal(4))
    (gradient,) = torch.autograd.grad(compiled(lambda x: x.sin())(x), x, seed)
    assert_close(gradient, x.cos() * seed.clone())


def test_a_dual_tensor_keeps_its_tangent_after_a_plain_call(normal):
    x, tangent = normal(2, 5)
    run = compiled(lambda x: x.sin() * 2)
    run(x)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(run(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, x.cos() * 2 * tangent)
    assert unfused() == ["mul", "sin"]
