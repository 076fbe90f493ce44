"""A program with its schedule is complete in itself."""

import numpy as np
import pytest
from support.scheduled_fusions import FUSIONS

from fusermlir import FusionDefinition, FusionError, ParallelType
from fusermlir.dialects.text import make_context, parse_module
from fusermlir.errors import ScheduleRefused
from fusermlir.fuzz.schedules import draw_schedule
from fusermlir.pipeline import FuserPipeline, default_passes
from fusermlir.runtime import Executor, load

NEGATE = """fuser.program negate sizes (n = 8) {
  %x = ftensor.input 0 : f32[n]
  %y = ftensor.map neg(%x) : f32[n]
  ftensor.output %y
}"""
IN_BLOCKS = """ schedule {
  %i = fiter.axis ?
  %block = fiter.parallelize %i grid.x
  %y = fschedule.match y (%i)
  fschedule.place %y on (%block)
}"""


@pytest.mark.parametrize("name", FUSIONS)
def test_the_printed_schedule_gives_the_same_cuda(name):
    compiled = 0
    for seed in range(4):
        fd, inputs = FUSIONS[name](seed)
        draw_schedule(fd, seed)
        try:
            program = fd.compile([np.empty(given.shape, np.float32) for given in inputs])
        except ScheduleRefused:
            continue
        compiled += 1
        assert "fschedule.match" in program.ir("tensor")
        assert load(program.ir("tensor")).cuda == program.cuda
        assert "fschedule" not in program.ir("iter")
    assert compiled


@pytest.mark.parametrize("passes", [None, default_passes(), "fuser-pipeline", lambda given: given])
def test_any_form_of_the_default_passes_follows_it(passes):
    assert load(NEGATE + IN_BLOCKS, passes).kernels[0].grid == (8, 1, 1)


def test_an_executor_follows_it_for_each_size():
    executor = Executor(parse_module(NEGATE + IN_BLOCKS))
    for count in (3, 50):
        x = np.arange(count, dtype=np.float32)
        np.testing.assert_array_equal(executor.execute([x], device="sim")[0], -x)
        assert executor.compile([x]).kernels[0].grid == (count, 1, 1)


def test_programs_with_and_without_one_are_compiled_apart():
    with pytest.raises(FusionError, match="only some of these programs have a schedule"):
        FuserPipeline().apply(make_context(), parse_module(NEGATE + IN_BLOCKS + NEGATE))


def test_an_axis_made_by_thousands_of_splits_is_refused():
    splits = "".join(f"%a{n + 1}, %b{n} = fiter.split %a{n} by 1\n" for n in range(2000))
    schedule = "%y = fschedule.match y (%a0)\nfschedule.place %y on (%a2000)"
    with pytest.raises(FusionError, match="made from more than"):
        load(f"{NEGATE} schedule {{\n%a0 = fiter.axis ?\n{splits}{schedule}}}")


def test_a_complex_tensor_is_refused_by_name():
    with pytest.raises(FusionError, match="cannot schedule y"):
        load(NEGATE.replace("f32", "c64") + IN_BLOCKS)


def test_a_name_that_ends_in_numbers_is_matched():
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.neg(fd.define_tensor([8]), name="y_1_2_3"))
        y.axis(0).parallelize(ParallelType.grid_x)
    assert fd.compile([np.empty(8, np.float32)]).kernels[0].grid == (8, 1, 1)
