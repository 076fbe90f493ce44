import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.fusions import (
    COMPLEX,
    DTYPES,
    FLOATS,
    as_numbers,
    assert_matches,
    awkward_grid,
    check,
    check_table,
    define,
    run,
    sample,
    widened,
)

from fusermlir import DataType, FusionDefinition, FusionError


def in_double(function):
    def reference(*xs):
        wide = torch.complex128 if xs[0].is_complex() else torch.float64
        return function(*(x.to(wide) for x in xs)).to(xs[0].dtype)

    return reference


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, *FLOATS, *COMPLEX], ids=str)
def test_matmul_and_linear(dtype, device):
    rows = {
        "batched": (
            lambda ops, a, w, v: ops.matmul(a, ops.permute(w, [1, 0])),
            lambda a, w, v: a @ w.T,
        ),
        "vector": (lambda ops, a, w, v: ops.matmul(a, v), lambda a, w, v: a @ v),
        "dot": (lambda ops, a, w, v: ops.matmul(v, v), lambda a, w, v: v @ v),
        "linear": (lambda ops, a, w, v: ops.linear(a, w, v), F.linear),
        "0-d bias": (
            lambda ops, a, w, v: ops.linear(a, w, ops.select(v, 0, 0)),
            lambda a, w, v: a @ w.T + v[0],
        ),
        "3-d weight": (lambda ops, a, w, v: ops.linear(w, a), lambda a, w, v: torch.inner(w, a)),
    }
    table = {name: (build, in_double(reference)) for name, (build, reference) in rows.items()}
    a, w, v = sample(dtype, 2, 3, 4), sample(dtype, 4, 4, seed=1), sample(dtype, 4, seed=2)
    check_table(device, table, [a, w, v], [a[:, :0], w, v], slack=4)


@pytest.mark.parametrize("op", ["matmul", "linear"])
def test_torch_multiplies_integer_matrices_only_on_the_host(op, device):
    x = torch.tensor([[1, 2], [2, -3]])
    fd, _ = define(lambda ops, x: {"y": getattr(ops, op)(x, x)}, [x])
    assert fd.execute([x], device=device)[0].equal(x @ x)
    if device == "cuda":
        with pytest.raises(FusionError, match=f"no {op} of torch.int64 on the GPU"):
            fd.execute([x.cuda()])


def test_a_bias_may_be_a_host_scalar(device):
    table = {"linear": (lambda ops, *xs: ops.linear(*xs), torch.nn.functional.linear)}
    x, weight = sample(torch.float32, 2, 4), sample(torch.float32, 3, 4, seed=1)
    check_table(device, table, [x, weight, torch.tensor(1.5)], slack=4)


def test_work_around_a_library_call_is_generated(device):
    def build(ops, a, b):
        return {"y": ops.relu(ops.matmul(ops.sin(a) * 2, b) + 1)}

    inputs = [sample(torch.float32, 5, 8), sample(torch.float32, 8, 3)]
    check(device, build, lambda a, b: {"y": (a.sin() * 2 @ b + 1).relu()}, inputs, slack=8)
    fd, _ = define(build, inputs)
    assert len(fd.compile(inputs).kernels) == 2
    with pytest.raises(FusionError, match="inner extents 8 and 7 differ"):
        fd.execute([inputs[0], inputs[1][:7]], device=device)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if not d.is_complex], ids=str)
