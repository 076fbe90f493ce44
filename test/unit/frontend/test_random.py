import numpy as np
import pytest
import torch
from support.fusions import FLOATS, FP8, define, placed, run

from fusermlir import DataType, FusionDefinition


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_distributions(dtype, device):
    def build(ops, x):
        return {
            "rand": ops.rand_like(x),
            "uniform": ops.uniform(-3, 5.0, x.shape(), dtype=x.dtype()),
            "randn": ops.randn_like(x),
            "normal": ops.normal(2, 3.0, x.shape(), dtype=x.dtype()),
        }

    x = torch.zeros(200, 101, dtype=dtype)
    torch.manual_seed(0)
    outputs = run(define(build, [x])[0], [x], device)
    assert all((y.dtype, y.shape) == (dtype, x.shape) for y in outputs)
    rand, uniform, randn, normal = (y.double().flatten() for y in outputs)
    assert rand.min() >= 0 and rand.max() < 1 and uniform.min() >= -3 and uniform.max() < 5
    ranks = torch.stack(
        [rand, (uniform + 3) / 8, *map(torch.special.ndtr, (randn, (normal - 2) / 3))]
    )
    # Kolmogorov's bound at this count and one chance in a million, and the same for correlations.
    assert (ranks.sort().values - torch.linspace(0, 1, x.numel())).abs().max() < 0.02
    correlations = torch.cat([ranks, ranks.roll(1, 1)]).corrcoef() - torch.eye(8)
    assert correlations.abs().max() < 0.04


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_eight_bit_floats_are_rounded_floats(dtype, device):
    def build(ops, x, wide):
        key = {"rng_seed": 1, "rng_offset": 2}
        ways = {
            "rand": lambda x: ops.rand_like(x, **key),
            "normal": lambda x: ops.normal(9, 1, x.shape(), x.dtype(), **key),
            "dropout": lambda x: ops.dropout(x, 0.5, **key),
        }
        rounded = {name: ops.cast(way(wide), x.dtype()) for name, way in ways.items()}
        return {name: way(x) for name, way in ways.items()} | dict(enumerate(rounded.values()))

    inputs = [torch.ones(300).to(dtype), torch.ones(300)]
    rand, normal, dropped, *rounded = (
        y.float() for y in run(define(build, inputs)[0], inputs, device)
    )
    below_one = rounded[0] < 1
    assert rand.max() < 1 and rand[below_one].equal(rounded[0][below_one]) and rand.std() > 0
    assert normal.equal(rounded[1]) and dropped.equal(rounded[2]) and dropped.max() == 2


def test_no_elements_and_no_axes(device):
    def build(ops, x):
        draws = ops.rand_like(x), ops.randn_like(x), ops.dropout(x), ops.uniform(2, 3, [])
        return dict(enumerate(draws))

    x = torch.ones(0, 3)
    *empty, single = run(define(build, [x])[0], [x], device)
    assert all(y.shape == x.shape for y in empty) and single.shape == () and 2 <= single < 3


def test_the_generator_repeats_a_run_and_advances_between_calls(device):
    x = torch.zeros(64)
    fd, _ = define(lambda ops, x: {"y": ops.rand_like(x)}, [x])
    torch.manual_seed(1)
    first, second = (run(fd, [x], device)[0] for _ in range(2))
    torch.manual_seed(1)
    assert run(fd, [x], device)[0].equal(first) and not second.equal(first)


def test_numpy_callers_seed_with_numpy(device):
    fd, _ = define(lambda ops, x: {"y": ops.rand_like(x)}, [torch.zeros(64)])
    draws = []
    for seed in (3, 3, 4):
        np.random.seed(seed)
        draws.append(fd.execute([np.zeros(64, np.float32)], device=device)[0].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_explicit_seeds_key_on_the_logical_element(device):
    with FusionDefinition() as fd:
        key = {
            "rng_seed": fd.define_scalar(DataType.Int),
            "rng_offset": fd.define_scalar(DataType.Int),
        }
        fd.add_output(fd.ops.uniform(0, 1, [12], **key))
        fd.add_output(fd.ops.uniform(0, 1, [4, 3], **key), stride_order=[0, 1])
    flat, shaped = run(fd, [0, 0], device)
    # Philox4x32-10 of a zero counter and key, as its authors publish it.
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert flat[:4].tolist() == [(word >> 8) / 2**24 for word in words]
    assert shaped.flatten().tolist() == flat.tolist()
    for key in ([2**40, 0], [0, 1]):
        assert not run(fd, key, device)[0].equal(flat)


@pytest.mark.parametrize("op", ["rand_like", "randn_like"])
def test_a_seed_given_at_run_time_draws_what_the_constant_does(op, device):
    def build(ops, x, seed, offset):
        draw = getattr(ops, op)
        return {
            "input": draw(x, rng_seed=seed, rng_offset=offset),
            "constant": draw(x, rng_seed=-7, rng_offset=2),
        }

    inputs = [torch.zeros(5, 9), -7, 2]
    given, constant = run(define(build, inputs)[0], inputs, device)
    assert given.equal(constant) and given.std() > 0


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dropout(dtype, device):
    def build(ops, x, p):
        key = {"rng_seed": 5, "rng_offset": 6}
        return {
            "constant": ops.dropout(x, 0.75, **key),
            "input": ops.dropout(x, p, **key),
            "mask": ops.dropout_mask(x, p, **key),
            "all": ops.dropout(x, 1.0),
            "none": ops.dropout(x, p, training=False),
        }

    inputs = [torch.full((100, 100), 1.5, dtype=dtype), 0.75]
    constant, given, mask, everything, nothing = run(define(build, inputs)[0], inputs, device)
    assert constant.equal(mask.to(dtype) * 6) and given.equal(constant)
    assert abs(mask.float().mean() - 0.25) < 0.02
    assert not everything.any() and nothing.equal(inputs[0])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [7, 2**64 - 7])
def test_the_cuda_generator_gives_its_seed_and_successive_offsets(seed):
    x = torch.zeros(5, 9, device="cuda")
    following, _ = define(lambda ops, x: {"y": ops.randn_like(x)}, [x])
    told, _ = define(
        lambda ops, x, s, o: {"y": ops.randn_like(x, rng_seed=s, rng_offset=o)}, [x, 0, 0]
    )
    torch.manual_seed(seed)
    signed = (seed + 2**63) % 2**64 - 2**63
    for offset in range(3):
        assert following.execute([x])[0].equal(told.execute([x, signed, offset])[0])
    assert torch.cuda.default_generators[x.device.index].get_offset() == 3 * 4


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_again():
    inputs = placed([torch.zeros(256)], "cuda")
    fd, _ = define(lambda ops, x: {"y": ops.rand_like(x)}, inputs)
    fd.execute(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (output,) = fd.execute(inputs)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not output.equal(first)
