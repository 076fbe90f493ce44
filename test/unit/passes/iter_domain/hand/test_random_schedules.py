"""Random hand schedules match the evaluator or are refused, and a good share are accepted."""

import pytest
from support.scheduled_fusions import FUSIONS, is_accepted

from fusermlir.fuzz.generator import generate

SEEDS = range(6)


@pytest.mark.parametrize("name", FUSIONS)
def test_typical_fusions(name, device):
    accepted = [is_accepted(*FUSIONS[name](seed), seed, device) for seed in SEEDS]
    assert any(accepted)


def test_random_fusions(device):
    accepted = 0
    # 4 and 96 cache in global memory, 40 reads registers by block, 193 has blocks past the end.
    seeds = [*range(24), 40, 96, 193]
    for seed in seeds:
        case = generate(seed, 600)
        accepted += is_accepted(case.define(), case.arguments(0), seed, device, torch=case.torch)
    assert accepted >= len(seeds) // 2
