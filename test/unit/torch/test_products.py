"""Matrix products on tensor cores, with the work that follows them."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.products import PATHS, STREAMED, TILED, assert_near_float32, generated, inputs_of
from support.torch_backend import assert_like_eager, compiled

from fusermlir.torch import reports


def _needs_hopper(device, path):
    if device == "cuda" and path != "warps" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs warpgroups")


def _runs():
    """A GPU takes each case on each path. The simulator is slow, and takes the paths in turn."""
    for number, name in enumerate(TILED):
        yield "sim", name, list(PATHS)[number % len(PATHS)]
        yield from (pytest.param("cuda", name, path, marks=pytest.mark.gpu) for path in PATHS)


@pytest.mark.parametrize(("device", "name", "path"), list(_runs()))
def test_a_product_and_its_epilogue(device, name, path):
    _needs_hopper(device, path)
    case = TILED[name]
    run, kernels = generated(case.function, PATHS[path])
    assert_near_float32(run, case.function, inputs_of(case, device))
    (atom,) = set().union(*kernels)
    assert atom.startswith("mma" if path == "warps" else "wgmma")
    assert len(kernels) == case.kernels


def test_a_norm_and_a_rotation_in_a_tile_of_several_parts(device):
    """They pass through one buffer, so a part's rotation cannot wait for the next part's norm."""
    _needs_hopper(device, "cluster")
    case = TILED["rotated_head_norm"]
    run, _ = generated(case.function, PATHS["cluster"])
    assert_near_float32(run, case.function, inputs_of(case, device))


@pytest.mark.parametrize("name", STREAMED)
def test_few_rows_stream_their_weights(device, name):
    case = STREAMED[name]
    run, kernels = generated(case.function)
    assert_near_float32(run, case.function, inputs_of(case, device))
    assert set().union(*kernels) == {"mma.bf16"}
    assert len(kernels) == case.kernels


@pytest.mark.parametrize("name", ["few_tiles", "bias_gradient"])
def test_the_bits_repeat(device, name):
    """These add up the parts of several blocks."""
    case = TILED[name]
    (run, _), inputs = generated(case.function), inputs_of(case, device)
    first = run(*inputs)
    for _ in range(1 if device == "sim" else 50):
        torch.testing.assert_close(run(*inputs), first, rtol=0, atol=0)


def _quarters(randn, *shapes, dtype=torch.float16, grad=False):
    """Their products add up exactly, in any order."""
    return [(randn(*shape).mul(2).round() / 4).to(dtype).requires_grad_(grad) for shape in shapes]


def test_gradients_with_run_time_sizes(randn):
    def layer(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    run, kernels = generated(layer, dynamic=True)
    for rows in (20, 28):
        inputs = _quarters(randn, (2, rows, 56), (48, 56), (48,), grad=True)
        assert_like_eager(layer, *inputs, run=run, tolerance=2e-3)
    assert sum(map(bool, kernels)) == 3


@pytest.fixture(params=["ieee", "tf32"])
def precision(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, request.param
    yield request.param
    matmul.fp32_precision = before


def test_float32_is_rough_only_on_a_gpu_where_that_is_allowed(device, randn, precision):
    run, kernels = generated(torch.mm)
    inputs = _quarters(randn, (40, 24), (24, 48), dtype=torch.float32)
    assert_like_eager(torch.mm, *inputs, run=run, tolerance=0)
    assert any(kernels) == ((device, precision) == ("cuda", "tf32"))


def _gelu(x, weight):
    return F.gelu(F.linear(x, weight))


def _gelu_of_fp8(x, weight):
    one = torch.ones(())
    return F.gelu(torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.bfloat16))


def _gelu_of_turned_bytes(x, weight):
    return F.gelu(torch._int_mm(x.view(x.shape[::-1]).t(), weight.t()).bfloat16())


def _softmax(x, weight):
    return F.linear(x, weight).softmax(1)


def _softmax_of_heads(x, weight):
    return F.linear(x, weight).unflatten(1, (-1, 64)).softmax(2)


def _mean_softplus(x, weight):
    y = F.linear(x, weight).float()
    return (y.sigmoid() * torch.log1p(y.exp())).mean()


def _of_bytes(x, weight):
    return F.linear(x, weight.to(x.dtype))


def _of_bytes_across(x, weight):
    return x @ weight.view(weight.shape[::-1]).to(x.dtype)


def _bytes_by_a_vector(x, weight):
    return weight.to(x.dtype) @ x[0]


def _of_chosen_rows(x, weight):
    return F.linear(x, weight[torch.arange(len(weight) // 2) * 3 % len(weight)])


BYTES = (torch.bfloat16, torch.int8)
HALF = (torch.bfloat16, torch.bfloat16)
LEFT, TIMES = "left to the library: ", r"about \d+ µs generated, and \d+ with a library.*"


@pytest.mark.parametrize(
    ("function", "extents", "dtypes", "products", "verdict"),
    [
        (_gelu, (8192, 2048, 256), HALF, "auto", f"generated: {TIMES}"),
        (_gelu, (8192, 2048, 256), HALF, "library", f'{LEFT}products="library"'),
        (F.linear, (64, 64, 64), HALF, "generate", 'generated: products="generate"'),
        (_gelu, (256, 256, 32768), HALF, "auto", f"{LEFT}{TIMES}"),
        (_gelu, (8192, 2048, 250), HALF, "auto", f"{LEFT}an operand's rows are not aligned"),
        (_gelu, (2048, 2048, 256), (torch.float32,) * 2, "auto", f"{LEFT}no tensor core takes it"),
        (_gelu_of_fp8, (8192, 4096, 2048), (torch.float8_e4m3fn,) * 2, "auto", f"{LEFT}{TIMES}"),
        (_gelu_of_turned_bytes, (8192, 256, 8192), (torch.int8,) * 2, "auto", f"{LEFT}{TIMES}"),
        (F.linear, (8192, 2048, 256), HALF, "auto", f"{LEFT}nothing would fuse with it"),
        (_softmax, (8192, 2048, 256), HALF, "auto", f"{LEFT}nothing would fuse with it"),
        (_softmax_of_heads, (8192, 2048, 256), HALF, "auto", f"generated: {TIMES}"),
        (_of_bytes, (8, 4096, 4096), BYTES, "auto", f"generated: {TIMES}"),
        (_of_bytes_across, (8, 4096, 4096), BYTES, "auto", f"generated: {TIMES}"),
        (_bytes_by_a_vector, (1, 4096, 4096), BYTES, "auto", f"generated: {TIMES}"),
        (_bytes_by_a_vector, (1, 4096, 4096), HALF, "auto", f"{LEFT}one side is a vector"),
        (_of_chosen_rows, (32, 8192, 4096), HALF, "auto", f"generated: {TIMES}"),
        (_gelu, (16, 8192, 8192), HALF, "auto", f"generated: {TIMES}"),
        (_gelu, (32, 8192, 8192), HALF, "auto", f"{LEFT}{TIMES}"),
        (_mean_softplus, (8192, 4096, 1024), HALF, "auto", f"{LEFT}{TIMES}"),
    ],
)
def test_the_report_gives_the_verdict(function, extents, dtypes, products, verdict, monkeypatch):
    def decline(inputs):
        raise TimeoutError("too large to simulate")

    monkeypatch.setattr("fusermlir.torch.compiled.write_sequence", lambda *_: decline)
    *sides, depth = extents
    inputs = [torch.empty(n, depth, dtype=dtype) for n, dtype in zip(sides, dtypes, strict=True)]
    with pytest.raises(TimeoutError):
        compiled(function, options={"products": products})(*inputs)
    (report,) = reports()
    (line,) = report.products
    assert re.fullmatch(rf"\w*m[mv] is {verdict}", line) and line in str(report)
    assert len(report.unfused) == verdict.startswith(LEFT)


def test_the_disk_cache_keeps_the_choices_apart(graph_cache):
    a, served = torch.ones(8, 8), []
    for products in ("generate", "library", "generate", "library"):
        assert compiled(torch.mm, options={"products": products})(a, a).eq(8).all()
        (report,) = reports()
        assert len(report.unfused) == (products == "library")
        served.append(report.cache is not None)
    assert served == [False, False, True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_outer_product_is_pointwise_work(randn, dtype):
    def f(a, b, bias):
        return a @ b, torch.addmm(bias, a[0], b[0]).cos()

    inputs = [randn(*shape, dtype=dtype) for shape in ((2, 5, 1), (2, 1, 7), (7,))]
    assert_like_eager(f, *inputs, tolerance=None if dtype is torch.float32 else 2e-2)
    assert [len(graph.regions) for graph in reports() if not graph.unfused] == [1]
    inputs[0].fill_(-1), inputs[1].zero_()
    assert not compiled(f)(*inputs)[0].signbit().any()
