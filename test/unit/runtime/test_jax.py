"""JAX's arrays, in its default mode without 64-bit types and with them. They skip without JAX."""

import os

import numpy as np
import pytest
from support import launch_programs as programs

from fusermlir import DataType, FusionDefinition
from fusermlir.errors import FusionError
from fusermlir.runtime import load
from fusermlir.runtime.arrays import dlpack

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
pytestmark = pytest.mark.filterwarnings("error:.*(donated|truncated)")


@pytest.fixture
def put(device):
    place = jax.devices("cpu" if device == "sim" else "gpu")[0]
    return lambda values: jax.device_put(np.array(values), place) + np.zeros((), values.dtype)


@pytest.fixture(params=[False, True], ids=["default", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


def fusion(build, *inputs):
    with FusionDefinition() as fd:
        made = build(fd.ops, *(fd.define_tensor([-1] * rank, dtype=t) for rank, t in inputs))
        for output in made if isinstance(made, tuple) else (made,):
            fd.add_output(output)
    return fd


MATRIX, HEADS = (2, DataType.Float), (4, DataType.Float)
X = np.random.default_rng(0).standard_normal((16, 64), np.float32)


def assert_can_be_donated(array):
    wanted, address = np.array(array + 1), array.unsafe_buffer_pointer()
    result = jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    assert array.is_deleted() and result.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(result, wanted)


def test_inputs_and_results_can_be_donated_at_once(put, device):
    x = put(X)
    results = fusion(lambda ops, x: (-x, ops.permute(x, [1, 0])), MATRIX).execute(
        [x], device=device
    )
    assert_can_be_donated(x)
    for result, wanted in zip(results, (-X, X.T), strict=True):
        assert bool((result == wanted).all())
        assert_can_be_donated(result)


@pytest.fixture
def posing(fake, monkeypatch):
    """A host array, which the fake driver takes for a GPU's."""
    export = dlpack.export
    monkeypatch.setattr(dlpack, "export", lambda array: export(array)._replace(device=0))
    return jax.device_put(X.copy(), jax.devices("cpu")[0]) + 0


def test_a_launcher_holds_64_bits_for_library_calls(posing):
    _, indices = fusion(lambda ops, x: ops.topk(x, 1), MATRIX).execute([posing])
    assert indices.dtype == "int32" and indices[:, 0].tolist() == X.argmax(1).tolist()


def test_a_launcher_leaves_nothing_that_blocks_a_donation(posing):
    x = posing[0]
    y, _ = load(programs.THRICE).execute([x])
    assert bool((y == -x).all())
    assert_can_be_donated(x)
    assert_can_be_donated(y)


def test_dropout(put, device, x64):
    fd, x = fusion(lambda ops, x: ops.dropout(x, 0.5), MATRIX), put(np.ones_like(X))
    first, second = (np.array(fd.execute([x], device=device)[0]) for _ in range(2))
    assert set(first.flat) == {0, 2} and (first != second).any()


def test_indices_come_and_go_as_jaxs_own_integers(put, device, x64):
    def ranks(ops, x):
        return *ops.topk(x, 3, sorted=True), ops.argsort(x, 1), ops.argmax(x, 1)

    fd, x = fusion(ranks, MATRIX), put(X)
    order = np.argsort(X, 1)
    for values, *indices in (fd.execute([x], device=device), fd.evaluate([x])):
        for found, wanted in zip(indices, (order[:, :-4:-1], order, order[:, -1]), strict=True):
            assert isinstance(found, jax.Array) and found.dtype == ("int64" if x64 else "int32")
            np.testing.assert_array_equal(found, wanted)
        gather = fusion(lambda ops, x, at: ops.gather(x, at, 1), MATRIX, (2, DataType.Int))
        np.testing.assert_array_equal(gather.execute([x, indices[0]], device=device)[0], values)


def test_attention_drops_the_same_weights_forward_and_backward(put, device, x64):
    q, v = (
        put(X.reshape(1, 2, 8, 64)),
        put(np.eye(8, dtype=np.float32) + np.zeros((1, 2, 1, 1), "f")),
    )
    forward = fusion(
        lambda ops, q, v: ops.sdpfa_fwd(q, q, v, dropout_p=0.5, is_causal=True, scale=0.01),
        *(HEADS, HEADS),
    )
    weights, *saved = forward.execute([q, v], device=device)
    backward = fusion(
        lambda ops, q, v, y, logs, *seed: ops.sdpfa_bwd(
            v, q, q, v, y, logs, 0.5, True, *seed, 0.01
        ),
        *(HEADS, HEADS, HEADS, (3, DataType.Float), (1, DataType.UInt64), (0, DataType.UInt64)),
    )
    *_, grad_v = backward.execute([q, v, weights, *saved], device=device)
    # With identities for the values and the gradient, both results are the weights that were kept.
    kept = np.array(weights) != 0
    assert 0 < kept.sum() < 72 and not np.triu(kept, 1).any()
    np.testing.assert_array_equal(np.array(grad_v).swapaxes(-1, -2) != 0, kept)


def test_doubles_may_stay_inside_but_are_not_rounded_in_silence(put, device):
    def product(ops, x):
        wide = ops.cast(x, DataType.Double)
        return ops.matmul(wide, ops.permute(wide, [1, 0]))

    (y,) = fusion(lambda ops, x: ops.cast(product(ops, x), DataType.Float), MATRIX).execute(
        [put(X)], device=device
    )
    np.testing.assert_allclose(y, X.astype(float) @ X.astype(float).T, rtol=2e-7)
    with pytest.raises(FusionError, match=r"output 0 is a float64 array: .* jax_enable_x64"):
        fusion(product, MATRIX).execute([put(X)], device=device)
    with pytest.raises(FusionError, match="output 0 has values that int32 cannot hold"):
        fusion(lambda ops, x: ops.cast(x, DataType.Int) << 40, MATRIX).execute(
            [put(X)], device=device
        )
    assert not jax.config.jax_enable_x64


def test_a_host_number_of_64_bits_stands_beside_them(put, device):
    fd = fusion(lambda ops, x, n: x * ops.cast(n >> 40, DataType.Float), MATRIX, (0, DataType.Int))
    np.testing.assert_array_equal(fd.execute([put(X), np.array(2**41)], device=device)[0], X * 2)


def test_a_tracer_is_refused():
    fd = fusion(lambda ops, x: -x, MATRIX)
    with pytest.raises(FusionError, match=r"input 0 .* is a tracer"):
        jax.jit(lambda x: fd.execute([x]))(X)


def test_a_donated_array_is_refused(put, device):
    fd, x = fusion(lambda ops, x: -x, MATRIX), put(X)
    assert_can_be_donated(x)
    with pytest.raises(FusionError, match=r"input 0 .* deleted or donated"):
        fd.execute([x], device=device)
