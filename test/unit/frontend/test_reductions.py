import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.fusions import (
    DTYPES,
    FLOATS,
    FP8,
    INTEGERS,
    assert_matches,
    check,
    check_table,
    placed,
    sample,
    widened,
)

from fusermlir import DataType, FusionDefinition

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def with_specials(dtype):
    """Rows of ordinary values, then rows with an extreme, or an infinity, or NaN."""
    x = widened(sample(dtype, 6, 5))
    if dtype.is_floating_point:
        x[3, 1], x[4, 0], x[5, 2] = math.inf, -math.inf, math.nan
    elif dtype in INTEGERS:
        x[4, 1], x[5, 2] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return x.to(dtype)


def rounded(function):
    """For a result of the operand's own dtype, if that is a float."""
    return lambda x: function(widened(x)).to(x.dtype) if x.is_floating_point() else function(x)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d is not torch.uint64], ids=str)
def test_reductions_of_each_dtype(dtype, device):
    table = {
        "sum": (lambda ops, x: ops.sum(x, [1]), rounded(lambda x: x.sum(1))),
        "prod": (lambda ops, x: ops.prod(x, -1), rounded(lambda x: x.prod(1))),
    }
    if not dtype.is_complex:
        keys = lambda x: x.int() if dtype is torch.bool else widened(x)  # noqa: E731
        table |= {
            "max": (lambda ops, x: ops.max(x, [1]), rounded(lambda x: x.amax(1))),
            "min": (lambda ops, x: ops.min(x, dim=1), rounded(lambda x: x.amin(1))),
            "argmax": (lambda ops, x: ops.argmax(x, 1), lambda x: keys(x).argmax(1)),
            "argmin": (lambda ops, x: ops.argmin(x, 1), lambda x: keys(x).argmin(1)),
        }
    if dtype.is_floating_point or dtype.is_complex:
        table |= {
            "mean": (lambda ops, x: ops.mean(x, [1]), rounded(lambda x: x.mean(1))),
            "var": (lambda ops, x: ops.var(x, [1]), rounded(lambda x: x.var(1))),
            "welford": (lambda ops, x: ops.welford(x, [1])[1], rounded(lambda x: x.var(1) * 4)),
        }
    x = with_specials(dtype)
    check_table(device, table, [x], [x[:0]], slack=2)


def test_unsigned_64_bits(device):
    x = torch.tensor([[2**64 - 1, 5, 2**63], [0, 2**63 - 1, 2]], dtype=torch.uint64)
    table = {
        "max": (lambda ops, x: ops.max(x, 1), lambda x: torch.from_numpy(x.numpy().max(1))),
        "min": (lambda ops, x: ops.min(x, 1), lambda x: torch.from_numpy(x.numpy().min(1))),
        "sum": (
            lambda ops, x: ops.sum(x, 1, dtype=DataType.UInt64),
            lambda x: torch.from_numpy(x.numpy().sum(1)),
        ),
    }
    scans = {"cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum, "cummin": np.minimum}
    for name, step in scans.items():
        table[name] = (
            lambda ops, x, name=name: getattr(ops, name)(x, 1),
            lambda x, step=step: torch.from_numpy(step.accumulate(x.numpy(), 1)),
        )
    for name in ("argmax", "argmin"):
        table[name] = (
            lambda ops, x, name=name: getattr(ops, name)(x, 1),
            lambda x, name=name: torch.from_numpy(getattr(x.numpy(), name)(1)),
        )
    check_table(device, table, [x])


def test_dims_keepdim_and_dtype(device):
    table = {
        "all": (lambda ops, x: ops.sum(x), lambda x: x.sum()),
        "kept": (lambda ops, x: ops.sum(x, [2, -3], True), lambda x: x.sum((0, 2), True)),
        "double": (lambda ops, x: ops.sum(x, DataType.Double), lambda x: x.double().sum()),
        "cast first": (
            lambda ops, x: ops.sum(x, 1, dtype=DataType.Int32),
            lambda x: x.int().sum(1).int(),
        ),
        "flat argmax": (lambda ops, x: ops.argmax(x), lambda x: x.argmax()),
        "0-d": (lambda ops, x: ops.sum(ops.max(x), [0]), lambda x: x.max()),
    }
    check_table(device, table, [sample(torch.float32, 3, 4, 5)], slack=8)


def test_no_elements_give_the_identity(device):
    def filled(value, dtype=torch.float32):
        return lambda x, n: torch.full((3,), value, dtype=dtype)

    table = {
        "sum": (lambda ops, x, n: ops.sum(x, 1), filled(0)),
        "prod": (lambda ops, x, n: ops.prod(x, 1), filled(1)),
        "max": (lambda ops, x, n: ops.max(x, 1), filled(-math.inf)),
        "min": (lambda ops, x, n: ops.min(n, 1), filled(2**31 - 1, torch.int32)),
        "mean": (lambda ops, x, n: ops.mean(x, 1), filled(math.nan)),
        "var": (lambda ops, x, n: ops.var_mean(x, [1])[0], filled(math.nan)),
        "var's mean": (lambda ops, x, n: ops.var_mean(x, [1])[1], filled(math.nan)),
        "welford's mean": (lambda ops, x, n: ops.welford(x, [1])[0], filled(math.nan)),
        "across": (lambda ops, x, n: ops.sum(x, 0), lambda x, n: x.sum(0)),
        "scan": (lambda ops, x, n: ops.cumsum(x, 1), lambda x, n: x),
    }
    check_table(device, table, [torch.zeros(3, 0), torch.zeros(3, 0, dtype=torch.int32)])


@pytest.mark.parametrize("correction", [0, 1, 0.5, 9])
def test_moments(correction, device):
    def build(ops, x):
        results = (*ops.var_mean(x, [1], correction, True), *ops.welford(x, [1]))
        return dict(enumerate(results))

    def reference(x):
        var, mean = torch.var_mean(x, 1, correction=correction, keepdim=True)
        m2 = x.var(1, correction=0) * x.shape[1]
        return dict(enumerate([var, mean, x.mean(1), m2, torch.full((len(x),), x.shape[1])]))

    calls = [[sample(torch.float64, 4, n) + 100] for n in (7, 1)]
    check(device, build, reference, *calls, slack=100)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d is not torch.uint64], ids=str)
