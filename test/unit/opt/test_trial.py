from dataclasses import dataclass

import numpy as np
import pytest
from support.fuser_opt import ROW_SUM, fuser_opt

from fusermlir import catalog, pipeline
from fusermlir.dialects import scalar, tensor
from fusermlir.dialects.host import programs
from fusermlir.dialects.text import parse_module
from fusermlir.opt.execution import Result, difference
from fusermlir.opt.inputs import make_arguments
from fusermlir.passes.base import ProgramPass
from fusermlir.scalars.dtypes import DType

MIXED = """
fuser.program mixed sizes (m = 5, w = 3) {
  %x = ftensor.input 0 strides [-1, m + 2] align 2 : bf16[m, 8]
  %labels = ftensor.input 1 : i64[m]
  %width = ftensor.input 2 scalar equals w : i64[]
  %state = ftensor.input 3 : f32[m]
  %picked = ftensor.gather %x axes [0, -1] indices (%labels) : bf16[m]
  %wide = ftensor.map cast(%picked) : f32[m]
  %next = ftensor.map add(%state, %wide) : f32[m]
  ftensor.update %state with %next
  ftensor.output %picked
}
"""
DOUBLE = """
fuser.program double sizes (n = 64) {
  %x = fuser.input 0 : f32[n] global
  %y = fuser.alloc : f32[n] global
  floop.kernel double {
    floop.for i < n grid.x {
      %v = floop.load %x[i] : f32
      %twice = fuser.apply add(%v, %v) : f32
      floop.store %twice to %y[i]
    }
  }
  fuser.return (%y)
}
"""
MATMUL = """
fuser.program product {
  %a = ftensor.input 0 : bf16[4, 4]
  %c = ftensor.library matmul(%a, %a) : bf16[4, 4]
  %wide = ftensor.map cast(%c) : f32[4, 4]
  ftensor.output %wide
}
"""


def test_run_checks_outputs_and_updates(save, device):
    assert fuser_opt(save(MIXED), "--run", "--device", device, "--sizes", "m=9").output() == (
        "mixed: output 0 : bf16[9] matches the tensor evaluator\n"
        "mixed: input 3 : f32[9] matches the tensor evaluator\n"
    )


def test_run_makes_library_calls(save):
    assert "matches" in fuser_opt(save(MATMUL), "--run").output()


def test_inputs_honour_their_types():
    program = next(programs(parse_module(MIXED)))
    x, labels, width, state = make_arguments(program, 7, {})
    assert (x.shape, x.strides, x.ctypes.data % 4) == ((5, 8), (-2, 14), 2)
    assert 0 <= labels.min() < labels.max() < 8 and width == 3
    assert np.array_equal(state, make_arguments(program, 7, {})[3])
    assert not np.array_equal(state, make_arguments(program, 8, {})[3])


def test_files_give_values_and_sizes(save, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([1, 2, 3.5]))
    out = fuser_opt(save(DOUBLE), "--run", "--input", tmp_path / "x.npy").output()
    assert out == "double: output 0 : f32[3] =\n[2., 4., 7.]\n"


@pytest.mark.parametrize(
    ("array", "prefix", "complaint"),
    [
        (np.zeros(3), "", "input 0: expected f32, got float64"),
        (np.zeros((3, 2), np.float32), "0=", "expected shape [3], got [3, 2]"),
        (np.zeros(3, np.float32), "1=", "double has no input 1"),
        (np.array([None]), "", "is not a whole .npy file of numbers"),
    ],
)
def test_wrong_files(save, tmp_path, array, prefix, complaint):
    np.save(tmp_path / "x.npy", array)
    assert (
        complaint in fuser_opt(save(DOUBLE), "--run", f"--input={prefix}{tmp_path}/x.npy").error()
    )


def test_huge_inputs_are_refused(save):
    assert "smaller --sizes" in fuser_opt(save(), "--run", "--sizes=m=1000000,n=1000000").error()


@pytest.mark.parametrize(
    ("found", "differs"),
    [
        ([1.00001, np.nan, np.inf], False),
        ([1.001, np.nan, np.inf], True),
        ([1, 0, np.inf], True),
        ([np.nan, np.nan, np.inf], True),
        ([1, np.nan, -np.inf], True),
        ([1], True),
    ],
)
def test_difference(found, differs):
    sides = ({"output 0": Result(DType.F32, np.float32(v))} for v in ([1, np.nan, np.inf], found))
    assert (difference(*sides) is not None) == differs


@dataclass(frozen=True)
class Sabotage(ProgramPass):
    name = "sabotage"
    level = "tensor"

    def run(self, program):
        for op in program.walk():
            if isinstance(op, tensor.MapOp | scalar.ApplyOp) and len(op.operands) == 2:
                op.set(function="sub")


class LateSabotage(Sabotage):
    level = "gpu"


@pytest.mark.parametrize(
    ("text", "passes", "kind"),
    [
        (ROW_SUM, "concretize-broadcasts,sabotage,segment", Sabotage),
        (DOUBLE, "fuser-pipeline,sabotage", LateSabotage),
    ],
    ids=["tensor", "gpu"],
)
def test_check_each_names_the_pass(save, monkeypatch, text, passes, kind):
    monkeypatch.setattr(catalog, "_foreign_passes", lambda: {"sabotage": lambda: kind})
    error = fuser_opt(save(text), "-p", passes, "--check-each").error()
    assert "sabotage is the first pass to change the result: output 0[0] is 0.0" in error


def test_run_notices_a_wrong_result(save, monkeypatch):
    monkeypatch.setattr(catalog, "_foreign_passes", lambda: {"sabotage": lambda: Sabotage})
    error = fuser_opt(save(), "-p", "sabotage", "--run").error()
    assert "differs from the tensor evaluator" in error and "6 of 6 elements differ" in error


def test_check_each_finds_a_fault_in_the_pipeline_that_it_runs_by(save, monkeypatch):
    sound = pipeline.passes_for
    monkeypatch.setattr(pipeline, "passes_for", lambda module: [*sound(module), LateSabotage()])
    error = fuser_opt(save(), "-p", "fuser-pipeline", "--check-each").error()
    assert "sabotage changes the result, which is right without it" in error
