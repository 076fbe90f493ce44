"""Whole fusions through the real pipeline."""

import pytest
import torch

from fusermlir.dialects.text import parse_module
from fusermlir.errors import FusionError
from fusermlir.runtime import Executor, load

SCALE = """fuser.program scale sizes (m = 2, n = 2, k = 2) {
    %x = ftensor.input 0 : f32[m, n]
    %y = ftensor.input 1 : f32[k, n]
    %z = ftensor.map mul(%x, %y) : f32[broadcast(m, k), n]
    ftensor.output %z
}"""

PRODUCT = """fuser.program product sizes (m = 2) {
    %x = ftensor.input 0 : f32[m, 8]
    %w = ftensor.input 1 : f32[8, 4]
    %a = ftensor.map neg(%x) : f32[m, 8]
    %b = ftensor.library matmul(%a, %w) : f32[m, 4]
    %c = ftensor.map abs(%b) : f32[m, 4]
    ftensor.output %c
    ftensor.update %x with %a
}"""


def integers(*shape, device="sim"):
    return torch.randint(-4, 5, shape, device="cpu" if device == "sim" else device).float()


def test_one_executor_serves_changing_arguments(device):
    executor, x = Executor(parse_module(SCALE)), integers(12, 12, device=device)
    for a, b in ((x, x), (x[:1], x), (x.t(), x[3:4]), (x[1:, 1:], x[:-1, :-1]), (x[:0], x[:1])):
        assert torch.equal(executor.execute([a, b], device=device)[0], a * b)
        assert torch.equal(executor.evaluate([a, b])[0], a * b)
    with pytest.raises(FusionError, match="3"):
        executor.execute([x[:3], x], device=device)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_library_call_between_kernels(device, on_host):
    x, w = (integers(*s, device="sim" if on_host else device) for s in ((5, 8), (8, 4)))
    before = x.clone()
    (y,) = Executor(parse_module(PRODUCT)).execute([x, w.requires_grad_()], device=device)
    assert torch.equal(y, (before @ w).abs())
    assert torch.equal(x, -before)
    assert not y.requires_grad


@pytest.mark.parametrize("level", ["tensor", "iter", "loop", "gpu"])
def test_every_level_loads_to_the_same_kernels(level):
    x = integers(6, 40)
    program = Executor(parse_module(SCALE)).compile([x, x], target="sm_90")
    again = load(program.ir(level))
    assert again.cuda == program.cuda
    assert torch.equal(again.execute([x, x], device="sim")[0], x * x)