def test_scans_keep_the_dtype(dtype, device):
    def kept(function):
        return lambda x: function(widened(x)).to(dtype)

    table = {
        "sum": (lambda ops, x: ops.cumsum(x, 1), kept(lambda x: x.cumsum(1))),
        "prod": (lambda ops, x: ops.cumprod(x, -1, 2), kept(lambda x: x.cumprod(1) * 2)),
    }
    if not dtype.is_complex:
        table |= {
            "max": (lambda ops, x: ops.cummax(x, 1), kept(lambda x: x.cummax(1).values)),
            "min": (lambda ops, x: ops.cummin(x, 0), kept(lambda x: x.cummin(0).values)),
        }
    check_table(device, table, [with_specials(dtype)], slack=2)


@pytest.mark.parametrize("dtype", [*FP8, *FLOATS], ids=str)
def test_layers(dtype, device):
    rows = {
        "softmax": (lambda ops, x, w, b: ops.softmax(x, -1), lambda x, w, b: x.softmax(-1)),
        "log_softmax": (lambda ops, x, w, b: ops.log_softmax(x), lambda x, w, b: x.log_softmax(-1)),
        "gelu": (lambda ops, x, w, b: ops.gelu(x), lambda x, w, b: x * torch.special.ndtr(x)),
        "gelu_tanh": (
            lambda ops, x, w, b: ops.gelu(x, "tanh"),
            lambda x, w, b: F.gelu(x, approximate="tanh"),
        ),
        "layer_norm": (
            lambda ops, x, w, b: ops.layer_norm(x, [5], w, b, 1e-3),
            lambda x, w, b: F.layer_norm(x, [5], w, b, 1e-3),
        ),
        "rms_norm": (
            lambda ops, x, w, b: ops.rms_norm(x, weight=w, eps=1e-3),
            lambda x, w, b: F.rms_norm(x, [5], w, 1e-3),
        ),
    }
    table = {
        name: (build, lambda *xs, f=reference: f(*(x.double() for x in xs)).to(dtype))
        for name, (build, reference) in rows.items()
    }
    x, parameters = with_specials(dtype), [sample(dtype, 5, seed=seed) for seed in (1, 2)]
    check_table(device, table, [x, *parameters], [x[:0], *parameters], slack=1)


@pytest.mark.parametrize(
    ("dtype", "training", "channels_last"),
    [
        (torch.float32, True, True),
        (torch.float32, False, False),
        *((dtype, True, False) for dtype in (*FP8, *FLOATS)),
    ],
    ids=str,
)
def test_batch_norm_updates_its_statistics(dtype, training, channels_last, device):
    x = widened(sample(dtype, 4, 3, 5))
    x[1, 2, 3] = math.nan
    x = x.to(dtype)
    weight, bias, mean, var = (widened(sample(dtype, 3, seed=s)).abs().to(dtype) for s in range(4))
    arranged = (lambda t: t.mT.contiguous()) if channels_last else (lambda t: t)
    inputs = placed([arranged(x), weight, bias, mean.clone(), var.clone()], device)
    with FusionDefinition() as fd:
        handles = [fd.from_pytorch(tensor) for tensor in inputs]
        for output in fd.ops.batch_norm(*handles, 0.25, 1e-3, training, channels_last):
            fd.add_output(output)
    found = fd.execute(inputs, device=device) + inputs[3:]
    x, weight, bias, mean, var = map(widened, (x, weight, bias, mean, var))
    used_var, used_mean = torch.var_mean(x, (0, 2), correction=0) if training else (var, mean)
    y = F.batch_norm(x, mean, var, weight, bias, training, 0.25, 1e-3)
    wanted = [arranged(y), used_mean, (used_var + 1e-3).rsqrt(), mean.to(dtype), var.to(dtype)]
    for number, (a, b) in enumerate(zip(found, wanted, strict=True)):
        assert_matches(number, a.cpu(), b, slack=2)
