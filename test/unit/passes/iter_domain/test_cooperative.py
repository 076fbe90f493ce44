"""Slices that several blocks hold between them, on a GPU so small that tests can afford them."""

from dataclasses import dataclass, replace

import pytest
import torch

from fusermlir import FusionDefinition
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.target import DEFAULT_TARGET
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent
from fusermlir.passes.iter_domain.scheduling.slabs import Slab

SMALL = replace(DEFAULT_TARGET, sms=6, cluster=1, l2=1 << 18)


@dataclass(frozen=True)
class Insisting(SchedulePersistent):
    """Takes teams that hold their slice in `space`, or else a slab, whatever they cost."""

    space: Space | None = None

    def candidates(self, structure, target):
        for each in super().candidates(structure, target):
            teams = each and each.teams
            if teams.space is self.space if teams else isinstance(each, Slab) and not self.space:
                yield each
                return


def compiled(build, inputs, static=True, target=SMALL, **options):
    with FusionDefinition() as fd:
        handles = [fd.from_pytorch(x, static_sizes=static) for x in inputs]
        for output in build(fd.ops, *handles):
            fd.add_output(output)

    def passes(default):
        return [Insisting(**options) if p == SchedulePersistent() else p for p in default]

    return fd.compile(inputs, target=target, passes=passes if options else None)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def check_norm(x, axes, device, **options):
    def norm(ops, x, weight):
        variance, mean = ops.var_mean(x * 1.0, axes, correction=0, keepdim=True)
        return (x - mean) * ops.rsqrt(variance) * weight, mean

    inputs = [x + 3, normal(*(1 if axis in axes else n for axis, n in enumerate(x.shape)))]
    program = compiled(norm, inputs, **options)
    wide = inputs[0].double()
    variance, mean = torch.var_mean(wide, axes, correction=0, keepdim=True)
    wanted = (wide - mean) * variance.rsqrt() * inputs[1], mean
    for found, exact in zip(program.execute(inputs, device=device), wanted, strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=1e-5)
    (kernel,) = program.kernels
    assert kernel.cubin
    return kernel


@pytest.mark.parametrize(
    ("shape", "axes", "space", "static"),
    [
        ((2, 70000), [1], Space.REGISTER, True),
        ((3, 5, 23000), [0, 2], Space.SHARED, True),
        ((5, 70000), [1], Space.SHARED, False),
        ((1100, 32), [0], Space.REGISTER, True),
        ((4200, 40), [0], Space.SHARED, True),
    ],
)
def test_teams_hold_a_slice(shape, axes, space, static, device):
    kernel = check_norm(normal(*shape), axes, device, static=static, space=space)
    assert "teams" in kernel.reason


@pytest.mark.parametrize("shape", [(9001, 40), (24001, 16)], ids=str)
def test_what_shared_memory_cannot_hold_waits_in_l2(shape, device):
    target = replace(SMALL, l2=1 << 22)
    kernel = check_norm(normal(*shape), [0], device, target=target, space=Space.SHARED)
    assert "overflow into L2" in kernel.reason


@pytest.mark.parametrize("shape", [(1, 1100, 240, 4), (70, 316, 49)], ids=str)
def test_a_cluster_holds_a_slab_of_short_groups(shape, device):
    x, axes = normal(*shape, dtype=torch.float16), [len(shape) - 3, len(shape) - 1]
    assert "slab" in check_norm(x, axes, device, target=DEFAULT_TARGET, space=None).reason


@pytest.mark.parametrize(
    ("shape", "dtype"), [((170001,), torch.int32), ((2, 50000), torch.int64)], ids=str
)
def test_a_long_scan_is_one_kernel(shape, dtype, device):
    x = (normal(*shape) * 100).to(dtype)
    program = compiled(lambda ops, x: [ops.cumsum(-x, -1) * 2], [x])
    assert torch.equal(program.execute([x], device=device)[0], (-x).cumsum(-1) * 2)
    (kernel,) = program.kernels
    assert "blocks of" in kernel.reason and kernel.cubin


def test_two_long_scans_share_a_grid(device):
    x = (normal(120000) * 1000 + torch.arange(120000) // 50).round()
    program = compiled(lambda ops, x: [ops.cummax(x, 0), ops.cumsum(ops.gt(x, 0) * 1.0, 0)], [x])
    wanted = x.cummax(0).values, (x > 0).cumsum(0).float()
    assert all(map(torch.equal, program.execute([x], device=device), wanted))
    assert "shared memory" in program.kernels[0].reason


@pytest.mark.gpu
def test_grids_on_two_streams_and_in_a_graph():
    x = torch.randint(3, (5_000_000,), device="cuda")
    program, wanted = compiled(lambda ops, x: [ops.cumsum(x, 0)], [x], target=None), x.cumsum(0)
    found = program.execute([x])
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            found += program.execute([x])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found += program.execute([x])
    for _ in range(3):
        found[-1].zero_()
        graph.replay()
    assert all(torch.equal(each, wanted) for each in found)
    assert "blocks of" in program.kernels[0].reason
