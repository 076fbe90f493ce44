"""Biases and masks that a kernel before a chain packs, so that threads load them in vectors."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.attention import PATHS, assert_near_float32, generated, on_devices
from support.torch_backend import torch_device, unfused

from fusermlir import DataType, FusionDefinition

PACKS = "schedule-chains{packs=true}"


def _added(bias):
    return lambda scores, given: scores.float() + bias(given)


# How the scores meet a further input, and how that is made from a maker and the two lengths.
KINDS = {
    "halves": (_added(lambda x: x), lambda r, m, n: r(2, m, n).bfloat16()),
    "floats": (_added(lambda x: x), lambda r, m, n: r(m, n)),
    "heads_last": (_added(lambda x: x.permute(2, 0, 1)), lambda r, m, n: r(m, n, 2).bfloat16()),
    "padded": (_added(lambda x: F.pad(x, (3, 0, 0, 2))), lambda r, m, n: r(m - 2, n - 3).half()),
    "sliced": (_added(lambda x: x[1:, 5:]), lambda r, m, n: r(m + 1, n + 5).bfloat16()),
    "mask": (lambda s, x: s.masked_fill(x, -math.inf), lambda r, m, n: r(2, 1, m, n) > 0),
}


def _case(kind, device, queries, keys, *, grad):
    meet, make = KINDS[kind]

    def attend(q, k, v, given):
        return meet(q @ k.mT * 0.25, given).softmax(-1).to(v.dtype) @ v

    def random(*shape):
        return torch.randn(shape).to(torch_device(device))

    torch.manual_seed(0)
    operands = (random(2, 2, n, 16).bfloat16().requires_grad_(grad) for n in (queries, keys, keys))
    return attend, [*operands, make(random, queries, keys)]


def _copies(seen, rows, keys):
    """A packed bias's shape ends in its pieces, the rows, and what four threads load at once."""
    ends = [[-(-keys // n), rows, n] for n in (16, 32, 64)]
    return [shape for shape in seen.buffers if shape[-3:] in ends]


@pytest.mark.parametrize(
    ("device", "kind", "path", "keys"),
    on_devices(
        [(kind, path, keys) for kind in KINDS for path in PATHS for keys in (45, 256, 267)],
        [*((kind, "warps", 45) for kind in KINDS), ("halves", "warpgroups", 267)],
    ),
)
def test_a_packed_bias_gives_the_same_bits(device, kind, path, keys):
    attend, inputs = _case(kind, device, 21, keys, grad=False)
    plain, before = generated(attend, PATHS[path])
    run, seen = generated(attend, ",".join(filter(None, (PATHS[path], PACKS))))
    assert torch.equal(plain(*inputs), run(*inputs))
    assert len(seen.buffers) == len(before.buffers) + 1 and not unfused()


@pytest.mark.parametrize(
    ("device", "kind", "length"),
    on_devices([(kind, n) for kind in KINDS for n in (27, 300)], [("heads_last", 27)]),
)
def test_gradients_read_packed_biases(device, kind, length):
    attend, inputs = _case(kind, device, length, length + 10, grad=True)
    run, seen = generated(attend, PACKS)
    assert_near_float32(run, attend, inputs)
    assert _copies(seen, length, length + 10) and _copies(seen, length + 10, length)


def test_packing_at_run_time_sizes(device):
    attend, _ = _case("halves", device, 20, 40, grad=False)
    run, seen = generated(attend, PACKS, dynamic=True)
    for queries, keys in ((20, 40), (23, 71), (19, 64)):
        assert_near_float32(run, attend, _case("halves", device, queries, keys, grad=False)[1])
    assert _copies(seen, 20, 40)


@pytest.mark.parametrize(
    ("batch", "length", "packed"),
    [(32, 512, True), (4, 1024, False), (8, 128, False), (8, 8192, False)],
    ids=["shared", "seldom_used", "few_scores", "larger_than_the_operands"],
)
def test_only_a_small_bias_that_is_used_often_is_packed(batch, length, packed):
    shapes = [*[[batch, 8, length, 64]] * 3, [8, length, length]]
    with FusionDefinition() as fd:
        q, k, v, bias = (fd.define_tensor(x, True, dtype=DataType.BFloat16) for x in shapes)
        scores = fd.ops.add(fd.ops.matmul(q, fd.ops.permute(k, [0, 1, 3, 2])), bias)
        weights = fd.ops.cast(fd.ops.softmax(scores, -1), DataType.BFloat16)
        fd.add_output(fd.ops.matmul(weights, v))
    examples = [torch.empty(x, dtype=torch.bfloat16, device="meta") for x in shapes]
    kernels = fd.compile(examples, target="sm_90").kernels
    assert [kernel.scheduler for kernel in kernels[packed:]] == ["chains"]
