"""Files that torch-mlir 20261001 wrote, with `output_type="linalg-on-tensors"`, against NumPy."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.fuser_opt import fuser_opt

from fusermlir import FusionError, load

FILES = Path(__file__).parent / "torch_mlir"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weights(*shape):
    """Those that the exported modules were given."""
    return np.sin(np.arange(math.prod(shape))).astype(np.float32).reshape(shape)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def linear(x):
    return x @ weights(7, 12).T + weights(7)


def convolution(x):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    y = np.einsum("nchwij,fcij->nfhw", windows, weights(4, 3, 3, 3)) + weights(4, 1, 1)
    return np.maximum(y, 0).reshape(2, 4, 3, 2, 3, 2).max((3, 5))


CASES = {
    "softmax": (softmax, normal(7, 33)),
    "softmax_generic": (softmax, normal(7, 33)),
    "layer_norm": (layer_norm, normal(2, 3, 12), normal(12), weights(12)),
    "gelu": (lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2, normal(3, 5)),
    "linear": (linear, normal(9, 12)),
    "convolution": (convolution, normal(2, 3, 6, 6)),
    "attention": (
        lambda q, k, v: softmax(q @ k.swapaxes(-1, -2) / 3) @ v,
        *normal(3, 2, 3, 5, 8),
    ),
    "cross_entropy": (
        lambda x, labels: -np.log(softmax(x))[range(5), labels].mean(),
        *(normal(5, 12), np.array([3, 0, 11, 3, 7])),
    ),
    "embedding": (lambda index, table: table[index], np.array([[4, 0], [1, 4]]), normal(5, 6)),
    "add_column": (np.add, normal(3, 4), normal(3, 1)),
    "argmax": (lambda x: (x.argmax(1), x.min(0)), normal(6, 9).round()),
    "cat": (lambda x, y: np.hstack([x, y * 2])[:, 1::2], normal(3, 5), normal(3, 4)),
    "pad": (
        lambda x: np.roll(np.pad(x, [(0, 0), (1, 2)], constant_values=3)[:, ::-1], 2, 1),
        normal(3, 5),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_results(name, device):
    reference, *inputs = CASES[name]
    wanted = reference(*inputs)
    results = load(FILES / f"{name}.mlir").execute(inputs, device=device)
    for result, each in zip(results, wanted if type(wanted) is tuple else [wanted], strict=True):
        assert result.shape == each.shape
        np.testing.assert_allclose(result, each, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_it_prints_and_parses_back_before_and_after_the_conversion(name):
    options = ("--verify-roundtrip", "--convert-linalg-to-ftensor")
    assert "fuser.program main" in fuser_opt(FILES / f"{name}.mlir", *options).output()


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "gelu"])
def test_it_is_one_kernel(name):
    assert len(load(FILES / f"{name}.mlir").kernels) == 1


def test_a_call_of_any_size_finds_its_code():
    program = load(FILES / "softmax.mlir")
    for x in (normal(1, 1), normal(3, 1001), normal(40, 6).T, normal(0, 4)):
        np.testing.assert_allclose(program.execute([x], device="sim")[0], softmax(x), rtol=1e-4)


def test_an_assertion_on_sizes_is_checked_at_each_call():
    program = load(FILES / "add_column.mlir")
    with pytest.raises(FusionError, match=r"mismatched size for broadcast.*add_column.mlir:\d+"):
        program.execute([normal(3, 4), normal(2, 1)], device="sim")


def test_an_assertion_on_data_fails_the_call():
    with pytest.raises(FusionError, match="out of range"):
        load(FILES / "embedding.mlir").execute([np.array([[5]]), normal(5, 6)], device="sim")


def test_weights_are_no_arguments_of_a_call():
    program, x = load(FILES / "linear.mlir"), normal(2, 12)
    with pytest.raises(FusionError, match="expected 1 input, got 2"):
        program.execute([x, weights(7, 12)], device="sim")
    for run in (program.execute_stored, pickle.loads(pickle.dumps(program)).execute):
        np.testing.assert_allclose(run([x], device="sim")[0], linear(x), atol=1e-5)


def test_weights_become_the_callers_kind_of_array(device):
    torch = pytest.importorskip("torch")
    program, x = load(FILES / "linear.mlir"), normal(2, 12)
    given = torch.from_numpy(x).to("cpu" if device == "sim" else device)
    for _ in range(2):  # the second call takes the shortcut
        (y,) = program.execute([given], device=device)
        assert y.device == given.device
        np.testing.assert_allclose(y.cpu().numpy(), linear(x), atol=1e-5)


@pytest.mark.parametrize("level", ["tensor", "gpu"])
def test_weights_stay_in_the_text_of_each_level(level):
    text = fuser_opt(FILES / "linear.mlir", f"--stop-at={level}", "--sizes=arg0_0=9").output()
    x = normal(9, 12)
    np.testing.assert_allclose(load(text).execute([x], device="sim")[0], linear(x), atol=1e-5)


@pytest.mark.parametrize("options", [(), ("--stop-at=tensor",)])
def test_weights_that_were_elided_are_missed(options):
    elide = "--mlir-elide-elementsattrs-if-larger=8"
    text = fuser_opt(FILES / "linear.mlir", elide, *options).output()
    assert "dense_resource<__elided__> : tensor<7x12xf32>" in text
    with pytest.raises(FusionError, match="is not in the file"):
        load(text)


def test_fuser_opt_runs_it_with_its_weights_and_the_sizes_of_the_inputs(tmp_path):
    np.save(tmp_path / "x.npy", x := normal(1, 12))
    options = ("--input", tmp_path / "x.npy")
    checked = fuser_opt(FILES / "linear.mlir", "--run", *options).output()
    assert "f32[1, 7] matches the tensor evaluator" in checked
    lowered = fuser_opt(FILES / "linear.mlir", "--stop-at=loop", "--sizes=arg0_0=1").output()
    (tmp_path / "loop.mlir").write_text(lowered)
    shown = fuser_opt(tmp_path / "loop.mlir", "--run", *options).output()
    values = np.fromstring(shown.partition("[[")[2].partition("]]")[0], sep=",")
    np.testing.assert_allclose(values, linear(x)[0], atol=1e-5)


def test_the_report_ties_the_cuda_to_the_files_lines(tmp_path):
    fuser_opt(FILES / "gelu.mlir", "--report", tmp_path / "report.html").output()
    assert "%6 = arith.mulf %in, %5 : f32" in (tmp_path / "report.html").read_text(encoding="utf-8")
