"""Matrix products on tensor cores, with the work that follows them."""

import pytest
import torch
from support.products import PATHS, STREAMED, TILED, assert_near_float32, generated, inputs_of


def _needs_hopper(device, path):
    if device == "cuda" and path != "warps" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs warpgroups")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", TILED)
def test_a_product_and_its_epilogue(device, name, path):
    _needs_hopper(device, path)
    case = TILED[name]
    run, kernels = generated(case.function, PATHS[path])
    assert_near_float32(run, case.function, inputs_of(case, device))
    (atom,) = set().union(*kernels)
    assert atom.startswith("mma" if path == "warps" else "wgmma")
    assert len(kernels) == case.kernels


@pytest.mark.parametrize("name", STREAMED)
def test_few_rows_stream_their_weights(device, name):
    case = STREAMED[name]
    run, kernels = generated(case.function)
    assert_near_float32(run, case.function, inputs_of(case, device))
    assert set().union(*kernels) == {"mma.bf16"}
    assert len(kernels) == case.kernels
