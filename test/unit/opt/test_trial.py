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
from fusermlir.opt.leeway import Leeway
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
ATTENTION = """
fuser.program attention {
  %q = ftensor.input 0 : bf16[32, 64]
  %k = ftensor.input 1 : bf16[256, 64]
  %v = ftensor.input 2 : bf16[256, 32]
  %kt = ftensor.permute %k axes [1, 0] : bf16[64, 256]
  %dots = ftensor.library matmul(%q, %kt) : bf16[32, 256]
  %wide = ftensor.map cast(%dots) : f32[32, 256]
  %scale = ftensor.constant 0.125 : f32[]
  %scores = ftensor.map mul(%wide, %scale) : f32[32, 256]
  %peak = ftensor.reduce max(%scores) axes [1] : f32[32]
  %peaks = ftensor.broadcast %peak axes [0] : f32[32, 1]
  %below = ftensor.map sub(%scores, %peaks) : f32[32, 256]
  %powers = ftensor.map exp(%below) : f32[32, 256]
  %total = ftensor.reduce sum(%powers) axes [1] : f32[32]
  %totals = ftensor.broadcast %total axes [0] : f32[32, 1]
  %weights = ftensor.map div(%powers, %totals) : f32[32, 256]
  %narrow = ftensor.map cast(%weights) : bf16[32, 256]
  %out = ftensor.library matmul(%narrow, %v) : bf16[32, 32]
  ftensor.output %out
}
"""
# A product that is only reduced is not rounded in between.
SUMMED = """
fuser.program summed {
  %a = ftensor.input 0 : bf16[128, 64]
  %b = ftensor.input 1 : bf16[64, 64]
  %c = ftensor.library matmul(%a, %b) : bf16[128, 64]
  %wide = ftensor.map cast(%c) : f32[128, 64]
  %scale = ftensor.constant 0.125 : f32[]
  %scaled = ftensor.map mul(%wide, %scale) : f32[128, 64]
  %total = ftensor.reduce sum(%scaled) axes [1] : f32[128]
  ftensor.output %total
}
"""
GENERATE = ("--attention=generate", "--products=generate")
JOIN = "concretize-broadcasts,chain-contractions,find-contractions"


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


def rescaling(factor):
    class Rescale(Sabotage):
        def run(self, program):
            for op in program.walk():
                if isinstance(op, tensor.ConstantOp) and op.value.data == 0.125:
                    op.set(value=0.125 * factor)

    return lambda: {"sabotage": lambda: Rescale}


@pytest.mark.parametrize(
    "text", [ATTENTION, ATTENTION.replace("bf16", "f16"), SUMMED], ids=["bf16", "f16", "summed"]
)
def test_a_generated_kernel_may_round_in_other_places(save, device, text):
    assert "matches" in fuser_opt(save(text), "--run", "--device", device, *GENERATE).output()


@pytest.mark.parametrize("text", [ATTENTION, SUMMED], ids=["attention", "summed"])
@pytest.mark.parametrize(("factor", "complaint"), [(1.02, "root-mean-square"), (2, "elements")])
def test_a_wrong_generated_kernel_is_noticed(save, monkeypatch, text, factor, complaint):
    monkeypatch.setattr(catalog, "_foreign_passes", rescaling(factor))
    error = fuser_opt(save(text), "-p", f"{JOIN},sabotage", "--run", *GENERATE).error()
    assert "differs from the tensor evaluator" in error and complaint in error


def test_check_each_blames_the_pass_that_breaks_attention(save, monkeypatch):
    monkeypatch.setattr(catalog, "_foreign_passes", rescaling(1.02))
    error = fuser_opt(save(ATTENTION), "-p", f"{JOIN},sabotage", "--check-each", *GENERATE).error()
    assert "sabotage is the first pass to change the result" in error


def test_an_input_that_is_already_chained_is_judged_too(save, monkeypatch):
    monkeypatch.setattr(catalog, "_foreign_passes", rescaling(1.02))
    chained = fuser_opt(save(ATTENTION), "-p", JOIN, *GENERATE).output()
    assert "ftensor.chain" in chained
    assert "matches" in fuser_opt(save(chained), "--run").output()
    assert "differs" in fuser_opt(save(chained), "-p", "sabotage", "--run").error()


def test_an_op_with_no_bound_is_named(save):
    sort = """%keys = ftensor.input 2 : i32[8]
      %sorted = ftensor.sort min(%keys) axes [0] : i32[8]
      ftensor.output %sorted
    }"""
    error = fuser_opt(save(SUMMED.replace("}", sort)), "--run", *GENERATE)
    assert "no error bound is known for ftensor.sort" in error.error()


def test_only_an_element_that_rounding_can_flip_may_be_far_off():
    exact = np.linspace(1, 2, 500)
    expected = exact.astype(np.float16).astype(np.float32)
    found, radius = expected.copy(), np.ones(500)
    found[7] = 2
    assert Leeway(radius, exact).inaccuracy(expected, found)
    radius[7] = np.inf
    assert not Leeway(radius, exact).inaccuracy(expected, found)
    assert Leeway(np.full(500, np.inf), exact).inaccuracy(expected, expected * 1.01)
