"""Random hand schedules match the evaluator or are refused, and a good share are accepted."""

from support.scheduled_fusions import FUSIONS, is_accepted

from fusermlir.fuzz.generator import generate


def test_typical_fusions(device):
    accepted = [
        is_accepted(*define(seed), seed, device) for define in FUSIONS.values() for seed in range(6)
    ]
    assert sum(accepted) >= len(accepted) // 2


def test_random_fusions(device):
    accepted = 0
    seeds = range(24)
    for seed in seeds:
        case = generate(seed, 600)
        accepted += is_accepted(case.define(), case.arguments(0), seed, device, torch=case.torch)
    assert accepted >= len(seeds) // 2
