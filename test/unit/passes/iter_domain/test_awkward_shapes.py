"""Shapes that only tensors of a million elements or more send down their own paths."""

import re

import pytest
import torch
import torch.nn.functional as F

from fusermlir import FusionDefinition
from fusermlir.fuzz.candidates import with_candidate
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise


def run(build, inputs, device, static=True, **settings):
    with FusionDefinition(**settings) as fd:
        fd.add_output(build(fd.ops, *(fd.from_pytorch(x, static_sizes=static) for x in inputs)))
    (found,) = fd.execute(inputs, device=device)
    return found.cpu().float(), fd.compile(inputs, target="sm_90")


def loads_16_bytes(program, buffer="in0"):
    return re.search(rf"fgpu\.copy %{buffer}\[.*width 8", program.ir("gpu"))


def halves(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("length", [7, 33, 130])
def test_short_odd_rows_pass_through_shared_memory(length, static, device):
    x = halves((1 << 21) // length + 1, length)
    found, program = run(lambda ops, x: ops.softmax(x, [1]), [x], device, static)
    torch.testing.assert_close(found, x.float().softmax(1), rtol=1e-3, atol=1e-6)
    assert [kernel.scheduler for kernel in program.kernels] == ["odd_rows"]
    assert loads_16_bytes(program)


@pytest.mark.parametrize("length", [1031, 40003])
def test_weights_are_shifted_to_meet_rows_of_odd_length(length, device):
    x, weight = halves(19, length), halves(length)
    found, program = run(lambda ops, x, w: ops.rms_norm(x, weight=w, eps=0.5), [x, weight], device)
    wanted = F.rms_norm(x.float(), [length], weight.float(), 0.5)
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=1e-6)
    assert loads_16_bytes(program) and loads_16_bytes(program, "in1")


def test_vectors_run_across_the_odd_rows_of_a_column_sum(device):
    x = halves((1 << 22) // 3 + 2, 3).round()
    found, program = run(lambda ops, x: ops.sum(x * 1.0, [0]), [x], device)
    assert torch.equal(found, x.double().sum(0).float())
    assert loads_16_bytes(program)


@pytest.mark.parametrize("cooperative", [False, True])
def test_a_channels_last_group_norm_reads_whole_pixels(cooperative, device):
    x = halves(2, 96, 96, 32, 2)

    def centred(ops, x):
        return x - ops.mean(x * 1.0, [1, 2, 4], keepdim=True)

    def passes(default):
        ours = SchedulePersistent(cooperative=cooperative, rank=int(cooperative))
        return [ours if step == SchedulePersistent() else step for step in default]

    found, program = run(centred, [x], device, passes=passes)
    wanted = x.float() - x.float().mean((1, 2, 4), keepdim=True)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)
    assert ("teams" if cooperative else "outer") in program.kernels[0].reason
    assert cooperative or loads_16_bytes(program)


def test_a_bias_on_short_odd_rows_serves_several_periods(device):
    x, bias = halves(700001, 7), halves(7)

    def passes(default):
        ours = SchedulePointwise(runs="periods")
        return [ours if step == SchedulePointwise() else step for step in default]

    found, program = run(lambda ops, x, bias: x + bias, [x, bias], device, passes=passes)
    assert torch.equal(found, x.float() + bias.float())
    assert "several rows" in program.kernels[0].reason


def test_threads_run_along_an_innermost_axis_that_is_looked_up(device):
    x, index = (
        halves(64, 512),
        torch.randint(512, (300,), generator=torch.Generator().manual_seed(0)),
    )
    found, program = run(
        lambda ops, x, i: ops.softmax(ops.index_select(x, i, 1), [1]), [x, index], device
    )
    torch.testing.assert_close(found, x[:, index].float().softmax(1), rtol=1e-3, atol=1e-6)
    assert ["a row stays" in kernel.reason for kernel in program.kernels] == [True]


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_the_partial_sums_of_columns_fit_shared_memory(target, device):
    def two_ways(ops, x):
        y = x - ops.mean(x, [1], keepdim=True)
        return ops.sum(y, [0]) + ops.sum(y * x, [0]) + ops.max(y, [0])

    def nested(ops, x):
        y = x - ops.sum(x, [0], keepdim=True)
        return y * ops.rsqrt(ops.var(y, [0, 1], 0, True))

    wide, tall = halves(16, 3920).double(), halves(64, 512).float()
    centred, shifted = tall - tall.mean(1, True), wide - wide.sum(0)
    for build, x, wanted in (
        (two_ways, tall, centred.sum(0) + (centred * tall).sum(0) + centred.amax(0)),
        (nested, wide, shifted / shifted.std(correction=0)),
    ):
        for rank in range(3):
            with FusionDefinition(passes=with_candidate(2 * rank - 2)) as fd:
                fd.add_output(build(fd.ops, fd.from_pytorch(x, static_sizes=True)))
            assert fd.compile([x], target=target).kernels
        torch.testing.assert_close(run(build, [x], device)[0], wanted.float(), rtol=1e-4, atol=1e-4)


def test_a_short_argmin_down_columns_has_every_candidate(device):
    x, y = ((halves(8, 2, 8) * scale).int() for scale in (30, 7))
    for passes in map(with_candidate, range(4)):
        found, _ = run(lambda ops, x, y: ops.argmin(x * y, [0]), [x, y], device, passes=passes)
        assert torch.equal(found, (x * y).argmin(0).float())
