"""What holds of the kernels that the whole pipeline makes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusermlir import FusionDefinition, ParallelType


def by_hand(ops, x):
    y = ops.exp(x)
    y.merge(0)
    y.split(0, 128)
    y.split(0, 4)
    y.axis(0).parallelize(ParallelType.grid_x)
    y.axis(2).parallelize(ParallelType.block_x)
    return y


FUSIONS = {
    "pointwise": lambda ops, x: ops.gelu(x) + 1,
    "transpose": lambda ops, x: ops.stride_order(ops.neg(x), [0, 1]),
    "row_sum": lambda ops, x: ops.sum(x, [1]),
    "softmax": lambda ops, x: ops.softmax(x, 1),
    "by_hand": by_hand,
}


def guarded_accesses(name, shape):
    """All guards on the input and the output, but that which picks one thread to write."""
    with FusionDefinition() as fd:
        fd.add_output(
            FUSIONS[name](
                fd.ops,
                fd.define_tensor(shape, name="x"),
            )
        )
    text = fd.compile([np.empty(shape, np.float32)], target="sm_90").ir("gpu")
    assert "%x[" in text
    lines = (line for line in text.splitlines() if "_parts" not in line)
    guards = [guard for line in lines for guard in re.findall(r"(?:if|test) \((.*)\)", line)]
    return [guard for guard in guards if not re.fullmatch(r"(tx|warp|warp_lane) == 0", guard)]


@pytest.mark.parametrize("name", FUSIONS)
def test_sizes_that_divide_evenly_leave_no_guard(name):
    assert guarded_accesses(name, [2048, 4096]) == []
    assert guarded_accesses(name, [2047, 4090]) != []


_PRINT_CUDA = """
from contextlib import suppress
from support.scheduled_fusions import FUSIONS, ScheduleRefused, draw_schedule
import numpy as np

for name, define in FUSIONS.items():
    fd, inputs = define(1)
    arrays = [np.empty(given.shape, np.float32) for given in inputs]
    print(fd.compile(arrays, target="sm_90").cuda)
    with suppress(ScheduleRefused):
        draw_schedule(fd, 1)
        print(fd.compile(arrays, target="sm_90").cuda)
"""


def test_the_cuda_is_the_same_bytes_under_any_hash_seed():
    """From the definition on, with automatic and with hand schedules."""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", _PRINT_CUDA],
            cwd=Path(__file__).parents[3],
            env={**os.environ, "PYTHONHASHSEED": seed},
        )
        for seed in ("1", "2")
    )
    assert first.count(b"// hand:") >= 3
    assert first == second
