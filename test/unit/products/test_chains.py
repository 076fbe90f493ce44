"""Attention through `FusionDefinition`, and for other GPUs."""

import numpy as np
import pytest

from fusermlir import DataType, FusionDefinition
from fusermlir.dialects.target import target_named


def attention(ops, q, k, v):
    weights = ops.softmax(ops.matmul(q, ops.permute(k, [1, 0])) * 0.25, -1)
    return ops.matmul(ops.cast(weights, DataType.Half), v)


def definition(function, *shapes):
    with FusionDefinition() as fd:
        inputs = (fd.define_tensor(s, dtype=DataType.Half, contiguity=True) for s in shapes)
        fd.add_output(function(fd.ops, *inputs))
    return fd


def test_run_time_lengths(device):
    fd, rng = definition(attention, *[[-1, 16]] * 3), np.random.default_rng(0)
    for queries, keys, is_chained in ((20, 70, True), (30, 90, True), (20, 5, False)):
        inputs = [rng.standard_normal((n, 16)).astype(np.float16) for n in (queries, keys, keys)]
        q, k, v = (x.astype(np.float64) for x in inputs)
        powers = np.exp(q @ k.T * 0.25)
        (found,) = fd.execute(inputs, device=device)
        np.testing.assert_allclose(found, powers / powers.sum(1, keepdims=True) @ v, atol=3e-3)
        assert ([each.scheduler for each in fd.compile(inputs).kernels] == ["chains"]) == is_chained


def packed(width):
    spans = [([0, n * width], [256, (n + 1) * width]) for n in range(3)]
    return lambda ops, x: attention(ops, *(ops.slice(x, *span) for span in spans)), 3 * width


@pytest.mark.parametrize(
    ("function", "columns", "target", "is_chained"),
    [
        (*packed(128), "sm_90", True),
        (*packed(256), "sm_80", True),
        (*packed(256), "sm_86", False),
        (lambda ops, x: attention(ops, x, x, x), 80, "sm_90", True),
    ],
)
def test_tiles_of_one_buffer_fit_in_shared_memory(function, columns, target, is_chained):
    x = np.empty((256, columns), np.float16)
    kernels = definition(function, x.shape).compile([x], target=target).kernels
    assert any(kernel.scheduler == "chains" for kernel in kernels) == is_chained
    assert max(kernel.shared_bytes for kernel in kernels) <= target_named(target).shared_per_block


@pytest.mark.parametrize("target", ["sm_80", "sm_120"])
def test_other_architectures_assemble_a_chain(target):
    x = np.empty((256, 32), np.float16)
    (kernel,) = definition(attention, *[x.shape] * 3).compile([x] * 3, target=target).kernels
    assert (kernel.scheduler, kernel.spill_bytes) == ("chains", 0)


def _sigmoid_attention(rows, keys, also):
    with FusionDefinition() as fd:
        shapes = [rows, 16], [16, keys], [keys, 16]
        q, k, v = (fd.define_tensor(shape, dtype=DataType.Half) for shape in shapes)
        wide = fd.ops.sigmoid(fd.ops.cast(fd.ops.matmul(q, k), DataType.Float))
        weights = fd.ops.cast(wide, DataType.Half)
        fd.add_output(fd.ops.matmul(weights, v))
        fd.add_output(also(fd.ops, wide, weights))
    random = np.random.default_rng(0)
    return fd, [random.integers(-1, 2, shape).astype(np.float16) / 2 for shape in shapes]


def test_another_reader_gets_the_rounded_weights(device):
    fd, inputs = _sigmoid_attention(17, 40, lambda ops, _, w: ops.cast(w, DataType.Float) + 2)
    assert np.array_equal(fd.execute(inputs, device=device)[1], fd.evaluate(inputs)[1])


def test_the_scores_of_one_query_have_other_readers(device):
    def joined(ops, wide, weights):
        return ops.cat([wide, ops.cast(weights, DataType.Float)], 1)

    fd, inputs = _sigmoid_attention(1, 512, joined)
    for found, wanted in zip(fd.execute(inputs, device=device), fd.evaluate(inputs), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-3)


def test_stored_scores_are_not_computed_beside_wider_work(device):
    with FusionDefinition() as fd:
        shapes = [2, 64], [64, 16], [16, 32]
        q, k, v = (fd.define_tensor(shape, dtype=DataType.Half) for shape in shapes)
        wide = fd.ops.sigmoid(fd.ops.cast(fd.ops.matmul(q, k), DataType.Float))
        dropped = fd.ops.dropout(wide, 0.25, rng_seed=3, rng_offset=6)
        fd.add_output(fd.ops.matmul(fd.ops.cast(dropped, DataType.Half), v))
        fd.add_output(fd.ops.cast(q, DataType.Double))
        fd.add_output(fd.ops.slice(wide, [0, 4], [2, 15]))
    random = np.random.default_rng(0)
    inputs = [random.integers(-1, 2, shape).astype(np.float16) / 2 for shape in shapes]
    for found, wanted in zip(fd.execute(inputs, device=device), fd.evaluate(inputs), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=4e-3, atol=4e-3)


def test_a_product_is_priced_beside_a_sum_with_no_results(device):
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([16, 16], dtype=DataType.Half) for _ in "ab")
        product = fd.ops.cast(fd.ops.matmul(a, b), DataType.Float)
        fd.add_output(product - fd.ops.sum(product, [1], keepdim=True))
        fd.add_output(fd.ops.sum(fd.ops.slice(product, [0, 0], [0, 16]), [1]))
    centred, nothing = fd.execute([np.ones((16, 16), np.float16)] * 2, device=device)
    assert (centred == -240).all() and nothing.shape == (0,)


def test_a_chain_of_which_only_the_softmax_is_needed(device):
    with FusionDefinition() as fd:
        shapes = [1, 16], [16, 296], [296, 16]
        q, k, v = (fd.define_tensor(shape, dtype=DataType.Half) for shape in shapes)
        weights = fd.ops.softmax(fd.ops.matmul(q, k), -1)
        fd.add_output(weights)
        fd.add_output(fd.ops.slice(fd.ops.matmul(weights, v), [1, 0], [1, 16]))
    random = np.random.default_rng(0)
    inputs = [random.integers(-1, 2, shape).astype(np.float16) / 2 for shape in shapes]
    found, wanted = fd.execute(inputs, device=device), fd.evaluate(inputs)
    np.testing.assert_allclose(found[0], wanted[0], rtol=2e-3)
