"""Attention that is generated from what the user wrote, forward and backward."""

from itertools import product

import pytest
import torch
from support.attention import (
    LEAST_FLOAT,
    PATHS,
    VARIANTS,
    assert_near_float32,
    flexed,
    generated,
    inputs_of,
    library_calls,
    on_devices,
)
from support.torch_backend import assert_like_eager

from fusermlir import DataType, FusionDefinition
from fusermlir.torch import reports


def _check(variant, path, device, *, grad, **options):
    run, seen = generated(variant.function, PATHS[path], **options)
    assert_near_float32(run, variant.function, inputs_of(variant, device, grad=grad))
    assert not library_calls(), "\n".join(map(str, reports()))
    assert len(seen.chains) == (1 if not grad else 3 if variant.width <= 128 else 4)
    assert all(("skipping" in reason) == variant.skips for reason in seen.chains)
    scores = [variant.queries, variant.keys]
    assert not [
        shape for shape in seen.buffers if shape[-2:] == scores != [variant.queries, variant.width]
    ]
    return seen


FORWARD = on_devices(
    list(product(VARIANTS, PATHS)),
    [("window", "warps"), ("alibi", "warpgroups"), ("decoding", "warpgroups")],
)
BACKWARD = on_devices(
    list(product([name for name, each in VARIANTS.items() if each.queries > 1], PATHS)),
    [("called", "warpgroups"), ("padded", "warps")],
)


@pytest.mark.parametrize(("device", "name", "path"), FORWARD)
def test_forward(device, name, path):
    variant = VARIANTS[name]
    (atom,) = _check(variant, path, device, grad=False).atoms
    is_hopper = device == "sim" or torch.cuda.get_device_capability() == (9, 0)
    assert atom.startswith("wgmma") == (is_hopper and path == "warpgroups" and variant.keys > 255)


@pytest.mark.parametrize(("device", "name", "path"), BACKWARD)
def test_gradients(device, name, path):
    _check(VARIANTS[name], path, device, grad=True)


def test_flex_attention_is_another_spelling(device):
    _check(flexed(device), "warpgroups", device, grad=device == "cuda", attention="auto")


def test_a_learned_mask_is_generated_and_a_chain_stores_its_gradient(device):
    more = lambda r, m, n: [r(1, 2, m, n).requires_grad_()]  # noqa: E731
    variant = VARIANTS["called_with_mask"]._replace(more=more, heads=(2, 2))
    run, seen = generated(variant.function, attention="auto")
    assert_near_float32(run, variant.function, inputs_of(variant, device, grad=True))
    assert len(seen.chains) == 3 and not library_calls()
    assert seen.buffers.count([1, 2, variant.queries, variant.keys]) == 1


def test_a_mask_of_the_least_float_skips_tiles_but_for_rows_that_it_hides_whole(device):
    run, seen = generated(LEAST_FLOAT.function)
    assert_near_float32(run, LEAST_FLOAT.function, inputs_of(LEAST_FLOAT, device, grad=True))
    assert ["skipping" in reason for reason in seen.chains[1:]] == [True, True]


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_a_mask_of_the_least_float_where_another_hides_the_keys_that_it_leaves(normal, fill):
    def attend(q, k, v, padding):
        future = torch.arange(16, device=q.device)[:, None] < torch.arange(1024, device=q.device)
        return ((q @ k.mT / 4).masked_fill(future, fill) + padding).softmax(-1) @ v

    q, k, v = (normal(1, 1, n, 16).bfloat16() for n in (16, 1024, 1024))
    padding = k.new_zeros(1, 1, 1, 1024)
    padding[..., :5] = torch.finfo(torch.bfloat16).min
    assert_like_eager(attend, q, k, v, padding, tolerance=0.02)


@pytest.mark.parametrize(("keys", "skips"), [(8000, True), (1024, False)])
def test_a_large_cache_in_short_parts_is_read_only_up_to_its_length(keys, skips):
    with FusionDefinition() as fd:
        q, k, v = (fd.define_tensor([8, n, 128], dtype=DataType.BFloat16) for n in (4, keys, keys))
        valid = fd.define_tensor([1, 1, keys], dtype=DataType.Bool)
        scores = fd.ops.cast(fd.ops.matmul(q, fd.ops.permute(k, [0, 2, 1])), DataType.Float)
        scores = fd.ops.where(valid, scores, -torch.inf)
        powers = fd.ops.exp(scores - fd.ops.max(scores, [2], keepdim=True))
        weights = powers / fd.ops.sum(powers, [2], keepdim=True)
        fd.add_output(fd.ops.matmul(fd.ops.cast(weights, DataType.BFloat16), v))
    inputs = [torch.empty(8, n, 128, dtype=torch.bfloat16) for n in (4, keys, keys)]
    program = fd.compile([*inputs, torch.ones(1, 1, keys, dtype=torch.bool)], target="sm_90")
    (chain,) = (kernel for kernel in program.kernels if kernel.scheduler == "chains")
    assert ("skipping" in chain.reason) == skips


@pytest.mark.parametrize("reduce", [torch.softmax, torch.logsumexp, torch.amax])
def test_a_number_added_before_a_maximum_is_no_mask(normal, reduce):
    assert_like_eager(lambda x: reduce(x + 1, -1), normal(4, 8))
