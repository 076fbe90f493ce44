"""A registered lowering fuses an op with its neighbours."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.extensions import own_functions  # noqa: F401
from support.torch_backend import assert_like_eager, compiled, torch_device, unfused

from fusermlir import DataType, FusionError, define_function
from fusermlir.torch import register_lowering, reports
from fusermlir.torch.lower.table import REGISTERED

aten = torch.ops.aten
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def own_lowerings():
    with mock.patch.dict(REGISTERED):
        yield


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=torch_device(device), **options)


def custom(schema, function):
    """`function` is its own fake."""
    name = f"lowered::op{next(_numbers)}"
    op = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
    op.register_fake(function)
    return op


def scaled_tanh():
    op = custom("(Tensor x, float scale=2.0) -> Tensor", lambda x, scale=2.0: x.tanh() * scale)
    slope = custom(
        "(Tensor grad, Tensor x, float scale) -> Tensor",
        lambda grad, x, scale: (grad * (1 - x.float().tanh() ** 2) * scale).to(x.dtype),
    )

    def keep(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.scale = inputs[1]

    op.register_autograd(
        lambda ctx, grad: (slope(grad, *ctx.saved_tensors, ctx.scale), None), setup_context=keep
    )
    register_lowering(slope)(lambda fd, grad, x, scale: grad * (1 - fd.ops.tanh(x) ** 2) * scale)
    return op


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_custom_op_fuses_forward_and_backward(randn, dtype, dynamic):
    op = scaled_tanh()
    register_lowering(op._opoverload)(lambda fd, x, scale: fd.ops.tanh(x) * scale)

    def f(x):
        return op(x + 1, 0.5).sin() + op(x)

    run = compiled(f, dynamic=dynamic, fullgraph=True)
    for shape in [(4, 6), (5, 9)][: 1 + dynamic]:
        x = randn(*shape, dtype=dtype, requires_grad=True)
        assert_like_eager(f, x, run=run, tolerance=1e-5 if dtype is torch.float32 else 0.03)
    assert [len(graph.regions) for graph in reports()] == [1, 1]


def test_a_lowering_may_reduce_move_and_give_several_results(randn):
    def halves(x, shift, bias=None, *, dtype):
        pairs = x.reshape(len(x), -1, 2)
        return pairs.sum(2)[:, :1] + shift, x.amax(0).to(dtype)

    op = custom(
        "(Tensor x, SymInt shift, Tensor? bias=None, *, ScalarType dtype) -> (Tensor, Tensor)",
        halves,
    )
    root = define_function("root", lambda x: abs(x) ** 0.5, "sqrt{f}(fabs{f}({0}))")

    @register_lowering(op)
    def _(fd, x, shift, bias, *, dtype):
        assert bias is None and dtype is DataType.Double
        sums = fd.ops.sum(fd.ops.reshape(x, [x.size(0), -1, 2]), [2])
        first = fd.ops.slice(sums, [0, 0], [x.size(0), 1])
        return first + shift * root(fd.define_scalar(1.0)), fd.ops.cast(x.max([0]), dtype)

    def f(x):
        return op(x.cos(), 3 - len(x), dtype=torch.float64)

    run = compiled(f, dynamic=True, fullgraph=True)
    for shape in [(4, 6), (7, 10)]:
        assert_like_eager(f, randn(*shape), run=run)


@pytest.mark.parametrize("op", [aten.sin, aten.softplus.default, aten.digamma.default], ids=str)
def test_it_replaces_what_was_done_with_an_aten_op_before(randn, op):
    """One has a lowering, one a decomposition, and one neither."""
    x = randn(6).abs()
    torch.testing.assert_close(compiled(lambda x: op(x) + 1)(x), op(x) + 1)
    register_lowering(op)(lambda fd, x: x * 3)
    torch.testing.assert_close(compiled(lambda x: op(x) + 1)(x), x * 3 + 1)
    assert unfused() == []


def test_a_lowering_may_decline(randn):
    op = scaled_tanh()
    register_lowering(op)(lambda fd, x, scale: NotImplemented)
    register_lowering(aten.gelu.default)(lambda fd, x, approximate: NotImplemented)
    x = randn(6)
    torch.testing.assert_close(compiled(lambda x: F.gelu(op(x)))(x), F.gelu(op(x)))
    assert [entry.reason for entry in reports()[0].unfused] == [
        "its registered lowering declines it"
    ]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("lowering", "complaint"),
    [
        (lambda fd, x, scale: x.sum([1], True), r"it gave shape \[.*, 1\], but the op gives"),
        (lambda fd, x, scale: x.permute([1, 0]), "it gave shape"),
        (lambda fd, x, scale: x > 0, "it gave dtype Bool, but the op gives Float"),
        (lambda fd, x, scale: (x, x), "it gave 2 results, but the op gives 1"),
        (lambda fd, x, scale: None, "expected a Tensor of this fusion, got NoneType"),
        (lambda fd, x, scale: x.sum([2]), "sum: dim 2 is out of range.*test_register_lowering.py"),
        (lambda fd: None, "takes 1 positional argument"),
    ],
)
def test_a_wrong_lowering_fails_the_compile(lowering, complaint, dynamic):
    op = scaled_tanh()
    register_lowering(op)(lowering)
    with pytest.raises(Exception, match=f"the lowering of lowered.op.* failed: .*{complaint}"):
        compiled(lambda x: op(x) + 1, dynamic=dynamic)(torch.randn(4, 6))


@pytest.mark.parametrize(
    ("op", "error", "complaint"),
    [
        (torch.sin, TypeError, "takes an op of torch.ops"),
        (aten.add_.Tensor, FusionError, "changes or views an argument"),
        (aten.permute, FusionError, "changes or views an argument"),
        (aten.equal.default, FusionError, "must return tensors"),
        (aten.square.default, FusionError, "takes it apart"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_some_ops_can_have_no_lowering(op, error, complaint):
    with pytest.raises(error, match=complaint):
        register_lowering(op)


def test_a_registration_may_be_repeated_but_not_changed():
    for _ in range(2):
        register_lowering(aten.sin.default)(lambda fd, x: x * 2)
    with pytest.raises(FusionError, match="default already has a registered lowering"):
        register_lowering(aten.sin)(lambda fd, x: x * 3)
