"""The simulator finds each wait, signal and barrier that is taken out of a product's kernel."""

import re
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusermlir.dialects.host import programs
from fusermlir.dialects.text import parse_module
from fusermlir.runtime import load
from fusermlir.simulator import SimulationError, simulate

# Five steps through two slots, so that each slot is used again.
PRODUCT = """
fuser.program product {
  %a = ftensor.input 0 : f16[64, 1, 320]
  %b = ftensor.input 1 : f16[1, 64, 320]
  %c = ftensor.contract sum(%a, %b) axes [2] : f32[64, 64]
  ftensor.output %c
}
"""
PASSES = "choose-atoms,segment,lower-to-iter,schedule-products{stages=2},fuser-pipeline"
A, B = np.random.default_rng(0).integers(-4, 5, (2, 64, 320)).astype(np.float16)

# (the target, a pattern in its right code, what replaces that, the complaint)
FAULTS = {
    "no mma_begin": ("sm_90", r"fuser.mma_begin .*", "", "no mma_begin comes before"),
    "no last mma_wait": ("sm_90", r"fuser.mma_wait .* leaving 0", "", "mma_wait"),
    "no mma_wait in a step": ("sm_90", r"fuser.mma_wait .* leaving 1", "", "the slot is free"),
    "no wait for a full slot": ("sm_90", r"fuser.await_signal %full .*", "", "tile has landed"),
    "no wait for an empty slot": ("sm_90", r"fuser.await_signal %empty .*", "", "the slot is free"),
    "a parity that lets it by": ("sm_90", r"(%empty at \w+ parity) .*", r"\1 1", "slot is free"),
    "a parity that holds it up": ("sm_90", r"(%empty at \w+ parity)", r"\1 1 -", "deadlock"),
    "no slot is freed": ("sm_90", r"fuser.signal %empty .*", "", "deadlock"),
    "too many bytes expected": ("sm_90", r"expects 16384", "expects 32768", "deadlock"),
    "no signal_init": ("sm_90", r"fuser.signal_init %full .*", "", "never made"),
    "no async_group": ("sm_80", r"fuser.async_group leaving 0", "", "not finished|unwritten"),
    "too short a wait": ("sm_80", r"leaving 0", "leaving 1", "not finished|unwritten"),
    "no barrier in a step": ("sm_80", r"fgpu.barrier block", "", "race in shared"),
    "no barrier in the epilogue": ("sm_80", r"fgpu.barrier warp", "", "race in shared %staging"),
}


@cache
def right_code(target):
    return load(PRODUCT, PASSES, target=target).ir("gpu")


def run(text):
    return simulate(next(programs(parse_module(text))), [A[:, None], B[None]])[0]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_right_code_passes(target):
    assert_array_equal(run(right_code(target)), A.astype(np.float32) @ B.T)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(fault):
    target, pattern, replacement, complaint = FAULTS[fault]
    text, count = re.subn(pattern, replacement, right_code(target))
    assert count
    with pytest.raises(SimulationError, match=complaint):
        run(text)
