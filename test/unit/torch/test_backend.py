"""Whole models, and what torch expects of any backend."""

import copy
import io
import tempfile

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled, relative_error, torch_device, unfused
from support.torch_models import ConvNet, Transformer
from torch.utils.checkpoint import checkpoint

from fusermlir import FusionError
from fusermlir.passes.iter_domain.schedule_scan import ScheduleScan
from fusermlir.torch import reports
from fusermlir.torch.rewrite import padding
from fusermlir.torch.run import progress


@pytest.fixture
def place(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return torch_device(device)


def test_found_by_name():
    torch.testing.assert_close(
        torch.compile(lambda x: x + 1, backend="fusermlir")(torch.ones(2)), torch.full((2,), 2.0)
    )
    assert reports()[-1].regions == (("add",),)


def test_transformer(place):
    ids = torch.randint(37, (2, 8), device=place)
    assert_like_eager(Transformer(layers=3).to(place), ids, tolerance=2e-4)
    for graph in reports():
        assert graph.distinct < len(graph.regions)


def test_transformer_under_autocast_with_logits_unused(place):
    model, ids = Transformer(layers=1).to(place), torch.randint(37, (2, 8), device=place)
    results = []
    for run in (compiled(model), model):
        with torch.autocast(place, torch.bfloat16):
            loss, logits = run(ids)
        assert logits.dtype is torch.bfloat16
        results.append((loss, *torch.autograd.grad(loss, model.parameters())))
    assert relative_error(results[0][1:], results[1][1:]) < 0.02
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0.01, atol=0)
    assert unfused() == []


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutional_model(place, layout):
    model = ConvNet().to(place, memory_format=layout)
    images = torch.randn(4, 3, 8, 8, device=place).contiguous(memory_format=layout)
    twin = copy.deepcopy(model)
    twin(images), twin(images)
    assert_like_eager(model, images, tolerance=2e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())  # running statistics


def test_misaligned_products_are_padded(place, monkeypatch):
    monkeypatch.setattr(padding, "_SECONDS_SAVED_A_MULTIPLY", 1.0)  # as if they were large
    layer = torch.nn.Linear(12, 21).to(place, torch.bfloat16)
    x = torch.randn(2, 5, 12, device=place, dtype=torch.bfloat16, requires_grad=True)
    inputs = x, layer.weight, layer.bias
    assert_like_eager(lambda *inputs: F.linear(*inputs).tanh(), *inputs, tolerance=0.03)
    for graph in reports():
        assert any("constant_pad_nd" in ops for ops in graph.regions)


def test_dynamic_shapes(place):
    def f(x, weight):
        rows = F.layer_norm(x, x.shape[-1:], weight).flatten(0, 1)
        return torch.cat([rows[1:], rows[-1:] / x.shape[0]]).softmax(-1), x.shape[1] * x.mean(1)

    run = compiled(f, dynamic=True)
    for shape in [(2, 3, 8), (5, 7, 12), (3, 4, 9)]:
        x = torch.randn(shape, device=place, requires_grad=True)
        weight = torch.randn(shape[-1], device=place, requires_grad=True)
        assert_like_eager(f, x, weight, run=run, tolerance=1e-5)
    assert [graph.kind for graph in reports()] == ["forward", "backward"]


