"""Gradients are eager's around updated inputs, checkpoints, autocast and repeated indices."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled, relative_error, unfused
from torch._functorch import config as aot_config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fusermlir.fuzz.torch_programs import Operand, check
from fusermlir.torch import reports


def _norm_of_a_sum(x, shift):
    y = F.layer_norm(x + shift, (6,))
    shift.mul_(0.5)
    return [y]


def _product_with_a_clone(x, gain):
    y = x * gain.clone().detach()
    gain.add_(1)
    return [y]


def _relu_mask(x, level):
    y = (x - level).relu() * 2
    level.copy_(x.detach().mean(0))
    return [y]


def _plain_arithmetic(x, state):
    y = x * (state * 2 + 1)
    state.zero_()
    return [y]


def _a_view_and_a_partial_write(x, state):
    y = (x[:, 1:] + state[:-1]).sin()
    state[::2] = 3
    return [y]


def _before_and_after(x, state):
    y = (x + state).tanh()
    state.neg_()
    return [y * (x - state).exp()]


def _a_mask_from_the_state(x, state):
    y = torch.where(state > 0, x, x * x)
    torch._foreach_mul_([state], -1.0)
    return [y]


def _behind_a_product(x, state):
    y = ((x + state) @ x.t()).sigmoid()
    state.lerp_(x.detach()[0], 0.5)
    return [y]


def _running_statistics(x, mean):
    y = (x - mean).square()
    return [y + F.batch_norm(x, mean, torch.ones_like(mean), training=True)]


@pytest.mark.parametrize("kind", ["plain", "buffer"])
@pytest.mark.parametrize(
    "f",
    [
        _norm_of_a_sum,
        _product_with_a_clone,
        _relu_mask,
        _plain_arithmetic,
        _a_view_and_a_partial_write,
        _before_and_after,
        _a_mask_from_the_state,
        _behind_a_product,
        _running_statistics,
    ],
)
def test_the_backward_pass_sees_the_old_value_of_an_updated_input(device, f, kind):
    check(f, [[Operand(0, (4, 6), kind="learned"), Operand(1, (6,), kind=kind)]], device=device)


def test_an_updated_input_may_have_a_gradient_of_its_own(device):
    def f(x, state):
        y = (x + state).sin()
        state.mul_(2)
        return [y]

    calls = [
        [Operand(0, (n, 6), kind="learned"), Operand(1, (n, 6), kind="computed")] for n in (3, 5)
    ]
    check(f, calls, device=device, dynamic=True)


def test_two_forward_passes_keep_their_own_old_values(normal):
    def gradient(f, state):
        return torch.autograd.grad(f(x, state)[0].sum() + f(x, state)[0].square().sum(), x)

    x, state = normal(4, 6, requires_grad=True), normal(6)
    found = gradient(compiled(_before_and_after), state.clone())
    assert_close(found, gradient(_before_and_after, state), rtol=1e-5, atol=1e-5)


def _masked_attention(q):
    at = torch.arange(q.shape[-2], device=q.device)
    return F.scaled_dot_product_attention(q, q, q, attn_mask=at[:, None] >= at)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("f", [_masked_attention, lambda q: q.mT.roll(1, 2).softmax(-1).square()])
def test_a_checkpoint_around_a_compiled_function(normal, f, reentrant):
    def gradient(function):
        leaf = q.clone().requires_grad_()
        checkpoint(function, leaf, use_reentrant=reentrant).sum().backward()
        return leaf.grad

    q = normal(1, 2, 4, 8)
    assert_close(gradient(compiled(f)), gradient(f), atol=1e-3, rtol=1e-3)


def test_a_backward_pass_inside_autocast_whose_forward_was_outside(normal):
    def f(x):
        return (x.sin() @ weight).tanh()

    def gradient(function):
        loss = function(x).sum()
        with torch.autocast(x.device.type, torch.bfloat16):
            return torch.autograd.grad(loss, x)

    x, weight = normal(4, 8, requires_grad=True), normal(8, 8) / 3
    assert_close(gradient(compiled(f)), gradient(f), atol=0.05, rtol=0.05)


def test_a_part_kept_out_of_autocast_has_a_float32_gradient(normal):
    def f(x):
        with torch.autocast(x.device.type, enabled=False):
            return (x.sin() @ weight).tanh()

    def gradient(function):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = function(x).sum()
        return torch.autograd.grad(loss, x)

    x, weight = normal(4, 8, requires_grad=True), normal(8, 8) / 3
    assert_close(gradient(compiled(f)), gradient(f))


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, at, value: x.index_fill(-1, at, value),
        lambda x, at, value: torch.index_fill(x.t(), 0, index=at, value=value * 2),
        lambda x, at, value: x.sin().index_fill_(1, at, value),
    ],
    ids=["method", "function", "in place"],
)
def test_index_fill_counts_a_repeated_index_once(normal, fill):
    def f(x, columns, value):
        return fill(x, columns, value).square()

    x, value = normal(5, 5), normal(requires_grad=True)
    run = compiled(f)
    for columns in ([2, 1, 4, 2, 2], [3, 3, 3, 3, 3], [0, 1, 2, 3, 4]):
        inputs = x, torch.tensor(columns, device=x.device), value
        results = [g(*inputs) for g in (run, f)]
        assert_close(*results, check_stride=True)
        assert_close(*(torch.autograd.grad(y.sum(), value) for y in results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@aot_config.patch(guess_tangent_strides_as_outputs=True)  # torch 2.11 has it off
def test_index_fill_with_a_learned_zero_keeps_signs_and_strides(randn, dtype):
    def f(x, columns, value):
        return x.t().clone().index_fill_(-1, columns, value)

    x, value = (-(randn(*shape, dtype=dtype).abs() * 0).to(dtype) for shape in ((4, 3), ()))
    inputs = x.requires_grad_(), torch.tensor([1, 3], device=x.device), value.requires_grad_()
    results = [g(*inputs) for g in (compiled(f), f)]
    assert torch.equal(*(y.detach().contiguous().view(torch.int32) for y in results))
    gradients = (torch.autograd.grad(y, (x, value), torch.ones_like(y)) for y in results)
    assert_close(*gradients, check_stride=not dtype.is_complex)


def test_index_fill_by_an_element_that_it_fills(normal):
    def f(x, at):
        y = x * 1
        return y.index_fill_(0, at, y[2]), torch.ops.aten.index_fill(
            self=x, dim=0, index=at, value=x[1]
        )

    x = normal(4, requires_grad=True)
    assert_like_eager(f, x, torch.tensor([2, 0], device=x.device))


def test_a_change_to_a_view_of_what_is_saved_is_noticed(normal):
    run = compiled(lambda x: (x.exp().view(-1), (x * 2).view(-1)))
    saved, other = run(normal(3, 4, requires_grad=True))
    other += 1
    other.sum().backward(retain_graph=True)
    saved += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_each_repeat_of_an_index_adds_to_the_gradient(normal):
    def f(x, rows):
        return x[rows], x.index_select(1, rows), F.embedding(rows, x), x.index_add(0, rows, x)

    x = normal(5, 5, requires_grad=True)
    assert_like_eager(f, x, torch.tensor([2, 1, 4, 2, 2], device=x.device))


@pytest.mark.parametrize("part", [lambda y: y[0], lambda y: y.t(), lambda y: y.view(-1)[1:]])
def test_a_view_of_a_detached_output_does_not_require_grad(normal, part):
    def f(x):
        y = x * 2
        return y, part(y.detach())

    assert_like_eager(f, normal(3, 3, requires_grad=True))


def test_a_smooth_loss_of_nan_has_a_gradient_of_nan(normal):
    x, target = normal(4), normal(4)
    x[0], x[1], target[1] = torch.nan, torch.inf, torch.inf
    assert_like_eager(torch.nn.functional.smooth_l1_loss, x.requires_grad_(), target)


def _attention_and_its_peak(q, k, v):
    scores = q @ k.mT / 4
    return scores.softmax(-1) @ v, scores.amax(-1)


def _peak_of_a_checkpoint(q, k, v):
    return (checkpoint(lambda q: q[0] @ k[0].T + v[0, :, 0], q, use_reentrant=False).amax(-1),)


@pytest.mark.parametrize("function", [_attention_and_its_peak, _peak_of_a_checkpoint])
def test_a_maximum_finds_its_place_in_a_product_that_would_be_computed_again(normal, function):
    inputs = [normal(2, 32, 16).half().requires_grad_() for _ in "qkv"]
    run = compiled(function, options={"products": "generate"})
    found, expected = (
        torch.autograd.grad(sum(y.sum() for y in f(*inputs)), inputs) for f in (run, function)
    )
    assert relative_error(found, expected) < 0.01


@pytest.mark.parametrize("shape", [(5, 3), (700, 96)], ids=str)
def test_a_columns_factor_serves_its_rows_and_its_sums(normal, shape):
    def f(x, mean, variance, weight):
        return F.batch_norm(F.layer_norm(x, x.shape[-1:]), mean, variance.abs(), weight, weight)

    x, mean, variance, weight = normal(*shape), *(normal(shape[1]) for _ in range(3))
    assert_like_eager(
        f, x.requires_grad_(), mean, variance, weight.requires_grad_(), tolerance=1e-3
    )
    assert not unfused()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("axis", [0, -1])
def test_a_running_product_with_zeros(normal, dtype, axis):
    x = normal(6, 9).to(dtype) * (1 + 1j if dtype.is_complex else 1)
    x[0, 0] = x[1, 3] = x[1, 4] = x[1, 7] = x[4, 3] = x[5, 8] = 0
    assert_like_eager(lambda x: x.cumprod(axis), x.requires_grad_(), tolerance=1e-4)


def test_one_short_trace_serves_running_products_of_any_length(normal):
    run = compiled(function := lambda x: (1 + x / 99).cumprod(1), dynamic=True)
    for length in (700, 1100):
        assert_like_eager(function, normal(3, length).requires_grad_(), run=run, tolerance=1e-3)
    assert len(reports()) == 2


def test_a_running_products_second_derivative_at_a_zero(normal):
    def slope(x):
        return torch.func.grad(lambda x: x.cumprod(0).sum())(x).square().sum()

    x = normal(5)
    x[2] = 0
    assert_close(compiled(torch.func.grad(slope))(x), torch.func.grad(slope)(x))


def test_only_the_parameters_of_a_channels_last_group_norm_learn(normal):
    x, seed = normal(2, 4, 3, 5), normal(2, 4, 3, 5)
    parameters = [normal(4).requires_grad_() for _ in range(2)]
    ours = compiled(F.group_norm)(x.to(memory_format=torch.channels_last), 2, *parameters)
    theirs = F.group_norm(x, 2, *parameters)  # with channels last, eager's CPU kernel crashes
    assert_close(*(torch.autograd.grad(y, parameters, seed) for y in (ours, theirs)))
    assert not unfused()


def test_a_gradient_whose_extents_are_long_sums_of_run_time_sizes(normal):
    def f(x, *widths):
        return F.pad(F.pad(x, widths[:6]), widths[6:]).flatten(0, 1) * 2

    widths = (2, 3, 4, 2, 3, 2, 2, 3, 2, 3, 2, 2)
    assert_like_eager(f, normal(4, 5, 6, requires_grad=True), *widths, dynamic=True)


def _checkpointed(block):
    return lambda x, w: checkpoint(block, x, w, use_reentrant=False).amax(-1)


PEAKS = {
    "softmax": _checkpointed(lambda x, w: (x * w).softmax(-1)),
    "layer norm": _checkpointed(lambda x, w: F.layer_norm(x, (32,), w, w)),
    "pooled": _checkpointed(lambda x, w: F.max_pool2d((x * w)[None], 2)),
    "sorted": _checkpointed(lambda x, w: (x * w).sort(0).values),
    "rows of a small batch": lambda x, w: F.batch_norm(x, None, None, w, w, True)[[1, 5]].amax(-1),
}


@pytest.mark.parametrize("name", PEAKS)
def test_a_maximum_finds_its_place_in_what_would_be_normalised_again(normal, name):
    inputs = normal(8, 32).requires_grad_(), normal(32).requires_grad_()
    assert_like_eager(PEAKS[name], *inputs, tolerance=1e-4)


def test_a_maximum_finds_its_place_among_rounded_activations(normal):
    def peak(x, w):
        return F.gelu(x * w + w).amax(1)

    x, w = normal(16, 8, 256).bfloat16().requires_grad_(), normal(256).bfloat16()
    found, expected = (torch.autograd.grad(f(x, w).sum(), x) for f in (compiled(peak), peak))
    assert relative_error(found, expected) < 0.1  # rounding makes other ties


def test_the_gradient_of_logsumexp_sees_the_rounding_that_its_result_saw(normal):
    def cold(x):
        return (x / 0.01).logsumexp(-1)

    x = (normal(64, 128) * 3).bfloat16().requires_grad_()
    found, expected = (torch.autograd.grad(f(x).sum(), x) for f in (compiled(cold), cold))
    assert relative_error(found, expected) < 0.1


def test_a_scattered_maximum_finds_its_place_between_two_products(normal):
    def peaks(x, w):
        y = (x @ w).sigmoid()
        rows = (torch.arange(32, device=x.device) % 16)[:, None].expand_as(y)
        return y.new_zeros(16, 64).scatter_reduce(0, rows, y, "amax", include_self=False)

    def block(*inputs):
        return checkpoint(peaks, *inputs, use_reentrant=False).sum()

    inputs = [(normal(n, 64) / 4).half().requires_grad_() for n in (32, 64)]
    run = compiled(block, options={"products": "generate"})
    found, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (run, block))
    assert relative_error(found, expected) < 0.1
