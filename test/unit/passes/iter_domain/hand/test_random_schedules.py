"""Random hand schedules match the evaluator or are refused, and a good share are accepted."""

import numpy as np
import pytest
from support.scheduled_fusions import FUSIONS, is_accepted

from fusermlir.fuzz.generator import generate
from fusermlir.fuzz.schedules import draw_schedule


def test_typical_fusions(device):
    accepted = [
        is_accepted(*define(seed), seed, device) for define in FUSIONS.values() for seed in range(6)
    ]
    assert sum(accepted) >= len(accepted) // 2


@pytest.mark.parametrize(
    ("name", "seed"), [("layer_norm", 203), ("layer_norm", 207), ("movement", 210)]
)
def test_shared_buffers_inside_loops_assemble(name, seed):
    fd, inputs = FUSIONS[name](seed)
    draw_schedule(fd, seed)
    program = fd.compile([np.empty(given.shape, np.float32) for given in inputs], target="sm_90")
    assert "__shared__" in program.cuda
    assert all(kernel.cubin for kernel in program.kernels)


def test_random_fusions(device):
    accepted = 0
    seeds = range(24)
    for seed in seeds:
        case = generate(seed, 600)
        accepted += is_accepted(case.define(), case.arguments(0), seed, device, torch=case.torch)
    assert accepted >= len(seeds) // 2
