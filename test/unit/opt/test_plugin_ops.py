"""A plugin's op may stand in a program, at any level, until its pass lowers it."""

import numpy as np
import pytest
from support.fuser_opt import fuser_opt
from support.plugin import LowerMine

from fusermlir import FusionError
from fusermlir.pipeline import FuserPipeline
from fusermlir.runtime import load

pytestmark = pytest.mark.usefixtures("plugin")

HOST = """fuser.program negate {
  %x = fuser.input 0 : f32[64] global
  %y = fuser.alloc : f32[64] global
  KERNEL
  fuser.return (%y)
}"""
PLACES = {
    "tensor": """fuser.program negate {
      %x = ftensor.input 0 : f32[64]
      %same = mine.identity %x
      %y = ftensor.map neg(%same) : f32[64]
      ftensor.output %y
    }""",
    "segment": HOST.replace(
        "KERNEL",
        """ftensor.segment negate roots (i = 64) {
          %in = ftensor.read %x
          %same = mine.identity %in
          %out = ftensor.map neg(%same) : f32[64]
          ftensor.write %out to %y at [i]
        }""",
    ),
    "iter": HOST.replace(
        "KERNEL",
        """fiter.kernel negate {
          %i = fiter.axis 64
          %all = fiter.nest (%i)
          %v = fiter.load %x[i] in %all
          %same = mine.identity %v
          %w = fiter.map neg(%same) in %all : f32
          fiter.store %w to %y[i] in %all
        }""",
    ),
    "host": HOST.replace(
        "KERNEL",
        """%same = mine.identity %x
        fgpu.kernel negate launch (block.x = 64) {
          %v = fgpu.load %same[tx] : f32
          %w = fuser.apply neg(%v) : f32
          fgpu.store %w to %y[tx]
        }""",
    ),
}
X = np.arange(64, dtype=np.float32)


def line_of_the_op(text):
    return text[: text.index("mine.identity")].count("\n") + 1


@pytest.mark.parametrize("place", PLACES)
def test_its_pass_lowers_it(save, place):
    path = save(PLACES[place])
    assert "mine.identity" in fuser_opt(save(fuser_opt(path).output(), "again.mlir")).output()
    cuda = fuser_opt(path, "-p", "lower-mine,fuser-pipeline", "--emit=cuda").output()
    assert "__global__" in cuda
    program = load(PLACES[place], passes=[LowerMine(), FuserPipeline()])
    np.testing.assert_array_equal(program.execute([X], device="sim")[0], -X)


@pytest.mark.parametrize("place", PLACES)
def test_without_its_pass_it_is_refused_by_name_and_line(save, place):
    line = line_of_the_op(PLACES[place])
    error = fuser_opt(save(PLACES[place]), "-p", "fuser-pipeline", "--emit=cuda").error()
    assert f"in.mlir:{line}:" in error and "cannot take mine.identity" in error
    with pytest.raises(FusionError, match=rf"cannot take mine.identity.*:{line}\)$"):
        load(PLACES[place])


def test_an_unregistered_op_goes_by_its_own_name(save):
    tensor = "!ftensor.tensor<f32[64]>"
    text = PLACES["tensor"].replace("mine.identity %x", f'"no.such"(%x) : ({tensor}) -> {tensor}')
    options = ("--allow-unregistered-dialect", "-p", "segment")
    assert "segment cannot take no.such" in fuser_opt(save(text), *options).error()


def test_a_run_is_checked_against_the_program_that_its_pass_leaves(save):
    options = ("--lower-mine", "--segment", "--check-each")
    assert "matches the tensor evaluator" in fuser_opt(save(PLACES["tensor"]), *options).output()
    assert "cannot take mine.identity" in fuser_opt(save(PLACES["host"]), "--run").error()
