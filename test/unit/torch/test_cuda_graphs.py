"""Graphs are replayed where that is right, and say why where it is not."""

import copy
from unittest import mock

import pytest
import torch
from support.torch_backend import compiled, relative_error, torch_device, unfused
from support.torch_models import ConvNet

from fusermlir.index import var
from fusermlir.torch import reports
from fusermlir.torch.graph import Graph, Layout, Node, Role
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run import capturing, cuda_graphs

_state = {"step": 0, "is_captured": False, "waits": False}


@torch.library.custom_op("replays::add_step", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def add_step(x: torch.Tensor) -> torch.Tensor:
    assert not _state["is_captured"]
    return x + _state["step"]


@torch.library.custom_op("replays::add_first", mutates_args=())
def add_first(x: torch.Tensor) -> torch.Tensor:
    assert not _state["is_captured"]
    _state["waits"] = True
    return x + x.flatten()[0].item()


add_step.register_fake(torch.empty_like)
add_step.register_autograd(lambda _, grad: grad.clone())
add_first.register_fake(torch.empty_like)


@pytest.fixture
def trees(device, monkeypatch):
    """Without a GPU, a stand-in holds the pieces to what a replay would demand of them."""

    def in_trees(run, first, static, options):
        addresses, shapes = [first[at].data_ptr() for at in static], {}

        def replay(arguments):
            assert [arguments[at].data_ptr() for at in static] == addresses
            sizes = tuple(x for x in arguments if type(x) is int)
            given = [x.shape for x in arguments if type(x) is not int]
            assert shapes.setdefault(sizes, given) == given
            copies = [
                x if at in static or type(x) is int else x.clone() for at, x in enumerate(arguments)
            ]
            with mock.patch.dict(_state, is_captured=True):
                outputs = run(copies)
            assert all(isinstance(x, torch.Tensor) for x in outputs)
            return outputs

        return replay

    def watched(run, inputs):
        _state["waits"] = False
        return run(inputs), _state["waits"]

    if device == "sim":
        monkeypatch.setattr(capturing, "_GPU", "cpu")
        monkeypatch.setattr(cuda_graphs, "_in_trees", in_trees)
        monkeypatch.setattr(cuda_graphs, "_watched", watched)
        monkeypatch.setattr(cuda_graphs, "_announce_backward", lambda _: None)


def notes():
    return [note for report in reports() for note in report.notes]


def test_training(device, trees, monkeypatch):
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
    assert notes() == ["run as a CUDA graph"] * 2


def test_host_tensors_are_not_captured():
    compiled(lambda x: x @ x + 1, mode="reduce-overhead")(torch.ones(2, 2))
    assert notes() == ["not run as a CUDA graph: not all of its tensors are on one GPU"]


def _two_layers(between):
    def f(x, w):
        return (between((x @ w).tanh() * x.shape[0] ** -0.5) @ w).sin()

    return f


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_is_cut_around_an_op_that_needs_the_host(normal, trees, dynamic):
    f, w = _two_layers(add_step), torch.nn.Parameter(normal(8, 8) / 4)
    run = compiled(f, mode="reduce-overhead", dynamic=dynamic)
    for step in range(8):
        _state["step"], x = step / 8, normal(4 + step % 2 * dynamic, 8)
        found, expected = (torch.autograd.grad(g(x, w).sum(), w)[0].clone() for g in (run, f))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    cut = "run as 2 CUDA graphs, and in part without: replays.add_step needs the host"
    assert notes() == [cut, "run as a CUDA graph"]


@pytest.mark.parametrize(("maker", "is_captured"), [("scalar_tensor", True), ("rand", False)])
def test_a_host_scalar_is_captured_if_only_sizes_decide_it(maker, is_captured):
    aten, on_host = torch.ops.aten, Layout(torch.float32, torch.device("cpu"), (), (), ())
    on_gpu = on_host._replace(device=torch.device("cuda", 0))
    scale = Node("scale", Role.TORCH, getattr(aten, maker).default, (var("n"),), layout=on_host)
    x = Node("x", Role.INPUT, layout=on_gpu)
    y = Node("y", Role.CHEAP, aten.mul.Tensor, (x, scale), layout=on_gpu)
    moved = Node("moved", Role.TORCH, aten._to_copy.default, (scale,), layout=on_gpu)
    scale.reason = moved.reason = "it is not all on the GPU"
    region = Region(on_gpu.device, [x, scale], [y], [y])
    graph = Graph([x], [scale, y, moved], [y, moved], 2, {}, {})
    found = capturing.divide(graph, [scale, region], (), ())
    assert found.groups == ([[region]] if is_captured else [scale, region])
    assert capturing.divide(graph, [scale, moved], (), ()).groups[-1] is moved


def _masked_sum(y):
    return y + y[y > 0].square().sum()


@pytest.mark.parametrize(
    ("between", "why"),
    [
        (add_first, "replays.add_first waits for the GPU"),
        (lambda y: y + y.argmax().item() / 32, "_local_scalar_dense needs the host"),
        (_masked_sum, "index needs the host; a size or a number depends on data"),
    ],
)
def test_what_depends_on_data_runs_at_every_call(normal, trees, between, why):
    f, w = _two_layers(between), normal(8, 8) / 4
    run = compiled(f, mode="reduce-overhead", fullgraph=True)
    for _ in range(6):
        x = normal(4, 8)
        torch.testing.assert_close(run(x, w), f(x, w), rtol=1e-4, atol=1e-4)
    assert notes()[0].startswith(f"run as 2 CUDA graphs, and in part without: {why}")


def test_an_input_that_moves_is_changed_outside(normal, trees):
    def f(x, w, total):
        total += (x @ w).tanh() @ w
        return total @ w

    run, w = compiled(f, mode="reduce-overhead"), normal(8, 8) / 4
    for _ in range(4):
        x, total = normal(4, 8), normal(4, 8)
        twin = total.clone()
        torch.testing.assert_close((run(x, w, total), total), (f(x, w, twin), twin))
    why = "it changes an input that is no parameter or buffer"
    assert notes() == [f"run as 1 CUDA graph, and in part without: {why}"]


@pytest.mark.gpu
def test_all_graphs_share_one_pool_that_stops_growing():
    f, w = _two_layers(add_step), torch.nn.Parameter(torch.randn(256, 256, device="cuda"))
    run, reserved = compiled(f, mode="reduce-overhead", dynamic=True), []
    before = {tuple(part["segment_pool_id"]) for part in torch.cuda.memory_snapshot()}
    for step in range(60):
        w.grad = None
        run(torch.randn(64 * (2 + step % 3), 256, device="cuda"), w).sum().backward()
        reserved.append(torch.cuda.memory_reserved())
    pools = {tuple(part["segment_pool_id"]) for part in torch.cuda.memory_snapshot()}
    assert len(pools - before - {(0, 0)}) == 1 and reserved[20] == reserved[-1]


def test_a_cache_changes_in_a_cuda_graph(normal, trees):
    def f(cache, new, at):
        cache.index_copy_(0, at, new * 2)
        return cache.sum(0)

    twin = (cache := normal(16, 8)).clone()
    torch._dynamo.mark_static_address(cache)
    run = compiled(f, mode="reduce-overhead")
    for step in range(4):
        new, at = normal(1, 8), torch.tensor([step], device=cache.device)
        torch.testing.assert_close(run(cache, new, at), f(twin, new, at))
    assert (unfused(), reports()[0].notes) == ([], ("run as a CUDA graph",))


def test_a_single_launch_is_not_worth_a_cuda_graph(normal):
    run, x = compiled(lambda x: add_step(x * 2), mode="reduce-overhead"), normal(8)
    for step in range(5):
        _state["step"] = step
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
