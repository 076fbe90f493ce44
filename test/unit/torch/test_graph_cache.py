"""A graph from the disk cache is not traced again, and is never one made for something else."""

import contextlib
import copy
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled
from support.torch_models import ConvNet
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fusermlir.torch import ahead_of_time, compiler, register_lowering, reports
from fusermlir.torch import compiled as cuts
from fusermlir.torch.cache import entries
from fusermlir.torch.lower.table import REGISTERED

HIT = "read from the disk cache"
pytestmark = pytest.mark.usefixtures("graph_cache")


@contextlib.contextmanager
def no_tracing():
    with (
        mock.patch.object(compiler, "aot_autograd", side_effect=AssertionError("it traced")),
        mock.patch.object(cuts, "partition", side_effect=AssertionError("it partitioned")),
    ):
        yield


def remarks():
    return [report.cache for report in reports()]


def graph_entries(folder):
    return [path for path in folder.rglob("*-*") if b"fusermlir.torch" in path.read_bytes()]


def _layer(x, w):
    return F.gelu(x @ w).softmax(-1), x.view(-1)[1:]


def _updates(x, cache):
    cache[1] = x[0] * torch.tensor([2.0], device=x.device)
    return cache.sum(0)


def _checkpointed(x, w):
    return checkpoint(lambda x: (x @ w).tanh() * x, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "trains"), [(_layer, True), (_updates, False), (_checkpointed, True)]
)
def test_a_second_compile_traces_and_partitions_nothing(normal, function, trains):
    inputs = normal(4, 4, requires_grad=trains), normal(4, 4, requires_grad=trains)
    assert_like_eager(function, *inputs)
    before = [(report.regions, report.unfused) for report in reports()]
    assert not any(remarks())
    with no_tracing():
        assert_like_eager(function, *inputs)
    assert remarks() == [HIT] * (1 + trains)
    assert [(report.regions, report.unfused) for report in reports()] == before


def test_functions_that_one_factory_made_get_code_of_their_own(normal):
    def f(x):
        y = pool(x, 2)
        return y * 2

    for pool in (F.max_pool2d, F.adaptive_max_pool2d, F.max_pool3d):  # noqa: B007
        assert_like_eager(f, normal(2, 3, 8, 8))
        assert remarks() == [None]


def test_torch_need_not_have_the_switch_that_forces_its_cache(normal, monkeypatch):
    """Torch 2.10 lacks it, and is the last release that PyPI has for CUDA 12."""
    config, switches = torch._functorch.config, set()

    def patch(changes):
        switches.update(changes)
        return config.patch(changes)

    monkeypatch.setattr(ahead_of_time, "aot_config", SimpleNamespace())
    monkeypatch.setattr(entries, "aot_config", SimpleNamespace(patch=patch))
    for expected in (None, HIT):
        assert_like_eager(lambda x: x.sin() * 2, normal(4))
        assert remarks() == [expected]
    assert switches and "force_autograd_cache" not in switches


def test_a_model_trains_alike_from_the_cache(normal, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    images = normal(2, 3, 8, 8)
    models = [first := ConvNet().to(images.device), copy.deepcopy(first)]
    for model, context in zip(models, (contextlib.nullcontext(), no_tracing()), strict=True):
        with context:
            compiled(model)(images)[0].square().sum().backward()
    found = [(model.state_dict(), [p.grad for p in model.parameters()]) for model in models]
    assert_close(*found, rtol=0, atol=0)


def test_other_gradients_than_the_first_process_took(normal):
    def f(x):
        return x.sin(), x.exp()

    x = normal(4, requires_grad=True)
    compiled(f)(x)
    for expected in ([HIT, None, None], [HIT] * 3):
        outputs = compiled(f)(x)
        for y, slope in zip(outputs, (x.cos(), x.exp()), strict=True):
            assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], slope)
        assert remarks() == expected


