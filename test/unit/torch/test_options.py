"""Modes and options, ours and Inductor's, and compiling ahead of time."""

import warnings

import pytest
import torch
from support.torch_backend import assert_like_eager, compiled
from torch.testing import assert_close

from fusermlir import FusionError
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
    ],
)
def test_inductors_options_with_a_counterpart(normal, theirs, ours):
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
def test_what_aot_compile_gives_cannot_be_saved(tmp_path):
    run = compiled(_wave, fullgraph=True).aot_compile(((torch.ones(4),), {}))
    with pytest.raises(FusionError, match="cannot be saved"):
        run.save_compiled_function(str(tmp_path / "wave"))
