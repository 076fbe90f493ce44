"""Schedules that were stored as `apply-hand-schedule{plan=...}`, before they were IR, still run."""

import json
from pathlib import Path

import pytest
from support.fuser_opt import fuser_opt

from fusermlir import FusionError
from fusermlir.passes.iter_domain.apply_hand_schedule import ApplyHandSchedule
from fusermlir.passes.tensor.segment import Segment
from fusermlir.runtime import load

# Each was written, and its launches noted, by the release that had only this form.
STORED = json.loads((Path(__file__).parent / "stored_plans.json").read_text(encoding="utf-8"))
NEGATE = """fuser.program negate {
  %x = ftensor.input 0 : f32[8]
  %y = ftensor.map neg(%x) : f32[8]
  ftensor.output %y
}"""


@pytest.mark.parametrize("name", STORED)
def test_a_stored_plan_gives_its_launches_and_the_right_answer(name, tmp_path):
    ir, plan, launches = STORED[name].values()
    passes = f'concretize-broadcasts,segment,apply-hand-schedule{{plan="{plan}"}},fuser-pipeline'
    kernels = load(ir, passes).kernels
    assert [[list(k.grid), list(k.block), k.shared_bytes] for k in kernels] == launches
    (tmp_path / "in.mlir").write_text(ir)
    assert "matches" in fuser_opt(tmp_path / "in.mlir", "-p", passes, "--run").output()


def chain(leaf, inline="0"):
    step = f"Step('y', 'compute', ({leaf},), 'register', {inline}, False)"
    return f"(Chain((Named('y', (0,)),), None, ({step},)),)"


@pytest.mark.parametrize(
    "text",
    [
        *("(", "exit()", "(Root(1),)", "Chain(1)", "7", "(Chain((), None, ()),)"),
        chain("Leaf(Root(0), 'warp', False)"),
        chain("Leaf(Root(1), 'serial', False)"),
        chain("Leaf(Part(Root(0), 0, True, True), 'serial', False)"),
        chain("Leaf(Root(0), 'serial', False)", "'most'"),
    ],
)
def test_a_plan_is_only_data(text):
    with pytest.raises(FusionError, match="not a schedule's plan"):
        load(NEGATE, [Segment(), ApplyHandSchedule(plan=text)])


def test_a_plan_does_not_replace_a_schedule():
    passes = [Segment(), ApplyHandSchedule(plan=chain("Leaf(Root(0), 'block.x', False)"))]
    with pytest.raises(FusionError, match="got a plan, but negate has a schedule"):
        load(NEGATE + " schedule {}", passes)