def test_compiled_autograd_finds_the_backward_graph(normal):
    x = normal(4, requires_grad=True)
    for _ in range(2):
        x.grad, y = None, compiled(lambda x: x.sin().sum())(x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            y.backward()
        assert_close(x.grad, x.cos())
    assert remarks()[0] == HIT


def test_what_a_trace_assumed_of_sizes_is_guarded_again(normal):
    def f(x):
        return x[:5] * 2  # only the trace asks whether there are 5

    def g(x):
        return F.max_pool1d(x[None, None], 2, ceil_mode=True).reshape(-1)

    for function in (f, g):
        for first in (8, 8, 3):
            run = compiled(function, dynamic=True)
            for x in map(normal, (first, 3, 9, 2)):
                assert_close(run(x), function(x))
        assert set(remarks()) == {HIT}


def _attend(x, scale=2):
    return F.scaled_dot_product_attention(x @ x, x, x) * scale


@pytest.mark.parametrize(
    "change",
    [
        {"x": lambda x: x.double()},
        {"x": lambda x: x.mT},
        {"x": lambda x: x.requires_grad_()},
        {"scale": 2.0},
        {"context": lambda x: torch.autocast(x.device.type, torch.bfloat16)},
        {"context": lambda x: sdpa_kernel(SDPBackend.MATH)},
        {"context": lambda x: torch._functorch.config.patch(activation_memory_budget=0.5)},
        {"context": lambda x: mock.patch.object(torch, "__version__", "2.99")},
        {"options": {"tune": True}},
        {"options": {"fallback_random": True}},
    ],
)
def test_what_could_change_the_code_changes_the_key(normal, change):
    def key(x=lambda x: x, scale=2, context=contextlib.nullcontext, options=None):
        def backend(module, examples):
            keys.append(compiler.key_of(module, examples, compiler.Options.of(None, options)))
            return module.forward

        torch.compiler.reset()
        with context(given := x(normal(1, 1, 8, 8))):
            torch.compile(_attend, backend=backend)(given, scale)

    keys = []
    key(), key(), key(**change)
    assert keys[0] == keys[1] != keys[2]


def test_inputs_that_share_memory_get_code_of_their_own(normal):
    def f(a, b):
        a.add_(1)
        return b * 2

    compiled(f)(normal(4), normal(4))
    x = normal(4)
    expected = (x + 1) * 2
    assert_close(compiled(f)(x, x.view(4)), expected)
    assert HIT not in remarks()


@torch.library.custom_op("test_graph_cache::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)
double.register_autograd(lambda _, grad: grad * 2)


def test_a_users_lowering_is_never_stale(normal):
    def run(factor):
        with mock.patch.dict(REGISTERED):
            if factor:
                register_lowering(double)(lambda fd, x: x * factor)
            return compiled(lambda x: double(x) + 1)(x), remarks()

    x = normal(4)
    for factor, remark in ((None, None), (None, HIT), (3, None), (4, HIT)):
        found, said = run(factor)
        assert_close(found, x * (factor or 2) + 1)
        assert said == [remark]


def test_a_users_passes_run_again(normal):
    def passes(default):
        calls.append(len(default))
        return default

    calls, x = [], normal(4)
    for options in ({}, {"passes": passes}):
        assert_close(compiled(torch.sin, options=options)(x), x.sin())
    assert remarks() == [HIT] and calls


@torch.compiler.allow_in_graph
def _unseen(x):
    return x * 2


@pytest.mark.parametrize(
    ("function", "why"),
    [(double, "the Python of test_graph_cache.double.default's gradient"), (_unseen, "_unseen")],
)
def test_python_that_a_trace_runs_keeps_a_graph_out(normal, graph_cache, function, why):
    compiled(lambda x: function(x) + 1)(normal(4, requires_grad=True))
    assert remarks()[0].startswith("not cached") and why in remarks()[0]
    assert not graph_entries(graph_cache)


def test_damage_and_a_full_disk_cost_a_recompile(normal, graph_cache):
    def f(x):
        return x.sin() * 2

    def run():
        assert_close(compiled(f)(x), f(x))
        return remarks()

    x = normal(4)
    with mock.patch.object(os, "replace", side_effect=OSError(28, "No space left on device")):
        assert run() == [None]
    assert run() == [None]
    (path,) = graph_entries(graph_cache)
    for damage in (lambda data: data[:-9], lambda data: data.replace(b"sin", b"cos")):
        path.write_bytes(damage(path.read_bytes()))
        assert (run(), run()) == ([None], [HIT])
    assert compiled(f, options={"cache": False})(x) is not None and remarks() == [None]
