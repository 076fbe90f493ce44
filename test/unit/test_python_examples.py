"""The scripts in examples/ run, and do what they say."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_script_runs(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.endswith("matches NumPy\n")


@pytest.mark.parametrize("columns", [2000, 77])
def test_hand_scheduled_reduction(columns, device):
    fd = runpy.run_path(str(EXAMPLES / "hand_scheduled_reduction.py"))["sum_of_squares"]()
    x = np.random.default_rng(0).integers(-9, 10, (3, columns)).astype(np.float32)
    np.testing.assert_array_equal(fd.manual_execute([x], device=device)[0], (x * x).sum(1))
    (kernel,) = fd.compile([x]).kernels
    assert (kernel.scheduler, kernel.grid, kernel.block) == ("hand", (3, 1, 1), (128, 1, 1))


def test_own_pass(device):
    example = runpy.run_path(str(EXAMPLES / "own_pass.py"))
    fd, inputs = example["scaled_sum"](), [np.arange(1 << 16, dtype=np.float32)] * 2
    program = fd.compile(inputs, passes=example["pipeline"]())

    def streaming_stores(compiled):
        lines = compiled.ir("gpu").splitlines()
        return [line for line in lines if " to %out0" in line and "hint stream" in line]

    assert streaming_stores(program) and not streaming_stores(fd.compile(inputs))
    np.testing.assert_array_equal(program.execute(inputs, device=device)[0], inputs[0] * 3)