def test_running_statistics_with_a_dynamic_batch(place):
    def f(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    run = compiled(f, dynamic=True)
    for rows in (3, 6):
        inputs = (
            torch.randn(rows, 4, device=place),
            *(torch.rand(4, device=place) for _ in range(2)),
        )
        assert_like_eager(f, *inputs, run=run, tolerance=1e-5)
    assert [len(graph.regions) for graph in reports()] == [1]


def test_inputs_change_after_every_read(place):
    def f(x, y, counter):
        old = x * 2
        product = x @ y
        x.add_(y.t())
        y[1:].mul_(3)
        counter += 1
        return product @ product + old, x

    x, y = torch.randn(2, 4, 4, device=place).unbind()
    assert_like_eager(f, x.clone(), y.clone(), torch.tensor(4, device=place), tolerance=1e-5)


def test_outputs_share_memory_just_where_eager_does(place):
    def f(x):
        y = x + 1
        return (
            y,
            y.t(),
            y.clone(),
            x[1:],
            x.clone(),
            x * 1,
            torch.zeros_like(x),
            torch.zeros_like(x),
        )

    x = torch.randn(4, 4, device=place)
    sharing = []
    for outputs in (compiled(f)(x), f(x)):
        addresses = [y.untyped_storage().data_ptr() for y in (x, *outputs)]
        sharing.append([addresses.index(address) for address in addresses])
    assert sharing[0] == sharing[1]


def test_torchs_own_views_see_a_clone_and_not_its_source(place):
    def f(x):
        return x.clone().diagonal(), x[1:].clone().as_strided((2, 2), (1, 2), 0) + 1

    x = torch.randn(4, 4, device=place)
    found = compiled(f)(x)
    torch.testing.assert_close(found, f(x))
    assert found[0].untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    "f",
    [F.cross_entropy, lambda x, at: F.embedding(at, x), lambda x, at: x.index_select(0, at)],
)
def test_a_negative_index_is_refused_where_eager_refuses_it(f):
    with pytest.raises(FusionError, match="out of range"):
        compiled(f)(torch.randn(2, 3), torch.tensor([1, -1]))


@pytest.mark.parametrize(("dynamic", "axis"), [(False, "extent 5"), (True, "run-time extent")])
def test_a_bad_index_names_its_axis_in_the_users_terms(dynamic, axis):
    with pytest.raises(FusionError, match=f"out of range for an axis of {axis}"):
        compiled(lambda x, at: x[at] + 1, dynamic=dynamic)(torch.randn(5, 3), torch.tensor([1, 7]))


def test_only_matrix_work_is_said_to_be_a_librarys(place):
    x = torch.rand(4, 4, device=place)
    left = ["digamma", "igamma"]
    assert_like_eager(lambda x: (x.igamma(x) @ x[0]).digamma(), x, left=left, tolerance=1e-4)


def test_unused_outputs_get_no_gradient_of_zeros(place):
    run = compiled(lambda x: (x.sin(), x.exp()))
    x = torch.randn(8, device=place, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(run(x)[0].sum(), x)[0], x.cos())
    assert "zeros" in reports()[-1].regions[0]
    torch.testing.assert_close(torch.autograd.grad(sum(run(x)).sum(), x)[0], x.cos() + x.exp())
    assert "zeros" not in reports()[-1].regions[0]


def test_loss_saves_nothing_large_but_the_logits(place):
    logits = torch.randn(4, 50, device=place, dtype=torch.bfloat16, requires_grad=True)
    run = compiled(lambda x, labels: F.cross_entropy(x.float(), labels))
    loss = run(logits, torch.tensor([1, 2, 3, 49], device=place))
    large = [x for x in loss.grad_fn.saved_tensors if x.numel() > 4]
    assert [x.data_ptr() for x in large] == [logits.data_ptr()]


def test_checkpointed_dropout_is_drawn_alike(place):
    run = compiled(lambda x: checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False))
    x = torch.ones(256, device=place, requires_grad=True)
    y = run(x)
    assert 0 < y.count_nonzero() < 256
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.parametrize("foreach", [True, False])
def test_optimizer_step_is_in_place(place, foreach):
    def train(wrap):
        torch.manual_seed(0)
        weights = [torch.randn(n, device=place, requires_grad=True) for n in ((3, 4), (5,), (3, 4))]
        adamw = torch.optim.AdamW(weights, lr=0.1, foreach=foreach)

        def step():
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=foreach)
            adamw.step()

        run, addresses = wrap(step), [weight.data_ptr() for weight in weights]
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            run()
        assert addresses == [weight.data_ptr() for weight in weights]
        return weights, [weight.grad for weight in weights]

    torch.testing.assert_close(train(compiled), train(lambda step: step), rtol=1e-4, atol=1e-5)
    assert unfused() == []
    assert {len(graph.regions) for graph in reports()} == {1}


def test_ops_without_a_lowering_stay_with_torch(place, capsys):
    def f(x):
        return (
            torch.fft.fft((x * 2).mode().values * x).abs()
            + x.view(torch.int32).unfold(0, 1, 1)[:, 0] % 2
        )

    x = torch.randn(8, device=place)
    assert_like_eager(f, x, left=["_fft_r2c", "mode"], options={"report": True})
    printed = capsys.readouterr().err
    assert f"mode: it has no lowering (first at {__file__}:" in printed


