"""Modes and options, ours and Inductor's, and compiling ahead of time."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.saving import forbid_compiling
from support.torch_backend import assert_like_eager, compiled, fused
from torch.testing import assert_close

from fusermlir import FusionError
from fusermlir.runtime.cache import versions
from fusermlir.torch.options import Options

needs_aot_compile = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")


@pytest.mark.parametrize(
    ("mode", "cuda_graphs", "tune"),
    [
        ("default", False, False),
        ("reduce-overhead", True, False),
        ("max-autotune", True, True),
        ("max-autotune-no-cudagraphs", False, True),
    ],
)
def test_inductors_modes(normal, mode, cuda_graphs, tune):
    options = Options.of(mode, None)
    assert (options.cuda_graphs, options.settings.tune) == (cuda_graphs, tune)
    assert_like_eager(lambda x: x * 2 + 1, normal(4), mode=mode)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"triton.cudagraphs": True}, {"cuda_graphs": True}),
        ({"layout_optimization": False}, {"channels_last": False}),
        ({"shape-padding": False}, {"pad_matmuls": False}),
        ({"max_autotune": True}, {"tune": True}),
        ({"coordinate_descent_tuning": True, "max_autotune": False}, {"tune": True}),
        ({"fx_graph_cache": False}, {"cache": False}),
        ({"force_disable_caches": True}, {"cache": False}),
    ],
)
def test_inductors_options_with_a_counterpart(normal, theirs, ours, graph_cache):
    assert Options.of(None, theirs) == Options.of(None, ours) != Options.of(None, {})
    assert_like_eager(lambda x: x * 2 + 1, normal(4), options=theirs)


def test_inductors_other_options_get_one_warning(normal):
    run = compiled(lambda x: x * 2 + 1, options={"epilogue_fusion": True})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (normal(4), normal(2, 2)):
            assert_close(run(x), x * 2 + 1)
    ours = [str(warning.message) for warning in caught if "fusermlir" in str(warning.message)]
    assert ours == ["fusermlir ignores these options of Inductor's: epilogue_fusion"]


def test_each_mode_and_option_of_inductors_is_accepted():
    for mode in torch._inductor.list_mode_options():
        Options.of(mode, None)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="ignores these options") as caught:
        for _ in range(2):
            Options.of(None, torch._inductor.config.get_config_copy())
    assert len(caught) == 1


def _noisy(x, w):
    y = F.dropout(x @ w, 0.3) + torch.randn_like(x) * torch.rand(8, device=x.device)
    torch.rand(3, device=x.device)  # unused, but it moves the generator on
    kept = torch.empty_like(y.T).bernoulli_(0.5).T * torch.randint(9, y.shape, device=x.device)
    return F.dropout2d((y * kept)[None, None]) + F.dropout(y.T, 0.5).T + x.clone().normal_()


@pytest.mark.parametrize("as_option", [True, False])
def test_fallback_random_gives_eagers_values(normal, as_option):
    x, w = normal(8, 8), normal(8, 8, requires_grad=True)
    results = []
    for run in (_noisy, compiled(_noisy, options={"fallback_random": True} if as_option else {})):
        torch.manual_seed(1)
        with torch._inductor.config.patch(fallback_random=not as_option):
            y = run(x, w) + run(x, w)
        results.append((y, torch.autograd.grad(y.sum(), w), torch.rand(2, device=x.device)))
    assert_close(*results)
    assert "mul" in fused()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"options": {"fast": True}}, "unknown option 'fast'"),
        ({"options": {"report": "yes"}}, "must be True or False"),
        ({"mode": "fastest"}, "unknown mode"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(Exception, match=complaint):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


def _wave(x):
    return x.sin() * 2, x.cos()


@needs_aot_compile
@pytest.mark.parametrize("trains", [False, True])
def test_aot_compile(normal, trains):
    example, x = (normal(4, requires_grad=trains) for _ in range(2))
    run = compiled(_wave, fullgraph=True).aot_compile(((example,), {}))
    assert_like_eager(_wave, x, run=run)


@needs_aot_compile
@pytest.mark.parametrize("trains", [False, True])
def test_what_aot_compile_saves_needs_no_compiler(normal, trains, tmp_path, monkeypatch):
    example, x = (normal(4, requires_grad=trains) for _ in range(2))
    run = compiled(_wave, fullgraph=True).aot_compile(((example,), {}))
    run.save_compiled_function(str(tmp_path / "wave"))
    forbid_compiling(monkeypatch)
    with open(tmp_path / "wave", "rb") as file:
        assert_like_eager(_wave, x, run=torch.compiler.load_compiled_function(file))
    monkeypatch.setattr(versions, "source", lambda: "another")
    with open(tmp_path / "wave", "rb") as file, pytest.raises(FusionError, match="another version"):
        torch.compiler.load_compiled_function(file)
