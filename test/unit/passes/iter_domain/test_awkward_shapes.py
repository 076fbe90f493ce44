"""Shapes that only tensors of a million elements or more send down their own paths."""

import re

import pytest
import torch
import torch.nn.functional as F

from fusermlir import FusionDefinition
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent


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
        ours = SchedulePersistent(cooperative=cooperative)
        return [ours if step == SchedulePersistent() else step for step in default]

    found, program = run(centred, [x], device, passes=passes)
    wanted = x.float() - x.float().mean((1, 2, 4), keepdim=True)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)
    assert ("teams" if cooperative else "outer") in program.kernels[0].reason
    assert cooperative or loads_16_bytes(program)


def test_a_bias_on_short_odd_rows_serves_several_periods(device):
    x, bias = halves(700001, 7), halves(7)
    found, program = run(lambda ops, x, bias: x + bias, [x, bias], device)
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