def test_a_compiler_bug_is_a_warning_and_costs_one_region(place, monkeypatch, tmp_path):
    def crash(self, program):
        assert "erfinv" not in program.title.data

    def f(x):
        return (x.mul_(0.1).erfinv() @ x).tanh()

    monkeypatch.setattr(ScheduleScan, "run", crash)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.warns(UserWarning, match="compiler bug in schedule-scan.*fuser-opt"):
        assert_like_eager(f, torch.randn(4, 4, device=place), left=["copy_", "erfinv", "mul"])
    assert reports()[0].regions == (("tanh",),)
    assert len(list(tmp_path.glob("*.mlir"))) == 1


@pytest.mark.parametrize("reads_old_value", [False, True])
def test_a_part_of_a_large_input_changes_without_a_copy(place, reads_old_value):
    def f(keys, values, new, at):
        old = keys[:, 3] * 2 if reads_old_value else 0
        keys.index_copy_(1, at, new + 1)
        values[:, 3:4] = new * 2
        return keys[:, :5] + values[:, :5], old + new

    keys, values = (torch.randn(2, 1 << 10, 136, device=place) for _ in range(2))
    inputs = keys, values, torch.randn(2, 1, 136, device=place), torch.tensor([3], device=place)
    assert_like_eager(f, *inputs, left=["copy_", *["index_put_"] * reads_old_value])


def _causal(length, device):
    positions = torch.arange(length, device=device)
    return positions[:, None] >= positions


def _changed_in_place(length, device):
    mask = _causal(length, device)
    mask[-1, 0] = False
    return mask


def _changed_by(change):
    def make(length, device):
        mask = torch.zeros(1, length, device=device)
        change(mask, torch.arange(2.0 * length, device=device).view(2, length))
        return mask

    return make


@pytest.mark.parametrize(
    ("make", "dropped"),
    [
        (_causal, True),
        (lambda n, device: torch.full((1, 1, n, n), -torch.inf, device=device).triu(1), True),
        (lambda n, device: torch.ones(1, n, dtype=torch.bool, device=device), True),
        (lambda n, device: _causal(n, device).t().contiguous(), False),
        (lambda n, device: _causal(n, device).float(), False),
        (lambda n, device: _causal(n, device) | (torch.rand(n, n, device=device) > 2), False),
        (lambda n, device: _causal(n, device) & torch.ones(n, device=device).bool(), True),
        (_changed_in_place, False),
        (_changed_by(lambda mask, x: mask.data.add_(x[0])), False),
        (_changed_by(lambda mask, x: torch._foreach_add_([mask], [x[:1]])), False),
        (_changed_by(lambda mask, x: F.batch_norm(x, mask[0], x[0] + 1, training=True)), False),
    ],
)
def test_a_mask_is_dropped_only_if_it_is_known(place, make, dropped):
    def f(x):
        return F.scaled_dot_product_attention(x, x, x, make(x.shape[2], x.device)).relu()

    assert_like_eager(f, torch.randn(2, 8, 2, 8, device=place).transpose(1, 2), tolerance=1e-5)
    assert (reports()[0].regions == (("relu",),)) == dropped


def test_equal_gradients_have_memory_of_their_own(place):
    biases = [torch.zeros(4, device=place, requires_grad=True) for _ in range(2)]
    x = torch.randn(3, 4, device=place)
    compiled(lambda a, b: (x + a + b).sin().sum())(*biases).backward()
    biases[0].grad.zero_()
    torch.testing.assert_close(biases[1].grad, x.cos().sum(0))


@pytest.mark.gpu
def test_host_tensors_beside_gpu_ones():
    def f(x, scale):
        return x * (scale + 1), torch.arange(5, device=x.device) * 2

    assert_like_eager(f, torch.randn(8, device="cuda"), torch.tensor(2.0), left=["add"])


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(progress.sys, "stderr", stream)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    with progress.progress_line("the graph") as show:
        show(1, 3)
    expected = "\r\x1b[Kfusermlir: compiling the graph, 1 of 3 fusions\r\x1b[K"
    assert stream.getvalue() == (expected if terminal else "")