def test_sorting(dtype, device):
    def keys(x):
        ranks = np.unique(widened(x).numpy(), return_inverse=True)[1]
        return torch.from_numpy(ranks).reshape(x.shape)

    def best(x, k, dim, largest):
        return as_numbers(lambda y: y.gather(dim, keys(x).topk(k, dim, largest).indices))(x)

    table = {
        "rising": (
            lambda ops, x, k: ops.argsort(x, 0, stable=True),
            lambda x, k: keys(x).argsort(dim=0, stable=True),
        ),
        "falling": (
            lambda ops, x, k: ops.argsort(x, -1, True, True),
            lambda x, k: keys(x).argsort(dim=1, descending=True, stable=True),
        ),
        "0-d": (
            lambda ops, x, k: ops.argsort(ops.max(x), -1),
            lambda x, k: torch.tensor(0),
        ),
        "top": (lambda ops, x, k: ops.topk(x, k, sorted=True)[0], lambda x, k: best(x, k, 1, True)),
        "bottom": (
            lambda ops, x, k: ops.gather(x, ops.topk(x, k, 0, False, True)[1], 0),
            lambda x, k: best(x, k, 0, False),
        ),
    }
    x = awkward_grid(dtype, 4, 9)
    check_table(device, table, [x, 3], [x, 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients(dtype, causal, device):
    def build(ops, q, k, v, grad, scale):
        out, logsumexp, seed, offset = ops.sdpfa_fwd(q, k, v, is_causal=causal, scale=scale)
        grads = ops.sdpfa_bwd(grad, q, k, v, out, logsumexp, None, causal, seed, offset, scale)
        return dict(enumerate([out, *grads]))

    def reference(q, k, v, grad, scale):
        leaves = [x.double().requires_grad_() for x in (q, k, v)]
        out = F.scaled_dot_product_attention(*leaves, is_causal=causal, scale=scale)
        grads = torch.autograd.grad(out, leaves, grad.double())
        return dict(enumerate(x.detach().to(dtype) for x in (out, *grads)))

    inputs = [sample(dtype, 2, 2, 6, 16, seed=seed) for seed in range(4)]
    check(device, build, reference, [*inputs, 0.125], slack=4)


def test_attention_with_bias_and_mask(device):
    def build(ops, q, k, bias, mask):
        return dict(enumerate(ops.sdpfa_fwd(q, k, k, bias, mask)[:2]))

    def reference(q, k, bias, mask):
        added = bias.masked_fill(~mask, -math.inf)
        out = F.scaled_dot_product_attention(q, k, k, added)
        return {0: out, 1: (q @ k.mT / 2 + added).logsumexp(-1)}

    q, k, bias = (sample(torch.float32, *s) for s in [(1, 2, 3, 4), (1, 2, 5, 4), (3, 5)])
    check(device, build, reference, [q, k, bias, torch.ones(3, 5).tril(-1).bool()], slack=4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_attention_drops_the_same_weights_in_both_directions(dtype, device):
    def build(ops, q, eye):
        out, logsumexp, seed, offset = ops.sdpfa_fwd(q, q, eye, dropout_p=0.5)
        grads = ops.sdpfa_bwd(eye, q, q, eye, out, logsumexp, 0.5, None, seed, offset, None)
        return {"weights": out, "transposed": grads[2]}

    inputs = [sample(dtype, 1, 1, 16, 16) / 2, torch.eye(16, dtype=dtype)[None, None]]
    weights, transposed = run(define(build, inputs)[0], inputs, device)
    assert 0.3 < weights.eq(0).float().mean() < 0.7
    assert_matches("weights", transposed.mT, weights, slack=1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_grouped_mm(dtype, device):
    spans = [slice(*pair) for pair in itertools.pairwise([0, 16, 16, 32])]
    rows = {
        "rows": (
            lambda ops, a, batch, ends: ops.grouped_mm(a, batch, ends),
            lambda a, batch: torch.cat([a[s] @ b for s, b in zip(spans, batch, strict=True)]),
        ),
        "columns": (
            lambda ops, a, batch, ends: ops.grouped_mm(batch, a, ends),
            lambda a, batch: torch.cat([b @ a[:, s] for s, b in zip(spans, batch, strict=True)], 1),
        ),
        "inner": (
            lambda ops, a, batch, ends: ops.grouped_mm(a, a, ends),
            lambda a, batch: torch.stack([a[:, s] @ a[s] for s in spans]),
        ),
    }
    table = {
        k: (build, lambda a, b, ends, f=f: in_double(f)(a, b)) for k, (build, f) in rows.items()
    }
    ends = torch.tensor([16, 16, 32], dtype=torch.int32)
    check_table(device, table, [sample(dtype, 32, 32), sample(dtype, 3, 32, 32), ends], slack=8)


@pytest.mark.parametrize("scales", [[(1, 1), (1, 1)], [(16, 1), (1, 16)], [(16, 2), (2, 16)]])
def test_scaled_mm(scales, device):
    def build(ops, a, b, a_scale, b_scale, bias):
        out, *absent = ops.scaled_mm(a, b, a_scale, b_scale, 2.0, bias, 0.5, DataType.Half)
        assert absent == [None, None]
        return {"out": out}

    def reference(a, b, a_scale, b_scale, bias):
        left = a.double() * a_scale.repeat_interleave(32 // a_scale.shape[1], 1)
        right = b.double() * b_scale.repeat_interleave(32 // b_scale.shape[0], 0)
        return {"out": (2 * left @ right + 0.5 * bias).half()}

    a, b = (sample(torch.int8, 16, 32, seed=s).to(torch.float8_e4m3fn) for s in (0, 1))
    extras = [sample(torch.float32, *shape) for shape in (*scales, (16,))]
    check(device, build, reference, [a, b.T, *extras], slack=1)


def test_scaled_grouped_mm(device):
    def build(ops, a, b, ends, a_scale, b_scale):
        return {"out": ops.grouped_mm(a, b, ends, a_scale, b_scale, dtype=DataType.Float)[0]}

    def reference(a, b, ends, a_scale, b_scale):
        left, right = a.float() * a_scale, b.float() * b_scale
        return {"out": torch.cat([left[:1] @ right[0], left[1:4] @ right[1], torch.zeros(1, 3)])}

    a, b = sample(torch.float8_e4m3fn, 5, 8), sample(torch.float8_e4m3fn, 2, 8, 3)
    scales = sample(torch.float32, 5, 1), sample(torch.float32, 2, 1, 3)
    check(device, build, reference, [a, b, torch.tensor([1, 4]), *scales], slack=8)


def test_grouped_rows_may_have_a_vector_of_scales(device):
    def build(ops, a, b, ends, rows):
        one = ops.full([], 1, DataType.Float)
        return ops.grouped_mm(a, b, ends, rows, one, dtype=DataType.Float)[0]

    def reference(a, b, ends, rows):
        return torch.cat([a[:2] @ b[0], a[2:] @ b[1]]) * rows[:, None]

    a, b, rows = (sample(torch.float32, *shape) for shape in ((5, 4), (2, 4, 3), (5,)))
    check_table(device, {"y": (build, reference)}, [a, b, torch.tensor([2, 5]), rows], slack=8)


@pytest.mark.parametrize("p", [-0.5, 1.5])
def test_attention_refuses_a_dropout_that_is_no_probability(p, device):
    inputs = [sample(torch.float32, 1, 1, 2, 4), p]
    fd, _ = define(lambda ops, q, p: {"y": ops.sdpfa_fwd(q, q, q, dropout_p=p)[0]}, inputs)
    with pytest.raises(FusionError, match="between 0 and 1"):
        run(fd, inputs, device)


def test_numpy_gives_what_torch_gives(device):
    def build(ops, q, w, ends):
        out, logsumexp, seed, offset = ops.sdpfa_fwd(q, q, q, is_causal=True)
        results = [out, ops.linear(q, w), ops.matmul(q, w), ops.grouped_mm(w, w, ends)]
        results += ops.sdpfa_bwd(q, q, q, q, out, logsumexp, None, True, seed, offset, None)
        results += [ops.argsort(ops.round(q), 3, True, True), *ops.topk(w, 2, 0, True, True)]
        return dict(enumerate(results))

    inputs = [sample(torch.float32, 1, 2, 3, 4), sample(torch.float32, 4, 4), torch.tensor([1, 4])]
    fd, names = define(build, inputs)
    found = fd.execute([x.numpy() for x in inputs], device=device)
    for name, array, wanted in zip(names, found, run(fd, inputs, device), strict=True):
        assert isinstance(array, np.ndarray)
        assert_matches(name, torch.from_numpy(array), wanted, slack=8)


def test_the_evaluator_calls_a_library_at_a_size_that_is_worked_out():
    with FusionDefinition() as fd:
        x, start = fd.define_tensor([2, 3, 2]), fd.define_scalar(dtype=DataType.Int)
        rest = fd.ops.slice(x, [0, start, 0], [2, 5, 2])
        rows = fd.ops.reshape(rest, [rest.size(0) * rest.size(1), 2])
        fd.add_output(fd.ops.matmul(rows, fd.define_tensor([2, 2])))
    a, b = np.arange(12, dtype=np.float32).reshape(2, 3, 2), np.ones((2, 2), np.float32)
    assert np.array_equal(fd.evaluate([a, 1, b])[0], a[:, 1:].reshape(4, 2) @ b)
